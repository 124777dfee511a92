// Package rowmap holds compiled mappings, which turn documents into rows.
// Package mapping compiles the mappings, and package sqlsink writes the rows.
package rowmap

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// A Set is an immutable list of mappings. It has no exported field, since the public
// type mapping.Set is defined as a Set.
type Set struct {
	mappings []*Mapping
	tables   []*Table
	names    vocabulary
	origin   any
}

// NewSet returns a set of mappings, in the order in which they are tried.
// It fills in the fields that follow from the mappings' parts. origin is for [Set.Origin].
func NewSet(mappings []*Mapping, tables []*Table, origin any) *Set {
	isSeen := map[*Table]bool{}
	var visit func(p *Part)
	visit = func(p *Part) {
		rev := p.revColumn()
		switch {
		case p.Table.History != nil: // Its mappings have agreed on the column.
		case !isSeen[p.Table]:
			p.Table.Rev = rev
		case !slices.Equal(rev, p.Table.Rev):
			p.Table.Rev = nil
		}
		isSeen[p.Table] = true
		for _, child := range p.Children {
			visit(child)
		}
		p.findSecrets()
	}
	for _, m := range mappings {
		for _, root := range m.Roots {
			root.Table.IsRoot = true
			if root.Array == nil {
				m.Required = append(m.Required, root.Table)
			}
			visit(root)
		}
	}
	return &Set{mappings: mappings, tables: tables, names: vocabularyOf(mappings), origin: origin}
}

// Origin returns what the set was compiled from, which only package mapping can read.
func (s *Set) Origin() any { return s.origin }

// Mappings returns the mappings, in the order in which they are tried.
func (s *Set) Mappings() []*Mapping { return s.mappings }

// Tables returns each table once, with parents before their children.
func (s *Set) Tables() []*Table { return s.tables }

// A Mapping turns each document that it matches into either rows or a new body.
type Mapping struct {
	// Location is the file and line of the mapping, for errors.
	Location string
	Filter

	// Roots are the parts without a parent, and Tables the tables of all parts.
	Roots  []*Part
	Tables []*Table
	// Required are the tables without a parent in which every document of the mapping has a row.
	Required []*Table
	// Fields make the new body of a mapping that has no tables.
	Fields []Field
}

// A Filter selects documents. The zero value selects all.
type Filter struct {
	// IDPrefix starts the id of every document that matches.
	IDPrefix string
	// Condition, unless it is nil, must give one of Values for a document to match.
	Condition *expr.Expr
	Values    []string
}

// matches reports whether the filter selects a document.
func (f *Filter) matches(document *expr.Scope) (bool, error) {
	if !strings.HasPrefix(document.ID(), f.IDPrefix) {
		return false, nil
	}
	if f.Condition == nil {
		return true, nil
	}
	value, err := f.Condition.Eval(document)
	if err != nil {
		return false, fmt.Errorf("match: %w", err)
	}
	if !f.accepts(value) {
		return false, nil
	}
	f.Condition.Mark(document, expr.Expected)
	return true, nil
}

// accepts reports whether a value of the Condition is one of the Values.
func (f *Filter) accepts(value string) bool {
	return slices.ContainsFunc(f.Values, func(wanted string) bool { return value == wanted || rawjson.Equal(value, wanted) })
}

// A Field is a member of a new body.
type Field struct {
	Name string
	Expr *expr.Expr
}

// A Part says how one mapping fills one table.
type Part struct {
	Table *Table
	// Array gives a row for each element. Without an Array, the part has one row.
	Array *expr.Path
	// Filter, unless it is nil, selects the documents for which the part has rows.
	Filter *Filter
	Cells  []Cell
	// Overflow is nil if the part has no overflow column.
	Overflow *Overflow
	// Ancestors is 0 for a root, and 1 for its children.
	Ancestors int
	Children  []*Part
	// hasSecrets is set if the part or a descendant keeps some value out of overflow columns.
	hasSecrets bool
}

// revColumn returns the column that the part fills with the document's revision, or nil.
func (p *Part) revColumn() []int {
	for _, c := range p.Cells {
		if c.Expr != nil && c.Expr.IsPlain() && c.Expr.DependsOnlyOn("_rev") {
			return []int{c.Column}
		}
	}
	return nil
}

// A Cell fills one column. The value comes from Expr, or from the column Parent of the
// parent's row, unless Parent is negative. If a cell has both, the two values must agree.
type Cell struct {
	Column int
	Expr   *expr.Expr
	Parent int
	Role   Role
	// HasOffsetColumn is set if another cell stores the offset of the time that this cell takes.
	HasOffsetColumn bool
	// AsksForContainer is set if the mapping plainly asks for an array or object, so that a text column may hold its JSON.
	AsksForContainer bool
}

// A Row has a JSON value, or "" for a missing value, for each column of its table.
type Row struct {
	Table  *Table
	Values []string
}

// Match returns the first mapping that matches a document, or nil.
func (s *Set) Match(c *couchflow.Change) (*Mapping, *expr.Scope, error) {
	var scope *expr.Scope
	for _, m := range s.mappings {
		if !strings.HasPrefix(c.ID, m.IDPrefix) {
			continue
		}
		if scope == nil {
			body, err := rawjson.Body(c.Doc)
			if err != nil {
				return nil, nil, err
			}
			scope = expr.NewScope(c, body)
		}
		isMatch, err := m.matches(scope)
		if err != nil {
			return nil, nil, err
		}
		if isMatch {
			return m, scope, nil
		}
	}
	return nil, nil, nil
}

// MatchTombstone returns the mapping that a deleted document belonged to, or nil if the tombstone
// does not show it. Most tombstones lack the field that a Condition tests.
func (s *Set) MatchTombstone(c *couchflow.Change) *Mapping {
	body, _ := rawjson.Body(c.Doc) // An invalid body has no fields.
	scope := expr.NewScope(c, body)
	for _, m := range s.mappings {
		if !strings.HasPrefix(c.ID, m.IDPrefix) {
			continue
		}
		if m.Condition == nil {
			return m
		}
		if m.Condition.LacksInput(scope) {
			return nil
		}
		value, err := m.Condition.Eval(scope)
		if err != nil {
			return nil
		}
		if m.accepts(value) {
			return m
		}
	}
	return nil
}

func (c Cell) value(scope *expr.Scope, parent []string) (string, error) {
	if c.Expr == nil {
		return parent[c.Parent], nil
	}
	value, err := c.Expr.Eval(scope)
	if err != nil || c.Parent < 0 || value == parent[c.Parent] {
		return value, err
	}
	own, _ := rawjson.Text(value) // Bad text is refused when it is converted.
	if inherited, _ := rawjson.Text(parent[c.Parent]); own != inherited {
		return "", errors.New("the value differs from that of the parent's row; leave a foreign key out of the columns to have it filled in")
	}
	return value, nil
}

// Body returns the new body of a document.
func (m *Mapping) Body(document *expr.Scope) ([]byte, error) {
	body := []byte{'{'}
	for _, field := range m.Fields {
		value, err := field.Expr.Eval(document)
		if err != nil {
			return nil, fmt.Errorf("field %s: %w", field.Name, err)
		}
		body = fmt.Appendf(body, "%s:%s,", rawjson.Quote(field.Name), cmp.Or(value, "null"))
	}
	body[len(body)-1] = '}' // This replaces the last comma. There is always a field.
	return body, nil
}

// TombstoneBody returns the body of a Delete or Remove, with the fields that describe a change added.
// Those are the fields for $._op and $._written_at, of any mapping that admits the id.
func (s *Set) TombstoneBody(c *couchflow.Change, writtenAt string) ([]byte, error) {
	var described Mapping
	names := []string{"_id", "_rev", "_deleted", "_removed"}
	for _, m := range s.mappings {
		for _, field := range m.Fields {
			describesChange := field.Expr.DependsOnlyOn("_op") || field.Expr.DependsOnlyOn("_written_at")
			if describesChange && strings.HasPrefix(c.ID, m.IDPrefix) && !slices.Contains(names, field.Name) {
				names = append(names, field.Name)
				described.Fields = append(described.Fields, field)
			}
		}
	}
	if len(described.Fields) == 0 {
		return c.Doc, nil
	}
	scope := expr.NewScope(c, "")
	scope.WrittenAt = writtenAt
	scope.HasAnyValue = writtenAt == couchflow.AnyValue
	added, err := described.Body(scope)
	if err != nil {
		return nil, err
	}
	return fmt.Appendf(nil, "%s,%s", c.Doc[:len(c.Doc)-1], added[1:]), nil
}
