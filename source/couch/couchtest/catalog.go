package couchtest

import (
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
)

// maxInfoKeys is the most databases that one request for _dbs_info may name.
const maxInfoKeys = 100

var errBroken = &apiError{http.StatusInternalServerError, "internal_server_error", "No DB shards could be opened."}

// Forbid refuses each request for the database until allow is called, as CouchDB does for an
// account that is not a member. The database is still listed.
func (db *DB) Forbid() (allow func()) {
	db.isForbidden.Store(true)
	return func() { db.isForbidden.Store(false) }
}

// Break answers each request for the database with 500 until repair is called, as CouchDB does
// when it cannot open a shard. A POST to _dbs_info then says "not_found" of it, and a GET is cut short there.
func (db *DB) Break() (repair func()) {
	db.isBroken.Store(true)
	return func() { db.isBroken.Store(false) }
}

// namesIn returns the names of the databases that a query's start_key, end_key and limit select.
func (c *call) namesIn() ([]string, error) {
	query := c.URL.Query()
	bounds := map[string]string{"start_key": "", "end_key": "\U0010FFFF"}
	for name, bound := range bounds {
		if query.Has(name) && json.Unmarshal([]byte(query.Get(name)), &bound) != nil {
			return nil, badRequest("invalid UTF-8 JSON")
		}
		bounds[name] = bound
	}
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	names := c.server.names
	if c.server.is(CouchDB) {
		first, _ := slices.BinarySearch(names, bounds["start_key"])
		end, _ := slices.BinarySearch(names, bounds["end_key"]+"\x00")
		names = names[first:max(first, end)]
		if limit, err := strconv.Atoi(query.Get("limit")); err == nil && limit >= 0 {
			names = names[:min(limit, len(names))]
		}
	}
	return append([]string{}, names...), nil
}

func serveAllDBs(c *call) error {
	names, err := c.namesIn()
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, names)
}

// serveDBsInfo describes the databases that a POST names, or those in the range of a GET.
func serveDBsInfo(c *call) (err error) {
	var body struct{ Keys []string }
	if c.Method == http.MethodGet {
		body.Keys, err = c.namesIn()
	} else {
		err = c.decode(&body)
		if len(body.Keys) > maxInfoKeys {
			err = badRequest("too_many_keys")
		}
	}
	if err != nil {
		return err
	}
	reply := []byte("[")
	for i, name := range body.Keys {
		entry := object{"key": name, "error": "not_found"}
		if d := c.server.find(name); d != nil {
			switch {
			case !d.isBroken.Load():
				entry = object{"key": name, "info": d.info(nil)}
			case c.Method == http.MethodGet:
				_, _ = c.w.Write(reply)
				return nil
			}
		}
		if i > 0 {
			reply = append(reply, ',')
		}
		reply = append(reply, encode(entry)...)
	}
	return c.reply(http.StatusOK, json.RawMessage(append(reply, ']')))
}

// serveConfig gives the part of a Sync Gateway database's configuration that names its collections.
func serveConfig(c *call) error {
	c.database.mu.Lock()
	defer c.database.mu.Unlock()
	scopes := map[string]map[string]object{}
	for name := range c.database.keyspaces {
		scope, collection := splitCollection(name)
		if scopes[scope] == nil {
			scopes[scope] = map[string]object{"collections": {}}
		}
		scopes[scope]["collections"][collection] = object{}
	}
	return c.reply(http.StatusOK, object{"name": c.database.name, "scopes": scopes})
}
