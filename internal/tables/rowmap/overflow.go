package rowmap

import (
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// An Overflow fills a column with what lies at Path and is in no other column or table.
type Overflow struct {
	Column int
	Path   *expr.Path
	Except []*expr.Path
}

// A Role says what a cell does with a value that its column cannot take.
type Role int

// The roles. All the cells of a part without an [Overflow] are Strict.
const (
	// Strict rejects the document.
	Strict Role = iota
	// Spills leaves the value to an overflow column.
	Spills
	// Derived gives NULL, since the cell transforms a value that another cell of its part takes as it is.
	Derived
)

// RealColumns returns the type that a column has in the database, and whether it refuses NULL.
type RealColumns func(t *Table, column int) (realType *coltype.Type, isNotNull bool)

// DeclaredColumns is the [RealColumns] of tables that have the types which their mappings declare.
func DeclaredColumns(t *Table, column int) (*coltype.Type, bool) {
	return t.Columns[column].Type.Type(), false
}

// Gaps calls visit for each value of a document that had no column or did not fit its column.
// [Mapping.AppendRows] must have made the document's rows. It visits a path once for each element that has it.
func (m *Mapping) Gaps(document *expr.Scope, visit func(expr.Gap)) {
	document.Gaps(m.Roots[0].Table.Index, visit)
}

// storedMark returns the mark for the values that the table holds.
func (t *Table) storedMark() expr.Mark {
	if t.History != nil {
		return expr.StoredInHistory
	}
	return expr.Stored
}

// A pendingOverflow is an overflow column of a row, which is filled once all the rows have taken their values.
type pendingOverflow struct {
	part   *Part
	values []string
	claim  expr.Overflow
}

func (p *Part) claim(scope *expr.Scope) expr.Overflow {
	for _, path := range p.Overflow.Except {
		path.Mark(scope, expr.Excepted)
	}
	return p.Overflow.Path.Claim(scope, p.Table.Index, p.Ancestors, p.Table.storedMark())
}

// fillOverflows fills the overflow columns. It fails if a misfit is in none of them.
func (b *rowBuilder) fillOverflows(m *Mapping, document *expr.Scope) (err error) {
	for _, o := range b.overflows {
		realType, _ := b.realColumns(o.part.Table, o.part.Overflow.Column)
		value := realType.QuoteRefused(o.claim.Value())
		o.values[o.part.Overflow.Column] = value
		if err := b.grow(o.part.Table, len(value)); err != nil {
			return err
		}
	}
	if !b.hasMisfit {
		return nil
	}
	m.Gaps(document, func(gap expr.Gap) {
		if gap.IsLost && err == nil {
			i := slices.IndexFunc(m.Tables, func(t *Table) bool { return t.Index == gap.Table })
			err = fmt.Errorf("table %s: the %s at %.200s does not fit, and no overflow column may hold that path", m.Tables[i].Name, gap.Type, gap.Path)
		}
	})
	return err
}

// fittingValue returns the value of a cell that [Spills], or "" if its column does not hold the value exactly.
func (b *rowBuilder) fittingValue(p *Part, cell Cell, scope *expr.Scope) string {
	selection := cell.Expr.Path().Select(scope)
	if selection.PassesArray {
		return ""
	}
	value := selection.Value()
	realType, isNotNull := b.realColumns(p.Table, cell.Column)
	switch {
	case rawjson.IsNull(value) || isNotNull:
		selection.Mark(p.Table.storedMark())
	case scope.IsAnyValue(value): // The real value is in either the column or the overflow.
	case realType.IsBlank(value) || value == `""` && realType.EmptyIsNull:
		selection.Mark(expr.Expected)
		return ""
	case !realType.Fits(value, p.Table.Columns[cell.Column].Type.Kind):
		selection.MarkMisfit(p.Table.Index)
		b.hasMisfit = true
		return ""
	case !cell.HasOffsetColumn && realType.DropsOffset(value):
		selection.Mark(expr.Expected)
	default:
		selection.Mark(p.Table.storedMark())
	}
	return value
}

// derivedValue returns the value of a [Derived] cell.
func (b *rowBuilder) derivedValue(p *Part, cell Cell, scope *expr.Scope) (string, error) {
	value, err := cell.Expr.Eval(scope)
	if err != nil && couchflow.ClassOf(driverutil.RejectUnlessOutage(err)) != couchflow.ClassRejected {
		return "", err
	}
	if rawjson.IsNull(value) || scope.IsAnyValue(value) {
		return value, nil
	}
	realType, _ := b.realColumns(p.Table, cell.Column)
	if _, err := realType.Convert(value); err != nil || b.becomesText(p, cell, value) {
		value = ""
	}
	return value, nil
}

// becomesText reports whether a text column would hold the JSON of an array or object that the mapping did not ask for.
func (b *rowBuilder) becomesText(p *Part, cell Cell, value string) bool {
	if cell.Expr == nil || cell.AsksForContainer || !rawjson.IsContainer(value) {
		return false
	}
	realType, _ := b.realColumns(p.Table, cell.Column)
	return realType.Kind.In(coltype.Text, coltype.Dynamic)
}

// checkContainer deals with a value that [rowBuilder.becomesText]. A part with an overflow column
// rejects the value. Any other part stores it, and makes it a gap.
func (b *rowBuilder) checkContainer(p *Part, cell Cell, scope *expr.Scope, value string) error {
	if !b.becomesText(p, cell, value) {
		return nil
	}
	if p.Overflow != nil {
		return fmt.Errorf(`the value is %s, and not text; to store its JSON, give the column "type": "json"`, rawjson.Describe(value))
	}
	for _, path := range cell.Expr.Paths() {
		selection := path.Select(scope)
		if selection.Value() == value { // A value that a transform has made is no surprise.
			selection.MarkStoredAsText(scope.Document(), p.Table.Index)
		}
	}
	return nil
}

// fittingElements returns the scopes of the rows of a part that has both an Array and an Overflow. It
// leaves a value of another shape to the overflow column around it.
func (b *rowBuilder) fittingElements(p *Part, outer *expr.Scope) (scopes []*expr.Scope, err error) {
	for _, container := range p.Array.Select(outer).Each() {
		elements := container.Elements(outer)
		if b.hasShapeOfRows(p, container, elements) {
			scopes = append(scopes, elements...)
			continue
		}
		if p.hidesValues() {
			return nil, fmt.Errorf("%s is %s that gives no rows, and an overflow column would show what the table stores only through a transform",
				p.Array, rawjson.Describe(container.Value()))
		}
		for _, scope := range container.PossibleRows(outer) {
			p.hide(scope, expr.Transformed)
		}
		container.MarkMisfit(p.Table.Index)
		b.hasMisfit = true
	}
	return scopes, nil
}

// hasShapeOfRows reports whether the part can make rows of a value. An object needs a column for the names of its members.
func (b *rowBuilder) hasShapeOfRows(p *Part, container expr.Selection, elements []*expr.Scope) bool {
	value := container.Value()
	switch {
	case rawjson.IsNull(value):
		container.Mark(p.Table.storedMark())
		return true
	case container.PassesArray || !rawjson.IsContainer(value):
		return false
	case value[0] == '[' || len(elements) == 0:
		return true
	}
	return slices.ContainsFunc(p.Cells, func(cell Cell) bool {
		if cell.Expr == nil || !cell.Expr.ReadsOwnKey() {
			return false
		}
		realType, _ := b.realColumns(p.Table, cell.Column)
		return !cell.Expr.IsPlain() || !slices.ContainsFunc(elements, func(element *expr.Scope) bool {
			name, _ := cell.Expr.Eval(element) // Only a transform can fail.
			return !realType.Fits(name, coltype.Text)
		})
	})
}
