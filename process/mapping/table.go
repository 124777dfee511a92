package mapping

import (
	"cmp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A tableUse is one Table of one mapping, while it is compiled. Several uses may
// write to the same [sharedTable].
type tableUse struct {
	location
	spec   Table
	parent *tableUse
	// depth is the number of scopes that enclose the scope of a row.
	depth int
	table rowmap.Table
	// cells has an element for each of the table's columns.
	cells    []rowmap.Cell
	compiled *rowmap.Part
	// references are the parent's columns, for each of the table's ParentColumns.
	references []int
}

// compileTables compiles the tables of a mapping, parents first.
func (c *compiler) compileTables(here location, m *rowmap.Mapping, specs []Table) {
	uses := make([]*tableUse, len(specs))
	var visit func(i int, trail []int) *tableUse
	visit = func(i int, trail []int) *tableUse {
		if uses[i] != nil {
			return uses[i]
		}
		u := &tableUse{location: here.within("table", cmp.Or(specs[i].Name, "without a name"), specs[i].line), spec: specs[i]}
		trail = append(trail, i)
		if j := u.findParent(specs, trail); j >= 0 {
			u.parent = visit(j, trail)
		}
		u.compile(m.IDPrefix)
		c.share(u, m.Tables)
		u.keepReferencedValues()
		if u.parent == nil {
			m.Roots = append(m.Roots, u.compiled)
		} else {
			u.parent.compiled.Children = append(u.parent.compiled.Children, u.compiled)
		}
		m.Tables = append(m.Tables, u.compiled.Table)
		uses[i] = u
		return u
	}
	for i := range specs {
		visit(i, nil)
	}
}

// findParent returns the index in specs of the parent table, or -1. The trail holds the
// indexes of the tables being compiled, from a descendant up to u.
func (u *tableUse) findParent(specs []Table, trail []int) int {
	isParent := func(t Table) bool { return t.Name == u.spec.Parent }
	i := slices.IndexFunc(specs, isParent)
	switch {
	case u.spec.Parent == "":
	case i < 0:
		u.errorf("its parent %s is not a table of this mapping", u.spec.Parent)
	case slices.Contains(trail, i):
		var names []string
		for _, j := range trail[slices.Index(trail, i):] {
			names = append(names, specs[j].Name)
		}
		u.errorf("its parents form a cycle: %s -> %s", strings.Join(names, " -> "), u.spec.Parent)
	case slices.ContainsFunc(specs[i+1:], isParent):
		u.errorf("its parent %s is in the mapping twice", u.spec.Parent)
	default:
		return i
	}
	return -1
}

func (u *tableUse) compile(idPrefix string) {
	u.table.Name = u.spec.Name
	u.compiled = &rowmap.Part{}
	u.checkName(u.spec.Name)
	if u.parent != nil {
		u.depth = u.parent.depth
		u.compiled.Ancestors = u.parent.compiled.Ancestors + 1
	} else if u.isOrphan() {
		u.depth = rawjson.MaxDepth // The depth is unknown, so allow any number of _parent steps.
	}
	u.compileFilter()
	if u.spec.SourceArray != "" {
		array, err := expr.ParseArrayPath(u.spec.SourceArray, u.depth)
		u.within("source_array", "", 0).addErrors(err)
		u.compiled.Array = array
	}
	if u.isChild() {
		u.depth++
	}
	errorsBefore := len(u.compiler.errors)
	for _, column := range u.spec.Columns {
		u.addColumn(column)
	}
	u.link()
	hasValidColumns := len(u.compiler.errors) == errorsBefore && !u.isOrphan()
	if u.spec.History || u.hasHistoryParent() {
		u.compileHistory(idPrefix, hasValidColumns)
	} else {
		u.chooseKey()
		u.refuseKeyOfChange()
		u.chooseDeleteActions()
		u.chooseDocKey(idPrefix, hasValidColumns)
		u.chooseSoftDeleteOp()
	}
	u.checkStampName()
	u.chooseRoles()
}

// compileFilter compiles the table's own match.
func (u *tableUse) compileFilter() {
	here := u.within("match", "", u.spec.Match.line)
	filter := u.compiler.compileMatch(here, u.spec.Match)
	switch {
	case filter.IDPrefix == "" && filter.Condition == nil:
	case u.spec.Parent == "":
		here.errorf("only a table with a parent has a match of its own; give this table a parent, or a mapping of its own")
	default:
		u.compiled.Filter = filter
	}
}

func (u *tableUse) isChild() bool { return u.spec.Parent != "" || u.spec.SourceArray != "" }

// isOrphan reports whether the table names a parent that was not found.
func (u *tableUse) isOrphan() bool { return u.spec.Parent != "" && u.parent == nil }

func columnIndex(t *rowmap.Table, name string) int {
	return slices.IndexFunc(t.Columns, func(c rowmap.Column) bool { return strings.EqualFold(c.Name, name) })
}

func (u *tableUse) addColumn(spec Column) {
	here := u.within("column", spec.Name, spec.line)
	here.checkName(spec.Name)
	if columnIndex(&u.table, spec.Name) >= 0 {
		here.errorf("it is given twice")
	}
	e, err := expr.Compile(spec.Path, spec.Transform, u.depth, u.compiler.transforms)
	here.addErrors(err)
	if spec.Overflow {
		u.addOverflow(here, spec, e)
		return
	}
	if len(spec.Except) > 0 {
		here.errorf(`only an overflow column leaves paths out; set "overflow": true, or take out "except"`)
	}
	if e.Mentions("_written_at") {
		u.setStamp(here, spec, e)
		return
	}
	column := rowmap.Column{Name: spec.Name, Type: e.Type(), Stringified: e.Stringifies()}
	if spec.Type != "" {
		column.Type, err = coltype.ParseDeclared(spec.Type)
		here.addErrors(err)
	}
	u.appendColumn(column, e)
}

// appendColumn adds a column that an expression fills, and returns its index.
func (u *tableUse) appendColumn(column rowmap.Column, e *expr.Expr) int {
	u.table.Columns = append(u.table.Columns, column)
	u.cells = append(u.cells, rowmap.Cell{Expr: e, Parent: -1, AsksForContainer: e.AsksForContainer(u.depth)})
	return len(u.cells) - 1
}

// setStamp takes a column for $._written_at. The sink fills that column when it commits, so
// the mapping never has the value.
func (u *tableUse) setStamp(here location, spec Column, e *expr.Expr) {
	declared, _ := coltype.ParseDeclared(spec.Type) // An invalid type is no timestamp.
	switch {
	case !e.IsPlain():
		here.errorf("$._written_at cannot go through a transform, since the sink sets it when it commits")
	case spec.Type != "" && declared.Kind != coltype.Timestamp:
		here.errorf("the type of $._written_at is timestamp")
	case u.table.Stamp != "":
		here.errorf("the column %s already holds $._written_at", u.table.Stamp)
	}
	u.table.Stamp = cmp.Or(u.table.Stamp, spec.Name)
}

func (u *tableUse) isStamp(column string) bool {
	return u.table.Stamp != "" && strings.EqualFold(column, u.table.Stamp)
}

func (u *tableUse) checkStampName() {
	t := &u.table
	if t.Stamp != "" && columnIndex(t, t.Stamp) >= 0 || t.HasDeletedAt() && u.isStamp(rowmap.DeletedAt) {
		u.errorf("the column %s cannot hold both $._written_at and another value; rename one of the two", t.Stamp)
	}
}

// chooseSoftDeleteOp finds the column that a soft delete must set to its operation.
func (u *tableUse) chooseSoftDeleteOp() {
	if !u.table.HasDeletedAt() {
		return
	}
	for i, cell := range u.cells {
		if cell.Expr == nil || !cell.Expr.Mentions("_op") {
			continue
		}
		if !cell.Expr.IsPlain() {
			u.within("column", u.table.Columns[i].Name, 0).errorf("a soft delete sets $._op as it is, so it cannot go through a transform")
		}
		u.table.Op = append(u.table.Op, i)
	}
}

// link ties the foreign key to the parent's columns.
func (u *tableUse) link() {
	names, references := u.spec.ForeignKey, u.spec.References
	if len(names)+len(references) == 0 || u.isOrphan() {
		return
	}
	if u.parent == nil {
		u.errorf("it has a foreign_key and no parent")
		return
	}
	if len(references) == 0 {
		references = u.parent.spec.PrimaryKey
	}
	if len(references) == 0 && u.hasHistoryParent() {
		references = u.parent.table.Names(u.parent.table.DocKey)
	}
	if len(names) != len(references) {
		u.errorf("its foreign_key has %d columns and references %d", len(names), len(references))
		return
	}
	for n, name := range names {
		from := columnIndex(&u.parent.table, references[n])
		if from < 0 {
			u.errorf("its foreign_key references %s, which is not a mapped column of %s", references[n], u.spec.Parent)
			continue
		}
		i := columnIndex(&u.table, name)
		if i < 0 {
			u.checkName(name)
			i = len(u.cells)
			u.table.Columns = append(u.table.Columns, rowmap.Column{Name: name})
			u.cells = append(u.cells, rowmap.Cell{})
		}
		if u.table.Columns[i].Type.Kind == coltype.Unstated {
			u.table.Columns[i].Type = u.parent.table.Columns[from].Type
		}
		u.cells[i].Parent = from
		u.table.ParentColumns = append(u.table.ParentColumns, i)
		u.references = append(u.references, from)
	}
}

func (u *tableUse) chooseKey() {
	strategy := ReplaceStrategy(strings.ToLower(string(u.spec.ReplaceStrategy)))
	u.table.InPlace = strategy == Merge || !u.isChild()
	switch {
	case strategy != "" && strategy != Merge && strategy != DeleteInsert:
		u.errorf("the replace_strategy %q is neither delete_insert nor merge", u.spec.ReplaceStrategy)
	case strategy == Merge && u.parent != nil && !u.parent.table.InPlace:
		u.errorf("it cannot merge while the rows of its parent are replaced; give %s the replace_strategy merge too", u.spec.Parent)
	case u.table.InPlace && len(u.spec.PrimaryKey) == 0:
		u.errorf(`it has no primary_key, by which to update its rows; add one or, to keep a row for each change, set "history": true`)
	}
	for _, name := range u.spec.PrimaryKey {
		switch i := columnIndex(&u.table, name); {
		case u.isStamp(name): // See refuseKeyOfChange.
		case i < 0 && !u.table.InPlace && len(u.spec.PrimaryKey) == 1 && strings.EqualFold(name, "id"):
			u.table.Serial = name
		case i < 0 && !u.isOrphan():
			u.errorf("its primary_key %s is not among its columns", name)
		case i >= 0 && !slices.Contains(u.table.Key, i):
			u.table.Key = append(u.table.Key, i)
		}
	}
}

func (u *tableUse) chooseDeleteActions() {
	t := &u.table
	if u.parent != nil { // The children of a soft-deleted row are kept.
		follow := func(parents rowmap.Action) rowmap.Action {
			if parents == rowmap.SoftDelete {
				return rowmap.Keep
			}
			return parents
		}
		t.OnTombstone, t.OnUnmatched = follow(u.parent.table.OnTombstone), follow(u.parent.table.OnUnmatched)
	}
	switch OnDelete(strings.ToLower(string(u.spec.OnDelete))) {
	case "":
	case Delete:
		t.OnTombstone, t.OnUnmatched = rowmap.Delete, rowmap.Delete
	case Ignore:
		t.OnTombstone = rowmap.Keep
	case Soft:
		t.OnTombstone, t.OnUnmatched = rowmap.SoftDelete, rowmap.SoftDelete
		if columnIndex(t, rowmap.DeletedAt) >= 0 {
			u.errorf("a soft delete sets the column %s, so that column cannot be mapped", rowmap.DeletedAt)
		}
	default:
		u.errorf("on_delete %q is none of delete, ignore and soft", u.spec.OnDelete)
	}
}
