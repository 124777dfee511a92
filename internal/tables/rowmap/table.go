package rowmap

import (
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// DeletedAt is the column that a soft delete sets.
const DeletedAt = "deleted_at"

// An Action is what becomes of the rows of a document that has left a table.
type Action int

// The actions.
const (
	Delete Action = iota
	Mark
	Keep
)

// A Table is all that the mappings say about one table. Numbers are indexes
// into its Columns.
type Table struct {
	Name string
	// Index is its place in [Set.Tables].
	Index   int
	Columns []Column
	Key     []int
	// Serial names a key that the database fills in, in place of Key.
	Serial string
	// InPlace is set if rows are updated by their key, and not replaced.
	InPlace bool
	// Owner holds the id's column and then the origin's, if there is one. They
	// tell whose a row is.
	Owner []int
	// Links are the columns that refer to one of Parents.
	Links   []int
	Parents []*Table
	// ForeignKey is set if all its rows refer to the key of one parent, which outlives them.
	ForeignKey *ForeignKey
	// OnTombstone is for deleted documents, and OnLeave for those that a mapping or a filter
	// no longer matches.
	OnTombstone, OnLeave Action
	IDs                  IDRule
}

// A Column is a mapped column.
type Column struct {
	Name string
	Type coltype.Declared
	// Stringified is set if its values are strings that hold JSON.
	Stringified bool
}

// A ForeignKey has its columns in the order of the parent's key.
type ForeignKey struct {
	Columns []int
	Parent  *Table
}

// An IDRule says which ids can be in a table, and how they are stored there.
type IDRule struct {
	// Prefixes are those of the mappings that write to the table.
	Prefixes []string
	// Expr gives the stored value. If it is nil, that is the id.
	Expr *expr.Expr
	// Reversed is set if Expr could give two ids one value. An id then must be
	// Stripped followed by its value, which no other id is.
	Reversed bool
	Stripped string
}

// Admits reports whether the id could be in the table.
func (r *IDRule) Admits(id string) bool {
	return slices.ContainsFunc(r.Prefixes, func(prefix string) bool { return strings.HasPrefix(id, prefix) })
}

// Value returns, as JSON, what stands for a document's id in the table.
func (r *IDRule) Value(c *couchflow.Change) (string, error) {
	if r.Expr == nil {
		return rawjson.Quote(c.ID), nil
	}
	value, err := r.Expr.Eval(expr.NewScope(c, ""))
	if err != nil || !r.Reversed {
		return value, err
	}
	if text, _ := rawjson.Text(value); rawjson.IsNull(value) || r.Stripped+text != c.ID {
		return "", fmt.Errorf("the id is not %q followed by the column's value, so another id could give that value too; map $._id itself to one more column", r.Stripped)
	}
	return value, nil
}

// Names returns the names of some columns.
func (t *Table) Names(columns []int) (names []string) {
	for _, i := range columns {
		names = append(names, t.Columns[i].Name)
	}
	return names
}

// Soft reports whether the table has the column [DeletedAt].
func (t *Table) Soft() bool { return t.OnTombstone == Mark }

// ColumnError names the place of a bad value.
func (t *Table) ColumnError(column int, err error) error {
	return fmt.Errorf("table %s: column %s: %w", t.Name, t.Columns[column].Name, err)
}
