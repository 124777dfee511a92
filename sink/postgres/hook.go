package postgres

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

var (
	errEndedTransaction = couchflow.Fatal(errors.New("it must not commit or roll back the sink's transaction; return an error to roll back"))
	errIgnoredFailure   = couchflow.Fatal(errors.New(
		"it returned nil after a statement had failed; return that error, or run the statement in a nested transaction from tx.Begin"))
	errOpenResults = couchflow.Fatal(errors.New("it returned without closing the results of a query or a batch"))
)

// hookSavepoint lets pgx join the sink's transaction. Releasing it fails in any other transaction.
const hookSavepoint = "SAVEPOINT couchflow_in_tx"

// hook returns InTx in the form that the shared sink calls, or nil.
func (c Config) hook() sqlsink.Hook {
	if c.InTx == nil {
		return nil
	}
	return func(ctx context.Context, tx sqlsink.Tx, altered []couchflow.Change) error {
		t := tx.(*transaction)
		if err := t.flushQueued(ctx); err != nil {
			return err
		}
		err := lend(ctx, t.conn, func(tx pgx.Tx) error { return c.InTx(ctx, tx, altered) })
		if err == nil {
			return nil
		}
		return &hookError{cause: sqlsink.WholeBatchError(err), isDisconnect: t.conn.IsClosed()}
	}
}

// A hookError is a failure of InTx.
type hookError struct {
	cause        error
	isDisconnect bool
}

func (e *hookError) Error() string { return "InTx: " + e.cause.Error() }

func (e *hookError) Unwrap() error { return e.cause }

// isDisconnect reports whether a transient error means that the server was lost.
func isDisconnect(err error) bool {
	if failure, isFromHook := errors.AsType[*hookError](err); isFromHook {
		return failure.isDisconnect
	}
	return sqlerr.Disconnected(err)
}

// lend gives use the open transaction of conn. It succeeds only if that transaction can still be committed.
func lend(ctx context.Context, conn *pgx.Conn, use func(pgx.Tx) error) error {
	tx, err := conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: hookSavepoint, CommitQuery: "RELEASE " + hookSavepoint})
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback(ctx) }() // After the release it does nothing.
	lent := &lentTx{Tx: tx}
	err = use(lent)

	const idle, failed = 'I', 'E'
	switch state := conn.PgConn(); {
	case err != nil:
		return err
	case lent.wasEnded:
		return errEndedTransaction
	case state.IsClosed():
		return errors.New("the connection was lost")
	case state.IsBusy():
		return errOpenResults
	case state.TxStatus() == idle:
		return errEndedTransaction
	case state.TxStatus() == failed:
		return errIgnoredFailure
	}
	err = tx.Commit(ctx)
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok && failure.Code == "3B001" { // no such savepoint
		return errEndedTransaction
	}
	return err
}

// A lentTx is a transaction that only the sink may end.
type lentTx struct {
	pgx.Tx
	// wasEnded is set by a call of Commit or Rollback.
	wasEnded bool
}

func (t *lentTx) Commit(context.Context) error {
	t.wasEnded = true
	return errEndedTransaction
}

func (t *lentTx) Rollback(ctx context.Context) error { return t.Commit(ctx) }

// renderDigest returns the query for a [sqlsink.Digest]. boundRows is a call of unnest, whose columns have the given names.
func renderDigest(s *sqlsink.Statement, boundRows, names string) string {
	values := sqlsink.List(s.Returns, func(_ int, c *sqlsink.Column) string { return "d." + c.Quoted })
	if s.DeletedAt != "" {
		values += ", d." + s.DeletedAt + " IS NULL"
	}
	matches := sqlsink.And(s.Columns, func(i int, c *sqlsink.Column) string {
		return fmt.Sprintf("d.%s = u.c%d::%s", c.Quoted, i+1, c.Type.Variant)
	})
	// OFFSET keeps the server from sorting whole rows before it hashes them.
	return fmt.Sprintf(`SELECT encode(sha256(string_agg(digest, '' ORDER BY digest)), 'hex') FROM (
		SELECT u.n, CASE WHEN d.%s IS NOT NULL THEN sha256(convert_to(ROW(%s)::text, 'UTF8')) END AS digest
		FROM %s WITH ORDINALITY AS u (%s, n) LEFT JOIN %s AS d ON %s OFFSET 0) AS digests GROUP BY n ORDER BY n`,
		s.Columns[0].Quoted, values, boundRows, names, s.Table, matches)
}
