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

// A state is the handles for a manager. leases is nil with SQLite.
type state struct {
	db, leases *sql.DB
	close      func() error
}

// openState opens a postgres:// URL, or else a SQLite file. A new file is for its owner
// alone, since it will hold secrets.
func openState(ctx context.Context, url string, mayCreate bool) (state, error) {
	if strings.Contains(url, "://") {
		main, err := postgres.New(postgres.Config{URL: url})
		if err != nil {
			return state{}, err
		}
		leases, err := postgres.New(postgres.Config{URL: url})
		if err != nil {
			return state{}, errors.Join(err, main.Close())
		}
		return state{main.DB(), leases.DB(), func() error { return errors.Join(main.Close(), leases.Close()) }}, nil
	}
	file, err := sqlite.New(sqlite.Config{Path: url})
	if err != nil {
		return state{}, err
	}
	if _, statErr := os.Stat(url); errors.Is(statErr, fs.ErrNotExist) && mayCreate {
		// SQLite gives its other files the mode of this one.
		if err = os.WriteFile(url, nil, 0o600); err == nil {
			_, err = file.DB().ExecContext(ctx, "PRAGMA journal_mode = WAL")
		}
	}
	if err != nil {
		return state{}, errors.Join(fmt.Errorf("create the state: %w", err), file.Close())
	}
	return state{db: file.DB(), close: file.Close}, nil
}
