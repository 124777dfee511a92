package sqlsink

import (
	"context"
	"errors"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// errStopped ends a listing whose caller wants no more documents.
var errStopped = errors.New("the listing was stopped")

// CheckVerifiable returns nil, since tables can always be listed.
func (s *Sink) CheckVerifiable() error { return nil }

// List yields each document of the calling job's origin that has a row in any table. It reads
// pages of ids, and holds no connection between them. If a job has many origins and a table lacks
// the origin, it yields only one document without an id, since it cannot tell whose the rows are.
func (s *Sink) List(ctx context.Context, _ couchflow.Depth) iter.Seq2[couchflow.StoredDoc, error] {
	return func(yield func(couchflow.StoredDoc, error) bool) {
		err := s.list(ctx, func(doc couchflow.StoredDoc) bool { return yield(doc, nil) })
		if err != nil && !errors.Is(err, errStopped) {
			yield(couchflow.StoredDoc{}, s.db.wrap(err))
		}
	}
}

func (s *Sink) list(ctx context.Context, yield func(couchflow.StoredDoc) bool) error {
	env := couchflow.EnvFrom(ctx)
	origin := env.Origin
	snapshot, err := s.takeSnapshot(ctx, []string{origin})
	if err != nil {
		return err
	}
	l := &listing{tables: s.schema.tables, mappings: s.schema.allMappings(), snapshot: snapshot, origin: origin, yield: yield}
	if env.ManyOrigins && slices.ContainsFunc(s.schema.tables, func(t *rowmap.Table) bool { return !t.HasOrigin() }) {
		// Every row would pass for this origin's, and a caller might remove them all. Compare still finds what is missing or stale.
		yield(couchflow.StoredDoc{Key: couchflow.DocKey{Origin: origin}})
		return nil
	}
	for _, t := range snapshot.targets {
		if t.exists() && !snapshot.claimOn(t, origin).conflicts() {
			l.unlisted = append(l.unlisted, newReader(s.db, snapshot.targets, t, couchflow.DepthRevisions))
		}
	}
	for _, r := range slices.Clone(l.unlisted) {
		if err := l.listTable(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// A listing goes through the tables one by one, parents first. It yields a document with the first
// table that has the document, and looks the document up in the others. The tables cannot simply be
// merged in the order of their ids, since each may store ids in its own form and collation.
type listing struct {
	tables   []*rowmap.Table
	mappings []*rowmap.Mapping
	snapshot snapshot
	origin   string
	yield    func(couchflow.StoredDoc) bool
	// listed has the tables whose documents have all been yielded, and unlisted the others.
	listed, unlisted []*reader
}

// A listedDoc is a document on a page.
type listedDoc struct {
	id     string
	stored presences
}

func (l *listing) listTable(ctx context.Context, r *reader) error {
	if r.History != nil && !r.RecordsChanges() {
		return nil // Its rows count only as a part of their head's.
	}
	inverse := r.IDs.Inverse()
	if inverse == nil && r.ForeignKey != nil {
		return nil // Its rows do not show their documents, but their parents are listed.
	}
	// An id that the mappings rule out is another job's, or else was stored by an earlier mapping.
	skipsUnknownIDs := inverse != nil && len(l.snapshot.claimOn(r.target, l.origin).otherJobs()) > 0
	windows := l.windowsFor(r)

	err := r.readPages(ctx, l.origin, func(rows []storedRow) error {
		docs := make([]listedDoc, 0, len(rows))
		for storedID, found := range groupByID(rows, r.DocKey[0]) {
			if id := l.idOf(r, storedID, inverse); id != "" {
				doc := listedDoc{id: id, stored: make(presences, len(l.tables))}
				doc.stored[r.Index] = found
				docs = append(docs, doc)
			} else if !skipsUnknownIDs && !l.yield(couchflow.StoredDoc{Key: couchflow.DocKey{Origin: l.origin}}) {
				return errStopped
			}
		}
		return l.yieldPage(ctx, r, windows, docs)
	})
	if inverse != nil {
		l.listed = append(l.listed, r)
		l.unlisted = without(l.unlisted, []*reader{r})
	}
	return err
}

// groupByID yields each stored id of a page, with the sum of its rows.
func groupByID(rows []storedRow, idColumn int) iter.Seq2[string, presence] {
	return func(yield func(string, presence) bool) {
		var found presence
		for i, row := range rows {
			found.add(row)
			if i+1 < len(rows) && rows[i+1].values[idColumn] == row.values[idColumn] {
				continue
			}
			if !yield(row.values[idColumn].String, found) {
				return
			}
			found = presence{}
		}
	}
}

// idOf returns the id for which a write stores storedID in r, or "" if inverse finds no such id.
func (l *listing) idOf(r *reader, storedID string, inverse func(string) string) string {
	if inverse == nil {
		return ""
	}
	column := &r.columns[r.DocKey[0]].Type
	id := inverse(column.StoredText(storedID))
	if !utf8.ValidString(id) {
		return ""
	}
	docKey := r.docKeyOrNil(&couchflow.Change{ID: id, Origin: l.origin})
	if docKey == nil || column.Normalize(docKey[0].String) != column.Normalize(storedID) {
		return ""
	}
	return id
}

// yieldPage yields the documents from a page of r, unless an earlier table has them.
func (l *listing) yieldPage(ctx context.Context, r *reader, windows []*idWindow, docs []listedDoc) error {
	if r.History != nil { // The page shows who has a history, but not who is still there.
		for _, doc := range docs {
			doc.stored[r.Index] = presence{}
		}
		if err := l.lookUp(ctx, r, docs); err != nil {
			return err
		}
		docs = slices.DeleteFunc(docs, func(doc listedDoc) bool { return !doc.stored[r.Index].hasLive })
	}
	for _, window := range windows {
		var err error
		if docs, err = window.dropStored(ctx, docs); err != nil {
			return err
		}
	}
	for _, earlier := range l.listed {
		if err := l.lookUp(ctx, earlier, docs); err != nil {
			return err
		}
		docs = slices.DeleteFunc(docs, func(doc listedDoc) bool { return doc.stored[earlier.Index] != presence{} })
	}
	for _, other := range without(l.unlisted, []*reader{r}) {
		needed := docs
		if l.isOptionalChild(other, r) {
			needed = slices.DeleteFunc(slices.Clone(docs), func(doc listedDoc) bool { return doc.stored[r.Index].hasLive })
		}
		if err := l.lookUp(ctx, other, needed); err != nil {
			return err
		}
	}
	for _, doc := range docs {
		if !l.yield(l.describe(doc)) {
			return errStopped
		}
	}
	return nil
}

// windowsFor returns a window on each listed table that has no parent and shares a mapping with r.
// Those tables have most of r's documents.
func (l *listing) windowsFor(r *reader) (windows []*idWindow) {
	for _, other := range l.listed {
		hasBoth := func(m *rowmap.Mapping) bool {
			return slices.Contains(m.Tables, r.Table) && slices.Contains(m.Tables, other.Table)
		}
		if other.IsRoot && other.History == nil && slices.ContainsFunc(l.mappings, hasBoth) {
			windows = append(windows, &idWindow{reader: other, origin: l.origin})
		}
	}
	return windows
}

// isOptionalChild reports whether a document that is live in r is listed the same with and without rows in child.
func (l *listing) isOptionalChild(child, r *reader) bool {
	return !child.IsRoot && child.revColumn < 0 && !slices.ContainsFunc(l.mappings, func(m *rowmap.Mapping) bool {
		return slices.Contains(m.Tables, r.Table) && !slices.Contains(m.Tables, child.Table)
	})
}

// lookUp fills in the documents' presence in one table.
func (l *listing) lookUp(ctx context.Context, r *reader, docs []listedDoc) error {
	docKeys := make(Rows, len(docs))
	for i, doc := range docs {
		docKeys[i] = r.docKeyOrNil(&couchflow.Change{ID: doc.id, Origin: l.origin})
	}
	return r.readDocuments(ctx, docKeys, func(i int, row storedRow) { docs[i].stored[r.Index].add(row) })
}

// describe gives a document its revision only if some mapping could have left the document's rows as they are.
func (l *listing) describe(doc listedDoc) couchflow.StoredDoc {
	key := couchflow.DocKey{Origin: l.origin, ID: doc.id}
	for _, m := range l.mappings {
		isStray := func(t *rowmap.Table) bool {
			return doc.stored[t.Index].hasLive && t.OnUnmatched != rowmap.Keep && !slices.Contains(m.Tables, t)
		}
		if !strings.HasPrefix(doc.id, m.IDPrefix) || !doc.stored.hasRootIn(m.Tables) || slices.ContainsFunc(l.tables, isStray) {
			continue
		}
		if rev := doc.stored.revisionUnder(m); rev != noRevision {
			return couchflow.StoredDoc{Key: key, Rev: rev}
		}
	}
	isLeftOver := func(t *rowmap.Table) bool { return doc.stored[t.Index].hasLive && t.OnTombstone != rowmap.Keep }
	if doc.stored.hasSoftDeleted() && !slices.ContainsFunc(l.tables, isLeftOver) {
		return couchflow.StoredDoc{Key: key, IsSoftDeleted: true}
	}
	return couchflow.StoredDoc{Key: key, Rev: noRevision}
}
