package mapping

import (
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A sharedTable gathers the parts that write to one table.
type sharedTable struct {
	rowmap.Table
	first *part
	depth int
}

// share adds a part to its table. A column that it does not map is NULL in its
// rows. written are the tables of its mapping so far.
func (c *compiler) share(p *part, written []*rowmap.Table) {
	i := slices.IndexFunc(c.tables, func(t *sharedTable) bool { return strings.EqualFold(t.Name, p.spec.Name) })
	if i < 0 {
		i, c.tables = len(c.tables), append(c.tables, &sharedTable{Table: p.table, first: p})
		t := c.tables[i]
		t.Columns, t.Links, t.IDs.Prefixes = slices.Clone(t.Columns), nil, nil
	}
	t := c.tables[i]
	if !p.isChild() && slices.Contains(written, &t.Table) {
		p.mistake("it is in the mapping twice")
	}
	if first, own := t.first.treatment(), p.treatment(); first != own && len(p.table.Owner) > 0 && len(t.Owner) > 0 {
		p.mistake("it is also at %s, and both must have the same name, primary_key, on_delete, replace_strategy, and columns for $._id and $._origin", t.first.place)
	}
	t.depth, t.IDs.Prefixes = max(t.depth, p.depth), append(t.IDs.Prefixes, p.table.IDs.Prefixes...)

	p.compiled.Table = &t.Table
	for n, cell := range p.cells {
		if cell.Column = t.column(p, p.table.Columns[n]); cell.Parent >= 0 {
			cell.Parent = p.parent.compiled.Cells[cell.Parent].Column
			if !slices.Contains(t.Links, cell.Column) {
				t.Links = append(t.Links, cell.Column)
			}
		}
		p.compiled.Cells = append(p.compiled.Cells, cell)
	}
	if len(p.table.Links) > 0 {
		t.Parents = append(t.Parents, p.parent.compiled.Table)
	}
	if key := p.foreignKey(); p == t.first {
		t.ForeignKey = key
	} else if key == nil || t.ForeignKey == nil || key.Parent != t.ForeignKey.Parent || !slices.Equal(key.Columns, t.ForeignKey.Columns) {
		t.ForeignKey = nil
	}
}

// treatment is what all the parts of a table must agree on.
func (p *part) treatment() string {
	t := &p.table
	return fmt.Sprintf("%q %q %q %q %v %v %v %v %q", t.Name, t.Names(t.Key), t.Serial, t.Names(t.Owner), t.InPlace, t.OnTombstone, t.OnLeave, t.IDs.Expr, t.IDs.Stripped)
}

// column returns the index of a part's column, which it adds if it is new.
func (t *sharedTable) column(p *part, column rowmap.Column) int {
	i := columnIndex(&t.Table, column.Name)
	if i < 0 {
		t.Columns = append(t.Columns, column)
		return len(t.Columns) - 1
	}
	switch known := &t.Columns[i]; {
	case p == t.first || column.Type.Kind == coltype.Unstated:
	case known.Type.Kind == coltype.Unstated:
		known.Type = column.Type
	case known.Type != column.Type:
		p.within("column", column.Name, 0).mistake("it has another type at %s; give both the same", t.first.place)
	}
	t.Columns[i].Stringified = t.Columns[i].Stringified && column.Stringified
	return i
}

// foreignKey returns the constraint that the part's rows always meet, if any.
func (p *part) foreignKey() *rowmap.ForeignKey {
	if p.parent == nil {
		return nil
	}
	own, parents := &p.table, &p.parent.table
	outlives := parents.OnTombstone == rowmap.Delete && own.OnTombstone != rowmap.Delete || parents.OnLeave == rowmap.Delete && own.OnLeave != rowmap.Delete
	if outlives || len(parents.Key) == 0 || len(parents.Key) != len(p.references) {
		return nil
	}
	key := &rowmap.ForeignKey{Parent: p.parent.compiled.Table}
	for _, column := range parents.Key {
		n := slices.Index(p.references, column)
		if n < 0 {
			return nil
		}
		key.Columns = append(key.Columns, p.compiled.Cells[own.Links[n]].Column)
	}
	return key
}

func (c *compiler) orderedTables() (tables []*rowmap.Table) {
	slices.SortStableFunc(c.tables, func(a, b *sharedTable) int { return a.depth - b.depth })
	for i, t := range c.tables {
		t.Index = i
		if t.ForeignKey != nil && !slices.Contains(tables, t.ForeignKey.Parent) {
			t.ForeignKey = nil // Another mapping has put the parent deeper.
		} else if t.ForeignKey != nil && t.OnLeave != rowmap.Delete && len(t.ForeignKey.Parent.IDs.Prefixes) > 1 {
			t.ForeignKey = nil // Its rows stay when another mapping gives the parent's a new key.
		}
		tables = append(tables, &t.Table)
	}
	return tables
}
