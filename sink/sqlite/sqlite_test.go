package sqlite_test

import (
	"database/sql"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// The conformance suite runs in internal/tables/sqlsink, once for all the SQL sinks.

func newSink(t *testing.T, cfg sqlite.Config) *sqlite.Sink {
	t.Helper()
	sink, err := sqlite.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

func TestBodiesAreStoredByteForByteAndDurably(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a b?#%41.db")
	sink := newSink(t, sqlite.Config{Path: path})
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	const doc = `{"z": 1.10, "a": "\u0000"}`
	require.NoError(t, sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{{ID: "a", Rev: "1-a", Doc: []byte(doc)}}}))

	require.FileExists(t, path)
	require.Equal(t, doc, testsql.Value[string](t, sink.DB(), "SELECT doc FROM documents WHERE doc->>'z' = 1.1"))
	require.Regexp(t, `^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$`, testsql.Value[string](t, sink.DB(), "SELECT updated_at FROM documents"))
	require.Equal(t, "wal 2", testsql.Value[string](t, sink.DB(), "SELECT journal_mode || ' ' || synchronous FROM pragma_journal_mode, pragma_synchronous"))
}

func TestDryRunOfAWholePipelineCreatesNoFile(t *testing.T) {
	dir, db := t.TempDir(), testenv.FakeCouch(t)
	db.Fill("doc", 3)
	p, _ := testsql.Pipeline(t, db.URL, newSink(t, sqlite.Config{Path: filepath.Join(dir, "new.db")}), couchflow.WithDryRun())
	require.NoError(t, p.Check(t.Context()))
	require.NoError(t, p.CatchUp(t.Context()))
	require.EqualValues(t, 3, p.Status().Counts.Written)
	entries, _ := os.ReadDir(dir)
	require.Empty(t, entries)
}

func TestUnusableFilesAreFatal(t *testing.T) {
	dir := t.TempDir()
	notes := filepath.Join(dir, "notes.txt")
	require.NoError(t, os.WriteFile(notes, []byte("These are notes, and long enough to be taken for a header."), 0o600))
	for path, want := range map[string]string{notes: "not a database", dir: "unable to open", filepath.Join(dir, "missing", "x.db"): "the directory of"} {
		err := newSink(t, sqlite.Config{Path: path}).Start(t.Context(), couchflow.Env{})
		require.ErrorContains(t, err, want)
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	}
}

func TestCallersHandleStaysOpen(t *testing.T) {
	db, err := sql.Open("sqlite", ":memory:")
	require.NoError(t, err)
	defer func() { require.NoError(t, db.Close()) }()
	require.NoError(t, newSink(t, sqlite.Config{DB: db}).Close())
	require.NoError(t, db.PingContext(t.Context()))

	_, err = sqlite.New(sqlite.Config{DB: db, Path: ":memory:"})
	require.ErrorContains(t, err, "either Path or DB")
	require.ErrorContains(t, err, "the name of a file")
}

func TestValuesThatAffinityRewritesAreComparedExactly(t *testing.T) {
	set := testsql.Mapping(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "v": "$.v"}}]}`)
	sink := newSink(t, sqlite.Config{Path: filepath.Join(t.TempDir(), "a.db"), Mapping: set})
	for typeName, cases := range map[string][][]string{ // Each has a value, and then values that differ from it.
		"":        {{"1.0", `"1"`}, {"true", `"true"`}, {`"<\u2028\n"`, `"<"`}, {`{"a": 1}`, `{"a": 2}`}, {"123456789012345678901234567890", "123456789012345678901234567891"}},
		"NUMERIC": {{"1234567890123456800.0", "1234567890123456769"}, {"2.50", "2.51"}},
		"JSON":    {{"0.10000000000000001", "0.2"}, {"[0.10000000000000001]", "[0.1]"}},
	} {
		testsql.Exec(t, sink.DB(), "DROP TABLE IF EXISTS t", "CREATE TABLE t (id PRIMARY KEY, v "+typeName+")")
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		for _, values := range cases {
			testsql.RequireTellsApart(t, sink, values[0], values[1:]...)
		}
	}
}

func TestColumnsAreHeldToWhatTheyDeclare(t *testing.T) {
	sink := func(typeName string) *sqlite.Sink {
		sink := newSink(t, sqlite.Config{Path: filepath.Join(t.TempDir(), "t.db"),
			Mapping: testsql.Mapping(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "v": "$.v"}}]}`)})
		testsql.Exec(t, sink.DB(), "CREATE TABLE t (id INTEGER PRIMARY KEY, v "+typeName+")")
		return sink
	}
	for _, tt := range [][4]string{ // type, a value, how it is stored, a value that is refused
		{"NUMERIC", "19.90", "real|19.9", "12345678901234567.89"},
		{"REAL", "1", "real|1", "9007199254740993"},
		{"BOOLEAN", "true", "integer|1", "2"},
		{"JSON", "[12345678901234567.89]", "text|[12345678901234567.89]", "12345678901234567.89"},
		{"DATETIME", `"2026-03-01 10:15+02"`, "text|2026-03-01T08:15:00Z", "20260301"},
		{"", `"01"`, "text|01", `"\ud800"`},
		{"", "12345678901234567.89", "text|12345678901234567.89", `"\ud800"`},
	} {
		sink := sink(tt[0])
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"1","v":`+tt[1]+`}`)), tt)
		testsql.Rejection(t, sink, `{"_id":"1","v":`+tt[3]+`}`)
		require.Equal(t, tt[2], testsql.Value[string](t, sink.DB(), "SELECT typeof(v) || '|' || iif(v = 1, 1, v) FROM t"), tt)
	}
	for typeName, reason := range map[string]string{"STRING": "of type STRING, cannot be written exactly", "ANY": "exactly", "TEXT UNIQUE ON CONFLICT REPLACE": "its ON CONFLICT clause"} {
		require.ErrorContains(t, sink(typeName).Start(t.Context(), couchflow.Env{}), reason)
	}
}

func TestLooseCollationWithoutAnIndexStillKeepsIDsApart(t *testing.T) {
	sink := newSink(t, sqlite.Config{Path: filepath.Join(t.TempDir(), "t.db"),
		Mapping: testsql.Mapping(t, `{"tables": [{"name": "t", "source_array": "$.list", "columns": {"id": "$._id"}}]}`)})
	testsql.Exec(t, sink.DB(), "CREATE TABLE t (id TEXT COLLATE NOCASE)")
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","list":[1]}`, `{"_id":"A","list":[1]}`, "a")))
	require.Equal(t, []string{"A"}, testsql.Table(t, sink.DB(), "SELECT id FROM t"))
}

func TestAFullDiskIsTransientAndAValueThatAnIndexRefusesIsRejected(t *testing.T) {
	sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "full.db")})
	require.NoError(t, err)
	defer func() { require.NoError(t, sink.Close()) }()
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	large := testsql.Batch(`{"_id":"a","text":"` + strings.Repeat("x", 1<<20) + `"}`)

	testsql.Exec(t, sink.DB(), "PRAGMA max_page_count = 20")
	err = sink.Write(t.Context(), large)
	require.ErrorContains(t, err, "full")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	testsql.Exec(t, sink.DB(), "PRAGMA max_page_count = 100000")
	require.NoError(t, sink.Write(t.Context(), large))

	testsql.Exec(t, sink.DB(), "CREATE INDEX nested ON documents (doc ->> 'nested' ->> 'n')")
	require.Contains(t, testsql.Rejection(t, sink, `{"_id":"b","nested":"{"}`), "malformed JSON")
}
