package sqlsink

import (
	"context"
	"database/sql"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// IdleTimeout is how long a server waits for a client within a transaction, if the server has
// such a setting. It limits how long a writer that has frozen or been cut off blocks other writers.
const IdleTimeout = 15 * time.Second

// A Database is the connections to one database. It renders and runs statements.
type Database interface {
	querier
	// CheckConnection fails if the server is read-only, or the connection's settings could change values.
	CheckConnection(ctx context.Context) error
	// Describe reads a table's definition. It returns nil if there is no such table.
	Describe(ctx context.Context, schema, table string) (*TableInfo, error)
	// Read runs a Lookup or a Page outside any transaction, and gives visit each row as it arrives.
	// The values are text that [coltype.Type.Normalize] takes. visit must not use the database.
	Read(ctx context.Context, s *Statement, rows Rows, visit func(Row)) error
	// ExecDDL runs a statement outside any transaction.
	ExecDDL(ctx context.Context, statement string) error
	// Probe fails if the statement would fail whatever its rows. It writes nothing.
	Probe(ctx context.Context, s *Statement) error
	// Transact commits durably if work succeeds. If the server can be told to, it must end a
	// transaction whose client is idle for [IdleTimeout], or soon after a lease has expired.
	Transact(ctx context.Context, work func(Tx) error) error
	// Limits and Close implement the methods of [Sink] that have their names.
	Limits() couchflow.Limits
	Close() error
}

// A Normalizer is a [Database] with columns of the kinds Array and Opaque, whose values the server parses.
type Normalizer interface {
	// Normalize returns, for each value, the text that Read would give once the column has stored
	// the value. It fails with a rejection if the server refuses one of them.
	Normalize(ctx context.Context, c *Column, values []string) ([]string, error)
}

// A Tx runs statements in order. Its errors name the table, by [Statement.Wrap].
type Tx interface {
	querier
	// Run returns the values of a Select as the text that [coltype.Type.ConvertStored] takes.
	// It may delay any other statement until the next query, or until the commit.
	Run(ctx context.Context, s *Statement, rows Rows) (Rows, error)
	// Exec runs SQL that the caller has written, and may delay it likewise.
	Exec(ctx context.Context, text string, args ...any) error
}

// A querier is a [Database] or a [Tx].
type querier interface {
	// Query returns all the rows of a query, as text. Here and in [Tx.Exec], each argument is a string or nil.
	Query(ctx context.Context, text string, args ...any) (Rows, error)
}

// A Row holds results of [coltype.Type.Convert], or of a query.
type Row = []sql.NullString

// Rows are never empty when they are bound to a statement.
type Rows = []Row

// Scan copies the leading values of a row into a *string, *int, *bool or *sql.NullString
// each. NULL gives the zero value, and only 1 gives true.
func Scan(row Row, targets ...any) {
	for i, target := range targets {
		switch target := target.(type) {
		case *string:
			*target = row[i].String
		case *int:
			*target, _ = strconv.Atoi(row[i].String)
		case *bool:
			*target = row[i].String == "1"
		default:
			*target.(*sql.NullString) = row[i]
		}
	}
}

// A TableInfo describes a table that exists.
type TableInfo struct {
	// Schema is where the table was found, on a server that searches several schemas.
	Schema  string
	Columns []Column
	Indexes []Index
	// HasTriggers is set if a trigger could fill in a column.
	HasTriggers bool
	// MaxBytes is the most that the values of a statement may add up to, or 0 for no limit.
	MaxBytes int
	// Problem, if set, says why the table cannot be written safely, and how to fix that.
	Problem string
}

// A Column describes a column that exists.
type Column struct {
	Name string
	// Quoted is set by this package.
	Quoted  string
	Type    coltype.Type
	NotNull bool
	// HasDefault is set if an insert may leave the column out, and Generated if it must.
	HasDefault, Generated bool
	// Inexact is set if two different texts could compare as equal.
	Inexact bool
	// ExhaustedQuery, if set, returns a row once the database has no number left to fill the
	// column with. It is for servers whose error does not say so.
	ExhaustedQuery string
	// LatestTimeQuery, if set, returns the column's greatest value in microseconds since 1970.
	// It is for a column whose times can be ahead of UTC.
	LatestTimeQuery string
}

// An Index describes an index that covers every row of its table.
type Index struct {
	Name string
	// Columns has "" for an expression.
	Columns []string
	// Unique is set if an upsert can rely on the index.
	Unique bool
}

// AddIndexes adds the indexes that a query has listed, with a row for each indexed column, in
// order. A row has the index's name, the column's name, [Index.Unique] and [Column.Inexact].
func (t *TableInfo) AddIndexes(rows Rows) {
	for _, row := range rows {
		var indexName, columnName string
		var isUnique, isInexact bool
		Scan(row, &indexName, &columnName, &isUnique, &isInexact)
		if len(t.Indexes) == 0 || t.Indexes[len(t.Indexes)-1].Name != indexName {
			t.Indexes = append(t.Indexes, Index{Name: indexName, Unique: true})
		}
		index := &t.Indexes[len(t.Indexes)-1]
		index.Columns = append(index.Columns, columnName)
		index.Unique = index.Unique && isUnique
		for i := range t.Columns {
			if isInexact && t.Columns[i].Name == columnName {
				t.Columns[i].Inexact = true
			}
		}
	}
}
