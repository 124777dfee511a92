package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/source/couch"
)

// The variables that hold the source's login, if its URL does not.
const (
	sourceUserVariable     = "COUCHDB_USER"
	sourcePasswordVariable = "COUCHDB_PASSWORD"
)

const (
	sourceExample  = "http://admin@localhost:5984/orders"
	connectTimeout = 30 * time.Second
)

// A sourceAddress is the value of --source, with its login apart.
type sourceAddress struct {
	url                string
	username, password string
	originFlags
}

// originFlags select many databases or collections at the address of --source.
type originFlags struct{ databases, collections []string }

func (f *originFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringSliceVar(&f.databases, "databases", nil, "read the server's databases with these `NAMES` or globs, separated by commas")
	cmd.Flags().StringSliceVar(&f.collections, "collections", nil, "read the collections with these `NAMES` or globs, as scope.collection")
}

func (f *originFlags) selectsMany() bool { return len(f.databases) > 0 || len(f.collections) > 0 }

// A checkedSource is a *couch.Source or a *couch.MultiSource.
type checkedSource interface {
	couchflow.Source
	couchflow.Checker
}

func (a *sourceAddress) newSource() (checkedSource, error) {
	cfg := couch.Config{URL: a.url, Username: a.username, Password: a.password}
	if a.selectsMany() {
		return couch.NewMulti(couch.MultiConfig{Config: cfg, Databases: a.databases, Collections: a.collections})
	}
	return couch.New(cfg)
}

// openSource returns the database at the address that a user has typed, once it has answered.
func (a *app) openSource(ctx context.Context, text string, origins originFlags) (couchflow.Source, error) {
	address, err := parseSource(text, origins)
	if err != nil {
		return nil, usageErrorf("--source: %w", err)
	}
	return a.connectSource(ctx, &address)
}

var (
	// fauxtonPage matches the end of a page's address in Fauxton or in Cloudant's dashboard.
	fauxtonPage = regexp.MustCompile(`/(?:_utils/?(?:index\.html)?|dashboard\.html)(?:#(?:/?database/([^/?@]+))?[^@]*)?$`)
	// databaseEndpoint matches what people copy along with a database's address.
	databaseEndpoint = regexp.MustCompile(`/(_changes|_all_docs|_all_dbs)?/*$`)
)

// parseSource also takes a database's page in Fauxton, and an address on this machine that has
// no scheme. Its errors never quote the text, which can hold a password.
func parseSource(text string, origins originFlags) (sourceAddress, error) {
	text = fauxtonPage.ReplaceAllString(strings.TrimSpace(text), "/$1")
	hasScheme := strings.Contains(text, "://")
	if !hasScheme {
		text = "http://" + text
	}
	u, err := httpx.ParseURL(text)
	if err != nil {
		return sourceAddress{}, fmt.Errorf("%w; write it like %s", err, sourceExample)
	}
	query, queryErr := url.ParseQuery(u.RawQuery)
	password, _ := u.User.Password()
	address := sourceAddress{
		username:    cmp.Or(u.User.Username(), query.Get("username"), query.Get("user")),
		password:    cmp.Or(password, query.Get("password")),
		originFlags: origins,
	}
	for _, name := range []string{"username", "user", "password"} {
		query.Del(name)
	}
	path := databaseEndpoint.ReplaceAllString(u.EscapedPath(), "")
	switch {
	case strings.Contains(path, "@"):
		return sourceAddress{}, errors.New("the URL has an @ in its path; in a password, write / as %2F, or set " + sourcePasswordVariable)
	case len(query) > 0 || queryErr != nil:
		return sourceAddress{}, errors.New("the URL cannot have a query; in a password, write ? as %3F, or set " + sourcePasswordVariable)
	case !hasScheme && u.Hostname() != "localhost" && !net.ParseIP(u.Hostname()).IsLoopback():
		// A guess of http:// could send the password over a network as plain text.
		return sourceAddress{}, errors.New("the URL must start with http:// or https://, like " + sourceExample)
	case len(origins.databases) > 0 && path != "":
		path += "/" // In a config, this marks the path as that of a proxy.
	case len(origins.databases) == 0 && path == "":
		return sourceAddress{}, errors.New("the URL names no database; end it with the database's name, like " + sourceExample + ", or add --databases")
	}
	address.url = u.Scheme + "://" + u.Host + path
	return address, nil
}

// connectSource completes the address's login from the environment, or else by asking on a
// terminal, and returns the source once it has answered.
func (a *app) connectSource(ctx context.Context, address *sourceAddress) (couchflow.Source, error) {
	address.password = cmp.Or(address.password, os.Getenv(sourcePasswordVariable))
	if address.password != "" {
		address.username = cmp.Or(address.username, os.Getenv(sourceUserVariable))
	}
	if address.username == "" {
		source, err := checkSource(ctx, sourceAddress{url: address.url, originFlags: address.originFlags})
		if !isLoginRefused(err) {
			address.password = ""
			return source, err
		}
		if !a.terminal.Interactive() {
			return nil, fmt.Errorf("%w\nPut a user in the URL, like %s, and the password in %s", err, sourceExample, sourcePasswordVariable)
		}
		if address.username, err = a.terminal.Ask(ctx, "User at "+address.url, "admin"); err != nil {
			return nil, err
		}
	}
	if address.password == "" {
		if !a.terminal.Interactive() {
			return nil, fmt.Errorf("the source's user %q has no password; set %s", address.username, sourcePasswordVariable)
		}
		var err error
		if address.password, err = a.terminal.AskPassword(ctx, fmt.Sprintf("Password of %q at the source", address.username)); err != nil {
			return nil, err
		}
	}
	source, err := checkSource(ctx, *address)
	if isLoginRefused(err) {
		return nil, fmt.Errorf("%w\nCheck the user, and the password in the URL or in %s", err, sourcePasswordVariable)
	}
	return source, err
}

func checkSource(ctx context.Context, address sourceAddress) (couchflow.Source, error) {
	source, err := address.newSource()
	if err != nil {
		return nil, usageErrorf("--source: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	ctx = errs.WithSettingKeys(ctx, map[string]string{"Databases": "--databases", "Collections": "--collections"})
	if err := source.Check(ctx); err != nil {
		return nil, fmt.Errorf("cannot read the source %s: %w", address.url, err)
	}
	return source, nil
}

// isLoginRefused reports whether the database's own server has refused a request for good,
// though the database may exist.
func isLoginRefused(err error) bool {
	isAboutAddress := errors.Is(err, couchflow.ErrSourceMissing) || errors.Is(err, couchflow.ErrNotSource) || errors.As(err, new(usageError))
	return err != nil && couchflow.ClassOf(err) == couchflow.ClassFatal && !isAboutAddress
}
