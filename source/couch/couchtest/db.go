package couchtest

import (
	"encoding/json"
	"net/url"
	"slices"
	"sync"
)

// A DB is one database of a [Server]. It is safe for concurrent use.
type DB struct {
	server   *Server
	name     string
	instance int64
	dropped  chan struct{}

	mu      sync.Mutex
	docs    map[string]*document
	log     []*document // by sequence, from 1; nil where a document has moved on
	local   map[string]*revision
	changed chan struct{} // closed and replaced by each write
}

// A document keeps only the leaves of its revision tree, the winner first.
type document struct {
	id     string
	seq    int
	leaves []*revision
}

func newDB(s *Server, name string, instance int64) *DB {
	return &DB{
		server: s, name: name, instance: instance, dropped: make(chan struct{}),
		docs: map[string]*document{}, local: map[string]*revision{}, changed: make(chan struct{}),
	}
}

// URL returns the database's address, with the credentials that it requires.
func (db *DB) URL() string { return db.server.URL() + "/" + url.QueryEscape(db.name) }

// Put creates a document or replaces its current revision, and returns the new
// one. The body is JSON text, as a string or bytes, or a value to encode.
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
	e.id, e.ofWinner = id, true
	return db.apply(e)
}

// Delete deletes a document, and returns the revision of its tombstone.
func (db *DB) Delete(id string) (rev string, err error) {
	if _, err := db.Get(id); err != nil {
		return "", err
	}
	return db.apply(edit{id: id, deleted: true, ofWinner: true})
}

// Get returns a document with its _id and _rev, or an error if it is missing or
// deleted.
func (db *DB) Get(id string) (json.RawMessage, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	switch doc := db.docs[id]; {
	case doc == nil:
		return nil, notFound("missing")
	case doc.leaves[0].deleted:
		return nil, notFound("deleted")
	default:
		return slices.Clone(doc.leaves[0].body), nil
	}
}

func (db *DB) apply(e edit) (rev string, err error) {
	if err := checkID(e.id); err != nil {
		return "", err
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
	if rev = e.rev; !e.replicated {
		rev = e.nextRev(parent)
	}
	doc.leaves = slices.DeleteFunc(slices.Clone(doc.leaves), func(leaf *revision) bool { return leaf == parent })
	doc.leaves = append(doc.leaves, e.revision(rev, parent))
	slices.SortFunc(doc.leaves, winnerFirst)

	if doc.seq > 0 {
		db.log[doc.seq-1] = nil
	}
	db.log = append(db.log, doc)
	doc.seq, db.docs[e.id] = len(db.log), doc
	close(db.changed)
	db.changed = make(chan struct{})
	return rev, nil
}

// parentOf returns the leaf that an edit replaces: nil if it starts a branch.
func (d *document) parentOf(e edit) (*revision, error) {
	named := slices.IndexFunc(d.leaves, func(leaf *revision) bool { return leaf.rev == e.rev })
	switch {
	case named >= 0 && !e.ofWinner:
		return d.leaves[named], nil
	case e.replicated, len(d.leaves) == 0 && (e.ofWinner || e.rev == ""):
		return nil, nil
	case e.ofWinner, e.rev == "" && d.leaves[0].deleted:
		return d.leaves[0], nil
	}
	return nil, conflict()
}
