package sqlsink_test

// These tests are the conformance suite of the SQL sinks: each runs on every engine.

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/oracle"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

type sqlSink interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
	couchflow.LinkChecker
	couchflow.Mirror
	couchflow.OriginChecker
	couchflow.EmptyChecker
	couchflow.Eraser
	couchflow.Warner
	couchflow.Verifier
	couchflow.Versioner
	couchflow.ServerIdentifier
	PendingDDL(context.Context) (string, error)
	DB() *sql.DB
	Close() error
}

type engine struct {
	name   string
	server testserver.Kind
	open   func(address string, o sqlsink.Options) (sqlSink, error)
	// words gives the engine's own spelling of those in braces: {key} is exact text,
	// {loose} and {padded} are text that merges ids, and {1} and {2} are placeholders.
	words []string
}

func engines() []engine {
	openPostgres := func(address string, o sqlsink.Options) (sqlSink, error) {
		return postgres.New(postgres.Config{URL: address, Mapping: o.Mapping, CreateTables: o.CreateTables, Table: o.Table, SoftDelete: o.SoftDelete, KeyByOrigin: o.KeyByOrigin, AllowMixedOrigins: o.AllowMixedOrigins})
	}
	openMySQL := func(address string, o sqlsink.Options) (sqlSink, error) {
		return mysql.New(mysql.Config{URL: address, Mapping: o.Mapping, CreateTables: o.CreateTables, Table: o.Table, SoftDelete: o.SoftDelete, KeyByOrigin: o.KeyByOrigin, AllowMixedOrigins: o.AllowMixedOrigins})
	}
	openOracle := func(address string, o sqlsink.Options) (sqlSink, error) {
		return oracle.New(oracle.Config{URL: address, Mapping: o.Mapping, CreateTables: o.CreateTables, Table: o.Table, SoftDelete: o.SoftDelete, KeyByOrigin: o.KeyByOrigin, AllowMixedOrigins: o.AllowMixedOrigins})
	}
	openSQLite := func(path string, o sqlsink.Options) (sqlSink, error) {
		return sqlite.New(sqlite.Config{Path: path, Mapping: o.Mapping, CreateTables: o.CreateTables, Table: o.Table, SoftDelete: o.SoftDelete, KeyByOrigin: o.KeyByOrigin, AllowMixedOrigins: o.AllowMixedOrigins})
	}
	postgresWords := []string{"{key}", "text", "{loose}", "text COLLATE caseless", "{padded}", "char(20)", "{time}", "timestamptz", "{1}", "$1", "{2}", "$2"}
	mysqlWords := func(exact string) []string {
		return []string{
			"{key}", "VARCHAR(100) COLLATE " + exact, "{loose}", "VARCHAR(100) COLLATE utf8mb4_unicode_ci", "{padded}", "VARCHAR(100) COLLATE utf8mb4_bin",
			"{time}", "DATETIME(6)", "{1}", "?", "{2}", "?", `"`, "`",
		}
	}
	return []engine{
		{"SQLite", testserver.Kind{}, openSQLite, []string{"{key}", "TEXT", "{loose}", "TEXT COLLATE NOCASE", "{padded}", "TEXT COLLATE RTRIM", "{time}", "TIMESTAMP", "{1}", "?", "{2}", "?"}},
		{"PostgreSQL", testserver.PostgreSQL, openPostgres, postgresWords},
		{"PgBouncer", testserver.PgBouncer, openPostgres, postgresWords},
		{"MySQL", testserver.MySQL, openMySQL, mysqlWords("utf8mb4_0900_bin")},
		{"MariaDB", testserver.MariaDB, openMySQL, mysqlWords("utf8mb4_nopad_bin")},
		{"Oracle", testserver.Oracle, openOracle, []string{"{key}", "VARCHAR2(100)", "{loose}", "NCHAR(20)", "{padded}", "CHAR(20)", "{time}", "TIMESTAMP", "{long ago}", "DATE '2001-01-01'", "{1}", ":1", "{2}", ":2"}},
	}
}

// A database is an empty one, of some engine.
type database struct {
	engine
	t       *testing.T
	address string
	db      *sql.DB
}

// eachEngine runs test on an empty database of each engine, in parallel with other tests.
func eachEngine(t *testing.T, test func(*testing.T, *database)) {
	t.Parallel()
	for _, e := range engines() {
		t.Run(e.name, func(t *testing.T) {
			t.Parallel()
			if e.name == "SQLite" {
				test(t, e.at(t, filepath.Join(t.TempDir(), "a b?#%.db")))
			} else {
				test(t, e.at(t, testsql.EmptyDatabase(t, testenv.Shared(t, e.server))))
			}
		})
	}
}

func (e engine) at(t *testing.T, address string) *database {
	d := &database{engine: e, t: t, address: address}
	d.db = d.sink(sqlsink.Options{}).DB()
	if strings.HasPrefix(address, "postgres") {
		d.exec("CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
	}
	return d
}

// in returns the same database for a subtest.
func (d database) in(t *testing.T) *database {
	d.t = t
	return &d
}

// clearTextAddress is for a test that reads the protocol.
func (d *database) clearTextAddress() string {
	if strings.HasPrefix(d.address, "mysql") {
		return d.address + "?ssl-mode=DISABLED"
	}
	return d.address
}

func (d *database) sink(o sqlsink.Options) sqlSink {
	d.t.Helper()
	sink, err := d.open(d.address, o)
	require.NoError(d.t, err)
	d.t.Cleanup(func() { require.NoError(d.t, sink.Close()) })
	return sink
}

func (d *database) mapped(text string, create bool) sqlSink {
	d.t.Helper()
	return d.sink(sqlsink.Options{Mapping: testsql.Mapping(d.t, text), CreateTables: create})
}

func (d *database) started(sink sqlSink) sqlSink {
	d.t.Helper()
	require.NoError(d.t, sink.Start(d.t.Context(), couchflow.Env{}))
	return sink
}

func (d *database) expand(statement string) string {
	return strings.NewReplacer(append(slices.Clone(d.words), "{long ago}", "'2001-01-01'")...).Replace(statement)
}

func (d *database) exec(statements ...string) {
	d.t.Helper()
	for _, statement := range statements {
		testsql.Exec(d.t, d.db, d.expand(statement))
	}
}

// drop drops those of the tables that exist.
func (d *database) drop(tables ...string) {
	for _, table := range tables {
		_, _ = d.db.ExecContext(d.t.Context(), "DROP TABLE "+table)
	}
}

func (d *database) rows(query string) []string {
	d.t.Helper()
	return testsql.Table(d.t, d.db, d.expand(query))
}

func (d *database) holds(query string, want ...string) {
	d.t.Helper()
	require.ElementsMatch(d.t, want, d.rows(query), query)
}

// write stores documents as testsql.Batch takes them, and returns the ids that were skipped.
func (d *database) write(sink sqlSink, docs ...string) (skipped []string) {
	d.t.Helper()
	b := testsql.Batch(docs...)
	err := sink.Write(d.t.Context(), b)
	if partial, ok := errors.AsType[*couchflow.BatchError](err); ok {
		for i, cause := range partial.Failed {
			require.ErrorIs(d.t, cause, couchflow.ErrSkip)
			skipped = append(skipped, b.Changes[i].ID)
		}
		return skipped
	}
	require.NoError(d.t, err)
	return nil
}

// refused requires both Check and Start to fail for good, for each reason.
func (d *database) refused(sink sqlSink, reasons ...string) {
	d.t.Helper()
	for _, err := range []error{sink.Check(d.t.Context()), sink.Start(d.t.Context(), couchflow.Env{})} {
		require.Equal(d.t, couchflow.ClassFatal, couchflow.ClassOf(err), err)
		for _, reason := range reasons {
			require.Contains(d.t, strings.ToLower(err.Error()), strings.ToLower(reason))
		}
	}
}

func numbered(n int, format string) (texts []string) {
	for i := range n {
		texts = append(texts, fmt.Sprintf(format, i))
	}
	return texts
}
