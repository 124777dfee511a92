// Package alldrivers has every driver of ours, and so links every SDK.
package alldrivers

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/azuredriver"
	"github.com/couchflow/couchflow/jobs/driver/filedriver"
	"github.com/couchflow/couchflow/jobs/driver/gcsdriver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/jobs/driver/kafkadriver"
	"github.com/couchflow/couchflow/jobs/driver/mysqldriver"
	"github.com/couchflow/couchflow/jobs/driver/oracledriver"
	"github.com/couchflow/couchflow/jobs/driver/postgresdriver"
	"github.com/couchflow/couchflow/jobs/driver/s3driver"
	"github.com/couchflow/couchflow/jobs/driver/sqlitedriver"
	"github.com/couchflow/couchflow/jobs/driver/stdoutdriver"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// New returns the drivers. The output mode stdout writes to the given writer.
func New(stdout io.Writer) []driver.Driver {
	return []driver.Driver{
		postgresdriver.New(), mysqldriver.New(), oracledriver.New(), sqlitedriver.New(),
		s3driver.New(), gcsdriver.New(), azuredriver.New(), filedriver.New(), httpdriver.New(), kafkadriver.New(), stdoutdriver.New(stdout),
	}
}

// A State is a database for the state of jobs.
type State interface {
	DB() *sql.DB
	io.Closer
}

// OpenState opens a postgres:// URL, or else a SQLite file. A new file is for its owner
// alone, since it will hold secrets; if ctx is that of a dry run, none is created.
func OpenState(ctx context.Context, url string) (State, error) {
	if strings.Contains(url, "://") {
		if !strings.HasPrefix(url, "postgres") {
			return nil, errors.New("the state must be in a SQLite file, or at a postgres:// URL")
		}
		return postgres.New(postgres.Config{URL: url})
	}
	state, err := sqlite.New(sqlite.Config{Path: url})
	if _, statErr := os.Stat(url); err != nil || !errors.Is(statErr, fs.ErrNotExist) || couchflow.EnvFrom(ctx).DryRun {
		return state, err
	}
	// SQLite gives its other files the mode of this one.
	if err = os.WriteFile(url, nil, 0o600); err == nil {
		_, err = state.DB().ExecContext(ctx, "PRAGMA journal_mode = WAL")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create the state: %w", err), state.Close())
	}
	return state, nil
}
