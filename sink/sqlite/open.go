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
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// open returns a handle with one connection. Its users then take turns fairly,
// where SQLite's own busy handler could starve a checkpoint behind the sink.
func open(path string) *sql.DB {
	db := sql.OpenDB(connector{path})
	db.SetMaxOpenConns(1)
	return db
}

// A connector opens the file, but does not create it in a dry run.
type connector struct{ path string }

func (c connector) Driver() driver.Driver { return &sqlite.Driver{} }

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	if _, err := os.Stat(filepath.Dir(c.path)); err != nil {
		return nil, couchflow.Fatal(fmt.Errorf("the folder of %s: %w", c.path, err))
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
	// The mode is stored in the file, so one that exists keeps what its owner chose.
	if isNew {
		dsn += "&_pragma=journal_mode(WAL)"
	}
	conn, err := c.Driver().Open(dsn)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", c.path, err)
	}
	return conn, nil
}
