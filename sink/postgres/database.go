package postgres

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/reword"
	"github.com/couchflow/couchflow/internal/sqlsink"
	"github.com/couchflow/couchflow/internal/sqltype"
)

// durableCommit leaves the stricter settings as they are.
const durableCommit = `SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`

// endInTime has the server end a transaction when we give up on it. One whose client is
// cut off without a word would otherwise keep its rows locked for hours. The second
// setting, which also covers a message that is cut short, came with PostgreSQL 17.
const endInTime = `SELECT set_config(name, $1, true) FROM unnest('{idle_in_transaction_session_timeout,transaction_timeout}'::text[]) AS name
	WHERE current_setting(name, true)::interval NOT BETWEEN '1ms' AND ($1 || 'ms')::interval`

// A database uses only unnamed statements, which suit any pooler whatever mode
// the caller's pool is in.
type database struct {
	pool *pgxpool.Pool
	// buffers holds *[]byte, to encode rows in.
	buffers *sync.Pool
}

func newDatabase(pool *pgxpool.Pool) database {
	return database{pool, &sync.Pool{New: func() any { return new([]byte) }}}
}

func (d database) Vet(ctx context.Context) error {
	return d.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		if encoding := conn.Conn().PgConn().ParameterStatus("client_encoding"); encoding != "UTF8" {
			return couchflow.Fatal(fmt.Errorf("the connection's client_encoding is %s, which would garble text; set it to UTF8", encoding))
		}
		return nil
	})
}

func (d database) query(ctx context.Context, statement string, args ...[]byte) (rows sqlsink.Rows, err error) {
	err = d.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		result := conn.Conn().PgConn().ExecParams(ctx, statement, args, nil, nil, nil).Read()
		if result.Err == nil {
			rows = rowsOf(result)
		}
		return result.Err
	})
	return rows, err
}

func rowsOf(result *pgconn.Result) sqlsink.Rows {
	rows := make(sqlsink.Rows, len(result.Rows))
	for i, values := range result.Rows {
		for _, value := range values {
			rows[i] = append(rows[i], sql.NullString{String: string(value), Valid: value != nil})
		}
	}
	return rows
}

func (d database) Define(ctx context.Context, statement string) error {
	_, err := d.query(ctx, statement)
	return err
}

func (d database) Probe(ctx context.Context, s *sqlsink.Statement) error {
	_, err := d.query(ctx, "EXPLAIN "+spell(s), make([][]byte, len(s.Columns))...)
	return err
}

func (d database) Transact(ctx context.Context, work func(sqlsink.Tx) error) error {
	// The pool drops a connection whose rollback failed.
	return d.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		tx := &transaction{conn: conn.Conn().PgConn(), buffers: d.buffers}
		tx.queue("BEGIN", nil, nil)
		tx.queue(durableCommit, nil, nil)
		if deadline, ok := ctx.Deadline(); ok {
			// A second later, so that the error is the client's own. The bytes of a text are its binary format.
			tx.queue(endInTime, nil, [][]byte{fmt.Append(nil, min(max(time.Until(deadline).Milliseconds(), 0)+1000, math.MaxInt32))})
		}
		err := work(tx)
		if err == nil && len(tx.queued) > 0 {
			_, err = tx.flush(ctx)
		}
		if err != nil {
			_ = tx.conn.Exec(ctx, "ROLLBACK").Close()
			return err
		}
		// COMMIT travels alone. Sent with the rest, it would let the write of a dead
		// process wait out a lock and then land on top of newer rows.
		return tx.conn.Exec(ctx, "COMMIT").Close()
	})
}

// A transaction sends its statements together, in as few round trips as it can.
type transaction struct {
	conn    *pgconn.PgConn
	buffers *sync.Pool
	batch   pgconn.Batch
	queued  []*sqlsink.Statement // nil for those of its own
}

func (t *transaction) queue(text string, s *sqlsink.Statement, arrays [][]byte) {
	var formats []int16
	if arrays != nil {
		formats = []int16{pgtype.BinaryFormatCode}
	}
	t.batch.ExecParams(text, arrays, nil, formats, nil)
	t.queued = append(t.queued, s)
}

func (t *transaction) Exec(_ context.Context, s *sqlsink.Statement, rows sqlsink.Rows) error {
	buffer := t.buffers.Get().(*[]byte)
	defer t.buffers.Put(buffer) // The batch has a copy.
	var arrays [][]byte
	arrays, *buffer = arraysOf(*buffer, s, rows)
	t.queue(spell(s), s, arrays)
	return nil
}

func (t *transaction) Select(ctx context.Context, s *sqlsink.Statement, rows sqlsink.Rows) (sqlsink.Rows, error) {
	if err := t.Exec(ctx, s, rows); err != nil {
		return nil, err
	}
	return t.flush(ctx)
}

func (t *transaction) ExecText(_ context.Context, text string) error {
	t.queue(text, nil, nil)
	return nil
}

func (t *transaction) SelectText(ctx context.Context, text string) (sqlsink.Rows, error) {
	t.queue(text, nil, nil)
	return t.flush(ctx)
}

// flush returns the rows of the last statement.
func (t *transaction) flush(ctx context.Context) (sqlsink.Rows, error) {
	results, err := t.conn.ExecBatch(ctx, &t.batch).ReadAll()
	queued := t.queued
	if t.batch, t.queued = (pgconn.Batch{}), nil; err == nil && len(results) > 0 {
		return rowsOf(results[len(results)-1]), nil
	}
	done := len(slices.DeleteFunc(results, func(r *pgconn.Result) bool { return r.Err != nil }))
	if done < len(queued) && queued[done] != nil {
		err = queued[done].Wrap(blameValue(queued[done], err))
	}
	return nil, err
}

// blameValue rejects the errors with which some types, such as tsvector, refuse
// their input. The statement itself was tried at the start.
func blameValue(s *sqlsink.Statement, err error) error {
	isOpaque := func(c *sqlsink.Column) bool { return cmp.Or(c.Type.Element, &c.Type).Kind == sqltype.Opaque }
	if pg, ok := errors.AsType[*pgconn.PgError](err); ok && (pg.Code == "42601" || pg.Code == "XX000") && slices.ContainsFunc(s.Columns, isOpaque) {
		return couchflow.Reject(reword.As(err, "the server could not parse a value (SQLSTATE "+pg.Code+")"))
	}
	return err
}

// arraysOf returns each column of the rows as an array in the binary format, all in
// one buffer. pgx would encode them by reflection, a value at a time.
func arraysOf(buffer []byte, s *sqlsink.Statement, rows sqlsink.Rows) (arrays [][]byte, _ []byte) {
	const headerSize, lengthSize = 20, 4
	size := headerSize * len(rows[0])
	for _, row := range rows {
		for _, value := range row {
			size += lengthSize + len(value.String)
		}
	}
	buffer = slices.Grow(buffer[:0], size)
	for i := range rows[0] {
		start, element := len(buffer), pgtype.TextOID
		if s.Columns[i].Type.Variant == "bytea" {
			element = pgtype.ByteaOID
		}
		for _, word := range []int{1, 1, element, len(rows), 1} { // dimensions, has NULLs, type, length, first index
			buffer = binary.BigEndian.AppendUint32(buffer, uint32(word))
		}
		for _, row := range rows {
			if value := row[i]; value.Valid {
				buffer = append(binary.BigEndian.AppendUint32(buffer, uint32(len(value.String))), value.String...)
			} else {
				buffer = binary.BigEndian.AppendUint32(buffer, math.MaxUint32)
			}
		}
		arrays = append(arrays, buffer[start:])
	}
	return arrays, buffer
}
