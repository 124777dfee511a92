// Package inference_test infers mappings from samples, loads other documents into the tables on
// each SQL engine, and finds every value again.
package inference_test

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

const (
	onPostgreSQL = "PostgreSQL"
	onMySQL      = "MySQL"
	onMariaDB    = "MariaDB"
	onSQLite     = "SQLite"
)

// A database is the destination of one job, which may run several times with different mappings.
type database struct {
	engine, address string
	handle          *sql.DB
	checkpoints     couchflow.CheckpointStore
}

// eachEngine runs a test with an empty database on each engine.
func eachEngine(t *testing.T, test func(*testing.T, *database)) {
	t.Helper()
	for _, engine := range []string{onPostgreSQL, onMySQL, onMariaDB, onSQLite} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			test(t, newDatabase(t, engine))
		})
	}
}

func newDatabase(t *testing.T, engine string) *database {
	db := &database{engine: engine, checkpoints: checkpoint.NewMemory()}
	switch engine {
	case onPostgreSQL:
		db.address = testsql.Postgres(t)
		db.handle = testsql.OpenPostgres(t, db.address)
	case onMySQL:
		db.address = testsql.EmptyDatabase(t, testenv.Shared(t, testserver.MySQL))
		db.handle = testsql.OpenMySQL(t, db.address, nil)
	case onMariaDB:
		db.address = testsql.EmptyDatabase(t, testenv.Shared(t, testserver.MariaDB))
		db.handle = testsql.OpenMySQL(t, db.address, nil)
	case onSQLite:
		db.address = filepath.Join(t.TempDir(), "copy.db")
		handle, err := sql.Open("sqlite", db.address)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, handle.Close()) })
		db.handle = handle
	}
	return db
}

type closableSink interface {
	couchflow.Sink
	Close() error
}

func (db *database) openSink(set *mapping.Set) (closableSink, error) {
	switch db.engine {
	case onPostgreSQL:
		return postgres.New(postgres.Config{URL: db.address, Mapping: set, CreateTables: true})
	case onSQLite:
		return sqlite.New(sqlite.Config{Path: db.address, Mapping: set, CreateTables: true})
	}
	return mysql.New(mysql.Config{URL: db.address, Mapping: set, CreateTables: true})
}

// catchUp runs the job with a mapping file until it has caught up. Rejected documents go to queue.
func (db *database) catchUp(t *testing.T, source couchflow.Source, file []byte, queue couchflow.DLQ) (*couchflow.Pipeline, error) {
	t.Helper()
	sink, err := db.openSink(testsql.Mapping(t, string(file)))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	p, err := couchflow.New("test",
		couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithCheckpoints(db.checkpoints), couchflow.WithDLQ(queue))
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute) // This ends a job that would retry for ever.
	defer cancel()
	return p, p.CatchUp(ctx)
}

// load runs the job, and requires that it stores every document and that a verification of contents agrees.
func (db *database) load(t *testing.T, source couchflow.Source, file []byte) couchflow.Status {
	t.Helper()
	p, err := db.catchUp(t, source, file, dlq.NewMemory())
	status := p.Status()
	require.NoError(t, err, "the last error was: %v", status.LastError)
	require.Zero(t, status.Counts.DeadLettered, "documents were rejected, the last with: %v", status.LastError)
	require.Zero(t, status.Counts.Skipped, "documents were skipped")

	var differences []couchflow.Difference
	verification, err := p.Verify(t.Context(), couchflow.VerifyOptions{
		Depth: couchflow.DepthContents,
		OnDifferences: func(_ context.Context, page []couchflow.Difference) error {
			differences = append(differences, page...)
			return nil
		},
	})
	require.NoError(t, err)
	require.True(t, verification.IsClean(), "%+v\n%+v", verification, differences)
	require.Zero(t, verification.Intended)
	require.NotZero(t, verification.Checked)
	return status
}

// storable returns a document as the manual says that the engine stores it.
func (db *database) storable(doc json.RawMessage) json.RawMessage {
	if db.engine == onPostgreSQL {
		return bytes.ReplaceAll(doc, []byte(`\u0000`), []byte(`\ufffd`))
	}
	return doc
}

func (db *database) quote(name string) string {
	mark := `"`
	if db.engine == onMySQL || db.engine == onMariaDB {
		mark = "`"
	}
	return mark + strings.ReplaceAll(name, mark, mark+mark) + mark
}

// A cell is the value of one column of a row, as text.
type cell struct {
	sql.NullString
	isFloat bool
}

// Scan implements [sql.Scanner].
func (c *cell) Scan(value any) error {
	_, c.isFloat = value.(float64)
	return c.NullString.Scan(value)
}

// readRows returns all the rows of a table.
func (db *database) readRows(t testing.TB, from *table) (rows []*row) {
	t.Helper()
	names := from.columnNames()
	selected := make([]string, len(names))
	for i, name := range names {
		selected[i] = db.quote(from.Name) + "." + db.quote(name)
		if db.engine == onSQLite {
			selected[i] = "+" + selected[i] // The driver would parse a bare column that is declared as a time.
		}
	}
	result, err := db.handle.QueryContext(t.Context(), "SELECT "+strings.Join(selected, ", ")+" FROM "+db.quote(from.Name))
	require.NoError(t, err)
	defer func() { _ = result.Close() }()
	for result.Next() {
		targets := make([]any, len(names))
		for i := range targets {
			targets[i] = new(cell)
		}
		require.NoError(t, result.Scan(targets...))
		r := &row{table: from, cells: map[string]cell{}}
		for i, name := range names {
			r.cells[name] = *targets[i].(*cell)
		}
		rows = append(rows, r)
	}
	require.NoError(t, result.Err())
	return rows
}
