package couch

import (
	"cmp"
	"errors"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/couchflow/couchflow/internal/httpx"
)

// Config says which database to read, and how. Only URL is required.
type Config struct {
	// URL is the database's address, such as "http://localhost:5984/orders", or
	// the server's if Database is set. It may hold a username and password.
	URL string
	// Database is the database's name, unescaped. The default is the last
	// segment of the URL's path.
	Database string
	// Origin is the name that changes carry. The default is the database's.
	Origin string

	// Username and Password are sent with basic authentication. They take
	// precedence over those in URL.
	Username string
	Password string
	// Client makes the requests, and never follows a redirect. It should have no
	// Timeout, since the source notices silence itself. By default the source
	// has connections of its own, which last only while a feed is open.
	Client *http.Client

	// Since is where a job without a checkpoint starts: a sequence, or "now".
	// The default is the beginning.
	Since string
	// IncludeDesignDocs also delivers the _design/ documents.
	IncludeDesignDocs bool

	// PageSize is the most rows to ask for at once. Within it, pages are sized
	// to the memory budget. The default is 5,000.
	PageSize int
	// Heartbeat is how often the server must show life on an idle feed. Three
	// times as long without a byte ends any request. The default is 10 seconds.
	Heartbeat time.Duration
}

// resolve checks c, fills in its defaults and returns the server's address,
// without credentials or a final slash.
func (c *Config) resolve() (server string, err error) {
	server, err = c.splitURL()
	mistakes := []error{err}
	if c.PageSize < 0 {
		mistakes = append(mistakes, errors.New("PageSize cannot be negative"))
	}
	if c.Heartbeat != 0 && c.Heartbeat < time.Millisecond {
		mistakes = append(mistakes, errors.New("Heartbeat must be at least a millisecond"))
	}
	if c.Password != "" && c.Username == "" {
		mistakes = append(mistakes, errors.New("there is a password but no username"))
	}
	c.Origin = cmp.Or(c.Origin, c.Database)
	c.PageSize = cmp.Or(c.PageSize, 5000)
	c.Heartbeat = cmp.Or(c.Heartbeat, 10*time.Second)
	return server, errors.Join(mistakes...)
}

// splitURL moves the credentials and the database out of c.URL.
func (c *Config) splitURL() (server string, err error) {
	u, err := httpx.ParseURL(c.URL)
	if err != nil {
		return "", err
	}
	if u.RawQuery != "" {
		return "", errors.New("the URL cannot have a query; in a password, write ? as %3F")
	}
	if strings.Contains(u.EscapedPath(), "@") {
		return "", errors.New("the URL has an @ in its path; in a password, write / as %2F")
	}
	password, _ := u.User.Password()
	c.Username, c.Password = cmp.Or(c.Username, u.User.Username()), cmp.Or(c.Password, password)

	prefix := strings.TrimRight(u.EscapedPath(), "/")
	parent, last := path.Split(prefix)
	if name, _ := url.PathUnescape(last); c.Database == "" || c.Database == name {
		c.Database, prefix = name, strings.TrimRight(parent, "/")
	}
	switch c.Database {
	case "":
		return "", errors.New("no database: end the URL with its name, or set Database")
	case "_changes", "_utils":
		return "", errors.New("the URL must end with the name of the database, not " + c.Database)
	}
	return u.Scheme + "://" + u.Host + prefix, nil
}
