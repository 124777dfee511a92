package couchtest

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"
)

// A requirement says what must exist for a route to be served.
type requirement int

const (
	anyone requirement = iota
	inServer
	asAdmin
	inDatabase
	inKeyspace
)

func (s *Server) routes(admin bool) http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, needs requirement, serve func(*call) error) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			c := s.newCall(w, r)
			c.admin = admin
			err := c.resolve(needs)
			if err == nil {
				err = serve(c)
			}
			if err != nil {
				c.replyError(err)
			}
		})
	}
	route("GET /{$}", anyone, serveRoot)
	for _, database := range []string{"/{db}", "/{db}/{$}"} {
		route("PUT "+database, inServer, serveCreate)
		route("GET "+database, inDatabase, serveInfo)
		route("DELETE "+database, inDatabase, serveDrop)
	}
	route("GET /{db}/_changes", inKeyspace, serveChanges)
	route("POST /{db}/_changes", inKeyspace, serveChanges)
	route("POST /{db}/_bulk_docs", inKeyspace, serveBulkDocs)
	for _, document := range []string{"/{db}/{id}", "/{db}/_design/{design}"} {
		route("GET "+document, inKeyspace, serveGet)
		route("PUT "+document, inKeyspace, servePut)
		route("DELETE "+document, inKeyspace, serveDelete)
	}
	route("GET /{db}/{id}/{name...}", inKeyspace, serveAttachment)
	if !s.is(EdgeServer) {
		route("GET /{db}/_local/{id}", inKeyspace, serveGetLocal)
		route("PUT /{db}/_local/{id}", inKeyspace, servePutLocal)
		route("POST /{db}/_bulk_get", inKeyspace, serveBulkGet)
	}
	if admin || !s.is(SyncGateway) {
		route("GET /_all_dbs", asAdmin, serveAllDBs)
	}
	switch {
	case s.is(CouchDB):
		route("POST /_session", anyone, serveLogin)
		route("GET /_session", anyone, serveAccount)
		route("GET /_dbs_info", asAdmin, serveDBsInfo)
		route("POST /_dbs_info", asAdmin, serveDBsInfo)
		route("GET /_db_updates", asAdmin, serveDBUpdates)
		route("POST /{db}/_revs_diff", inKeyspace, serveRevsDiff)
		route("GET /{db}/_all_docs", inKeyspace, serveAllDocs)
		route("GET /{db}/_shards", inKeyspace, serveShards)
		route("POST /{db}/_purge", inKeyspace, servePurge)
		return plusIsSpace(mux)
	case admin:
		route("GET /{db}/_config", inDatabase, serveConfig)
		route("PUT /{db}/_user/{name}", inDatabase, servePutUser)
		route("POST /{db}/_all_docs", inKeyspace, serveDocsByKey)
		route("POST /{db}/_purge", inKeyspace, servePurge)
	case s.is(SyncGateway):
		route("GET /_all_dbs", anyone, serveUnknown)
		route("GET /{db}/_config", anyone, serveUnknown)
		route("POST /{db}/_session", anyone, serveLogin)
		route("GET /{db}/_session", inDatabase, serveSession)
	}
	return mux
}

// plusIsSpace reads a + in a path as CouchDB does.
func plusIsSpace(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if escaped := r.URL.EscapedPath(); strings.Contains(escaped, "+") {
			if u, err := r.URL.Parse(strings.ReplaceAll(escaped, "+", "%20")); err == nil {
				r.URL.Path = u.Path
				r.URL.RawPath = u.RawPath
			}
		}
		next.ServeHTTP(w, r)
	})
}

// resolve authenticates the caller, and finds the database and keyspace that the path names.
func (c *call) resolve(needs requirement) error {
	name, collection := splitKeyspace(c.PathValue("db"))
	c.database = c.server.find(name)
	if needs == anyone {
		return nil
	}
	gateway := c.server.is(SyncGateway)
	switch err := c.authenticate(); {
	case err != nil || needs == inServer:
		return err
	case needs == asAdmin && c.server.has(NotAdmin):
		return &apiError{http.StatusUnauthorized, "unauthorized", "You are not a server admin."}
	case needs == asAdmin:
		return nil
	case c.database == nil && gateway && !c.admin:
		return unauthorized()
	case c.database == nil:
		return errNoDatabase
	case c.database.isBroken.Load():
		return errBroken
	case c.database.isForbidden.Load():
		return &apiError{http.StatusForbidden, "forbidden", "You are not allowed to access this db."}
	case needs == inDatabase && gateway && collection != "":
		return badRequest("Invalid database name")
	}
	c.db = c.database.keyspace(collection, false)
	if c.db == nil && (needs == inKeyspace || collection != "") {
		return notFound("keyspace " + c.PathValue("db") + " not found")
	}
	if c.db != nil && c.isRead() {
		c.db = cmp.Or(c.db.stale.Load(), c.db)
	}
	return nil
}

func (c *call) isRead() bool {
	return c.Method == http.MethodGet || strings.HasSuffix(c.Pattern, "/_changes") || strings.HasSuffix(c.Pattern, "/_bulk_get")
}

func serveRoot(c *call) error {
	return c.reply(http.StatusOK, object{"couchdb": "Welcome", "vendor": object{"name": c.server.product()}, "version": "couchtest"})
}

func serveUnknown(*call) error { return notFound("unknown URL") }

func serveCreate(c *call) error {
	var config struct {
		Scopes map[string]struct{ Collections map[string]struct{} }
	}
	_ = c.decode(&config) // Only a request to Sync Gateway has a body.
	shards, _ := strconv.Atoi(c.URL.Query().Get("q"))
	d, created := c.server.create(c.PathValue("db"), max(cmp.Or(shards, c.server.cfg.Shards), 1))
	if !created {
		return &apiError{http.StatusPreconditionFailed, "file_exists", "The database already exists."}
	}
	for scope, content := range config.Scopes {
		for collection := range content.Collections {
			d.keyspace(scope+"."+collection, true)
		}
	}
	if len(config.Scopes) == 0 {
		d.keyspace("", true)
	}
	return c.reply(http.StatusCreated, object{"ok": true})
}

func serveDrop(c *call) error {
	c.server.Drop(c.database.name)
	return c.reply(http.StatusOK, object{"ok": true})
}

func serveInfo(c *call) error { return c.reply(http.StatusOK, c.database.info(c.db)) }

// info describes the database, or the given keyspace of it unless that is nil.
func (d *database) info(keyspace *DB) object {
	d.mu.Lock()
	updates := d.seq
	d.mu.Unlock()
	info := object{"db_name": d.name, "update_seq": updates}
	switch d.server.cfg.Kind {
	case CouchDB:
		db := d.keyspace("", true)
		db = cmp.Or(keyspace, db.stale.Load(), db)
		db.mu.Lock()
		info["update_seq"] = db.ends().String()
		info["purge_seq"] = strconv.Itoa(db.purges) + "-g1AAAA"
		db.mu.Unlock()
		nodes := d.server.cfg.Nodes
		info["cluster"] = object{"q": d.shardCount, "n": nodes, "w": nodes/2 + 1, "r": nodes/2 + 1}
		info["instance_start_time"] = strconv.FormatInt(d.instance, 10)
	case SyncGateway:
		info["instance_start_time"] = d.instance * 1e6
		info["state"] = "Online"
	case EdgeServer:
		info["db_uuid"] = strconv.FormatInt(d.instance, 16)
		if keyspace == nil || keyspace.collection == "" {
			info["collections"] = d.edgeCollections()
			delete(info, "update_seq")
		}
	}
	return info
}

// edgeCollections describes the collections as Edge Server does, which leaves out the default scope.
func (d *database) edgeCollections() object {
	d.mu.Lock()
	defer d.mu.Unlock()
	collections := object{}
	for name := range d.keyspaces {
		collections[strings.TrimPrefix(cmp.Or(name, "_default"), "_default.")] = object{"update_seq": d.seq}
	}
	return collections
}
