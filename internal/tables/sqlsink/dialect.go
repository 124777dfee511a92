package sqlsink

import (
	"strings"

	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// A Dialect holds what is known about a kind of database without connecting to one.
type Dialect struct {
	// Name is the sink's package name, for errors and metrics.
	Name string
	// Quote is the character around an identifier.
	Quote string
	// MaxNameBytes is the length of the longest identifier.
	MaxNameBytes int
	// MaxNameRune, if set, is the highest character that an identifier may hold.
	MaxNameRune rune
	// ReservedPrefix, if set, starts the names that the database keeps for itself, in any case.
	ReservedPrefix string
	// NameVariants, if set, returns the names that a table or column may have in the
	// database. The sink creates the first.
	NameVariants func(name string) []string

	// TypeName returns the SQL type of a new column. indexWidth is 0 for a column that is in
	// no index, or else the most text columns that any of its indexes has, and at least 1.
	TypeName func(t coltype.Declared, indexWidth int) string
	// ForeignKeyType, if set, returns the SQL type of a new column that refers to an existing
	// column. By default the two have the same type.
	ForeignKeyType func(parent *Column, indexWidth int) string
	// TimeType is the SQL type of updated_at and deleted_at.
	TimeType string
	// SerialKey is the SQL type of a primary key that the database fills in.
	SerialKey string
	// KeyNeedsName, if set, reports whether the server could give a table's primary key, or the sequence
	// that fills it, the name of one of the tables. The sink then names them itself.
	KeyNeedsName func(table string, tables []string) bool
	// NamedSerialKey goes with KeyNeedsName. It is a format for SerialKey with the names of the sequence and the key.
	NamedSerialKey string
	// ForeignKeyNeedsName, if set, reports whether the server could give a table's foreign key a name
	// that is invalid or taken. The sink then names it itself.
	ForeignKeyNeedsName func(table string) bool
	// TableOptions is appended to CREATE TABLE.
	TableOptions string
	// LacksIfNotExists is set if CREATE TABLE cannot have IF NOT EXISTS.
	LacksIfNotExists bool

	// LocationQuery selects the name of the database, and that of the connection's default schema or NULL.
	LocationQuery string
	// InstanceQuery, if set, selects the result of [Sink.ServerInstance].
	InstanceQuery string

	// NowQuery selects the server's time in UTC, as [time.DateTime] with a fraction. It takes no lock.
	NowQuery string
	// StampLayout is the time layout of [Statement.Stamp].
	StampLayout string
	// Greatest is a format for the greater of an integer expression and the Placeholder.
	Greatest string

	// CannotCreateQuery, if set, returns a row if the account may not create tables in a schema. Its
	// argument is the schema's name, or empty for the connection's.
	CannotCreateQuery string

	// RowLock is appended to a query to keep its rows from changing until the commit.
	RowLock string
	// SharedRowLock is a RowLock that transactions can hold together, if the server has such a lock.
	SharedRowLock string
	// FirstRowOnly is appended to a query to limit it to one row.
	FirstRowOnly string
	// Placeholder stands for the first argument of [Tx.Exec].
	Placeholder string
	// MustWriteFirst is set if a transaction that begins by reading fails, and does not
	// wait, when another transaction writes.
	MustWriteFirst bool
	// EmptyIsNull is set if a NOT NULL column cannot hold "".
	EmptyIsNull bool
	// UpsertMatchesAnyKey is set if a conflict on any unique index turns an upsert into an update.
	UpsertMatchesAnyKey bool
	// MaxRows, if set, returns the most rows that a statement takes.
	MaxRows func(*Statement) int
	// StatementBytes, if set, replaces [TableInfo.MaxBytes] as the size at which rows are
	// split into statements. A larger row gets a statement of its own.
	StatementBytes int

	// ErasureNote, if set, tells the caller of Erase where deleted rows live on.
	ErasureNote string
	// Classify gives an error of the driver its class, unless it has one, and removes values from its text.
	Classify func(error) error
	// ClassifyDDL, if set, corrects the class that Classify has given to the error of a DDL statement.
	ClassifyDDL func(error) error
	// Remedy, if set, returns what a person can do about an error of the driver, or "".
	Remedy func(error) string
	// IsDisconnect reports whether a transient error means that the server was lost.
	IsDisconnect func(error) bool
}

// Quoted returns an identifier as it goes into a statement.
func (d *Dialect) Quoted(name string) string {
	return d.Quote + strings.ReplaceAll(name, d.Quote, d.Quote+d.Quote) + d.Quote
}

// Qualified returns the quoted name of a table, after its schema unless that is empty.
func (d *Dialect) Qualified(schema, table string) string {
	if schema == "" {
		return d.Quoted(table)
	}
	return d.Quoted(schema) + "." + d.Quoted(table)
}

func (d *Dialect) nameVariants(name string) []string {
	if d.NameVariants == nil {
		return []string{name}
	}
	return d.NameVariants(name)
}

// newName returns the name under which the sink creates a table, column or index.
func (d *Dialect) newName(name string) string { return d.nameVariants(name)[0] }

// quotedNew returns the quoted newName of each name, with commas between them.
func (d *Dialect) quotedNew(names ...string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = d.Quoted(d.newName(name))
	}
	return strings.Join(quoted, ", ")
}
