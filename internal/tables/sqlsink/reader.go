package sqlsink

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A reader reads some columns of a table, by document or in pages.
type reader struct {
	*target
	db client
	// selected has the columns that are read. It begins with those of DocKey.
	selected []int
	lookup   *Statement
	// revColumn is the column of the revision, or -1.
	revColumn int
	// head is the target of the table's [rowmap.History.Head], or nil.
	head *target
}

// A storedRow is a row that a reader has read.
type storedRow struct {
	// values has the table's full width. A column that was not read is NULL.
	values Row
	// rev is empty if the table stores no revision.
	rev           string
	isSoftDeleted bool
	// lacksStamp is set if the stamp was read, and is NULL.
	lacksStamp bool
}

// newReader returns a reader of the columns of t that matter at a depth. It leaves out the columns
// that the table lacks, which would be NULL if they were added. t is one of targets.
func newReader(db client, targets []*target, t *target, depth couchflow.Depth) *reader {
	r := &reader{target: t, db: db, selected: slices.Clone(t.DocKey), revColumn: -1}
	if t.History != nil {
		r.head = targets[t.History.Head.Index]
	}
	if len(t.Rev) > 0 && t.columns[t.Rev[0]].Type.Kind.In(coltype.Text, coltype.Dynamic) {
		r.revColumn = t.Rev[0]
	}
	for i, c := range t.columns {
		isCompared := t.History == nil || !t.History.IsSinkColumn(i) || slices.Contains(t.History.MappingID, i)
		isNeeded := i == r.revColumn || depth == couchflow.DepthContents && isCompared
		if isNeeded && t.has(c.Name) && !slices.Contains(t.DocKey, i) {
			r.selected = append(r.selected, i)
		}
	}
	r.lookup = new(*t.selectDocs)
	r.lookup.Verb = Lookup
	r.lookup.Returns = t.columnsAt(r.selected)
	if !t.has(rowmap.DeletedAt) {
		r.lookup.DeletedAt = ""
	}
	if t.source != "" && depth != couchflow.DepthContents {
		r.readRevisionFromDoc()
	}
	return r
}

// addStamp makes the reader read the stamp too.
func (r *reader) addStamp() { r.lookup.Returns = append(r.lookup.Returns, r.updatedAt) }

func (r *reader) parse(found Row) storedRow {
	row := storedRow{values: make(Row, len(r.columns))}
	for n, i := range r.selected {
		row.values[i] = found[n]
	}
	if i := r.revColumn; i >= 0 {
		row.rev = cmp.Or(r.columns[i].Type.StoredText(row.values[i].String), noRevision)
	}
	if r.lookup.DeletedAt != "" || r.lookup.mark != nil {
		row.isSoftDeleted = found[len(r.lookup.Returns)].String == "1"
	}
	if len(r.lookup.Returns) > len(r.selected) {
		row.lacksStamp = !found[len(r.selected)].Valid
	}
	return row
}

// readDocuments gives visit each row of the documents with the given keys, and the index of
// its document's key. A key that is nil has no rows. Of a history table it reads the present
// state: the rows of a document's latest change, unless that is a delete or a removal.
func (r *reader) readDocuments(ctx context.Context, docKeys Rows, visit func(document int, row storedRow)) error {
	if !r.exists() {
		return nil
	}
	var bound Rows
	documents := make(map[[2]string][]int, len(docKeys))
	for i, docKey := range docKeys {
		if docKey == nil {
			continue
		}
		key := r.normalizeDocKey(docKey)
		if documents[key] == nil {
			bound = append(bound, docKey)
		}
		documents[key] = append(documents[key], i)
	}
	lookup := r.lookup
	if r.head != nil {
		var err error
		if bound, err = r.keysOfLatestUpserts(ctx, bound); err != nil {
			return err
		}
		lookup = new(*lookup)
		lookup.Columns = r.columnsAt(numberKey(r.Table))
	}
	return lookup.read(ctx, r.db, bound, func(found Row) {
		row := r.parse(found)
		for _, document := range documents[r.normalizeDocKey(found)] {
			visit(document, row)
		}
	})
}

// normalizeDocKey returns the id and the origin with which a row begins, whether the row is converted or stored.
func (t *target) normalizeDocKey(row Row) (key [2]string) {
	for n, i := range t.DocKey {
		key[n] = t.columns[i].Type.Normalize(row[n].String)
	}
	return key
}

// readPages gives visit the rows of an origin in the order of their ids. A page begins
// after the last id of the page before it, so some rows of that id may be left out.
func (r *reader) readPages(ctx context.Context, origin string, visit func([]storedRow) error) error {
	var after sql.NullString
	for {
		rows, err := r.readPage(ctx, origin, after)
		if err != nil {
			return err
		}
		if err := visit(rows); err != nil || len(rows) < pageSize {
			return err
		}
		last := rows[pageSize-1].values[r.DocKey[0]]
		if last == after {
			return couchflow.Fatal(tableError(r.Name, errors.New("it cannot be listed, since its ids are not all of the column's type")))
		}
		after = last
	}
}

// readPage returns the first rows of an origin whose stored ids are greater than after, unless that is NULL.
func (r *reader) readPage(ctx context.Context, origin string, after sql.NullString) ([]storedRow, error) {
	page := *r.lookup
	page.Verb = Page
	page.Columns = r.columnsAt(r.DocKey[1:])
	page.OrderBy = r.columns[r.DocKey[0]]
	page.MayGroup = len(r.selected) == 1 && page.DeletedAt == "" && !slices.Equal(r.Key, r.DocKey)
	var bound Row
	if len(page.Columns) > 0 {
		text, err := convertIdentifier(&page.Columns[0].Type, rawjson.Quote(cmp.Or(r.source, origin)))
		if err != nil {
			return nil, nil //nolint:nilerr // An origin that the table cannot hold has no rows there.
		}
		bound = append(bound, sql.NullString{String: text, Valid: true})
	}
	if after.Valid {
		page.Columns = append(page.Columns, page.OrderBy)
		bound = append(bound, after)
	}
	rows := make([]storedRow, 0, pageSize)
	err := r.db.Read(ctx, &page, Rows{bound}, func(found Row) { rows = append(rows, r.parse(found)) })
	return rows, page.Wrap(err)
}
