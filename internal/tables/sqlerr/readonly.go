package sqlerr

import "errors"

// readOnlyState is the SQLSTATE of a write that PostgreSQL refuses on a standby.
const readOnlyState = "25006"

// ReadOnlyQuery gives a row if a PostgreSQL connection cannot write.
const ReadOnlyQuery = `SELECT 1 WHERE current_setting('transaction_read_only') = 'on'`

// EndReadOnlySession has PostgreSQL end the connection that runs it, if it cannot write.
// Closing the connection is not enough: a pooler would keep its own connection to the standby.
const EndReadOnlySession = `SELECT pg_terminate_backend(pg_backend_pid()) WHERE current_setting('transaction_read_only') = 'on'`

// ErrReadOnly says that a server takes no writes. It is transient, since a failover cures it.
var ErrReadOnly = errors.New("the server is a standby or is read-only")

// ReadOnly reports whether err says that PostgreSQL takes no writes.
func ReadOnly(err error) bool { return errors.Is(err, ErrReadOnly) || hasState(err, readOnlyState) }

// SessionEnded reports whether err is the result of [EndReadOnlySession] on a standby.
func SessionEnded(err error) bool { return hasState(err, "57P01") }

func hasState(err error, state string) bool {
	pg, ok := errors.AsType[postgresError](err)
	return ok && pg.SQLState() == state
}
