package postgres

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// exactFloats makes the server write every digit of a float, until the end of the batch.
const exactFloats = `SELECT set_config('extra_float_digits', '3', true)`

// inIndexOrder makes a page follow an index. With the statistics of a table that is being loaded, the server
// would sort all the remaining rows for each page. A sort that cannot be avoided must not set off the compiler.
const inIndexOrder = exactFloats + `, set_config('enable_sort', 'off', true), set_config('enable_hashagg', 'off', true), set_config('jit', 'off', true)`

var _ sqlsink.Normalizer = (*database)(nil)

func (d *database) Read(ctx context.Context, s *sqlsink.Statement, rows sqlsink.Rows, visit func(sqlsink.Row)) error {
	if s.Verb == sqlsink.Lookup {
		return d.stream(ctx, exactFloats, render(s), encodeArrays(nil, s, rows), visit)
	}
	var args [][]byte
	for _, value := range rows[0] {
		args = append(args, []byte(value.String))
	}
	return d.stream(ctx, inIndexOrder, sqlsink.PageSyntax{Placeholder: placeholder, Return: asBytes}.Render(s), args, visit)
}

func (d *database) Normalize(ctx context.Context, c *sqlsink.Column, values []string) (normalized []string, err error) {
	s := &sqlsink.Statement{Columns: []*sqlsink.Column{c}}
	rows := make(sqlsink.Rows, len(values))
	for i, value := range values {
		rows[i] = sqlsink.Row{{String: value, Valid: true}}
	}
	// Unlike the casts of a write, this cast has the column's length and scale, which pad a stored value.
	query := "SELECT v::" + c.Type.Name + "::text FROM unnest($1::text[]) WITH ORDINALITY AS u (v, n) ORDER BY n"
	err = d.stream(ctx, exactFloats, query, encodeArrays(nil, s, rows), func(row sqlsink.Row) { normalized = append(normalized, row[0].String) })
	return normalized, rejectUnparsedValue(s, err)
}

// stream runs settings and then a query, and gives visit each row as it arrives. Arguments and results are in the binary format.
func (d *database) stream(ctx context.Context, settings, query string, args [][]byte, visit func(sqlsink.Row)) error {
	binary := []int16{pgtype.BinaryFormatCode}
	var batch pgconn.Batch
	batch.ExecParams(settings, nil, nil, nil, nil)
	batch.ExecParams(query, args, nil, binary, binary)
	return d.withConn(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		results := conn.PgConn().ExecBatch(ctx, &batch)
		for i := 0; results.NextResult(); i++ {
			result := results.ResultReader()
			for i > 0 && result.NextRow() {
				visit(rowOf(result.Values()))
			}
			_, _ = result.Close() // results keeps the error.
		}
		return results.Close()
	})
}

func rowOf(values [][]byte) sqlsink.Row {
	row := make(sqlsink.Row, len(values))
	for i, value := range values {
		row[i] = sql.NullString{String: string(value), Valid: value != nil}
	}
	return row
}

// placeholder stands for one value of a column.
func placeholder(i int, c *sqlsink.Column) string {
	if c.Type.Variant == "bytea" {
		return fmt.Sprintf("$%d::bytea", i+1)
	}
	return fmt.Sprintf("$%d::text::%s", i+1, c.Type.Variant)
}

// asBytes selects a column as text or bytea, whose binary format is their bytes.
func asBytes(i int, c *sqlsink.Column) string {
	switch {
	case c.Type.Variant == "bytea":
		return c.Quoted
	case c.Type.Variant == "timestamp with time zone": // In other zones, old times have offsets with seconds.
		return "to_json(" + c.Quoted + " AT TIME ZONE 'UTC') #>> '{}'"
	case c.Type.Kind.In(coltype.Date, coltype.Timestamp):
		return asText(i, c)
	}
	return c.Quoted + "::text"
}
