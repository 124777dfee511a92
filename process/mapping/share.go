package mapping

import (
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A sharedTable gathers the uses of one table by all the mappings.
type sharedTable struct {
	rowmap.Table
	first *tableUse
	depth int
}

// share adds a use to its table. A column that the use does not map is NULL in its
// rows. written holds the tables that the same mapping has used so far.
func (c *compiler) share(u *tableUse, written []*rowmap.Table) {
	i := slices.IndexFunc(c.tables, func(t *sharedTable) bool { return strings.EqualFold(t.Name, u.spec.Name) })
	if i < 0 {
		table := u.table
		table.Columns = slices.Clone(table.Columns)
		table.ParentColumns, table.IDs.Prefixes = nil, nil
		i = len(c.tables)
		c.tables = append(c.tables, &sharedTable{Table: table, first: u})
	}
	t := c.tables[i]
	if !u.isChild() && slices.Contains(written, &t.Table) {
		u.errorf("it is in the mapping twice")
	}
	if t.first.signature() != u.signature() && len(u.table.DocKey) > 0 && len(t.DocKey) > 0 {
		u.errorf("it is also at %s, and both must have the same name, primary_key, history, on_delete, replace_strategy, "+
			"and columns for $._id, $._origin and $._written_at%s", t.first.location, u.furtherAgreement())
	}
	t.depth = max(t.depth, u.depth)
	t.IDs.Prefixes = append(t.IDs.Prefixes, u.table.IDs.Prefixes...)

	u.compiled.Table = &t.Table
	for n, cell := range u.cells {
		cell.Column = t.column(u, u.table.Columns[n])
		if cell.Parent >= 0 {
			cell.Parent = u.parent.compiled.Cells[cell.Parent].Column
			if !slices.Contains(t.ParentColumns, cell.Column) {
				t.ParentColumns = append(t.ParentColumns, cell.Column)
			}
		}
		u.compiled.Cells = append(u.compiled.Cells, cell)
	}
	if overflow := u.compiled.Overflow; overflow != nil {
		overflow.Column = u.compiled.Cells[overflow.Column].Column
	}
	u.shareHistory()
	if len(u.table.ParentColumns) > 0 {
		t.Parents = append(t.Parents, u.parent.compiled.Table)
	}
	key := u.foreignKey()
	if u == t.first {
		t.ForeignKey = key
	} else if key == nil || t.ForeignKey == nil || key.Parent != t.ForeignKey.Parent || !slices.Equal(key.Columns, t.ForeignKey.Columns) {
		t.ForeignKey = nil
	}
}

// signature returns the settings on which all the uses of a table must agree.
func (u *tableUse) signature() string {
	t := &u.table
	text := fmt.Sprintf("%q %q %q %q %v %v %v %v %q %q %q", t.Name, t.Names(t.Key), t.Serial, t.Names(t.DocKey), t.InPlace,
		t.OnTombstone, t.OnUnmatched, t.IDs.Expr, t.IDs.StrippedPrefix, t.Stamp, t.Names(t.Op))
	if t.History != nil {
		text += fmt.Sprintf(" %q %q", u.historyHead().spec.Name, t.Names(t.Rev))
	}
	return text
}

// furtherAgreement names the parts of the signature that only some tables have.
func (u *tableUse) furtherAgreement() string {
	switch {
	case u.hasHistoryParent():
		return ", and be under the same history table"
	case u.table.History != nil:
		return ", and for $._rev and $._op"
	case u.table.HasDeletedAt():
		return ", and for $._op"
	}
	return ""
}

// column returns the index of a use's column, and adds the column if it is new.
func (t *sharedTable) column(u *tableUse, column rowmap.Column) int {
	i := columnIndex(&t.Table, column.Name)
	if i < 0 {
		t.Columns = append(t.Columns, column)
		return len(t.Columns) - 1
	}
	known := &t.Columns[i]
	switch {
	case u == t.first || column.Type.Kind == coltype.Unstated:
	case known.Type.Kind == coltype.Unstated:
		known.Type = column.Type
	case known.Type != column.Type:
		u.within("column", column.Name, 0).errorf("it has another type at %s; give both the same", t.first.location)
	}
	known.Stringified = known.Stringified && column.Stringified
	return i
}

// foreignKey returns the constraint that the use's rows always meet, or nil.
func (u *tableUse) foreignKey() *rowmap.ForeignKey {
	if u.parent == nil || u.table.History != nil {
		return nil
	}
	own, parents := &u.table, &u.parent.table
	outlivesParent := parents.OnTombstone == rowmap.Delete && own.OnTombstone != rowmap.Delete ||
		parents.OnUnmatched == rowmap.Delete && own.OnUnmatched != rowmap.Delete
	if outlivesParent || len(parents.Key) == 0 || len(parents.Key) != len(u.references) {
		return nil
	}
	key := &rowmap.ForeignKey{Parent: u.parent.compiled.Table}
	for _, column := range parents.Key {
		n := slices.Index(u.references, column)
		if n < 0 {
			return nil
		}
		key.Columns = append(key.Columns, u.compiled.Cells[own.ParentColumns[n]].Column)
	}
	return key
}

func (c *compiler) orderedTables() (tables []*rowmap.Table) {
	slices.SortStableFunc(c.tables, func(a, b *sharedTable) int { return a.depth - b.depth })
	for i, t := range c.tables {
		t.Index = i
		if t.ForeignKey != nil && !slices.Contains(tables, t.ForeignKey.Parent) {
			t.ForeignKey = nil // Another mapping has put the parent deeper.
		} else if t.ForeignKey != nil && t.OnUnmatched != rowmap.Delete && len(t.ForeignKey.Parent.IDs.Prefixes) > 1 {
			t.ForeignKey = nil // Its rows stay when another mapping gives the parent's row a new key.
		}
		tables = append(tables, &t.Table)
	}
	return tables
}
