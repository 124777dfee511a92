package rowmap

import (
	"fmt"
	"slices"

	"github.com/couchflow/couchflow/internal/tables/expr"
)

// valueOverhead is about what a value takes in memory beside its bytes.
const valueOverhead = 32

// DocumentLimit returns the most bytes of rows that one document may make in a pipeline
// with the given memory budget. A large body may always be stored whole.
func DocumentLimit(memoryBudget int, body []byte) int {
	return max(64<<20, 2*memoryBudget, 2*len(body))
}

// A TooLargeError reports a document whose rows outgrew a limit.
type TooLargeError struct {
	Table string // the table whose row exceeded the limit
	Limit int
}

func (e *TooLargeError) Error() string {
	return fmt.Sprintf("table %s: the document's rows pass the limit of %d MiB for one document; "+
		"repeat fewer large fields in child rows, or raise the memory budget, since the limit is at least twice that", e.Table, e.Limit>>20)
}

// AppendRows adds the rows of a document, each before its children, and returns their
// size in bytes. It stops with a [*TooLargeError] as soon as the size exceeds limit.
// columns decides which values go to overflow columns.
func (m *Mapping) AppendRows(rows []Row, document *expr.Scope, limit int, columns RealColumns) ([]Row, int, error) {
	b := rowBuilder{rows: rows, limit: limit, realColumns: columns}
	for _, root := range m.Roots {
		if err := b.addPart(root, document, nil); err != nil {
			return nil, 0, err
		}
	}
	if err := b.fillOverflows(m, document); err != nil {
		return nil, 0, err
	}
	for _, t := range m.Tables {
		// A history table records even a change that has no elements for it.
		if t.RecordsChanges() && !slices.ContainsFunc(b.rows[len(rows):], func(r Row) bool { return r.Table == t }) {
			row, err := t.BareRow(document)
			if err != nil {
				return nil, 0, err
			}
			b.rows = append(b.rows, row)
		}
	}
	return b.rows, b.size, nil
}

// A rowBuilder gathers the rows of one document.
type rowBuilder struct {
	rows        []Row
	size, limit int
	realColumns RealColumns
	overflows   []pendingOverflow
	hasMisfit   bool
}

// addPart adds the rows of a part and of its children. parent is nil for a root.
func (b *rowBuilder) addPart(p *Part, outer *expr.Scope, parent []string) error {
	scopes, err := b.scopes(p, outer)
	if err != nil {
		return err
	}
	for _, scope := range scopes {
		values, err := b.addRow(p, scope, parent)
		if err != nil {
			return err
		}
		for _, child := range p.Children {
			if err := b.addPart(child, scope, values); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *rowBuilder) addRow(p *Part, scope *expr.Scope, parent []string) ([]string, error) {
	values := make([]string, len(p.Table.Columns))
	b.size += len(values) * valueOverhead
	for _, cell := range p.Cells {
		value, err := b.cellValue(p, cell, scope, parent)
		if err == nil {
			err = b.checkContainer(p, cell, scope, value)
		}
		if err != nil {
			return nil, p.Table.ColumnError(cell.Column, err)
		}
		values[cell.Column] = value
		if err := b.grow(p.Table, len(value)); err != nil {
			return nil, err
		}
	}
	if p.Array != nil {
		scope.MarkRow(p.Table.Index, p.Table.storedMark())
	}
	if p.Overflow != nil {
		b.overflows = append(b.overflows, pendingOverflow{p, values, p.claim(scope)})
	}
	b.rows = append(b.rows, Row{p.Table, values})
	return values, nil
}

// grow counts the bytes of a value in a table's row.
func (b *rowBuilder) grow(t *Table, bytes int) error {
	b.size += bytes
	if b.size > b.limit {
		return &TooLargeError{Table: t.Name, Limit: b.limit}
	}
	return nil
}

// cellValue returns the value of a cell, and marks what the cell takes from the document.
func (b *rowBuilder) cellValue(p *Part, cell Cell, scope *expr.Scope, parent []string) (string, error) {
	switch {
	case cell.Expr == nil:
	case cell.Role == Spills:
		return b.fittingValue(p, cell, scope), nil
	case cell.Role == Derived:
		cell.Expr.MarkArguments(scope, expr.Transformed)
		return b.derivedValue(p, cell, scope)
	case cell.Expr.IsPlain():
		cell.Expr.Mark(scope, p.Table.storedMark())
	default:
		cell.Expr.Mark(scope, expr.Transformed)
	}
	return cell.value(scope, parent)
}

// scopes returns the scope of each of a part's rows.
func (b *rowBuilder) scopes(p *Part, outer *expr.Scope) ([]*expr.Scope, error) {
	if p.Filter != nil {
		isMatch, err := p.Filter.matches(outer.Document())
		if err != nil {
			return nil, fmt.Errorf("table %s: %w", p.Table.Name, err)
		}
		if !isMatch {
			p.hideWithin(outer, expr.TransformedElsewhere)
			return nil, nil
		}
	}
	switch {
	case p.Array != nil:
		return b.elements(p, outer)
	case p.Ancestors > 0:
		return []*expr.Scope{outer.Nested()}, nil
	}
	return []*expr.Scope{outer}, nil
}

// elements returns the scope of each row of a part that has an Array.
func (b *rowBuilder) elements(p *Part, outer *expr.Scope) (scopes []*expr.Scope, err error) {
	if p.Overflow != nil {
		scopes, err = b.fittingElements(p, outer)
	} else {
		scopes, err = p.Array.Elements(outer)
	}
	if err != nil {
		return nil, fmt.Errorf("table %s: %w", p.Table.Name, err)
	}
	if len(scopes) == 0 && p.hasSecrets {
		p.hide(outer.MissingElement(), expr.Transformed) // The part may hash a value of its parent.
	}
	return scopes, nil
}
