package postgres

import (
	"context"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqlsink"
)

// durableCommit leaves the stricter settings as they are.
const durableCommit = `SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`

// Write stores the batch in one transaction.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	var altered []string
	plan, err := s.table.Plan(b, func(c *couchflow.Change, body []byte) ([]byte, error) {
		if strings.ContainsRune(c.ID, 0) {
			if c.Op != couchflow.Upsert {
				return nil, couchflow.ErrSkip // It cannot have a row.
			}
			return nil, couchflow.Reject(errors.New("the id has the character U+0000, which PostgreSQL cannot store"))
		}
		body, found := replaceNUL(body)
		if found && s.rejectNUL {
			return nil, couchflow.Reject(errors.New("the body has the character U+0000, which jsonb cannot store"))
		} else if found {
			altered = append(altered, c.ID)
		}
		return body, nil
	})
	if err != nil {
		return err
	}
	if err := s.commit(ctx, plan); err != nil {
		return s.table.Wrap(err)
	}
	if len(altered) > 0 {
		reportNUL(ctx, altered)
	}
	return plan.Refused.Err()
}

func (s *Sink) commit(ctx context.Context, plan *sqlsink.Plan) error {
	calls := []call{{statement: "BEGIN"}, {statement: durableCommit}}
	for _, c := range []call{{s.table.Delete, &plan.Deletes}, {s.table.Upsert, &plan.Upserts}} {
		if len(c.params.IDs) > 0 {
			calls = append(calls, c)
		}
	}
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release() // The pool drops a connection whose rollback failed.
	if err := execute(ctx, conn.Conn(), calls...); err != nil {
		_ = execute(ctx, conn.Conn(), call{statement: "ROLLBACK"})
		return err
	}
	// COMMIT travels alone. Sent with the rest, it would let the write of a dead
	// process wait out a lock and then land on top of newer rows.
	return execute(ctx, conn.Conn(), call{statement: "COMMIT"})
}

type call struct {
	statement string
	params    *sqlsink.Rows // nil for none
}

// execute sends the calls in one round trip. It uses unnamed statements, which
// suit any pooler whatever mode the caller's pool is in.
func execute(ctx context.Context, conn *pgx.Conn, calls ...call) error {
	var batch pgconn.Batch
	for _, c := range calls {
		values, err := encodeRows(conn.TypeMap(), c.params)
		if err != nil {
			return couchflow.Reject(err)
		}
		var formats []int16
		if values != nil {
			formats = []int16{pgtype.BinaryFormatCode}
		}
		batch.ExecParams(c.statement, values, nil, formats, nil)
	}
	_, err := conn.PgConn().ExecBatch(ctx, &batch).ReadAll()
	return err
}

func encodeRows(types *pgtype.Map, rows *sqlsink.Rows) (values [][]byte, err error) {
	if rows == nil {
		return nil, nil
	}
	docBytes := 0
	for _, doc := range rows.Docs {
		docBytes += len(doc)
	}
	// One buffer, large enough for the usual ids and revisions.
	buf := make([]byte, 0, docBytes+128*(len(rows.IDs)+1))
	for _, column := range []any{rows.Origins, rows.IDs, rows.Revs, rows.Docs} {
		value, err := types.Encode(pgtype.TextArrayOID, pgtype.BinaryFormatCode, column, buf)
		if err != nil {
			return nil, err
		}
		if values = append(values, value); value != nil {
			buf = value[len(value):]
		}
	}
	return values, nil
}
