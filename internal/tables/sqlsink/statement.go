package sqlsink

import (
	"context"

	"github.com/couchflow/couchflow"
)

// A Verb is what a statement does with each row that is bound to it.
type Verb int

// The first five verbs act on the table's rows whose Columns equal a bound row.
const (
	Select Verb = iota
	// Lookup is a Select for [Database.Read], which locks nothing.
	Lookup
	Delete
	// SoftDelete sets DeletedAt, and UpdatedAt if the table has it, where DeletedAt is NULL.
	SoftDelete
	// Restamp sets UpdatedAt to Stamp where it is OldStamp.
	Restamp
	Insert
	// Upsert inserts a row, or updates the row that has the same Key.
	Upsert
	// Page is for [Database.Read]. It returns the first rows in the order of OrderBy, and is bound to one
	// row. The value in the column OrderBy must be greater than the bound value, and any other equal.
	Page
	// Digest returns one value for each bound row, in their order. It is a digest of Returns, and of whether
	// DeletedAt is NULL, in all the rows whose Columns equal the bound row. It is NULL if there are none.
	// Only a sink with a [Hook] needs it.
	Digest
)

// pageSize is the most rows that a Page returns, and the most keys in one Lookup.
const pageSize = 1000

// A Statement describes SQL for a [Database] to render. The names in it are quoted.
type Statement struct {
	Verb  Verb
	Table string
	// Columns are the columns of the bound rows.
	Columns []*Column
	// Index, if set, is an index that finds rows by Columns.
	Index string
	// Returns are the columns that a Select, Lookup or Page returns. If DeletedAt is set, a
	// Lookup or Page then returns 1 for a row that is soft-deleted, and 0 for any other.
	Returns []*Column
	// OrderBy is for a Page. If MayGroup is set, one row for each value of OrderBy is enough.
	OrderBy  *Column
	MayGroup bool
	// IsGrouped is set if a Select or Lookup returns one row for each bound row that it finds. Its
	// Returns are then Columns and aggregates, and it locks nothing.
	IsGrouped bool
	// OpColumns are set to Op by a SoftDelete.
	OpColumns []*Column
	Op        couchflow.Op
	// Key and Updates are for an Upsert. Both are among Columns.
	Key, Updates []*Column
	// UpdatedAt, if the table has it, is set to Stamp whenever a row is inserted or changes.
	UpdatedAt *Column
	// Stamp and OldStamp are times in [Dialect.StampLayout]. They are empty in a probe.
	Stamp, OldStamp string
	// DeletedAt, if the table has it, is cleared by an Upsert. If IsTombstone is set, DeletedAt
	// is given the time instead, unless it has a value.
	DeletedAt   string
	IsTombstone bool
	// mark, if set, takes the place of DeletedAt in a SoftDelete, a Lookup and a Page.
	mark *deletedMark

	// tableName is for errors. maxRows and maxBytes limit one execution, unless they are 0.
	tableName         string
	maxRows, maxBytes int
}

// Wrap names the statement's table in err. It returns nil for nil.
func (s *Statement) Wrap(err error) error { return tableError(s.tableName, err) }

// run runs the statement for any number of rows, which it splits at the database's limits.
// It returns what a Select finds.
func (s *Statement) run(ctx context.Context, tx Tx, rows Rows) (Rows, error) {
	var all Rows
	for len(rows) > 0 {
		count := s.chunkSize(rows)
		found, err := tx.Run(ctx, s, rows[:count])
		if err != nil {
			return nil, err
		}
		all = append(all, found...)
		rows = rows[count:]
	}
	return all, nil
}

// read is run for a Lookup. It passes on each row as the row arrives.
func (s *Statement) read(ctx context.Context, db Database, rows Rows, visit func(Row)) error {
	for len(rows) > 0 {
		count := min(s.chunkSize(rows), pageSize)
		if err := db.Read(ctx, s, rows[:count], visit); err != nil {
			return s.Wrap(err)
		}
		rows = rows[count:]
	}
	return nil
}

// chunkSize returns how many of the leading rows one execution takes, which is at least one.
func (s *Statement) chunkSize(rows Rows) int {
	if s.maxRows > 0 && len(rows) > s.maxRows {
		rows = rows[:s.maxRows]
	}
	if s.maxBytes > 0 {
		bytes := 0
		for i, row := range rows {
			bytes += sizeOf(row)
			if bytes > s.maxBytes {
				return max(i, 1)
			}
		}
	}
	return len(rows)
}
