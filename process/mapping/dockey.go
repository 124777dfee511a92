package mapping

import (
	"cmp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// chooseDocKey finds the columns that identify the document which a row came from.
// If some columns are invalid, it leaves out the errors that may only follow from theirs.
func (u *tableUse) chooseDocKey(idPrefix string, hasValidColumns bool) {
	id := u.bestColumn("_id")
	if id < 0 {
		if hasValidColumns {
			u.errorf("no column is derived from $._id, and a deleted document has nothing else by which to find its rows; " +
				`add a column such as "doc_id": "$._id"`)
		}
		return
	}
	idColumn := u.table.Columns[id]
	atID := u.within("column", idColumn.Name, 0)
	u.table.DocKey = []int{id}
	u.table.IDs = rowmap.IDRule{Prefixes: []string{idPrefix}}
	if e := u.exprOf(id); !e.IsPlain() {
		rule := &u.table.IDs
		rule.Expr = e
		rule.MustRoundTrip = !e.OneToOne()
		if rule.MustRoundTrip {
			rule.StrippedPrefix = cmp.Or(e.RemovedText(), idPrefix)
		}
		if rule.MustRoundTrip && hasValidColumns && !stripsPrefix(rule) {
			atID.errorf("its transform could give two ids one value, and one document would then delete the other's rows; " +
				"map $._id itself to one more column or, if the transform only strips a prefix, match on that id_prefix")
		}
	}
	if !idColumn.Type.Kind.In(coltype.Unstated, coltype.Text, coltype.Integer, coltype.Decimal) {
		atID.errorf("rows are found by this column, so its type must be text, integer or decimal")
	}
	usesOrigin := slices.ContainsFunc(u.cells, func(c rowmap.Cell) bool { return c.Expr != nil && c.Expr.Mentions("_origin") })
	if origin := u.bestColumn("_origin"); origin >= 0 && u.exprOf(origin).IsPlain() {
		u.table.DocKey = append(u.table.DocKey, origin)
	} else if usesOrigin {
		u.errorf("it transforms $._origin, so databases would delete each other's rows; map $._origin itself to one more column")
	} else if u.parent != nil && len(u.parent.table.DocKey) > 1 && hasValidColumns {
		u.errorf("its parent maps $._origin, so it must too, or databases would delete each other's rows")
	}
	variesByElement := func(column int) bool {
		return !slices.Contains(u.table.ParentColumns, column) && !slices.Contains(u.table.DocKey, column)
	}
	if u.spec.SourceArray != "" && len(u.table.Key) > 0 && !slices.ContainsFunc(u.table.Key, variesByElement) {
		u.errorf("its primary_key is the same for every element; add a column that tells them apart, such as $._key")
	}
}

// stripsPrefix reports whether a rule accepts any id with its prefix, by trying some ids.
func stripsPrefix(rule *rowmap.IDRule) bool {
	for n := 1; n <= 64 && rule.StrippedPrefix != ""; n++ {
		if _, err := rule.Value(&couchflow.Change{ID: rule.StrippedPrefix + strings.Repeat("1", n)}); err == nil {
			return true
		}
	}
	return false
}

// bestColumn returns a column that depends only on a special name such as _id, or -1.
// It prefers a column that holds the value unchanged, and then a column in a key.
func (u *tableUse) bestColumn(special string) (best int) {
	best, bestScore := -1, -1
	for i := range u.cells {
		e := u.exprOf(i)
		if !e.DependsOnlyOn(special) {
			continue
		}
		score := 0
		if e.IsPlain() {
			score += 4
		}
		if e.OneToOne() {
			score += 2
		}
		if slices.Contains(u.table.Key, i) || slices.Contains(u.table.ParentColumns, i) {
			score++
		}
		if score > bestScore {
			best, bestScore = i, score
		}
	}
	return best
}

// exprOf returns a column's expression. For a foreign key column that was added
// automatically, it returns the expression of the parent's column.
func (u *tableUse) exprOf(column int) *expr.Expr {
	if cell := u.cells[column]; cell.Expr == nil {
		return u.parent.exprOf(cell.Parent)
	}
	return u.cells[column].Expr
}
