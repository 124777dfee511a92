package couch

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A Server is a kind of server. Its value is the src label of the metrics.
type Server string

// The servers.
const (
	CouchDB     Server = "couchdb"
	SyncGateway Server = "sync_gateway"
	AppServices Server = "app_services"
	EdgeServer  Server = "edge_server"
)

// A FeedMode is a way to wait for changes once the source has caught up.
type FeedMode string

const (
	// FeedLongpoll makes a request that waits for the next changes. Every
	// server has it.
	FeedLongpoll FeedMode = "longpoll"
	// FeedNormal asks again after each [Config.PollInterval]. Every server has it.
	FeedNormal FeedMode = "normal"
	// FeedContinuous keeps a response open. Every server has it.
	FeedContinuous FeedMode = "continuous"
	// FeedWebSocket is for Sync Gateway and App Services.
	FeedWebSocket FeedMode = "websocket"
	// FeedEventSource uses server-sent events, on CouchDB and Edge Server.
	FeedEventSource FeedMode = "eventsource"
)

// Config says which keyspace to read, and how. Only URL is required.
type Config struct {
	// URL is the address of the database, such as "http://localhost:5984/orders"
	// or ".../shop.sales.orders" for a collection. If Database is set, it may be
	// the address of the server. It may hold a username and password.
	URL string
	// Database, Scope and Collection name the keyspace, unescaped. The defaults
	// come from the last segment of the URL's path.
	Database, Scope, Collection string
	// Server is the kind of server. By default it is detected from the server's root page.
	Server Server
	// Origin is the name that changes carry. The default is the keyspace's name. It is
	// part of the checkpoint's identity.
	Origin string

	// Username and Password are sent with basic authentication. They take
	// precedence over credentials in URL.
	Username, Password string
	// Session uses Username and Password to log in for a cookie instead, and logs in again
	// whenever the cookie expires.
	Session bool
	// SessionCookie is the value of a cookie from a login made elsewhere.
	SessionCookie string
	// Token supplies a bearer token. It is called for each request, so it should
	// keep a token until shortly before the token expires.
	Token func(ctx context.Context) (string, error)
	// Credentials supplies a token or a password that expires, in place of Username,
	// Password and Token. See package [auth]. With Session it must supply a
	// username and password, and is called for each login.
	Credentials auth.Provider
	// TLS holds a private CA or a client certificate.
	TLS *tls.Config
	// Client makes the requests, and never follows a redirect. It should have no
	// Timeout, since the source notices silence itself. By default the source
	// has connections of its own, which last only while a feed is open.
	Client *http.Client
	// RetryStatuses lists the HTTP statuses that are transient, in addition to 408, 425, 429 and most of 5xx.
	RetryStatuses []int

	// Since is where a job without a checkpoint starts: a sequence, or "now".
	// The default is the beginning. With "now", a job that loses its checkpoint would skip
	// changes, so [couchflow.New] asks for a durable checkpoint store or for LiveOnly.
	Since string
	// LiveOnly says that only the changes made while the job runs matter, so that
	// Since "now" needs no durable checkpoint store. A checkpoint is still used if there is one.
	LiveOnly bool
	// ActiveOnly leaves out of the first load the documents that were deleted or
	// removed before it began. It suits an empty sink. CouchDB does not support it.
	ActiveOnly bool
	// Revocations delivers to every sink a Remove for each document of a channel that the
	// user has lost. By default such changes are [couchflow.Change.Unmatched], so only a sink that
	// mirrors gets them. Sync Gateway and App Services support it, except with FeedWebSocket.
	Revocations bool
	// NoRevocations keeps the documents of a lost channel, even in a sink that mirrors.
	NoRevocations bool
	// AllLeaves leaves CouchDB's member _conflicts in a body; [couchflow.Change.Conflicts] is set either
	// way. Sync Gateway, which can keep conflicts only before version 4, reports them only with
	// AllLeaves. The winning revision is still the one delivered. Edge Server does not support it.
	AllLeaves bool
	// IncludeDesignDocs also delivers CouchDB's _design/ documents.
	IncludeDesignDocs bool
	// IncludePasswordHashes leaves password hashes, salts and the like in the documents of
	// a database named _users or PREFIX/_users. By default they are removed.
	IncludePasswordHashes bool
	// IncludeHashSettings leaves in an account the members that say how its password was hashed, and
	// are no secret: iterations, pbkdf2_prf and password_scheme. The couch2pg layout needs it on _users.
	IncludeHashSettings bool
	// TombstoneLifetime is how long the server keeps a tombstone. A job that was behind for
	// longer may have missed deletes, and verifies its sink. The default is 3 days on Sync Gateway
	// and App Services, whose bucket has that purge interval by default, and otherwise for ever.
	TombstoneLifetime time.Duration

	// At most one filter may be set. After a change of filter the job reads on, and needs a
	// backfill. A document that stops matching leaves a sink that mirrors; see [couchflow.WithUnmatched].

	// DocIDs limits the feed to these documents.
	DocIDs []string
	// Channels limits the feed to these channels of Sync Gateway or App Services. Every sink
	// gets a Remove for a document that leaves them and that the account can no longer read.
	Channels []string
	// Selector is a CouchDB selector. Every delete is delivered all the same.
	Selector json.RawMessage
	// Filter names a CouchDB filter function as "design/name", and FilterParams
	// are its query. Every delete is delivered, without its body unless the function passes it.
	// An edit of the function counts as a change of filter.
	// To filter by a view, set Filter to "_view" and the parameter "view" to "design/name".
	Filter       string
	FilterParams map[string]string

	// Feed is how to wait for changes. The default is FeedLongpoll.
	Feed FeedMode
	// PollInterval is the pause of FeedNormal. The default is 5 seconds.
	PollInterval time.Duration
	// Heartbeat is how long a request waits for a change before it is repeated.
	// Three times as long without a byte is a failure. The default is 10 seconds.
	Heartbeat time.Duration
	// PageSize is the most rows to ask for at once. Within that limit, pages are sized
	// to the memory budget. The default is 5,000.
	PageSize int
	// IDsOnly reads the feed without bodies, and fetches them FetchSize at a
	// time. This is slower. The default FetchSize is 250.
	IDsOnly   bool
	FetchSize int
}

// resolve checks c and fills in its defaults, once its URL is split. It records each invalid field in v.
func (c *Config) resolve(v *driverutil.Validator) {
	v.Refuse(c.Scope != "" && c.Collection == "", "Scope", "needs %s too", errs.Field("Collection"))
	c.checkLogin(v)
	c.checkFeed(v)

	if c.Feed == "sse" { // Edge Server's name for the mode.
		c.Feed = FeedEventSource
	}
	c.Feed = cmp.Or(c.Feed, FeedLongpoll)
	switch c.Feed {
	case FeedLongpoll, FeedNormal, FeedContinuous, FeedWebSocket, FeedEventSource:
	default:
		v.Add("Feed", fmt.Errorf("there is no feed mode %q; use longpoll, normal, continuous, websocket or eventsource", c.Feed))
	}
	c.Origin = cmp.Or(c.Origin, c.keyspace().String())
	c.PageSize = cmp.Or(c.PageSize, 5000)
	c.FetchSize = cmp.Or(c.FetchSize, 250)
	c.Heartbeat = cmp.Or(c.Heartbeat, 10*time.Second)
	c.PollInterval = cmp.Or(c.PollInterval, 5*time.Second)
}

func (c *Config) checkLogin(v *driverutil.Validator) {
	v.Join(c.login().Check(c.TLS, c.Client))
	v.Refuse(c.Session && c.Username == "" && c.Credentials == nil, "Session", "logging in for a session needs a username and password")
	v.Refuse(c.Token != nil && c.SessionCookie != "", "Token", "cannot be combined with %s", errs.Field("SessionCookie"))
	if c.SessionCookie != "" && !c.Session {
		session := errs.Field("Session")
		v.Refuse(c.Username != "", "SessionCookie", "with a username it needs %s, to log in when the cookie expires", session)
		v.Refuse(c.Credentials != nil, "SessionCookie", "with %s it needs %s, to log in when the cookie expires", errs.Field("Credentials"), session)
	}
}

func (c *Config) checkFeed(v *driverutil.Validator) {
	v.Refuse(!httpx.AreErrorStatuses(c.RetryStatuses), "RetryStatuses", "must be from 400 to 599")
	v.Refuse(c.PageSize < 0, "PageSize", "cannot be negative")
	v.Refuse(c.TombstoneLifetime < 0, "TombstoneLifetime", "cannot be negative")
	v.Refuse(c.FetchSize < 0, "FetchSize", "cannot be negative")
	v.Refuse(c.Heartbeat != 0 && c.Heartbeat < time.Millisecond, "Heartbeat", "must be at least a millisecond")
	v.Refuse(c.PollInterval != 0 && c.PollInterval < time.Millisecond, "PollInterval", "must be at least a millisecond")
	v.Refuse(c.Revocations && c.Feed == FeedWebSocket, "Revocations", "the websocket feed does not report them; use longpoll, normal or continuous")
	v.Refuse(c.Revocations && c.NoRevocations, "Revocations", "cannot be combined with %s", errs.Field("NoRevocations"))
	v.Refuse(c.LiveOnly && c.Since != "now", "LiveOnly", `needs %s to be "now"`, errs.Field("Since"))
}

// skipsHistory reports whether Since is anything but the beginning.
func (c *Config) skipsHistory() bool { return c.Since != "" && c.Since != "0" }

// startsAtSequence reports whether Since is a sequence, and not the beginning or "now".
func (c *Config) startsAtSequence() bool { return c.skipsHistory() && c.Since != "now" }

// feedHasBodies reports whether the feed is read with its bodies. A feed that picks documents
// by id itself does not want the bodies of the others.
func (c *Config) feedHasBodies(d *dialect) bool {
	return !c.IDsOnly && (c.DocIDs == nil || d.filtersIDs)
}

// login returns the fields that say how to log in.
func (c *Config) login() httpauth.Config {
	return httpauth.Config{Username: c.Username, Password: c.Password, Token: c.Token, Credentials: c.Credentials}
}

// keyspace returns the keyspace in one canonical form, so that a checkpoint fits all its spellings.
func (c *Config) keyspace() couchflow.Keyspace {
	k := couchflow.Keyspace{Database: c.Database, Scope: cmp.Or(c.Scope, defaultName), Collection: cmp.Or(c.Collection, defaultName)}
	if k.Scope == defaultName && k.Collection == defaultName {
		return couchflow.Keyspace{Database: c.Database}
	}
	return k
}

// splitCredentials moves the credentials out of c.URL into their own fields. It returns the scheme
// with the host, and the escaped path without a final slash.
func (c *Config) splitCredentials() (root, escapedPath string, err error) {
	u, err := httpx.ParseURL(c.URL)
	switch {
	case err != nil:
		return "", "", &couchflow.FieldError{Field: "URL", Err: err}
	case u.RawQuery != "":
		return "", "", driverutil.FieldErrorf("URL", "cannot have a query; in a password, write ? as %%3F")
	case strings.Contains(u.EscapedPath(), "@"):
		return "", "", driverutil.FieldErrorf("URL", "has an @ in its path; in a password, write / as %%2F")
	}
	password, _ := u.User.Password()
	c.Username = cmp.Or(c.Username, u.User.Username())
	c.Password = cmp.Or(c.Password, password)
	return u.Scheme + "://" + u.Host, strings.TrimRight(u.EscapedPath(), "/"), nil
}

// splitURL moves the credentials and the keyspace out of c.URL into their own fields, and
// returns the server's address, without a final slash.
func (c *Config) splitURL() (address string, err error) {
	root, prefix, err := c.splitCredentials()
	if err != nil {
		return "", err
	}
	parent, lastSegment := path.Split(prefix)
	name, _ := url.PathUnescape(lastSegment)
	databaseField := "Database"
	if c.Database == "" || c.Database == name {
		databaseField = "URL"
		c.Database = name
		prefix = strings.TrimRight(parent, "/")
	}
	return root + prefix, c.splitKeyspace(databaseField)
}

// splitKeyspace splits c.Database at its dots, which no server allows in a name. Its errors
// are reported at field, which is where the name came from.
func (c *Config) splitKeyspace(field string) error {
	parts := strings.Split(c.Database, ".")
	switch {
	case parts[0] == "":
		return driverutil.FieldErrorf(field, "names no database; end the URL with the database's name, or set %s", errs.Field("Database"))
	case c.Database == "_changes" || c.Database == "_utils":
		return driverutil.FieldErrorf(field, "must end with the name of the database, not %s", c.Database)
	case len(parts) == 1:
		return nil
	case len(parts) > 3 || slices.Contains(parts, "") || c.Scope != "" || c.Collection != "":
		return driverutil.FieldErrorf(field, "%q must be database.collection or database.scope.collection, with %s and %s unset",
			c.Database, errs.Field("Scope"), errs.Field("Collection"))
	case len(parts) == 3:
		c.Scope = parts[1]
	}
	c.Database = parts[0]
	c.Collection = parts[len(parts)-1]
	return nil
}
