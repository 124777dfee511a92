package sqlite_test

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// filesHold reports whether a database file, or any beside it, has the text.
func filesHold(t *testing.T, path, text string) bool {
	names, err := filepath.Glob(path + "*")
	require.NoError(t, err)
	for _, name := range names {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		if bytes.Contains(content, []byte(text)) {
			return true
		}
	}
	return false
}

// openPlain returns a handle without the sink's settings.
func openPlain(t *testing.T, path string) *sql.DB {
	db, err := sql.Open("sqlite", path)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func putLetter(t *testing.T, queue couchflow.DLQ, id, text string) {
	change := testsql.Batch(fmt.Sprintf(`{"_id":%q,"name":%q}`, id, text)).Changes[0]
	require.NoError(t, queue.Put(t.Context(), []couchflow.DeadLetter{{Job: "test", Change: change}}))
}

func TestErasedTextIsGoneFromTheFileAndItsWAL(t *testing.T) {
	for _, handle := range []string{"the sink's", "the caller's"} {
		t.Run(handle, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "copy.db")
			cfg := sqlite.Config{Path: path, SoftDelete: true}
			if handle == "the caller's" {
				cfg = sqlite.Config{DB: openPlain(t, path), SoftDelete: true}
			}
			sink := newSink(t, cfg)
			require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
			for _, size := range []int{10, 3000, 40} { // Each revision moves the rows.
				var docs []string
				for i := range 200 {
					docs = append(docs, fmt.Sprintf(`{"_id":"patient-%d.","name":%q}`, i, strings.Repeat(fmt.Sprintf("name-%d.", i), size/10)))
				}
				require.NoError(t, sink.Write(t.Context(), testsql.Batch(docs...)))
			}
			require.NoError(t, sink.Write(t.Context(), testsql.Batch("patient-7.")))
			queue := dlq.NewSQL(sink.DB())
			putLetter(t, queue, "patient-7.", "in a dead letter")
			erased := []string{"patient-7.", "name-7.", "in a dead letter"}
			for _, text := range erased {
				require.True(t, filesHold(t, path, text), text)
			}

			p, err := couchflow.New("test", couchflow.WithSource(unusedSource{}), couchflow.WithSink(sink), couchflow.WithDLQ(queue))
			require.NoError(t, err)
			erasure, err := p.Erase(t.Context(), couchflow.DocKey{Origin: "db", ID: "patient-7."})
			require.NoError(t, err)
			require.Equal(t, 1, erasure.Rows)
			require.Equal(t, 1, erasure.DeadLetters)
			for _, text := range erased {
				require.False(t, filesHold(t, path, text), text)
			}
			require.True(t, filesHold(t, path, "name-8."))
		})
	}
}

type unusedSource struct{}

func (unusedSource) Open(context.Context, couchflow.OpenRequest) (couchflow.Feed, error) {
	return nil, couchflow.Fatal(os.ErrInvalid)
}

func TestAClosedDeadLetterIsOverwritten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "copy.db")
	sink := newSink(t, sqlite.Config{Path: path})
	queue := dlq.NewSQL(sink.DB())
	putLetter(t, queue, "a", strings.Repeat("private ", 2000))
	require.NoError(t, queue.Delete(t.Context(), "test", []couchflow.DocKey{{Origin: "db", ID: "a"}}))
	require.NoError(t, sink.Close())
	require.False(t, filesHold(t, path, "private"))
}

func TestEraseFailsWhileAReaderKeepsTheOldText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "copy.db")
	sink := newSink(t, sqlite.Config{Path: path})
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","name":"private"}`)))
	testsql.Exec(t, sink.DB(), "PRAGMA busy_timeout = 1")
	reader, err := openPlain(t, path).BeginTx(t.Context(), nil)
	require.NoError(t, err)
	require.NoError(t, reader.QueryRowContext(t.Context(), "SELECT doc FROM documents").Scan(new(string)))

	docs := testsql.Batch("a").Changes
	_, err = sink.Erase(t.Context(), docs)
	require.ErrorContains(t, err, "try again")
	require.NoError(t, reader.Rollback())
	_, err = sink.Erase(t.Context(), docs)
	require.NoError(t, err)
	require.False(t, filesHold(t, path, "private"))
}

func TestEraseCreatesNoFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "copy.db")
	erasure, err := newSink(t, sqlite.Config{Path: path}).Erase(t.Context(), testsql.Batch("a").Changes)
	require.NoError(t, err)
	require.Zero(t, erasure)
	require.NoFileExists(t, path)
}
