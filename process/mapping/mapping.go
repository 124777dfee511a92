// Package mapping turns documents into rows of typed tables, or into JSON of
// another shape.
//
// Mappings come from files ([Load]), from Go values ([Compile]) or from sample
// documents ([Infer]). They are compiled once, into a [Set], and all their
// errors are reported together. Give a Set of tables to a SQL sink, and use a Set
// with JSON output as a transformer.
//
// Values stay JSON text throughout, so numbers keep every digit. The paths and
// transforms are listed in docs/mapping.md.
package mapping

// A Mapping turns the documents that it matches into rows or JSON. It has either Tables or Fields.
type Mapping struct {
	// Name identifies the mapping in errors. [Load] sets it to the name of the file.
	Name  string
	Match Match
	// Tables may be in any order. Several mappings may write to one table.
	Tables []Table
	// Fields are the members of the JSON that replaces a document's body.
	Fields []Column

	line int
}

// A Match selects the documents that meet all its conditions, so the zero value
// selects every document. A document gets the first mapping that matches.
type Match struct {
	// Field is a path, with or without "$.", whose value must be Value.
	Field string
	// Expression takes the place of Field, as in `lowercase($.type)`.
	Expression string
	// Value is a string, number or boolean, or a slice of allowed values.
	Value any
	// IDPrefix is what the document's id must start with.
	IDPrefix string

	line int
}

// A Table has a row for each document, or for each element of an array in it.
//
// Some column must hold $._id, since a deleted document has nothing else by
// which to find its rows. If a column holds $._origin, rows are found by both.
type Table struct {
	Name    string
	Columns []Column
	// PrimaryKey is required, except in a history table and in a child table whose strategy is DeleteInsert.
	PrimaryKey []string
	// History makes the table keep a row for each change that the sink is given, deletes included.
	// A change that is read again adds no row. The table's children keep history too.
	//
	// The table gets the columns doc_id, doc_rev, op and written_at, unless Columns has their
	// paths, and also change_number, change_id and mapping_id. Its key is the id and change_number,
	// which counts the changes of a document from 1.
	History bool
	// OnDelete is by default Delete, and for a child follows its parent.
	OnDelete OnDelete

	// Parent names another table of the mapping.
	Parent string
	// Match limits a table with a Parent to the documents that it selects. Its paths start at the document.
	Match Match
	// SourceArray is the path of an array or object, from the parent's element.
	// The paths of the columns then start at each of its elements.
	SourceArray string
	// ForeignKey names the columns that refer to the parent. Any that are not
	// among Columns are added, with the parent's values.
	ForeignKey []string
	// References names the parent's columns. The default is its PrimaryKey.
	References []string
	// ReplaceStrategy is by default DeleteInsert.
	ReplaceStrategy ReplaceStrategy

	line int
}

// A Column is a value taken from a document. A missing value is NULL.
type Column struct {
	Name string
	// Path is such as $.address.city, $.items[0].sku or $._parent.number. $._op is the operation
	// of the change, and $._written_at the time at which the row last changed.
	Path string
	// Transform is such as trim().lowercase() or to_decimal(,2).
	Transform string
	// Type is for creating the column: text, text(n), integer, decimal,
	// decimal(p,s), float, boolean, date, timestamp or json. By default the last
	// transform decides, or else it is text.
	Type string
	// Overflow makes this a JSON column for whatever lies at Path and is in no other column or table.
	// A value that does not fit one of the table's other columns then goes here too, and does not
	// reject its document. A table has at most one such column.
	Overflow bool
	// Except are the paths that an Overflow column leaves out, such as $.password.
	// They start where Path starts.
	Except []string

	line int
}

// OnDelete says what becomes of the rows of a deleted document.
type OnDelete string

const (
	// Delete removes the rows.
	Delete OnDelete = "delete"
	// Ignore keeps the rows as they are.
	Ignore OnDelete = "ignore"
	// Soft keeps the rows, and sets an extra column, deleted_at.
	Soft OnDelete = "soft"
)

// A ReplaceStrategy says how the rows of a child table follow a changed document.
// With either strategy, the rows end up matching the document's elements.
type ReplaceStrategy string

const (
	// DeleteInsert replaces all the document's rows.
	DeleteInsert ReplaceStrategy = "delete_insert"
	// Merge updates the remaining rows by PrimaryKey, so that their unmapped
	// columns, and references to them, survive.
	Merge ReplaceStrategy = "merge"
)

// A Func is a transform of your own. It is given values as encoding/json decodes
// them, with json.Number for numbers and nil for a missing value, and its result is
// encoded likewise. An error rejects the document, unless it comes from a network, a
// timeout or a database, or has another class. A Func is called concurrently, perhaps
// several times for a document, and must give the same result each time.
type Func func(value any, args ...any) (any, error)

// An Option changes how mappings are compiled.
type Option func(*compiler)

// WithFunc makes f available to the mappings as a transform. It replaces any built-in
// transform of that name. When f changes, change the pipeline's couchflow.WithVersion.
func WithFunc(name string, f Func) Option {
	return func(c *compiler) { c.addError(c.transforms.Add(name, f)) }
}
