package main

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
}

// openState opens a postgres:// URL, or else a SQLite file.
func openState(ctx context.Context, url string, mayCreate bool) (state, error) {
	if strings.Contains(url, "://") {
		return openPostgresState(url)
	}
	return openSQLiteState(ctx, url, mayCreate)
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

func openSQLiteState(ctx context.Context, path string, mayCreate bool) (state, error) {
	file, err := sqlite.New(sqlite.Config{Path: path})
	if err != nil {
		return state{}, err
	}
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) && mayCreate {
		if err := createStateFile(ctx, file.DB(), path); err != nil {
			return state{}, errors.Join(fmt.Errorf("create the state: %w", err), file.Close())
		}
	}
	return state{db: file.DB(), close: file.Close}, nil
}

// createStateFile creates a file that only its owner can read, since it will hold dead letters and job documents.
// SQLite gives its other files the same mode.
func createStateFile(ctx context.Context, db *sql.DB, path string) error {
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	_, err := db.ExecContext(ctx, "PRAGMA journal_mode = WAL")
	return err
}
