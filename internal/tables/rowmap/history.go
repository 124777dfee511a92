package rowmap

import (
	"slices"

	"github.com/couchflow/couchflow/internal/tables/expr"
)

// A History describes a table that gains rows for each change of a document. Each []int
// in it has the index of one column, or of none.
type History struct {
	// Head is the table that records which changes were seen, with at least one row for each. It is the
	// table itself, or else the first of its ancestors that keeps history.
	Head *Table
	// Number is the column that counts a document's changes from 1.
	Number []int
	// Position counts the rows of one change from 1. Only a child table has it.
	Position []int
	// ChangeID holds a digest by which a change is known when it comes again. Only a Head has it.
	ChangeID []int
	// MappingID holds the [Set.ID] of the mappings that made a change's rows. Only a Head has it.
	MappingID []int
	// BareCells fill the columns that need no field of the document, such as the id.
	BareCells []Cell
}

// IsSinkColumn reports whether the sink fills a column, so that a mapping leaves it missing.
func (h *History) IsSinkColumn(column int) bool {
	return slices.Contains(h.Number, column) || slices.Contains(h.Position, column) ||
		slices.Contains(h.ChangeID, column) || slices.Contains(h.MappingID, column)
}

// RecordsChanges reports whether the table is the [History.Head] of a history.
func (t *Table) RecordsChanges() bool { return t.History != nil && t.History.Head == t }

// BareRow returns the row of a history table for a change that has no values to give it,
// such as a delete.
func (t *Table) BareRow(document *expr.Scope) (Row, error) {
	row := Row{Table: t, Values: make([]string, len(t.Columns))}
	for _, cell := range t.History.BareCells {
		value, err := cell.Expr.Eval(document)
		if err != nil {
			return Row{}, t.ColumnError(cell.Column, err)
		}
		row.Values[cell.Column] = value
	}
	return row, nil
}
