package statedb

import (
	"context"
	"database/sql"
	"errors"

	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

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
		return errors.New("another connection is using the WAL; erase again once its transaction has ended")
	}
	return nil
}
