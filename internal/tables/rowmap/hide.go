package rowmap

// What a part leaves out or transforms stays out of all the mapping's overflow columns, even where the part has no rows.

import (
	"slices"

	"github.com/couchflow/couchflow/internal/tables/expr"
)

// hidesValues reports whether the part or a descendant takes some value only through a transform.
func (p *Part) hidesValues() bool {
	return slices.ContainsFunc(p.Cells, Cell.hidesValue) || slices.ContainsFunc(p.Children, (*Part).hidesValues)
}

func (c Cell) hidesValue() bool { return c.isTransformOnly() && c.Expr.ReadsBody() }

func (c Cell) isTransformOnly() bool { return c.Expr != nil && !c.Expr.IsPlain() && c.Role != Derived }

// findSecrets sets hasSecrets. The part's children must have it already.
func (p *Part) findSecrets() {
	p.hasSecrets = p.Overflow != nil && len(p.Overflow.Except) > 0 ||
		slices.ContainsFunc(p.Cells, Cell.isTransformOnly) ||
		slices.ContainsFunc(p.Children, func(child *Part) bool { return child.hasSecrets })
}

// hide marks what the part and its descendants would keep out of overflow columns, if the scope had a row.
// transformed is the mark for the values that transforms read.
func (p *Part) hide(scope *expr.Scope, transformed expr.Mark) {
	for _, cell := range p.Cells {
		if cell.isTransformOnly() {
			cell.Expr.Mark(scope, transformed)
		}
	}
	if p.Overflow != nil {
		for _, path := range p.Overflow.Except {
			path.Mark(scope, expr.Excepted)
		}
	}
	for _, child := range p.Children {
		child.hideWithin(scope, transformed)
	}
}

// hideWithin is [Part.hide] for each row that a child could have under its parent's scope.
func (p *Part) hideWithin(outer *expr.Scope, transformed expr.Mark) {
	switch {
	case !p.hasSecrets:
	case p.Array == nil:
		p.hide(outer.Nested(), transformed)
	default:
		for _, scope := range append(p.Array.Select(outer).PossibleRows(outer), outer.MissingElement()) {
			p.hide(scope, transformed)
		}
	}
}
