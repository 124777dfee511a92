package couchtest

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// A database is the keyspaces that share a sequence counter and users.
type database struct {
	server   *Server
	name     string
	instance int64
	dropped  chan struct{}
	// shardCount is 1 except on CouchDB.
	shardCount int

	isForbidden, isBroken atomic.Bool

	mu        sync.Mutex
	seq       int
	changed   chan struct{} // closed and replaced at each new sequence
	keyspaces map[string]*DB
	users     map[string]*user
}

// A DB is one database of a [Server], or one collection. It is safe for
// concurrent use.
type DB struct {
	*database
	collection string // "scope.collection", or empty

	docs map[string]*document
	// logs has each shard's documents by sequence, from 1. It has nil for a sequence
	// that no document has at present.
	logs    [][]*document
	local   map[string]*revision
	purges  int
	filters map[string]func(doc []byte) bool

	stale    atomic.Pointer[DB] // answers reads in place of this DB, while this DB lags
	onlyNode string             // set in a stale DB: the only node that can be reached
}

// A document keeps only the leaves of its revision tree, the winner first.
type document struct {
	id     string
	seq    int
	leaves []*revision
	// channels has nil for each channel that the document is in, and a removal for each that it has left.
	channels map[string]*removal
}

func newDatabase(s *Server, name string, instance int64, shards int) *database {
	return &database{
		server: s, name: name, instance: instance, shardCount: shards, dropped: make(chan struct{}),
		changed: make(chan struct{}), keyspaces: map[string]*DB{}, users: map[string]*user{},
	}
}

func (d *database) keyspace(collection string, create bool) *DB {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.keyspaces[collection] == nil && create {
		d.keyspaces[collection] = &DB{
			database: d, collection: collection, logs: make([][]*document, d.shardCount),
			docs: map[string]*document{}, local: map[string]*revision{}, filters: map[string]func([]byte) bool{},
		}
	}
	return d.keyspaces[collection]
}

// nextSeq wakes the feeds, which go on once the caller has released the lock.
func (d *database) nextSeq() int {
	close(d.changed)
	d.changed = make(chan struct{})
	d.seq++
	d.server.announce(d.name, "updated")
	return d.seq
}

// URL returns the keyspace's address, with the credentials of the server's Config.
func (db *DB) URL() string {
	return db.server.URL() + "/" + url.QueryEscape(strings.TrimSuffix(db.name+"."+db.collection, "."))
}

// Put creates a document or replaces its current revision, and returns the new
// revision. The body is JSON text, as a string or bytes, or a value to encode.
func (db *DB) Put(id string, body any) (rev string, err error) {
	var text []byte
	switch body := body.(type) {
	case string:
		text = []byte(body)
	case []byte:
		text = body
	default:
		if text, err = json.Marshal(body); err != nil {
			return "", err
		}
	}
	e, err := parseEdit(text)
	if err != nil {
		return "", err
	}
	e.id = id
	e.replacesWinner = true
	return db.apply(e)
}

// Replicate adds a revision as replication does, under the _id and _rev of its JSON body. The
// revision starts a branch, so it makes a conflict if the document exists.
func (db *DB) Replicate(body string) error {
	e, err := parseEdit([]byte(body))
	if err != nil {
		return err
	}
	if generation(e.rev) < 1 {
		return badRequest("Invalid rev format")
	}
	e.replicated = true
	_, err = db.apply(e)
	return err
}

// Delete deletes a document, and returns the revision of its tombstone.
func (db *DB) Delete(id string) (rev string, err error) {
	if _, err := db.Get(id); err != nil {
		return "", err
	}
	return db.apply(edit{id: id, deleted: true, replacesWinner: true})
}

// Get returns a document with its _id and _rev, or an error if it is missing or
// deleted.
func (db *DB) Get(id string) (json.RawMessage, error) {
	r, _, err := db.read("", id, "")
	if err != nil {
		return nil, err
	}
	return slices.Clone(r.body), nil
}

// leaves returns the leaves of a document, the winner first. They are all that is kept of it, as
// after a compaction. A write replaces the slice, and never changes it.
func (db *DB) leaves(id string) []*revision {
	db.mu.Lock()
	defer db.mu.Unlock()
	if doc := db.docs[id]; doc != nil {
		return doc.leaves
	}
	return nil
}

// read returns a revision, by default the winner, and whether the user may read it.
func (db *DB) read(user, id, rev string) (r *revision, isReadable bool, err error) {
	leaves := db.leaves(id)
	i := slices.IndexFunc(leaves, func(leaf *revision) bool { return rev == "" || leaf.rev == rev })
	if i < 0 {
		return nil, false, notFound("missing")
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	isReadable = db.canRead(user, leaves[i])
	switch {
	case rev == "" && !isReadable:
		return nil, false, &apiError{http.StatusForbidden, "forbidden", "forbidden"}
	case rev == "" && leaves[i].deleted:
		return nil, false, notFound("deleted")
	}
	return leaves[i], isReadable, nil
}

// apply writes an edit, and returns the new revision.
func (db *DB) apply(e edit) (rev string, err error) {
	kind := db.server.cfg.Kind
	if err := checkID(e.id); err != nil {
		return "", err
	}
	if err := e.storeNewAttachments(kind); err != nil {
		return "", err
	}
	if kind == CouchDB && !e.expires.IsZero() {
		return "", badRequest("Bad special document member: _exp")
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	doc := db.docs[e.id]
	if doc == nil {
		doc = &document{id: e.id}
	}
	parent, err := doc.parentOf(e)
	if err != nil {
		return "", err
	}
	if !e.replicated {
		e.rev = e.nextRev(parent)
	}
	if err := e.inheritAttachments(parent, kind); err != nil {
		return "", err
	}
	doc.leaves = slices.DeleteFunc(slices.Clone(doc.leaves), func(leaf *revision) bool { return leaf == parent })
	written := e.revision(e.rev, kind)
	written.ancestry = newAncestry(e.rev, parent)
	doc.leaves = append(doc.leaves, written)
	slices.SortFunc(doc.leaves, winnerFirst)
	db.appendToFeed(doc)
	return e.rev, nil
}

// appendToFeed moves a document to the end of the feed.
func (db *DB) appendToFeed(doc *document) {
	log := &db.logs[db.shardOf(doc.id)]
	if doc.seq > 0 {
		(*log)[doc.seq-1] = nil
	}
	db.docs[doc.id] = doc
	doc.seq = db.nextSeq()
	if db.server.is(CouchDB) { // Each shard has its own counter.
		doc.seq = len(*log) + 1
	}
	*log = append(*log, make([]*document, doc.seq-1-len(*log))...)
	*log = append(*log, doc)
	if db.server.is(SyncGateway) {
		db.assignChannels(doc)
	}
}

// parentOf returns the leaf that an edit replaces: nil if it starts a branch.
func (d *document) parentOf(e edit) (*revision, error) {
	named := slices.IndexFunc(d.leaves, func(leaf *revision) bool { return leaf.rev == e.rev })
	switch {
	case named >= 0 && !e.replacesWinner:
		return d.leaves[named], nil
	case e.replicated, len(d.leaves) == 0 && (e.replacesWinner || e.rev == ""):
		return nil, nil
	case e.replacesWinner, e.rev == "" && d.leaves[0].deleted:
		return d.leaves[0], nil
	}
	return nil, conflict()
}
