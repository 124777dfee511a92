package postgres

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// requireWritable fails on a standby, and on a primary that has been made read-only.
func requireWritable(ctx context.Context, conn *pgconn.PgConn) error {
	result := conn.ExecParams(ctx, sqlerr.ReadOnlyQuery, nil, nil, nil, nil).Read()
	if result.Err == nil && len(result.Rows) > 0 {
		return sqlerr.ErrReadOnly
	}
	return result.Err
}

// refuseStandby validates a new connection. If the validation fails, pgx tries the next host.
func refuseStandby(ctx context.Context, conn *pgconn.PgConn) error {
	err := requireWritable(ctx, conn)
	if sqlerr.ReadOnly(err) {
		endPoolerSession(ctx, conn)
	}
	return err
}

// endPoolerSession ends a pooler's own connection to a standby, which would outlive conn.
// A pooler gives its clients a process id that is not the server's.
func endPoolerSession(ctx context.Context, conn *pgconn.PgConn) {
	statement := fmt.Sprintf("%s AND pg_backend_pid() <> %d", sqlerr.EndReadOnlySession, conn.PID())
	_ = conn.Exec(ctx, statement).Close() // The statement ends its own session, so an error is expected.
}
