package couch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

const (
	// namesPerRequest is the size of a page of _all_dbs.
	namesPerRequest = 1000
	// originsPerBatch is the most keys that _dbs_info takes by default.
	originsPerBatch = 100
	// failureRest is how long a database that could not be described is not asked about.
	failureRest = time.Minute
)

// A catalog asks the server which of the selected origins exist, and where they end. It is safe for concurrent use.
type catalog struct {
	server    *database
	selection *selection
	// lacksBulkInfo is set once the server has refused _dbs_info to this account.
	lacksBulkInfo atomic.Bool

	mu sync.Mutex
	// resting has the databases that could not be described. One that hangs would hold up every sweep.
	resting map[string]rest
}

type rest struct {
	cause error
	until time.Time
}

// A description is what the server says about one origin.
type description struct {
	origin string
	state  databaseState // zero after an error, and on servers that give no marks
	err    error
}

func newCatalog(m *MultiSource) *catalog {
	return &catalog{server: m.server, selection: m.selection, resting: map[string]rest{}}
}

// batches lists the selected origins, those of plain names first. No batch is empty, and an error ends the list.
func (c *catalog) batches(ctx context.Context) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		for databases, err := range c.databases(ctx) {
			var origins []string
			if err == nil {
				origins, err = c.originsIn(ctx, databases)
			}
			if err != nil {
				yield(nil, err)
				return
			}
			for batch := range slices.Chunk(origins, originsPerBatch) {
				if !yield(batch, nil) {
					return
				}
			}
		}
	}
}

// databases lists the plain names, and then the matches of the patterns in pages.
func (c *catalog) databases(ctx context.Context) iter.Seq2[[]string, error] {
	selected := c.selection.databases
	return func(yield func([]string, error) bool) {
		if !yield(selected.plain, nil) {
			return
		}
		for _, prefix := range selected.prefixes() {
			for after := ""; ; {
				names, err := c.namesAfter(ctx, prefix, after)
				if err == nil && len(names) == 0 { // A short page is no end: the server leaves out rows after it has counted them.
					break
				}
				if err == nil {
					after = names[len(names)-1]
				}
				names = slices.DeleteFunc(names, func(name string) bool { return selected.names(name) || !selected.has(name) })
				if !yield(names, err) || err != nil {
					return
				}
			}
		}
	}
}

// namesAfter returns the next names of databases that have a prefix. Only CouchDB heeds the query.
func (c *catalog) namesAfter(ctx context.Context, prefix, after string) ([]string, error) {
	r := getRequest("/_all_dbs")
	r.noCache = true
	r.query.Set("start_key", quoteJSON(max(prefix, after)))
	r.query.Set("end_key", quoteJSON(prefix+"\ufff0"))
	r.query.Set("limit", strconv.Itoa(namesPerRequest))
	var names []string
	if err := c.readList(ctx, r, &names); err != nil {
		return nil, c.explainListing(ctx, err, "Databases")
	}
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool { return name <= after || !strings.HasPrefix(name, prefix) }), nil
}

// readList is [client.readJSON] for a reply that is an array. One that is cut short is a transient failure.
func (c *catalog) readList(ctx context.Context, r request, out any) error {
	client := c.server.client
	reply, err := client.read(ctx, r, maxReplyBytes)
	switch {
	case err != nil:
		return err
	case len(reply) > 0 && !strings.HasPrefix(strings.TrimSpace(string(reply)), "["):
		return client.wrap(r, notFromServer(errors.New("the reply is not a list")))
	}
	if err := json.Unmarshal(reply, out); err != nil {
		return client.wrap(r, fmt.Errorf("the list is incomplete: %w", err))
	}
	return nil
}

func quoteJSON(text string) string {
	quoted, _ := json.Marshal(text) // A string always encodes.
	return string(quoted)
}

// explainListing adds the remedy to the refusal of a listing that a pattern in the given field needs.
func (c *catalog) explainListing(ctx context.Context, err error, field string) error {
	if !isRefusal(err) || isBadLogin(err) {
		return err
	}
	message := fmt.Sprintf("%v; a pattern in %s needs %s, and a list of plain names does not",
		err, errs.SettingName(ctx, field), c.server.dialect().listingNeeds)
	if errors.Is(err, couchflow.ErrNotSource) { // It may be a proxy that has lost its backend.
		return errs.WithMessage(err, message)
	}
	return couchflow.Fatal(errors.New(message))
}

// isRefusal reports whether a request was answered with a status that a repeat would get too.
func isRefusal(err error) bool {
	reply, ok := errors.AsType[*statusError](err)
	return ok && reply.status/100 == 4 && couchflow.ClassOf(err) == couchflow.ClassFatal
}

// originsIn returns the selected keyspaces of the given databases.
func (c *catalog) originsIn(ctx context.Context, databases []string) ([]string, error) {
	selected := c.selection.collections
	if selected.isEmpty() {
		return databases, nil
	}
	var origins []string
	for _, database := range databases {
		collections := slices.Clone(selected.plain)
		if len(selected.patterns) > 0 {
			existing, err := c.collectionsOf(ctx, database)
			if err != nil {
				return nil, c.explainListing(ctx, err, "Collections")
			}
			collections = append(collections, slices.DeleteFunc(existing, func(name string) bool { return selected.names(name) || !selected.has(name) })...)
		}
		for _, collection := range collections {
			origins = append(origins, originOf(database, collection))
		}
	}
	return origins, nil
}

// collectionsOf returns the collections of a database, sorted, in the form "scope.collection".
func (c *catalog) collectionsOf(ctx context.Context, database string) ([]string, error) {
	names, err := c.server.dialect().listCollections(c.server.sibling(couchflow.Keyspace{Database: database}), ctx)
	if errors.Is(err, couchflow.ErrOriginDeleted) {
		return nil, nil
	}
	slices.Sort(names)
	return names, err
}

// gatewayCollections reads the database's configuration, which only the admin port shows.
func (db *database) gatewayCollections(ctx context.Context) (names []string, err error) {
	var config struct {
		Scopes map[string]struct{ Collections map[string]json.RawMessage }
	}
	if err := db.client.readJSON(ctx, getRequest(db.path("_config")), &config); err != nil {
		return nil, err
	}
	if len(config.Scopes) == 0 {
		return []string{defaultCollection}, nil
	}
	for scope, content := range config.Scopes {
		for collection := range content.Collections {
			names = append(names, scope+"."+collection)
		}
	}
	return names, nil
}

func (db *database) edgeCollections(ctx context.Context) (names []string, err error) {
	var info databaseInfo
	err = db.client.readJSON(ctx, getRequest(db.dialect().infoPath(db.keyspace)), &info)
	for name := range info.Collections {
		if !strings.Contains(name, ".") {
			name = defaultName + "." + name
		}
		names = append(names, name)
	}
	return names, err
}

// describe returns a description of each origin, in their order. It fails only if the whole server does.
func (c *catalog) describe(ctx context.Context, origins []string) ([]description, error) {
	descriptions := make([]description, len(origins))
	unknown := map[string]*description{}
	for i, origin := range origins {
		descriptions[i] = description{origin: origin, err: c.causeOfRest(origin)}
		if descriptions[i].err == nil && c.server.dialect().describesDatabases {
			unknown[origin] = &descriptions[i]
		}
	}
	if err := c.describeInBulk(ctx, unknown); err != nil {
		return nil, err
	}
	for _, origin := range slices.Sorted(maps.Keys(unknown)) {
		if err := c.describeSingly(ctx, unknown[origin]); err != nil {
			return nil, err
		}
	}
	return descriptions, nil
}

// describeInBulk fills in the descriptions that _dbs_info gives, and deletes them from unknown. The
// server ends its reply at a database that it cannot open.
func (c *catalog) describeInBulk(ctx context.Context, unknown map[string]*description) error {
	if len(unknown) == 0 || c.lacksBulkInfo.Load() {
		return nil
	}
	var entries []struct {
		Key  string
		Info databaseInfo
	}
	r := postRequest("/_dbs_info", map[string][]string{"keys": slices.Sorted(maps.Keys(unknown))})
	r.idleTimeout = c.server.cfg.Heartbeat
	err := c.readList(ctx, r, &entries)
	if isBadLogin(err) {
		return err
	}
	if isRefusal(err) && serverError(err) != nil {
		c.lacksBulkInfo.Store(true)
	}
	for _, entry := range entries {
		state, err := couchDBState(entry.Info, couchflow.Keyspace{})
		if d := unknown[entry.Key]; d != nil && err == nil {
			d.state = state
			delete(unknown, entry.Key)
		}
	}
	return nil
}

// describeSingly fills in one description. Its error is about the whole server.
func (c *catalog) describeSingly(ctx context.Context, d *description) error {
	stateCtx, cancel := context.WithTimeout(ctx, c.server.cfg.Heartbeat)
	defer cancel()
	d.state, d.err = c.server.sibling(keyspaceOf(d.origin)).state(stateCtx)
	switch {
	case d.err == nil, errors.Is(d.err, couchflow.ErrOriginDeleted):
		return nil
	case isBadLogin(d.err):
		return d.err
	case isRefusal(d.err) && serverError(d.err) != nil: // A refusal is quick, and ends as soon as the account is a member.
		return nil
	}
	if err := c.checkServerAnswers(ctx); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resting[d.origin] = rest{cause: d.err, until: time.Now().Add(failureRest)}
	return nil
}

// checkServerAnswers tells the failure of the server from that of one database.
func (c *catalog) checkServerAnswers(ctx context.Context) error {
	r := getRequest("/_session")
	r.noCache = true
	return c.server.client.readJSON(ctx, r, &struct{}{})
}

// causeOfRest returns the error of a database that is not asked about at present, or nil.
func (c *catalog) causeOfRest(origin string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Now().After(c.resting[origin].until) {
		delete(c.resting, origin)
	}
	return c.resting[origin].cause
}

// isBadLogin reports whether the server has refused the credentials themselves, and not
// what the account has asked for.
func isBadLogin(err error) bool {
	if !hasStatus(err, http.StatusUnauthorized) {
		return false
	}
	reply := serverError(err)
	return !reply.isAboutDatabase() && !strings.Contains(reply.reason, "admin")
}
