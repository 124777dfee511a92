package sqlite

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"modernc.org/sqlite"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/state/statefile"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// A database implements [sqlsink.Database].
type database struct {
	sqlsink.Handle
	path string // empty for the caller's handle
}

func openDatabase(cfg Config) (database, error) {
	var v driverutil.Validator
	v.Refuse((cfg.Path == "") == (cfg.DB == nil), "Path", "set either %s or %s", errs.Field("Path"), errs.Field("DB"))
	v.Refuse(cfg.Path == ":memory:" || strings.HasPrefix(cfg.Path, "file:"),
		"Path", "must be the name of a file; for anything else, open it yourself and set %s", errs.Field("DB"))
	var handle sqlsink.Handle
	if cfg.DB != nil {
		handle = sqlsink.BorrowHandle(cfg.DB)
	} else {
		handle = sqlsink.Handle{DB: sql.OpenDB(connector{cfg.Path}), OwnsDB: true}
		// The users of one connection queue fairly. SQLite's own busy handler could starve
		// a checkpoint behind the sink.
		handle.DB.SetMaxOpenConns(1)
	}
	handle.Render = render
	return database{handle, cfg.Path}, errors.Unwrap(v.Err("sqlite")) // sqlsink.New adds the sink's name.
}

func (database) CheckConnection(context.Context) error { return nil }

// CheckRights implements [sqlsink.RightsChecker].
func (d database) CheckRights(context.Context, []sqlsink.SchemaChange) error {
	if d.path == "" {
		return nil
	}
	return statefile.CheckWritable(d.path)
}

func (database) Limits() couchflow.Limits { return couchflow.Limits{MaxChanges: 2000, Concurrency: 1} }

func (d database) Probe(ctx context.Context, s *sqlsink.Statement) error {
	call := d.ProbeCall(s)
	_, err := d.Query(ctx, "EXPLAIN "+call.SQL, call.Args...)
	return err
}

// A connector opens the file, but does not create it in a dry run.
type connector struct{ path string }

func (c connector) Driver() driver.Driver { return &sqlite.Driver{} }

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	if _, err := os.Stat(filepath.Dir(c.path)); err != nil {
		return nil, couchflow.Fatal(fmt.Errorf("the directory of %s: %w; create it, or correct the path", c.path, err))
	}
	_, err := os.Stat(c.path)
	isNew := errors.Is(err, fs.ErrNotExist)
	if isNew && couchflow.EnvFrom(ctx).DryRun {
		return nil, sqlerr.ErrNoFile
	}
	path, err := filepath.Abs(c.path)
	if err != nil {
		return nil, err
	}
	dsn := "file:" + strings.NewReplacer("%", "%25", "?", "%3F", "#", "%23").Replace(filepath.ToSlash(path)) +
		"?_txlock=immediate&_pragma=busy_timeout(10000)&_pragma=synchronous(FULL)&_pragma=foreign_keys(ON)&_pragma=secure_delete(ON)"
	// The mode is stored in the file, so an existing file keeps what its owner chose.
	if isNew {
		dsn += "&_pragma=journal_mode(WAL)"
	}
	conn, err := c.Driver().Open(dsn)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", c.path, err)
	}
	return conn, nil
}
