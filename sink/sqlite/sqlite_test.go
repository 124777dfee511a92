package sqlite_test

import (
	"database/sql"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testenv"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// The conformance suite runs in internal/sqlsink, once for all the SQL sinks.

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
	require.Equal(t, doc, testenv.Value[string](t, sink.DB(), "SELECT doc FROM documents WHERE doc->>'z' = 1.1"))
	require.Regexp(t, `^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$`, testenv.Value[string](t, sink.DB(), "SELECT updated_at FROM documents"))
	require.Equal(t, "wal 2", testenv.Value[string](t, sink.DB(), "SELECT journal_mode || ' ' || synchronous FROM pragma_journal_mode, pragma_synchronous"))
}

func TestDryRunOfAWholePipelineCreatesNoFile(t *testing.T) {
	dir, db := t.TempDir(), testenv.FakeCouch(t)
	db.Fill("doc", 3)
	p, _ := testenv.Pipeline(t, db.URL, newSink(t, sqlite.Config{Path: filepath.Join(dir, "new.db")}), couchflow.WithDryRun())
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
	for path, want := range map[string]string{notes: "not a database", dir: "unable to open", filepath.Join(dir, "missing", "x.db"): "the folder of"} {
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
