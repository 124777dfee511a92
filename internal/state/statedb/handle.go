package statedb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// StartTimeQuery selects the time at which a PostgreSQL server started.
const StartTimeQuery = `SELECT extract(epoch FROM pg_postmaster_start_time())::text`

// driverType returns the Go type of db's driver in lower case, such as "*sqlite.driver".
// database/sql offers no other way to tell the engine without a query.
func driverType(db *sql.DB) string { return strings.ToLower(fmt.Sprintf("%T", db.Driver())) }

// IsSQLite reports whether db is a SQLite handle. Any other handle is taken for PostgreSQL's.
func IsSQLite(db *sql.DB) bool { return strings.Contains(driverType(db), "sqlite") }

// checkHandle fails for a nil handle, and for the handle of a sink that cannot hold state.
func checkHandle(db *sql.DB) error {
	if db == nil {
		return couchflow.Fatal(errors.New("the database handle is nil"))
	}
	if driver := driverType(db); strings.HasPrefix(driver, "*mysql.") || strings.HasPrefix(driver, "*go_ora.") {
		return couchflow.Fatal(errors.New("state can be kept only in PostgreSQL or SQLite; beside MySQL or Oracle, use one of those two, or files"))
	}
	return nil
}

// DryRun returns a context in which nothing may be created.
func DryRun(ctx context.Context) context.Context {
	env := couchflow.EnvFrom(ctx)
	env.DryRun = true
	return couchflow.ContextWithEnv(ctx, env)
}

// A Beginner is a [*sql.DB] or a [*sql.Conn].
type Beginner interface {
	BeginTx(context.Context, *sql.TxOptions) (*sql.Tx, error)
}

// Transact runs work in a transaction, which it commits if work succeeds.
func Transact(ctx context.Context, db Beginner, opts *sql.TxOptions, work func(*sql.Tx) error) error {
	tx, err := db.BeginTx(ctx, opts)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // After a commit it does nothing.
	if err := work(tx); err != nil {
		return err
	}
	return tx.Commit()
}

// DropDeletedText rewrites a SQLite file and empties its WAL, so that neither holds anything
// that was deleted.
func DropDeletedText(ctx context.Context, db *sql.DB) error {
	// secure_delete is not enough: it misses the copies that are left when rows move
	// between pages, and all that a connection without it has deleted.
	_, err := db.ExecContext(DryRun(ctx), "VACUUM") // The context keeps a missing file from being created.
	if errors.Is(err, sqlerr.ErrNoFile) {
		return nil
	}
	if err != nil {
		return err
	}
	var isBlocked bool
	var walPages, movedPages int
	if err := db.QueryRowContext(ctx, "PRAGMA wal_checkpoint(TRUNCATE)").Scan(&isBlocked, &walPages, &movedPages); err != nil {
		return err
	}
	if isBlocked {
		return errors.New("another connection is using the WAL; try again once its transaction has ended")
	}
	return nil
}
