package sqlsink

import (
	"context"
	"database/sql"
	"strings"
	"time"

	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// A Dialect is what can be known of a kind of database without asking one.
type Dialect struct {
	// Name is the sink's package, for errors and metrics.
	Name string
	// Quote is the character around an identifier.
	Quote string
	// MaxName is the most bytes in an identifier.
	MaxName int
	// Spellings returns the names that a table or column may have in the
	// database, the first being the one to create. If it is nil there is one.
	Spellings func(name string) []string

	// TypeName spells a type to create. If the column is in an index, indexed is
	// the most columns of text that share one with it, and at least 1.
	TypeName func(t coltype.Declared, indexed int) string
	// Referring spells the type of a column that refers to an existing one. If it
	// is nil, the type is the same.
	Referring func(parent *Column, indexed int) string
	// StampType is that of updated_at and deleted_at.
	StampType string
	// Stamps spells what the writer needs to fill updated_at.
	Stamps StampSyntax
	// SerialKey is the type of a primary key that the database fills in.
	SerialKey string
	// TableOptions end a CREATE TABLE.
	TableOptions string
	// RowLock ends a query that keeps its rows from changing until the commit.
	RowLock string
	// SharedRowLock is a RowLock that transactions can hold together, if the server has one.
	SharedRowLock string
	// MustWriteFirst is set if a transaction that begins by reading fails, and does not
	// wait, when another one writes.
	MustWriteFirst bool
	// FirstRowOnly ends a query that is to give at most one row.
	FirstRowOnly string
	// Placeholder stands for the first argument of [Tx.ExecText].
	Placeholder string
	// OldRowsNote, if it is set, tells the caller of Erase where deleted rows live on.
	OldRowsNote string
	// EmptyIsNull is set if a NOT NULL column cannot hold "".
	EmptyIsNull bool

	// UpsertTakesAnyKey is set if an upsert fires on every unique index.
	UpsertTakesAnyKey bool
	// MaxRows is the most rows that a statement takes. If it is nil there is no limit.
	MaxRows func(*Statement) int
	// StatementBytes, if it is set, is the size at which rows are split into statements, in
	// place of [Shape.MaxBytes]. A larger row gets a statement of its own.
	StatementBytes int
	// Classify marks an error of the driver, and takes values out of its text.
	Classify func(error) error
	// Disconnected reports whether a transient error means that the server was lost.
	Disconnected func(error) bool
}

// A StampSyntax is the part of a [Dialect] that concerns updated_at.
type StampSyntax struct {
	// NowQuery selects the server's time in UTC, as [time.DateTime] with a fraction. It takes no lock.
	NowQuery string
	// Layout is that of [Statement.Stamp].
	Layout string
	// Greatest is a format for the greater of an integer expression and the first argument
	// of [Tx.ExecText].
	Greatest string
	// SeedQuery, if it is set, may return a query for the greatest value of a column in a
	// quoted table, in microseconds since 1970. It is for columns that can be ahead of UTC.
	SeedQuery func(table string, column *Column) string
}

func (d *Dialect) spellings(name string) []string {
	if d.Spellings == nil {
		return []string{name}
	}
	return d.Spellings(name)
}

// Quoted returns an identifier as it goes into a statement.
func (d *Dialect) Quoted(name string) string {
	return d.Quote + strings.ReplaceAll(name, d.Quote, d.Quote+d.Quote) + d.Quote
}

// MaxSilence is how long a server waits for a client within a transaction, if it can be told.
// It limits how long a writer that has frozen or been cut off holds up the others.
const MaxSilence = 15 * time.Second

// A Database carries out what the writer decides.
type Database interface {
	// Vet connects, and fails if the server is read-only or the connection's settings could change values.
	Vet(ctx context.Context) error
	// Describe returns nil if there is no such table.
	Describe(ctx context.Context, schema, table string) (*Shape, error)
	// Define runs DDL.
	Define(ctx context.Context, statement string) error
	// SelectText runs a query outside any transaction.
	SelectText(ctx context.Context, text string) (Rows, error)
	// Probe fails if the statement would, whatever its rows. It writes nothing.
	Probe(ctx context.Context, s *Statement) error
	// Transact commits durably if work succeeds. If the server can be told to, it must end a
	// transaction whose client is silent for [MaxSilence], or soon after a lease has passed.
	Transact(ctx context.Context, work func(Tx) error) error
}

// A Tx runs statements in order. Its errors name the table, by [Statement.Wrap].
type Tx interface {
	// Exec may hold the statement back until the next Select, or the commit.
	Exec(ctx context.Context, s *Statement, rows Rows) error
	// Select returns values as text that [coltype.Type.Reread] takes.
	Select(ctx context.Context, s *Statement, rows Rows) (Rows, error)
	// ExecText and SelectText are those for SQL that the caller spells.
	ExecText(ctx context.Context, text string, args ...string) error
	SelectText(ctx context.Context, text string) (Rows, error)
}

// A Row has the results of [coltype.Type.Convert], or of a query.
type Row = []sql.NullString

// Rows are never empty when they are bound.
type Rows = []Row

// A Shape describes a real table.
type Shape struct {
	// Schema is the table's own, on a server that searches several for a name.
	Schema  string
	Columns []Column
	Indexes []Index
	// Triggers is set if one could fill in a column.
	Triggers bool
	// MaxBytes is the most that the values of a statement may add up to, or 0.
	MaxBytes int
	// Unfit, if it is set, says why the table cannot be written safely, and how to mend it.
	Unfit string
}

// A Column describes a real column.
type Column struct {
	Name string
	// Quoted is set by the writer.
	Quoted  string
	Type    coltype.Type
	NotNull bool
	// HasDefault is set if an insert may leave it out, and Generated if it must.
	HasDefault, Generated bool
	// Inexact is set if its comparisons could take two texts for one.
	Inexact bool
	// UsedUpQuery, if it is set, gives a row once the database has no number left to fill the
	// column with. It is for servers whose error does not say so.
	UsedUpQuery string
}

// An Index covers every row of its table.
type Index struct {
	Name string
	// Columns has "" for an expression.
	Columns []string
	// Unique is set if an upsert can rely on it.
	Unique bool
}

// AddIndexed adds a column to the named index, for a catalogue that lists each
// index's columns together and in order.
func (s *Shape) AddIndexed(index, column string, unique bool) {
	if n := len(s.Indexes); n == 0 || s.Indexes[n-1].Name != index {
		s.Indexes = append(s.Indexes, Index{Name: index, Unique: true})
	}
	last := &s.Indexes[len(s.Indexes)-1]
	last.Columns, last.Unique = append(last.Columns, column), last.Unique && unique
}

// MarkInexact notes that an index compares the named column loosely.
func (s *Shape) MarkInexact(column string) {
	for i := range s.Columns {
		s.Columns[i].Inexact = s.Columns[i].Inexact || s.Columns[i].Name == column
	}
}
