package sqlsink

import (
	"cmp"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A target is a wanted table, matched to the real table and with the statements that write it.
// It is immutable once it is in use.
type target struct {
	*rowmap.Table
	// quoted is the real table's name.
	quoted string
	// info is nil if the table does not exist.
	info   *TableInfo
	readAt time.Time
	// columns has the real column for each wanted column.
	columns []*Column
	// updatedAt is nil, and the quoted name deletedAt is empty, if the sink fills no such column.
	updatedAt *Column
	deletedAt string
	// stampRow is set with updatedAt.
	stampRow stampRow
	// docKeyIndex is the quoted name of an index that finds a document's rows, or "".
	docKeyIndex string
	// changeIndex is likewise for the rows of one change in a history table.
	changeIndex string
	// originIndexDDL creates an index that finds the rows of one origin. It is empty if the
	// table has such an index, or has no origin.
	originIndexDDL string
	// source stands for the origin of every change. It is empty except in the couch2pg layout.
	source string

	// readsFirst is set if an upsert could overwrite another document's row, or leave a stale
	// row behind. The sink then looks up the rows that the documents have, updates only
	// those rows, and lets the database refuse a key that is taken.
	readsFirst bool
	// rowKey has the columns of DocKey and Key, by which one row is deleted.
	rowKey []int
	// identity has rowKey and then ParentColumns. A row whose identity changes is replaced.
	identity []int

	// These statements are bound to document keys.
	selectDocs, deleteDocs, softDelete *Statement
	// restamp is bound to the columns of [target.stampKey].
	restamp *Statement
	// history is nil unless the table records changes.
	history *historyStatements
	// deleteRows is bound to row keys.
	deleteRows *Statement
	// These statements are bound to whole rows. Only a document table with soft deletes stores tombstones.
	insert, upsert, insertTombstone, upsertTombstone *Statement
}

// exists reports whether the table has been created.
func (t *target) exists() bool { return t.info != nil && len(t.info.Columns) > 0 }

// has reports whether the real table has a column.
func (t *target) has(column string) bool { return t.info.columnIndex(column) >= 0 }

// columnsAt returns the real columns for some wanted columns.
func (t *target) columnsAt(indexes []int) []*Column { return pick(t.columns, indexes) }

func pick[T any](all []T, indexes []int) []T {
	picked := make([]T, len(indexes))
	for n, i := range indexes {
		picked[n] = all[i]
	}
	return picked
}

// without returns the elements of a that are not in b.
func without[T comparable](a, b []T) []T {
	return slices.DeleteFunc(slices.Clone(a), func(element T) bool { return slices.Contains(b, element) })
}

// buildStatements completes a target whose columns have been matched.
func (t *target) buildStatements(s *schema) {
	t.rowKey = slices.Concat(t.DocKey, without(t.Key, t.DocKey))
	t.identity = slices.Concat(t.rowKey, without(t.ParentColumns, t.rowKey))
	keyIsDocKey := len(t.rowKey) == len(t.DocKey) && len(t.rowKey) == len(t.Key)
	t.readsFirst = t.InPlace && (s.UpsertMatchesAnyKey || !keyIsDocKey || len(t.ParentColumns) > 0)

	newStatement := func(verb Verb, columns []*Column) *Statement {
		statement := &Statement{
			Verb: verb, Table: t.quoted, Columns: columns, Index: t.docKeyIndex, UpdatedAt: t.updatedAt, DeletedAt: t.deletedAt,
			tableName: t.Name, maxBytes: cmp.Or(s.StatementBytes, t.info.MaxBytes),
		}
		if s.MaxRows != nil {
			statement.maxRows = s.MaxRows(statement)
		}
		return statement
	}
	docKey := t.columnsAt(t.DocKey)
	t.selectDocs = newStatement(Select, docKey)
	t.selectDocs.Returns = t.columnsAt(t.identity)
	t.deleteDocs = newStatement(Delete, docKey)
	t.softDelete = newStatement(SoftDelete, docKey)
	t.softDelete.OpColumns = t.columnsAt(t.Op)
	t.restamp = newStatement(Restamp, t.columnsAt(t.stampKey()))
	if t.RecordsChanges() {
		t.history = newHistoryStatements(t)
	}
	t.deleteRows = newStatement(Delete, t.columnsAt(t.rowKey))
	t.insert = newStatement(Insert, t.columns)
	t.upsert = newStatement(Upsert, t.columns)
	t.upsert.Key = t.columnsAt(t.Key)
	t.upsert.Updates = without(t.columns, t.upsert.Key)
	if s.isDocumentTable() && t.HasDeletedAt() {
		t.insertTombstone = new(*t.insert)
		t.insertTombstone.IsTombstone = true
		t.upsertTombstone = new(*t.upsert)
		t.upsertTombstone.IsTombstone = true
		t.upsertTombstone.Updates = t.upsert.Updates[:1] // The revision, and not the body.
	}
	if s.opts.Couch2pg {
		t.adaptToCouch2pg()
	}
}

// requiredStatements returns the statements that the account must be able to run.
func (t *target) requiredStatements() []*Statement {
	required := []*Statement{t.insert}
	if t.Stamp != "" && !t.InPlace { // An upsert shows that the account may update.
		required = append(required, t.restamp)
	}
	if t.History != nil {
		return required
	}
	if t.InPlace {
		required = append(required, t.upsert)
	}
	if t.HasDeletedAt() {
		required = append(required, t.softDelete)
	}
	if !t.HasDeletedAt() || !t.InPlace || len(t.rowKey) > len(t.DocKey) {
		required = append(required, t.deleteDocs)
	}
	return required
}
