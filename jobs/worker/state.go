package worker

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// A state is the database in which the manager keeps jobs, checkpoints and dead letters.
type state struct {
	db *sql.DB
	// leaseDB is a second pool, so that a busy db cannot delay the renewal of leases. It is nil for SQLite.
	leaseDB *sql.DB
	close   func() error
	// isPlaceholder is true for an empty database in memory that stands for a missing file.
	isPlaceholder bool
}

func isPostgres(stateURL string) bool { return strings.Contains(stateURL, "://") }

// openState opens a postgres:// URL, or else a SQLite file.
func openState(ctx context.Context, url string, noCreate bool) (state, error) {
	if isPostgres(url) {
		return openPostgresState(url)
	}
	return openSQLiteState(ctx, url, noCreate)
}

func openPostgresState(url string) (state, error) {
	pool, err := postgres.New(postgres.Config{URL: url})
	if err != nil {
		return state{}, err
	}
	leasePool, err := postgres.New(postgres.Config{URL: url})
	if err != nil {
		return state{}, errors.Join(err, pool.Close())
	}
	closeBoth := func() error { return errors.Join(pool.Close(), leasePool.Close()) }
	return state{db: pool.DB(), leaseDB: leasePool.DB(), close: closeBoth}, nil
}

func openSQLiteState(ctx context.Context, path string, noCreate bool) (state, error) {
	_, err := os.Stat(path)
	isMissing := errors.Is(err, fs.ErrNotExist)
	if isMissing && noCreate {
		return openPlaceholderState()
	}
	file, err := sqlite.New(sqlite.Config{Path: path})
	if err != nil {
		return state{}, err
	}
	if isMissing {
		if err := createStateFile(ctx, file.DB(), path); err != nil {
			return state{}, errors.Join(fmt.Errorf("create the state: %w", err), file.Close())
		}
	}
	return state{db: file.DB(), close: file.Close}, nil
}

func openPlaceholderState() (state, error) {
	db, err := sql.Open("sqlite", ":memory:") // Package sqlite links that driver.
	if err != nil {
		return state{}, err
	}
	db.SetMaxOpenConns(1) // Each connection would have a database of its own.
	return state{db: db, close: db.Close, isPlaceholder: true}, nil
}

// createStateFile creates a file that only its owner can read, since it will hold dead letters and job documents.
// SQLite gives its other files the same mode.
func createStateFile(ctx context.Context, db *sql.DB, path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) { // Another process has just created it.
		return nil
	}
	if err != nil {
		return err
	}
	if err := file.Close(); err != nil {
		return err
	}
	_, err = db.ExecContext(ctx, "PRAGMA journal_mode = WAL")
	return err
}
