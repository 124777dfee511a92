package couch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// MultiConfig says which databases or collections of one server to read. It needs
// Databases, Collections or both.
//
// In a pattern, * matches any text, even with a slash, ? matches one character, and [0-9a-f]
// matches one of a set.
type MultiConfig struct {
	// Config applies to each origin. Its URL is the address of the server, or without Databases
	// that of the database. Since, Origin, Scope and Collection cannot be set, and Feed has no effect.
	//
	// PollInterval is the least time between two looks at an origin where the server does not
	// announce its writes. The default is 2 seconds.
	Config
	// Databases has names, and patterns such as "userdb-*". A pattern needs a server admin on
	// CouchDB, and the admin port on Sync Gateway. It leaves out system databases such as _users.
	Databases []string
	// Collections has names such as "sales.orders", and patterns such as "sales.*" or "*". A pattern
	// needs the admin port on Sync Gateway. CouchDB has no collections.
	Collections []string
}

// A MultiSource reads many databases or collections of one server, over one set of connections. It finds
// those that match as they appear. The origin of a change is the name of its keyspace, such as
// "userdb-616e6e" or "shop.sales.orders". It is safe for concurrent use.
type MultiSource struct {
	// server holds the client and the dialect that all origins share. Its keyspace has only a database, or is zero.
	server    *database
	filter    *filter
	selection *selection
	marks     *markKeeper
}

var _ interface {
	couchflow.Source
	couchflow.MultiSource
	couchflow.Identifier
	couchflow.Checker
} = (*MultiSource)(nil)

// NewMulti returns a source for the keyspaces that cfg selects. Like [New], it does no I/O, and
// reports all the invalid fields of cfg together.
func NewMulti(cfg MultiConfig) (*MultiSource, error) {
	var v driverutil.Validator
	address, err := cfg.splitURL()
	v.Join(err)
	cfg.resolve(&v)
	m := &MultiSource{filter: newFilter(&cfg.Config, &v), selection: newSelection(&cfg, &v)}
	m.server = newDatabase(address, &cfg.Config, &v)
	m.server.client.shareAmongOrigins(m.server)
	m.marks = newMarkKeeper(m.server.cfg, m.filter)
	if d := m.server.dialect(); d != nil {
		v.Join(m.checkServer(context.Background(), d))
	}
	if err := v.Err("couch"); err != nil {
		return nil, err
	}
	return m, nil
}

// splitURL is [Config.splitURL], except that with Databases the whole path belongs to the server.
func (c *MultiConfig) splitURL() (address string, err error) {
	if len(c.Databases) == 0 && len(c.Collections) > 0 {
		return c.Config.splitURL()
	}
	root, prefix, err := c.splitCredentials()
	return root + prefix, err
}

func (c *MultiConfig) resolve(v *driverutil.Validator) {
	databases, collections := errs.Field("Databases"), errs.Field("Collections")
	v.Refuse(len(c.Databases) == 0 && len(c.Collections) == 0, "Databases", "needs a name or a pattern, unless %s has one", collections)
	v.Refuse(len(c.Databases) > 0 && c.Database != "", "Database", "cannot be combined with %s", databases)
	v.Refuse(c.Scope != "" || c.Collection != "", "Collection", "cannot be set for many origins; name the collection in %s", collections)
	v.Refuse(c.Origin != "", "Origin", "cannot be set for many origins, since each has the name of its database or collection")
	v.Refuse(c.skipsHistory(), "Since", "cannot be set for many origins, since each has sequences of its own and is read from its beginning")
	c.PollInterval = cmp.Or(c.PollInterval, 2*time.Second)
	c.Config.resolve(v)
	c.Feed = FeedNormal // A request that waits for changes would keep a reader from the other origins.
}

// checkServer returns a [*couchflow.FieldError] if the server cannot serve the selection.
func (m *MultiSource) checkServer(ctx context.Context, d *dialect) error {
	databases := errs.SettingName(ctx, "Databases")
	switch {
	case d.listCollections == nil && !m.selection.collections.isEmpty():
		return driverutil.FieldErrorf(errs.SettingName(ctx, "Collections"), "%s has no collections; use %s", d.name, errs.Field(databases))
	case d.hasDatabaseSessions && m.server.client.session != nil && m.server.keyspace.Database == "":
		return driverutil.FieldErrorf(errs.SettingName(ctx, "Session"),
			"a session of %s is for one database; with %s, use a password or a token", d.name, errs.Field(databases))
	}
	return nil
}

// connect returns the server's dialect, if that server can serve the selection.
func (m *MultiSource) connect(ctx context.Context) (*dialect, error) {
	d, err := m.server.connect(ctx)
	if errors.Is(err, couchflow.ErrNotSource) && m.server.keyspace.Database == "" {
		err = fmt.Errorf("%w; with %s, the URL must not name a database", err, errs.SettingName(ctx, "Databases"))
	}
	if err != nil {
		return nil, err
	}
	if err := m.checkServer(ctx, d); err != nil {
		return nil, couchflow.Fatal(fmt.Errorf("couch: %w", err))
	}
	return d, nil
}

// SourceOf implements [couchflow.MultiSource]. The source is a [*Source].
func (m *MultiSource) SourceOf(origin string) (couchflow.Source, error) {
	if !m.selection.has(origin) {
		return nil, couchflow.Fatal(fmt.Errorf("couch: the source does not select %q", origin))
	}
	return m.sourceOf(origin), nil
}

func (m *MultiSource) sourceOf(origin string) *Source {
	s := newSource(m.server.sibling(keyspaceOf(origin)), m.filter)
	s.marks = m.marks
	return s
}

// Prototype implements [couchflow.MultiSource].
func (m *MultiSource) Prototype() couchflow.Source { return newSource(m.server, m.filter) }

// Identify asks the server what it is. The identity does not depend on the names, the patterns or
// the filter, since each origin has an identity of its own.
func (m *MultiSource) Identify(ctx context.Context) (couchflow.Identity, error) {
	d, err := m.connect(ctx)
	if err != nil {
		return couchflow.Identity{}, err
	}
	return couchflow.Identity{Feed: "*", Server: string(d.server), Database: cmp.Or(m.server.keyspace.Database, "*")}, nil
}

// Open starts a feed that names the origins to read, and has no changes of its own.
func (m *MultiSource) Open(ctx context.Context, _ couchflow.OpenRequest) (couchflow.Feed, error) {
	release := m.server.client.keepConnections()
	defer release()
	if _, err := m.connect(ctx); err != nil {
		return nil, err
	}
	return openDiscovery(ctx, m)
}

// checkedOrigins is how many origins [MultiSource.Check] reads.
const checkedOrigins = 3

// Check tests that the origins can be found and that each plain name can be read, and then
// checks the first few as [Source.Check] does. A pattern that matches nothing yet is no error.
func (m *MultiSource) Check(ctx context.Context) error {
	return errs.WithRemedies(m.check(ctx), remedy)
}

func (m *MultiSource) check(ctx context.Context) error {
	release := m.server.client.keepConnections()
	defer release()
	if _, err := m.connect(ctx); err != nil {
		return err
	}
	catalog := &catalog{server: m.server, selection: m.selection}
	describer := newDescriber(m)
	var origins, suspects []string
	for batch, err := range catalog.batches(ctx) {
		if err != nil {
			return err
		}
		descriptions, err := describer.describe(ctx, batch)
		if err != nil {
			return err
		}
		for _, d := range descriptions {
			if d.err == nil {
				origins = append(origins, d.origin)
			} else if m.selection.names(d.origin) {
				suspects = append(suspects, d.origin)
			}
		}
		if len(batch) > 0 && !m.selection.names(batch[len(batch)-1]) { // The plain names come first.
			break
		}
	}
	var failures []error
	for _, group := range [][]string{suspects, origins} {
		for _, origin := range group[:min(len(group), checkedOrigins)] {
			failures = append(failures, m.sourceOf(origin).check(ctx))
		}
	}
	return errors.Join(failures...)
}
