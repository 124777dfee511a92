package dlq_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

var sample = couchflow.DeadLetter{
	Job: "orders", Stage: couchflow.StageSink, Class: couchflow.ClassRejected, Cause: "too long", Attempts: 2, Replays: 1, Lineage: 5,
	FailedAt: time.Date(2026, 12, 25, 4, 0, 0, 0, time.UTC),
	Change: couchflow.Change{
		ID: "order:1", Origin: "db", Rev: "2-b", Seq: "7-g1", Doc: []byte(`{"n":9007199254740993}`),
		Keyspace:    couchflow.Keyspace{Database: "db", Scope: "s", Collection: "c"},
		Attachments: []couchflow.Attachment{{Name: "a.png", ContentType: "image/png", Digest: "md5-x", Length: 5, RevPos: 1, Key: "k", URL: "s3://b/k"}},
	},
	Original: &couchflow.Change{ID: "order:1", Origin: "db", Rev: "2-b", Op: couchflow.Remove, Doc: []byte(`{ "n": 1 }`)},
}

func deadLetter(id string) couchflow.DeadLetter {
	return couchflow.DeadLetter{Job: "orders", Change: couchflow.Change{ID: id, Origin: "db"}}
}

func newFile(t *testing.T, path string) *dlq.File {
	queue := dlq.NewFile(path)
	t.Cleanup(func() { require.NoError(t, queue.Close()) })
	return queue
}

// startUnderLease starts the queue as a run would, and returns the context of that run.
func startUnderLease(t *testing.T, queue *dlq.SQL, job string, epoch int64) context.Context {
	env := couchflow.Env{Job: job, Lease: couchflow.Lease{Job: job, Epoch: epoch}}
	require.NoError(t, queue.Start(t.Context(), env))
	return couchflow.ContextWithEnv(t.Context(), env)
}

func put(t *testing.T, queue couchflow.DLQ, deadLetters ...couchflow.DeadLetter) {
	t.Helper()
	require.NoError(t, queue.Put(t.Context(), deadLetters))
}

func list(t *testing.T, queue couchflow.DLQ, q couchflow.DLQQuery) []couchflow.DeadLetter {
	t.Helper()
	q.Job = "orders"
	deadLetters, err := queue.List(t.Context(), q)
	require.NoError(t, err)
	return deadLetters
}

func requireHolds(t *testing.T, queue couchflow.DLQ, want ...couchflow.DeadLetter) {
	t.Helper()
	require.ElementsMatch(t, want, list(t, queue, couchflow.DLQQuery{}))
	n, err := queue.Count(t.Context(), "orders")
	require.NoError(t, err)
	require.Len(t, want, n)
}

func readFile(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

func fileWith(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "dead.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestVersion1Opens(t *testing.T) {
	t.Parallel()
	t.Run("File", func(t *testing.T) { requireHolds(t, newFile(t, fileWith(t, readFile(t, "testdata/v1.jsonl"))), sample) })
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			db := open(t)
			testsql.Exec(t, db, strings.Split(strings.TrimSpace(readFile(t, "testdata/v1.sql")), "\n")...)
			queue := dlq.NewSQL(db)
			requireHolds(t, queue, sample)
			require.Len(t, list(t, queue, couchflow.DLQQuery{Key: sample.Change.Key(), OmitBodies: true}), 1)
		})
	}
}

func TestTablesOfTheFirstReleaseOpen(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dump := "testdata/release1.postgres.sql"
			if name == "SQLite" {
				dump = "testdata/release1.sqlite.sql"
			}
			db := open(t)
			testsql.Exec(t, db, readFile(t, dump))
			queue := dlq.NewSQL(db)
			requireHolds(t, queue, sample)

			ctx := startUnderLease(t, queue, "orders", 7)
			require.Equal(t, 1, testsql.Value[int](t, db, "SELECT max(version_id) FROM couchflow_dlq_migrations"))
			require.NoError(t, queue.Put(ctx, []couchflow.DeadLetter{deadLetter("after")}))
			requireHolds(t, queue, sample, deadLetter("after"))
		})
	}
}

func TestTornLastLineIsDropped(t *testing.T) {
	t.Parallel()
	whole := readFile(t, "testdata/v1.jsonl")
	next, _, _ := strings.Cut(whole, "\n")
	contents := []string{whole + "\x00\x00", whole + next[:30] + "\x00\x00", strings.TrimSpace(whole), strings.ReplaceAll(whole, "\n", "\r\n\n")}
	for cut := range len(next) {
		contents = append(contents, whole+next[:cut])
	}
	for _, content := range contents {
		queue := newFile(t, fileWith(t, content))
		require.NoError(t, queue.Check(t.Context()))
		put(t, queue, deadLetter("after"))
		require.NoError(t, queue.Close())
		requireHolds(t, queue, sample, deadLetter("after"))
	}
}

func TestDamagedFileIsNamedAndLeftAlone(t *testing.T) {
	whole := readFile(t, "testdata/v1.jsonl")
	for content, want := range map[string]string{
		whole + `{"version":1,"job` + "\n" + whole: "line 4: the stored state is damaged",
		`{"someone":"else's data"}`:                "line 1: the stored state is damaged",
		"notes":                                    "line 1: the stored state is damaged",
		whole + `{"version":2}`:                    "line 4: a record has format version 2",
	} {
		path := fileWith(t, content)
		queue := newFile(t, path)
		for _, err := range []error{queue.Check(t.Context()), queue.Put(t.Context(), []couchflow.DeadLetter{sample})} {
			require.ErrorContains(t, err, path+": "+want)
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		}
		require.Equal(t, content, readFile(t, path))
	}
}

func TestFileDoesNotGrowForEver(t *testing.T) {
	path := fileWith(t, "")
	queue, churn := newFile(t, path), deadLetter("churn")
	churn.Change.Doc = []byte(`"` + strings.Repeat("x", 10_000) + `"`)
	put(t, queue, sample)
	for i := range 100 {
		put(t, queue, churn)
		if i%2 == 0 {
			require.NoError(t, queue.Delete(t.Context(), "orders", []couchflow.DocKey{churn.Change.Key()}))
		}
		require.Less(t, len(readFile(t, path)), 100_000)
	}
	requireHolds(t, queue, sample, churn)
	require.NoError(t, queue.Delete(t.Context(), "orders", []couchflow.DocKey{churn.Change.Key(), sample.Change.Key()}))
	require.Empty(t, readFile(t, path))
}

func TestFileHasOneUser(t *testing.T) {
	path := fileWith(t, "")
	first, second := newFile(t, path), newFile(t, path)
	require.NoError(t, first.Start(t.Context(), couchflow.Env{}))
	require.ErrorIs(t, second.Start(t.Context(), couchflow.Env{}), couchflow.ErrStateLocked)
	require.NoError(t, first.Close())
	require.NoError(t, second.Start(t.Context(), couchflow.Env{}))
}
