// Package couchtest runs an in-memory imitation of CouchDB, Sync Gateway or Edge
// Server on a loopback port, for tests and demonstrations.
//
// It serves what a pipeline uses, and enough to fill a database: database
// information, the changes feed in each of the server's modes, documents with
// conflicts and attachments, bulk reads and writes, purges, sessions and _local
// documents. Selectors are limited to $eq, $ne, $and and $or, filter functions are
// written in Go, and an expiry is stored but never takes effect.
//
// It lists its databases in _all_dbs and _dbs_info. As in CouchDB, _db_updates works only
// while there is a database named _global_changes.
//
// It also imitates what makes real deployments lose data or halt a job: see [Config.Shards],
// [Server.Inject], [Server.ExpireLogins], [DB.Restore], [DB.Lag], [DB.Forbid] and [DB.Break].
//
// The tests of package couch run against both this imitation and the real CouchDB and Sync
// Gateway. Its Edge Server follows that product's documentation alone.
package couchtest

import (
	"cmp"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// A Kind is a server to imitate.
type Kind string

// The kinds. They have the same values as couch.Server.
const (
	CouchDB     Kind = "couchdb"
	SyncGateway Kind = "sync_gateway"
	EdgeServer  Kind = "edge_server"
)

// Config says what to imitate, for a [Server].
type Config struct {
	// Kind is CouchDB by default.
	Kind Kind
	// Username and Password belong to an account that sees everything. If they
	// are not set, anyone who does not log in sees everything.
	Username string
	Password string
	// Shards is the number of shards in each database of CouchDB, by default 1. With
	// more, the last_seq of a full, filtered page skips matches, as in the real server.
	Shards int
	// Nodes is the number of nodes that CouchDB has, by default 1. Each has a copy of
	// every shard.
	Nodes int
}

// A Server is a set of databases. It is safe for concurrent use.
type Server struct {
	cfg           Config
	public, admin *httptest.Server
	closing       chan struct{}
	close         func()
	faults        [faultCount]atomic.Bool

	events atomic.Pointer[eventLog] // nil while there is no _global_changes

	mu        sync.Mutex
	databases map[string]*database
	names     []string          // of the databases, sorted
	logins    map[string]string // the user of each cookie and token
	instance  int64
}

// NewServer starts a server with no databases. Like httptest.NewServer, it
// panics if it cannot listen, and also on an unknown Kind.
func NewServer(cfg Config) *Server {
	cfg.Kind = cmp.Or(cfg.Kind, CouchDB)
	cfg.Shards = max(cfg.Shards, 1)
	cfg.Nodes = max(cfg.Nodes, 1)
	s := &Server{
		cfg: cfg, closing: make(chan struct{}), instance: time.Now().Unix(),
		databases: map[string]*database{}, logins: map[string]string{},
	}
	if s.product() == "" {
		panic("couchtest: unknown Kind " + string(cfg.Kind))
	}
	s.public = httptest.NewServer(s.withFaults(s.routes(false)))
	s.admin = s.public
	if s.is(SyncGateway) {
		s.admin = httptest.NewServer(s.routes(true))
	}
	s.close = sync.OnceFunc(func() {
		close(s.closing)
		for _, listener := range []*httptest.Server{s.public, s.admin} {
			listener.CloseClientConnections()
			listener.Close()
		}
	})
	return s
}

func (s *Server) is(kind Kind) bool { return s.cfg.Kind == kind }

func (s *Server) product() string {
	return map[Kind]string{CouchDB: "CouchDB", SyncGateway: "Couchbase Sync Gateway", EdgeServer: "Couchbase Edge Server"}[s.cfg.Kind]
}

// URL returns the server's address, with the credentials of its Config.
func (s *Server) URL() string {
	u := url.URL{Scheme: "http", Host: s.public.Listener.Addr().String()}
	if s.cfg.Username != "" {
		u.User = url.UserPassword(s.cfg.Username, s.cfg.Password)
	}
	return u.String()
}

// AdminURL returns the address of Sync Gateway's admin API, which needs no
// login. For the other kinds it is URL.
func (s *Server) AdminURL() string {
	if s.is(SyncGateway) {
		return s.admin.URL
	}
	return s.URL()
}

// Close ends the open feeds and stops the server.
func (s *Server) Close() { s.close() }

// DB returns a database, or with a name such as "shop.sales.orders" a collection
// of one. It creates what is missing.
func (s *Server) DB(keyspace string) *DB {
	name, collection := splitKeyspace(keyspace)
	d, _ := s.create(name, s.cfg.Shards)
	return d.keyspace(collection, true)
}

// splitKeyspace returns the collection as "scope.collection", or "" for the default.
func splitKeyspace(keyspace string) (database, collection string) {
	database, collection, named := strings.Cut(keyspace, ".")
	if named && !strings.Contains(collection, ".") {
		collection = "_default." + collection
	}
	if collection == "_default._default" {
		collection = ""
	}
	return database, collection
}

// splitCollection takes a collection as [splitKeyspace] returns it.
func splitCollection(name string) (scope, collection string) {
	scope, collection, _ = strings.Cut(cmp.Or(name, "_default._default"), ".")
	return scope, collection
}

func (s *Server) create(name string, shards int) (d *database, created bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if existing := s.databases[name]; existing != nil {
		return existing, false
	}
	s.instance++
	if !s.is(CouchDB) {
		shards = 1
	}
	d = newDatabase(s, name, s.instance, shards)
	s.databases[name] = d
	i, _ := slices.BinarySearch(s.names, name)
	s.names = slices.Insert(s.names, i, name)
	if name == globalChanges {
		s.events.Store(&eventLog{database: d, latest: map[event]int{}, changed: make(chan struct{})})
	}
	s.announce(name, "created")
	return d, true
}

func (s *Server) find(name string) *database {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.databases[name]
}

// Drop deletes a database with all its data, if it exists, and ends its feeds.
func (s *Server) Drop(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.databases[name]
	if d == nil {
		return
	}
	if name == globalChanges {
		s.events.Store(nil)
	}
	close(d.dropped)
	delete(s.databases, name)
	i, _ := slices.BinarySearch(s.names, name)
	s.names = slices.Delete(s.names, i, i+1)
	s.announce(name, "deleted")
}
