package mapping

import (
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// changeIDSize is the length of a change_id, which is 16 bytes in hex.
const changeIDSize = 32

func (u *tableUse) hasHistoryParent() bool { return u.parent != nil && u.parent.table.History != nil }

// historyHead returns the use of a history table's [rowmap.History.Head].
func (u *tableUse) historyHead() *tableUse {
	if u.hasHistoryParent() {
		return u.parent.historyHead()
	}
	return u
}

// compileHistory adds the columns that a history table lacks, and chooses its key.
func (u *tableUse) compileHistory(idPrefix string, hasValidColumns bool) {
	t := &u.table
	t.History = &rowmap.History{}
	u.checkHistorySettings()
	u.addDocKeyColumns()
	u.chooseDocKey(idPrefix, hasValidColumns)

	integer := coltype.Declared{Kind: coltype.Integer}
	if !u.hasHistoryParent() {
		t.Rev = u.requirePlainColumn("_rev", "doc_rev", coltype.Declared{Kind: coltype.Text, Size: 255})
		t.Op = u.requirePlainColumn("_op", "op", coltype.Declared{Kind: coltype.Text, Size: len("upsert")})
		t.History.ChangeID = u.addSinkColumn("change_id", coltype.Declared{Kind: coltype.Text, Size: changeIDSize})
		t.History.MappingID = u.addSinkColumn("mapping_id", coltype.Declared{Kind: coltype.Text, Size: rowmap.IDSize})
		if t.Stamp == "" {
			t.Stamp = "written_at"
		}
	}
	t.History.Number = u.addSinkColumn("change_number", integer)
	if u.isChild() {
		t.History.Position = u.addSinkColumn("change_row", integer)
	}
	t.Key = slices.Concat(t.DocKey, t.History.Number, t.History.Position)
}

// checkHistorySettings refuses the settings that would change or delete rows.
func (u *tableUse) checkHistorySettings() {
	kind := "a history table"
	if !u.spec.History {
		kind = "a child of the history table " + u.spec.Parent
	}
	if u.spec.OnDelete != "" && !strings.EqualFold(string(u.spec.OnDelete), string(Ignore)) {
		u.errorf("it is %s, which keeps its rows when a document is deleted; leave out on_delete", kind)
	}
	if u.spec.ReplaceStrategy != "" {
		u.errorf("it is %s, which never replaces a row; leave out replace_strategy", kind)
	}
}

// addDocKeyColumns adds the id unless it is mapped, and likewise the origin if the parent has it.
// A child stores the id as its parent does, which may be as a hash.
func (u *tableUse) addDocKeyColumns() {
	if u.parent == nil || len(u.parent.table.DocKey) == 0 {
		if u.bestColumn("_id") < 0 {
			u.addImplicitColumn(rowmap.Column{Name: "doc_id"}, "_id", plainExpr("_id"))
		}
		return
	}
	specials, names := []string{"_id", "_origin"}, []string{"doc_id", "origin"}
	for n, column := range u.parent.table.DocKey {
		if u.bestColumn(specials[n]) < 0 {
			u.addImplicitColumn(rowmap.Column{Name: names[n], Type: u.parent.table.Columns[column].Type}, specials[n], u.parent.exprOf(column))
		}
	}
}

// requirePlainColumn returns the column that holds a special name without a transform. It adds one if there is none.
func (u *tableUse) requirePlainColumn(special, name string, declared coltype.Declared) []int {
	i := u.bestColumn(special)
	if i < 0 || !u.exprOf(i).IsPlain() {
		return []int{u.addImplicitColumn(rowmap.Column{Name: name, Type: declared}, special, plainExpr(special))}
	}
	if column := u.table.Columns[i]; !column.Type.Kind.In(coltype.Unstated, coltype.Text) {
		u.within("column", column.Name, 0).errorf("the type of $.%s in a history table is text", special)
	}
	return []int{i}
}

func (u *tableUse) addImplicitColumn(column rowmap.Column, special string, e *expr.Expr) int {
	if columnIndex(&u.table, column.Name) >= 0 {
		u.errorf("a history table needs a column for $.%s, and the name %s is taken; map $.%[1]s itself to one more column", special, column.Name)
	}
	return u.appendColumn(column, e)
}

// addSinkColumn adds a column that the sink fills.
func (u *tableUse) addSinkColumn(name string, declared coltype.Declared) []int {
	if columnIndex(&u.table, name) >= 0 {
		u.errorf("the sink fills the column %s of a history table, so give your column another name", name)
	}
	return []int{u.appendColumn(rowmap.Column{Name: name, Type: declared}, &expr.Expr{})}
}

func plainExpr(special string) *expr.Expr {
	e, _ := expr.Compile("$."+special, "", 0, nil) // The path is valid.
	return e
}

// shareHistory completes the History of the shared table, once the use's cells are compiled.
func (u *tableUse) shareHistory() {
	history := u.compiled.Table.History
	if history == nil {
		return
	}
	history.Head = u.historyHead().compiled.Table
	for n, cell := range u.compiled.Cells {
		e := u.exprOf(n)
		needsNoField := slices.ContainsFunc([]string{"_id", "_origin", "_rev", "_op"}, e.DependsOnlyOn)
		isKnown := slices.ContainsFunc(history.BareCells, func(known rowmap.Cell) bool { return known.Column == cell.Column })
		if needsNoField && !isKnown {
			history.BareCells = append(history.BareCells, rowmap.Cell{Column: cell.Column, Expr: e, Parent: -1})
		}
	}
}

// refuseKeyOfChange refuses a key that differs for each change of a document, in a table without
// history. Its author expects a row for each change, and would get only the latest.
func (u *tableUse) refuseKeyOfChange() {
	refuse := func(special string) {
		u.errorf("its primary_key includes $.%s, as if it kept a row for each change, but each change would replace the rows of the last; "+
			`set "history": true to keep them all, or take that column out of the key`, special)
	}
	if slices.ContainsFunc(u.spec.PrimaryKey, u.isStamp) {
		refuse("_written_at")
		return
	}
	for _, special := range []string{"_rev", "_op"} {
		mentionsIt := func(column int) bool {
			e := u.cells[column].Expr
			return e != nil && e.Mentions(special)
		}
		if slices.ContainsFunc(u.table.Key, mentionsIt) {
			refuse(special)
			return
		}
	}
}
