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
	Delete     Action = iota
	SoftDelete        // The rows stay, and get a DeletedAt.
	Keep
)

// A Table is all that the mappings say about one table. Each []int in it holds
// indexes into Columns.
type Table struct {
	Name string
	// Index is the table's position in [Set.Tables].
	Index   int
	Columns []Column
	Key     []int
	// Serial names a key that the database fills in, in place of Key.
	Serial string
	// InPlace is set if rows are updated by their key, and not replaced.
	InPlace bool
	// DocKey has the column of the document's id, and then the column of its origin if
	// that is mapped. They tell which document a row belongs to.
	DocKey []int
	// Rev has the column in which every mapping of the table stores the revision, if there is one.
	Rev []int
	// Op has the column that holds the operation, if the sink needs it: for history, or for soft deletes.
	Op []int
	// Stamp names the column that the sink sets to the time at which a row last changed, or is
	// empty. That column is not among Columns.
	Stamp string
	// History is set if the table gains rows for each change, and loses none.
	History *History
	// IsRoot is set if some mapping fills the table without a parent.
	IsRoot bool
	// ParentColumns are the columns that refer to one of Parents.
	ParentColumns []int
	Parents       []*Table
	// ForeignKey is set if all the table's rows refer to the key of one parent, which outlives them.
	ForeignKey *ForeignKey
	// OnTombstone is for deleted documents, and OnUnmatched for documents that have stopped
	// matching a mapping or a filter. In a history table, Delete adds a row that records the change.
	OnTombstone, OnUnmatched Action
	IDs                      IDRule
}

// A Column is a mapped column.
type Column struct {
	Name string
	Type coltype.Declared
	// Stringified is set if the column's values are strings that hold JSON.
	Stringified bool
}

// A ForeignKey refers to a parent table. Its columns are in the order of the parent's key.
type ForeignKey struct {
	Columns []int
	Parent  *Table
}

// An IDRule says which ids can be in a table, and how they are stored there.
type IDRule struct {
	// Prefixes are the id prefixes of the mappings that write to the table.
	Prefixes []string
	// Expr gives the stored value. If Expr is nil, the id itself is stored.
	Expr *expr.Expr
	// MustRoundTrip is set if Expr could give two ids one value. Each id must then be the
	// stripped prefix followed by its value, so that the value gives back the id.
	MustRoundTrip  bool
	StrippedPrefix string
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
	if err != nil || !r.MustRoundTrip {
		return value, err
	}
	if text, _ := rawjson.Text(value); rawjson.IsNull(value) || r.StrippedPrefix+text != c.ID {
		return "", fmt.Errorf("the id is not %q followed by the column's value, so another id could give that value too; "+
			"map $._id itself to one more column", r.StrippedPrefix)
	}
	return value, nil
}

// Inverse returns a function that gives the id for which text could be stored, or nil if the
// stored value does not show the id, as a hash does not. The caller must check the id with Value.
func (r *IDRule) Inverse() func(text string) string {
	if r.Expr == nil || r.MustRoundTrip {
		return func(text string) string { return r.StrippedPrefix + text }
	}
	const sampleID = "couchflow-sample-id"
	value, _ := r.Value(&couchflow.Change{ID: sampleID}) // An error leaves the value empty.
	sample, _ := rawjson.Text(value)
	before, after, showsID := strings.Cut(sample, sampleID)
	if !showsID {
		return nil
	}
	return func(text string) string { return strings.TrimSuffix(strings.TrimPrefix(text, before), after) }
}

// Names returns the names of some columns.
func (t *Table) Names(columns []int) (names []string) {
	for _, i := range columns {
		names = append(names, t.Columns[i].Name)
	}
	return names
}

// HasOrigin reports whether the table's rows say which origin they came from.
func (t *Table) HasOrigin() bool { return len(t.DocKey) > 1 }

// HasDeletedAt reports whether the table has the column [DeletedAt].
func (t *Table) HasDeletedAt() bool { return t.OnTombstone == SoftDelete }

// ColumnError adds the names of the table and a column to err.
func (t *Table) ColumnError(column int, err error) error {
	return fmt.Errorf("table %s: column %s: %w", t.Name, t.Columns[column].Name, err)
}
