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

// chooseOwner finds the columns that tell whose a row is. Unless the columns
// are sound, their mistakes explain why there are none.
func (p *part) chooseOwner(idPrefix string, sound bool) {
	id := p.bestColumn("_id")
	if id < 0 {
		if sound {
			p.mistake("no column is derived from $._id, and a deleted document has nothing else by which to find its rows; " +
				`add a column such as "doc_id": "$._id"`)
		}
		return
	}
	p.table.Owner, p.table.IDs = []int{id}, rowmap.IDRule{Prefixes: []string{idPrefix}}
	if e := p.exprOf(id); !e.IsPlain() {
		rule := &p.table.IDs
		rule.Expr, rule.Reversed = e, !e.OneToOne()
		if rule.Reversed {
			rule.Stripped = cmp.Or(e.Removes(), idPrefix)
		}
		if rule.Reversed && sound && !stripsPrefix(rule) {
			p.within("column", p.table.Columns[id].Name, 0).mistake("its transform could give two ids one value, and one document would then delete the other's rows; " +
				"map $._id itself to one more column or, if the transform only strips a prefix, match on that id_prefix")
		}
	}
	if kind := p.table.Columns[id].Type.Kind; !slices.Contains([]coltype.Kind{coltype.Unstated, coltype.Text, coltype.Integer, coltype.Decimal}, kind) {
		p.within("column", p.table.Columns[id].Name, 0).mistake("rows are found by it, so its type must be text, integer or decimal")
	}
	usesOrigin := slices.ContainsFunc(p.cells, func(c rowmap.Cell) bool { return c.Expr != nil && c.Expr.Mentions("_origin") })
	if origin := p.bestColumn("_origin"); origin >= 0 && p.exprOf(origin).IsPlain() {
		p.table.Owner = append(p.table.Owner, origin)
	} else if usesOrigin {
		p.mistake("it transforms $._origin, so databases would delete each other's rows; map $._origin itself to one more column")
	} else if p.parent != nil && len(p.parent.table.Owner) > 1 && sound {
		p.mistake("its parent maps $._origin, so it must too, or databases would delete each other's rows")
	}
	isInherited := func(column int) bool {
		return slices.Contains(p.table.Links, column) || slices.Contains(p.table.Owner, column)
	}
	if p.spec.SourceArray != "" && len(p.table.Key) > 0 && !slices.ContainsFunc(p.table.Key, func(column int) bool { return !isInherited(column) }) {
		p.mistake("its primary_key is the same for every element; add a column that tells them apart, such as $._key")
	}
}

// stripsPrefix reports whether a rule takes any id, by trying some.
func stripsPrefix(rule *rowmap.IDRule) bool {
	for n := 1; n <= 64 && rule.Stripped != ""; n++ {
		if _, err := rule.Value(&couchflow.Change{ID: rule.Stripped + strings.Repeat("1", n)}); err == nil {
			return true
		}
	}
	return false
}

// bestColumn returns a column that follows from a special name, or -1. One that
// holds the value itself is best, and then one in a key.
func (p *part) bestColumn(special string) (best int) {
	best, bestScore := -1, -1
	for i := range p.cells {
		e, score := p.exprOf(i), 0
		if !e.DependsOnlyOn(special) {
			continue
		}
		if e.IsPlain() {
			score += 4
		}
		if e.OneToOne() {
			score += 2
		}
		if slices.Contains(p.table.Key, i) || slices.Contains(p.table.Links, i) {
			score++
		}
		if score > bestScore {
			best, bestScore = i, score
		}
	}
	return best
}

// exprOf follows a foreign key that is filled in to the column that it copies.
func (p *part) exprOf(column int) *expr.Expr {
	if cell := p.cells[column]; cell.Expr == nil {
		return p.parent.exprOf(cell.Parent)
	}
	return p.cells[column].Expr
}
