package postgres

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// sendBytes is the most bytes of encoded rows that a transaction buffers, unless one row is larger.
const sendBytes = 2 << 20

// A transaction implements [sqlsink.Tx]. It sends its statements together, in one round trip for each sendBytes.
type transaction struct {
	conn    *pgx.Conn
	buffers *sync.Pool
	batch   pgconn.Batch
	// queued has an element for each statement in batch, which is nil for plain SQL.
	queued []*sqlsink.Statement
	// queuedBytes is the size of the rows in batch.
	queuedBytes int
}

func (t *transaction) queue(text string, s *sqlsink.Statement, arrays [][]byte) {
	var formats []int16
	if len(arrays) > 0 {
		formats = []int16{pgtype.BinaryFormatCode}
	}
	t.batch.ExecParams(text, arrays, nil, formats, nil)
	t.queued = append(t.queued, s)
}

func (t *transaction) Run(ctx context.Context, s *sqlsink.Statement, rows sqlsink.Rows) (sqlsink.Rows, error) {
	size := encodedSize(rows)
	if t.queuedBytes > 0 && t.queuedBytes+size > sendBytes {
		if _, err := t.flush(ctx); err != nil {
			return nil, err
		}
	}
	buffer := t.buffers.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], size)
	t.queue(render(s), s, encodeArrays(*buffer, s, rows))
	t.queuedBytes += size
	if size <= sendBytes {
		t.buffers.Put(buffer) // The batch has a copy.
	}
	if s.Verb == sqlsink.Select || s.Verb == sqlsink.Digest {
		return t.flush(ctx)
	}
	return nil, nil
}

func (t *transaction) Exec(_ context.Context, text string, args ...any) error {
	t.queue(text, nil, toBytes(args...)) // The bytes of a text are its binary format.
	return nil
}

func (t *transaction) Query(ctx context.Context, text string, args ...any) (sqlsink.Rows, error) {
	t.queue(text, nil, toBytes(args...))
	return t.flush(ctx)
}

// flushQueued sends the queued statements, if there are any.
func (t *transaction) flushQueued(ctx context.Context) error {
	if len(t.queued) == 0 {
		return nil
	}
	_, err := t.flush(ctx)
	return err
}

// flush sends the queued statements, and returns the rows of the last statement.
func (t *transaction) flush(ctx context.Context) (sqlsink.Rows, error) {
	results, err := t.conn.PgConn().ExecBatch(ctx, &t.batch).ReadAll()
	queued := t.queued
	*t = transaction{conn: t.conn, buffers: t.buffers}
	if err == nil && len(results) > 0 {
		return rowsOf(results[len(results)-1]), nil
	}
	done := len(slices.DeleteFunc(results, func(r *pgconn.Result) bool { return r.Err != nil }))
	if done < len(queued) && queued[done] != nil {
		err = queued[done].Wrap(rejectUnparsedValue(queued[done], err))
	}
	return nil, err
}

// rejectUnparsedValue rejects the errors with which some types, such as tsvector, refuse
// their input. The statement itself is sound, since Start has probed it.
func rejectUnparsedValue(s *sqlsink.Statement, err error) error {
	isOpaque := func(c *sqlsink.Column) bool { return cmp.Or(c.Type.Element, &c.Type).Kind == coltype.Opaque }
	pg, isFromServer := errors.AsType[*pgconn.PgError](err)
	if isFromServer && (pg.Code == "42601" || pg.Code == "XX000") && slices.ContainsFunc(s.Columns, isOpaque) {
		return couchflow.Reject(errs.WithMessage(err, "the server could not parse a value (SQLSTATE "+pg.Code+")"))
	}
	return err
}

// encodedSize returns the bytes that encodeArrays needs for the rows.
func encodedSize(rows sqlsink.Rows) int {
	const headerSize, lengthSize = 20, 4
	size := headerSize * len(rows[0])
	for _, row := range rows {
		for _, value := range row {
			size += lengthSize + len(value.String)
		}
	}
	return size
}

// encodeArrays returns each column of the rows as an array in the binary format, all
// appended to buffer. pgx would encode them by reflection, a value at a time.
func encodeArrays(buffer []byte, s *sqlsink.Statement, rows sqlsink.Rows) (arrays [][]byte) {
	for i := range rows[0] {
		start := len(buffer)
		element := pgtype.TextOID
		if s.Columns[i].Type.Variant == "bytea" {
			element = pgtype.ByteaOID
		}
		for _, word := range []int{1, 1, element, len(rows), 1} { // dimensions, has NULLs, type, length, first index
			buffer = binary.BigEndian.AppendUint32(buffer, uint32(word))
		}
		for _, row := range rows {
			if value := row[i]; value.Valid {
				buffer = binary.BigEndian.AppendUint32(buffer, uint32(len(value.String)))
				buffer = append(buffer, value.String...)
			} else {
				buffer = binary.BigEndian.AppendUint32(buffer, math.MaxUint32) // A length of -1 is NULL.
			}
		}
		arrays = append(arrays, buffer[start:])
	}
	return arrays
}
