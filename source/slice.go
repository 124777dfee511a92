// Package source has [Slice], a source for tests that needs no server.
//
// The sources for CouchDB, Sync Gateway and Kafka are in the packages below this one.
package source

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"strconv"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

const defaultOrigin = "slice"

// A Slice is a source whose feed is a list of changes in memory. Unlike a database, it delivers every
// change of a document, and not only the last. It supports replays, verification and backfills, and
// is safe for concurrent use.
//
// A checkpoint stays valid for another Slice that begins with the same items. On any other, the
// pipeline halts with [couchflow.ErrSourceReset].
type Slice struct {
	origin   string
	keyspace couchflow.Keyspace
	err      error // about an item of FromSlice

	mu      sync.Mutex
	entries []entry
	latest  map[string]int // for each id, the index of its last entry
	grown   chan struct{}  // is closed and replaced when entries grow
}

// An entry is a change in the feed.
type entry struct {
	change couchflow.Change
	// fingerprint is a hash of this change and of all that came before it.
	fingerprint string
}

var _ interface {
	couchflow.Source
	couchflow.Checker
	couchflow.SingleOrigin
	couchflow.Rereader
	couchflow.Lister
} = (*Slice)(nil)

// FromSlice returns a source that has a change for each item. An item is one of these:
//
//   - A JSON document, as a string, a []byte or a json.RawMessage. It needs an _id. With
//     "_deleted": true it is a Delete, and with "_removed": true a Remove.
//   - A [couchflow.Change]. It needs an ID, and an Upsert needs a Doc.
//   - Any other value, which encoding/json turns into such a document.
//
// A change without a revision gets the document's next one. The body of an Upsert stays as it is.
// The origin of all changes is "slice", unless the first item is a Change with an Origin.
//
// If an item is invalid, the pipeline halts at its start with an error that gives the item's index.
func FromSlice[T any](items []T) *Slice {
	s := &Slice{origin: defaultOrigin, latest: map[string]int{}, grown: make(chan struct{})}
	boxed := make([]any, len(items))
	for i, item := range items {
		boxed[i] = item
	}
	if len(boxed) > 0 {
		first, _ := asChange(boxed[0])
		s.origin = cmp.Or(first.Origin, defaultOrigin)
		s.keyspace = first.Keyspace
	}
	s.keyspace = cmp.Or(s.keyspace, couchflow.Keyspace{Database: s.origin})
	s.err = couchflow.Fatal(s.Add(boxed...))
	return s
}

// Add appends changes to the feed, where a running pipeline finds them. It takes the same items
// as [FromSlice]. If one is invalid, Add appends none.
func (s *Slice) Add(items ...any) error {
	changes := make([]couchflow.Change, len(items))
	for i, item := range items {
		c, err := s.newChange(item)
		if err != nil {
			return fmt.Errorf("source: the item at index %d is invalid: %w", i, err)
		}
		changes[i] = c
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		s.append(c)
	}
	close(s.grown)
	s.grown = make(chan struct{})
	return nil
}

// append completes a change and puts it at the end of the feed. The caller holds the lock.
func (s *Slice) append(c couchflow.Change) {
	if c.Rev == "" {
		previous, _ := s.lastChange(c.ID)
		c.Rev = nextRevision(previous.Rev, c)
	}
	if c.Op != couchflow.Upsert {
		c = completeTombstone(c)
	}
	c.Seq = cmp.Or(c.Seq, strconv.Itoa(len(s.entries)+1))
	hash := sha256.Sum256(fmt.Appendf(nil, "%s %q %q %q %s %s", s.fingerprintAt(len(s.entries)), c.Origin, c.ID, c.Rev, c.Op, c.Doc))
	s.latest[c.ID] = len(s.entries)
	s.entries = append(s.entries, entry{change: c, fingerprint: fmt.Sprintf("%x", hash[:8])})
}

// lastChange returns the last change of a document. The caller holds the lock.
func (s *Slice) lastChange(id string) (couchflow.Change, bool) {
	i, ok := s.latest[id]
	if !ok {
		return couchflow.Change{}, false
	}
	return s.entries[i].change, true
}

// fingerprintAt returns the fingerprint of the first n changes. The caller holds the lock.
func (s *Slice) fingerprintAt(n int) string {
	if n == 0 {
		return ""
	}
	return s.entries[n-1].fingerprint
}

// parsePosition returns the number of changes before a position. The caller holds the lock.
func (s *Slice) parsePosition(position string) (int, error) {
	if s.err != nil {
		return 0, s.err
	}
	n, err := strconv.Atoi(cmp.Or(position, "0"))
	if err != nil || n < 0 || n > len(s.entries) {
		return 0, fmt.Errorf("source: the slice has no position %.40q: %w", position, couchflow.ErrSourceReset)
	}
	return n, nil
}

// Check returns the error about an invalid item of [FromSlice], or nil.
func (s *Slice) Check(context.Context) error { return s.err }

// Origin returns the origin and the keyspace of the changes.
func (s *Slice) Origin() (string, couchflow.Keyspace) { return s.origin, s.keyspace }

// Open opens a feed after the given position.
func (s *Slice) Open(_ context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next, err := s.parsePosition(req.Position)
	if err != nil {
		return nil, err
	}
	if req.Fingerprint != "" && req.Fingerprint != s.fingerprintAt(next) {
		return nil, fmt.Errorf("source: the first %d changes of the slice are not those that the job has read: %w", next, couchflow.ErrSourceReset)
	}
	return &feed{source: s, next: next, goal: len(s.entries), pageBytes: req.PageBytes}, nil
}

// Reread returns the last change of a document, or a Remove if the slice has none.
func (s *Slice) Reread(_ context.Context, failed couchflow.Change) (couchflow.Change, error) {
	if s.err != nil {
		return failed, s.err
	}
	if failed.Origin != s.origin {
		return failed, couchflow.Reject(fmt.Errorf("source: the document came from %q, and this source is %q", failed.Origin, s.origin))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c, ok := s.lastChange(failed.ID); ok {
		return driverutil.CloneChange(c), nil
	}
	gone := couchflow.Change{ID: failed.ID, Rev: failed.Rev, Seq: failed.Seq, Op: couchflow.Remove, Origin: s.origin, Keyspace: s.keyspace}
	return driverutil.BareTombstone(gone), nil
}

// List lists the documents whose last change is an Upsert.
func (s *Slice) List(_ context.Context, req couchflow.ListRequest) (couchflow.Feed, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next, err := s.parsePosition(cmp.Or(req.Position, req.Since))
	if err != nil {
		return nil, err
	}
	return &listing{source: s, next: next, end: len(s.entries)}, nil
}
