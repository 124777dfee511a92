package couch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A dialect holds everything that differs between the kinds of server. No other code asks
// which server it is talking to.
type dialect struct {
	server Server
	name   string
	// modes maps each supported mode to its value of the feed parameter.
	modes map[FeedMode]string
	// options lists the supported options, of the ones that [optionsInUse] knows.
	options []string
	// unauthorizedHint explains a 401 that may have another cause than the password.
	unauthorizedHint string
	sessionCookie    string
	loginPath        func(couchflow.Keyspace) string
	infoPath         func(couchflow.Keyspace) string
	parseState       func(databaseInfo, couchflow.Keyspace) (databaseState, error)

	// hasShards is set if a sequence has a counter for each shard, and not one for the database.
	hasShards bool
	// endMayLag is set if each node gives the last sequence that it handed out itself as the end
	// of the database. The feed, which has the sequences of all nodes, must then confirm the end.
	endMayLag bool
	// hasCache is set if the feed comes from a cache, which gets a write a little after the
	// server has acknowledged the write.
	hasCache bool
	// overshoots is set if the last_seq of a full, filtered page can lie past unsent matches.
	overshoots bool
	// hasTuningParams is set if the feed has the parameters seq_interval and buffer_response.
	hasTuningParams bool
	// filtersIDs is set if the _doc_ids filter can be trusted. Sync Gateway's filter reads
	// the documents one by one, and so can move past a write to the first document.
	filtersIDs bool
	// waitIncludesQuery is set if the timeout of a waiting request also ends its query.
	waitIncludesQuery bool
	// hasStableSequences is set if a change has the same sequence whenever it is read.
	hasStableSequences bool
	// listsLeaves is set if the feed is asked for each document's leaves, unless a filter searches.
	listsLeaves bool
	// addsConflicts is set if the feed can add the member _conflicts to a body, at no cost that
	// could be measured. On other servers such a member would be the document's own.
	addsConflicts bool
	hasLocalDocs  bool
	// hasAllDocs is set if _all_docs is cheap, and can be read in pages.
	hasAllDocs bool
	// countsPurges is set if the database's description has a purge_seq that moves with each purge.
	countsPurges bool
	// tombstoneLifetime is the default of [Config.TombstoneLifetime].
	tombstoneLifetime time.Duration

	// describesDatabases is set if the server has _dbs_info and _db_updates, and a database's end can be trusted.
	describesDatabases bool
	// listingNeeds names the access that a list of databases or collections needs.
	listingNeeds string
	// listCollections returns a database's collections as "scope.collection". It is nil if the server has none.
	listCollections func(db *database, ctx context.Context) ([]string, error)
	// hasDatabaseSessions is set if a session is valid for one database only.
	hasDatabaseSessions bool

	// fetch asks for the bodies of changes at their revisions. It passes the bodies that it
	// gets to found, in order, for as long as found returns true.
	fetch func(r *documentReader, ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error
	// current puts into the batch the present state of each of its documents that exists.
	current func(r *documentReader, ctx context.Context, batch *documentBatch) error
	// lookUp calls found for the Rev of each wanted document that the server has. An empty Rev asks for
	// the winning revision, which may be left out if it is deleted. The documents are distinct.
	lookUp func(r *documentReader, ctx context.Context, wanted []couchflow.Change, found func(couchflow.Change)) error

	// documentPath returns the escaped path of a document, or with a name of one of its attachments.
	documentPath func(id string, name ...string) string
	// storedEncoding is the Accept-Encoding that gives attachments as they are stored.
	storedEncoding string
	// newAttachmentReply returns a reader for a document that is followed by its attachments.
	newAttachmentReply func(id, contentType string, body io.Reader) attachmentReply
	// bulkGetIsComplete is set if _bulk_get gives every attachment that a revision has. On
	// Sync Gateway, one missing attachment hides all the others.
	bulkGetIsComplete bool
	// blobsOnly and canExpire are BlobsOnly and Expiry in [attachsource.Features].
	blobsOnly, canExpire bool

	// readForWrite returns a document with its conflicts and expiry, or "" if there is none.
	// seenRev is a revision that the caller has seen, or "".
	readForWrite func(db *database, ctx context.Context, id, seenRev string) (string, error)
	write        func(db *database, ctx context.Context, doc string, expires time.Time) error
	// purgeNeeds names the access that a purge needs. It is empty if the server cannot purge.
	purgeNeeds string
	// purgesLeaves is set if a purge names revisions, and not a whole document.
	purgesLeaves bool
}

func dialectOf(server Server) (*dialect, error) {
	switch server {
	case CouchDB:
		return couchDBDialect(), nil
	case SyncGateway:
		return gatewayDialect(server, "Sync Gateway"), nil
	case AppServices:
		return gatewayDialect(server, "App Services"), nil
	case EdgeServer:
		return edgeDialect(), nil
	}
	return nil, driverutil.FieldErrorf("Server", "there is no server %q; use %s, %s, %s or %s", server, CouchDB, SyncGateway, AppServices, EdgeServer)
}

func couchDBDialect() *dialect {
	return &dialect{
		server:             CouchDB,
		name:               "CouchDB",
		modes:              commonModesAnd(FeedEventSource, "eventsource"),
		options:            []string{"AllLeaves", "Filter", "IncludeDesignDocs", "Selector", "Session"},
		sessionCookie:      "AuthSession",
		loginPath:          func(couchflow.Keyspace) string { return "/_session" },
		infoPath:           databasePath,
		parseState:         couchDBState,
		hasShards:          true,
		overshoots:         true,
		hasTuningParams:    true,
		filtersIDs:         true,
		listsLeaves:        true,
		addsConflicts:      true,
		hasAllDocs:         true,
		countsPurges:       true,
		hasLocalDocs:       true,
		fetch:              (*documentReader).fetchAsJSON,
		current:            (*documentReader).currentFromQuorum,
		lookUp:             (*documentReader).lookUpInQuorum,
		documentPath:       couchDBPath,
		storedEncoding:     "gzip",
		newAttachmentReply: newCouchDBReply,
		bulkGetIsComplete:  true,
		readForWrite:       (*database).readFromQuorum,
		write:              (*database).writeInBulk,
		purgeNeeds:         "a server admin",
		purgesLeaves:       true,
		describesDatabases: true,
		listingNeeds:       "a server admin",
	}
}

func gatewayDialect(server Server, name string) *dialect {
	return &dialect{
		server:             server,
		name:               name,
		modes:              commonModesAnd(FeedWebSocket, "websocket"),
		options:            []string{"ActiveOnly", "AllLeaves", "Channels", "Collection", "Revocations", "Session"},
		unauthorizedHint:   "this server also says so of a database that does not exist",
		sessionCookie:      "SyncGatewaySession",
		loginPath:          func(k couchflow.Keyspace) string { return databasePath(k) + "_session" },
		infoPath:           databasePath,
		parseState:         gatewayState,
		endMayLag:          true,
		hasCache:           true,
		waitIncludesQuery:  true,
		hasStableSequences: true,
		tombstoneLifetime:  3 * 24 * time.Hour,
		hasLocalDocs:       true,
		fetch:              (*documentReader).fetchAsMultipart,
		current:            (*documentReader).currentFromGateway,
		lookUp:             (*documentReader).lookUpInGateway,
		documentPath:       gatewayPath,
		storedEncoding:     "identity",
		newAttachmentReply: newGatewayReply,
		canExpire:          true,
		readForWrite:       (*database).readFromGateway,
		write:              (*database).writeInBulk,
		purgeNeeds:         "its admin port",

		listingNeeds:        "the admin port",
		listCollections:     (*database).gatewayCollections,
		hasDatabaseSessions: true,
	}
}

func edgeDialect() *dialect {
	return &dialect{
		server:         EdgeServer,
		name:           "Edge Server",
		modes:          commonModesAnd(FeedEventSource, "sse"),
		options:        []string{"ActiveOnly", "Collection"},
		infoPath:       func(k couchflow.Keyspace) string { return "/" + httpx.Escape(k.String()) },
		parseState:     edgeState,
		fetch:          (*documentReader).fetchSingly,
		current:        (*documentReader).currentFromGet,
		lookUp:         (*documentReader).lookUpSingly,
		documentPath:   edgePath,
		storedEncoding: "identity",
		blobsOnly:      true,
		canExpire:      true,
		readForWrite:   (*database).readWithGet,
		write:          (*database).writeSingly,

		listingNeeds:    "an account that may list them",
		listCollections: (*database).edgeCollections,
	}
}

func commonModesAnd(mode FeedMode, param string) map[FeedMode]string {
	return map[FeedMode]string{FeedLongpoll: "longpoll", FeedNormal: "normal", FeedContinuous: "continuous", mode: param}
}

// optionsInUse tells, for each option that some server lacks, whether c sets it.
func optionsInUse(c *Config) map[string]bool {
	return map[string]bool{
		"ActiveOnly":        c.ActiveOnly,
		"AllLeaves":         c.AllLeaves,
		"Channels":          len(c.Channels) > 0,
		"Collection":        c.keyspace().Collection != "",
		"Filter":            c.Filter != "",
		"IncludeDesignDocs": c.IncludeDesignDocs,
		"Revocations":       c.Revocations,
		"Selector":          len(c.Selector) > 0,
		"Session":           c.Session || c.SessionCookie != "",
	}
}

// check returns a [*couchflow.FieldError] for each option of c that the server lacks, since
// servers tend to ignore such options silently. When the server is detected while a job
// runs, ctx gives the fields their config keys.
func (d *dialect) check(ctx context.Context, c *Config) error {
	var unsupported []error
	if d.modes[c.Feed] == "" {
		var modes []string
		for _, mode := range slices.Sorted(maps.Keys(d.modes)) {
			modes = append(modes, string(mode))
		}
		err := driverutil.FieldErrorf(errs.SettingName(ctx, "Feed"), "%s has no %s feed; it has %s", d.name, c.Feed, strings.Join(modes, ", "))
		unsupported = append(unsupported, err)
	}

	format := "%s does not support this option; it supports %s" + strings.Repeat(", %s", len(d.options))
	args := []any{d.name, errs.Field(errs.SettingName(ctx, "DocIDs"))}
	for _, option := range d.options {
		args = append(args, errs.Field(errs.SettingName(ctx, option)))
	}
	inUse := optionsInUse(c)
	for _, option := range slices.Sorted(maps.Keys(inUse)) {
		if inUse[option] && !slices.Contains(d.options, option) {
			unsupported = append(unsupported, driverutil.FieldErrorf(errs.SettingName(ctx, option), format, args...))
		}
	}
	return errors.Join(unsupported...)
}

// detectServer asks the root page what the server is. A server that wants a login first
// still names itself in a header.
func detectServer(ctx context.Context, c *client) (Server, error) {
	var root struct {
		CouchDB string
		Vendor  struct{ Name string }
	}
	err := c.readJSON(ctx, getRequest("/"), &root)
	if hasStatus(err, http.StatusUnauthorized) && c.sendsPassword { // A second try would count towards a lockout.
		return "", err
	}
	name := root.Vendor.Name
	if reply, ok := errors.AsType[*statusError](err); ok && couchflow.ClassOf(err) == couchflow.ClassFatal {
		name = reply.server
	}
	name = strings.ReplaceAll(name, " ", "")
	switch {
	case strings.Contains(name, "SyncGateway") && strings.Contains(c.address, ".apps.cloud.couchbase.com"):
		return AppServices, nil
	case strings.Contains(name, "SyncGateway"):
		return SyncGateway, nil
	case strings.Contains(name, "EdgeServer"):
		return EdgeServer, nil
	case strings.HasPrefix(name, "CouchDB") || root.CouchDB != "":
		return CouchDB, nil
	case err == nil:
		err = c.wrap(getRequest("/"), notFromServer(errors.New("the reply is not that of a known server")))
	}
	_, isAboutLogin := errors.AsType[*httpauth.Error](err)
	if couchflow.ClassOf(err) == couchflow.ClassFatal && !isAboutLogin && !hasStatus(err, http.StatusUnauthorized) {
		err = fmt.Errorf("%w; if the URL is right and only its root page is hidden, set %s", err, errs.SettingName(ctx, "Server"))
	}
	return "", err
}
