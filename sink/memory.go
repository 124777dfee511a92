package sink

import (
	"cmp"
	"context"
	"encoding/json"
	"iter"
	"maps"
	"slices"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

// Memory is a sink for tests. It keeps the current documents, as a table would, and a list of
// every change that it was given. It can be verified and erased, and read while a pipeline writes to it.
type Memory struct {
	mu      sync.Mutex
	docs    map[string]map[string]couchflow.Change // by origin, and then by id
	changes []couchflow.Change
}

var _ interface {
	couchflow.Sink
	couchflow.Limiter
	couchflow.Mirror
	couchflow.EmptyChecker
	couchflow.Eraser
	couchflow.Verifier
} = (*Memory)(nil)

// NewMemory returns an empty sink.
func NewMemory() *Memory {
	return &Memory{docs: map[string]map[string]couchflow.Change{}}
}

// Doc returns the body of the document with the given id, or nil if the sink does not have it.
// If several origins have that id, Doc returns the one that comes first in [Memory.Docs].
func (m *Memory) Doc(id string) json.RawMessage {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, origin := range slices.Sorted(maps.Keys(m.docs)) {
		if c, isStored := m.docs[origin][id]; isStored {
			return slices.Clone(c.Doc)
		}
	}
	return nil
}

// Docs returns the last Upsert of each document that the sink has, sorted by id and origin.
func (m *Memory) Docs() []couchflow.Change {
	m.mu.Lock()
	defer m.mu.Unlock()
	var docs []couchflow.Change
	for _, byID := range m.docs {
		for _, c := range byID {
			docs = append(docs, driverutil.CloneChange(c))
		}
	}
	slices.SortFunc(docs, func(a, b couchflow.Change) int {
		return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.Origin, b.Origin))
	})
	return docs
}

// Changes returns every change that was written, repeats included, in the order of writing.
// A pipeline keeps the order of each document's changes, but not the order among documents.
func (m *Memory) Changes() []couchflow.Change {
	m.mu.Lock()
	defer m.mu.Unlock()
	var changes []couchflow.Change
	for _, c := range m.changes {
		changes = append(changes, driverutil.CloneChange(c))
	}
	return changes
}

// Write stores each Upsert, and takes away the document of each Delete or Remove.
func (m *Memory) Write(_ context.Context, b couchflow.Batch) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range b.Changes {
		c = driverutil.CloneChange(c)
		m.changes = append(m.changes, c)
		if c.Op != couchflow.Upsert {
			m.remove(c.Key())
			continue
		}
		if m.docs[c.Origin] == nil {
			m.docs[c.Origin] = map[string]couchflow.Change{}
		}
		m.docs[c.Origin][c.ID] = c
	}
	return nil
}

// remove reports whether the sink had the document. The caller holds the lock.
func (m *Memory) remove(key couchflow.DocKey) bool {
	_, wasStored := m.docs[key.Origin][key.ID]
	delete(m.docs[key.Origin], key.ID)
	if len(m.docs[key.Origin]) == 0 {
		delete(m.docs, key.Origin)
	}
	return wasStored
}

// Limits asks for every change, so that [Memory.Changes] does not depend on timing.
func (*Memory) Limits() couchflow.Limits { return couchflow.Limits{EveryChange: true} }

// Mirrors returns true.
func (*Memory) Mirrors() bool { return true }

// IsEmpty reports whether the sink has no document.
func (m *Memory) IsEmpty(context.Context) (bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.docs) == 0, nil
}

// Erase takes away the documents and their changes. It counts each document that it had as a row.
func (m *Memory) Erase(_ context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var erasure couchflow.Erasure
	isErased := map[couchflow.DocKey]bool{}
	for _, c := range docs {
		isErased[c.Key()] = true
		if m.remove(c.Key()) {
			erasure.Rows++
		}
	}
	m.changes = slices.DeleteFunc(m.changes, func(c couchflow.Change) bool { return isErased[c.Key()] })
	return erasure, nil
}

// CheckVerifiable returns nil.
func (*Memory) CheckVerifiable() error { return nil }

// List yields the documents of the calling pipeline's origin.
func (m *Memory) List(ctx context.Context, _ couchflow.Depth) iter.Seq2[couchflow.StoredDoc, error] {
	return func(yield func(couchflow.StoredDoc, error) bool) {
		for _, doc := range m.listOrigin(couchflow.EnvFrom(ctx).Origin) {
			if !yield(doc, nil) {
				return
			}
		}
	}
}

// listOrigin returns the documents of one origin, sorted by id.
func (m *Memory) listOrigin(origin string) (docs []couchflow.StoredDoc) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.docs[origin] {
		docs = append(docs, couchflow.StoredDoc{Key: c.Key(), Rev: c.Rev})
	}
	slices.SortFunc(docs, func(a, b couchflow.StoredDoc) int { return cmp.Compare(a.Key.ID, b.Key.ID) })
	return docs
}

// Compare returns a verdict for each change.
func (m *Memory) Compare(_ context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	verdicts := make([]couchflow.Verdict, len(changes))
	for i, c := range changes {
		verdicts[i] = m.verdict(c, depth)
	}
	return verdicts, nil
}

func (m *Memory) verdict(c couchflow.Change, depth couchflow.Depth) couchflow.Verdict {
	stored, isStored := m.docs[c.Origin][c.ID]
	switch {
	case !isStored && c.Op == couchflow.Upsert:
		return couchflow.VerdictMissing
	case !isStored:
		return couchflow.VerdictSame
	case c.Op != couchflow.Upsert || c.Rev != stored.Rev:
		return couchflow.VerdictStale
	case depth == couchflow.DepthContents && !couchflow.SameJSON(c.Doc, stored.Doc):
		return couchflow.VerdictStale
	}
	return couchflow.VerdictSame
}
