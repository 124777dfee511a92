package couch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

const (
	// namesPerRequest is the size of a page of _all_dbs.
	namesPerRequest = 1000
	// originsPerBatch is the most keys that _dbs_info takes by default.
	originsPerBatch = 100
)

// A catalog asks the server which of the selected origins exist.
type catalog struct {
	server    *database
	selection *selection
}

// batches lists the selected origins, those of plain names first. A page of names without a match
// gives an empty batch, and an error ends the list.
func (c *catalog) batches(ctx context.Context) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		for databases, err := range c.databases(ctx) {
			var origins []string
			if err == nil {
				origins, err = c.originsIn(ctx, databases)
			}
			if len(origins) == 0 && !yield(nil, err) || err != nil {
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
		if len(selected.plain) > 0 && !yield(selected.plain, nil) {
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
	if err := c.server.client.readList(ctx, r, &names); err != nil {
		return nil, c.explainListing(ctx, err, "Databases")
	}
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool { return name <= after || !strings.HasPrefix(name, prefix) }), nil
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
	message := fmt.Sprintf("%s; a pattern in %s needs %s, and a list of plain names does not",
		strings.TrimSuffix(err.Error(), "."), errs.SettingName(ctx, field), c.server.dialect().listingNeeds)
	if errors.Is(err, couchflow.ErrNotSource) { // It may be a proxy that has lost its backend.
		return errs.WithMessage(err, message)
	}
	return couchflow.Fatal(errors.New(message))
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
	db := c.server.sibling(couchflow.Keyspace{Database: database})
	names, err := db.dialect().listCollections(db, ctx)
	if errors.Is(explainAbsence(ctx, db, err), couchflow.ErrOriginDeleted) {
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
