package sqlsink_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqlsink"
	"github.com/couchflow/couchflow/internal/testenv"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sinktest"
	"github.com/couchflow/couchflow/sink/sqlite"
)

type sqlSink interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	DB() *sql.DB
	Close() error
}

type opener func(*testing.T, sqlsink.Options) sqlSink

func closing(t *testing.T) func(sqlSink, error) sqlSink {
	return func(sink sqlSink, err error) sqlSink {
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, sink.Close()) })
		return sink
	}
}

// eachEngine runs a test on every sink that keeps the table of this package.
func eachEngine(t *testing.T, test func(*testing.T, opener)) {
	t.Run("SQLite", func(t *testing.T) {
		test(t, func(t *testing.T, o sqlsink.Options) sqlSink {
			return closing(t)(sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "a b?#%.db"), Table: o.Table, SoftDelete: o.SoftDelete, KeyByOrigin: o.KeyByOrigin}))
		})
	})
	t.Run("PostgreSQL", func(t *testing.T) {
		url := testenv.Postgres(t)
		test(t, func(t *testing.T, o sqlsink.Options) sqlSink {
			return emptied(t, closing(t)(postgres.New(postgres.Config{URL: url, Table: o.Table, SoftDelete: o.SoftDelete, KeyByOrigin: o.KeyByOrigin})))
		})
	})
	t.Run("PgBouncer", func(t *testing.T) {
		pool, err := pgxpool.New(t.Context(), testenv.PgBouncer(t)+"&default_query_exec_mode=exec")
		require.NoError(t, err)
		defer pool.Close()
		test(t, func(t *testing.T, o sqlsink.Options) sqlSink {
			return emptied(t, closing(t)(postgres.New(postgres.Config{Pool: pool, Table: o.Table, SoftDelete: o.SoftDelete, KeyByOrigin: o.KeyByOrigin})))
		})
	})
}

func emptied(t *testing.T, sink sqlSink) sqlSink {
	testenv.Exec(t, sink.DB(), "DROP TABLE IF EXISTS documents")
	return sink
}

func TestConformance(t *testing.T) {
	eachEngine(t, func(t *testing.T, open opener) {
		for name, opts := range map[string]sqlsink.Options{"default": {}, "soft": {SoftDelete: true}, "by origin": {KeyByOrigin: true}, "both": {SoftDelete: true, KeyByOrigin: true}} {
			t.Run(name, func(t *testing.T) {
				sinktest.Run(t, func(t *testing.T) sinktest.Target {
					sink := open(t, opts)
					return sinktest.Target{Sink: sink, Lookup: lookup(sink.DB(), opts), SeparatesOrigins: opts.KeyByOrigin}
				})
			})
		}
	})
}

func lookup(db *sql.DB, opts sqlsink.Options) func(context.Context, couchflow.DocKey) (json.RawMessage, error) {
	return func(ctx context.Context, key couchflow.DocKey) (json.RawMessage, error) {
		query, args := "SELECT CAST(doc AS TEXT) FROM documents WHERE id = $1", []any{key.ID}
		if opts.KeyByOrigin {
			query, args = query+" AND origin = $2", append(args, key.Origin)
		}
		if opts.SoftDelete {
			query += " AND deleted_at IS NULL"
		}
		var doc []byte
		if err := db.QueryRowContext(ctx, query, args...).Scan(&doc); !errors.Is(err, sql.ErrNoRows) {
			return doc, err
		}
		return nil, nil
	}
}

func change(id, rev string, op couchflow.Op) couchflow.Change {
	return couchflow.Change{ID: id, Rev: rev, Op: op, Doc: fmt.Appendf(nil, `{"was": %q}`, rev)}
}

func started(t *testing.T, sink sqlSink) (write func(...couchflow.Change)) {
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	return func(changes ...couchflow.Change) {
		t.Helper()
		require.NoError(t, sink.Write(t.Context(), couchflow.Batch{Changes: changes}))
	}
}

func TestSoftDeleteKeepsTheLastBody(t *testing.T) {
	eachEngine(t, func(t *testing.T, open opener) {
		sink := open(t, sqlsink.Options{SoftDelete: true})
		write := started(t, sink)
		write(change("a", "1-a", couchflow.Upsert))
		write(change("a", "2-a", couchflow.Delete))
		write(change("b", "2-b", couchflow.Delete))
		require.Equal(t, map[string]testenv.Doc{"a": {Rev: "2-a", Body: `{"was":"1-a"}`}, "b": {Rev: "2-b", Body: `{"was":"2-b"}`}}, testenv.Rows(t, sink.DB()))
		require.Equal(t, 2, testenv.Value[int](t, sink.DB(), "SELECT count(deleted_at) FROM documents"))
	})
}

func TestRepeatedChangeLeavesItsRowAlone(t *testing.T) {
	eachEngine(t, func(t *testing.T, open opener) {
		sink := open(t, sqlsink.Options{Table: `Odd "name"; --`})
		write := started(t, sink)
		const table = `"Odd ""name""; --"`
		untouched := func() int {
			return testenv.Value[int](t, sink.DB(), "SELECT count(*) FROM "+table+" WHERE updated_at < '2002-01-01'")
		}
		write(change("a", "1-a", couchflow.Upsert))
		testenv.Exec(t, sink.DB(), "UPDATE "+table+" SET updated_at = '2001-01-01'")
		write(change("a", "1-a", couchflow.Upsert))
		require.Equal(t, 1, untouched())
		write(change("a", "2-a", couchflow.Upsert))
		require.Zero(t, untouched())
	})
}

func TestTableThatDoesNotFitIsRefusedAtStart(t *testing.T) {
	const rest = ", rev TEXT, doc JSONB, updated_at TIMESTAMP"
	eachEngine(t, func(t *testing.T, open opener) {
		mergingKeys := []string{"id CHAR(20) PRIMARY KEY", "id TEXT COLLATE caseless PRIMARY KEY"}
		if sink := open(t, sqlsink.Options{}); strings.HasSuffix(t.Name(), "SQLite") {
			mergingKeys = []string{"id STRING PRIMARY KEY", "id TEXT COLLATE NOCASE PRIMARY KEY"}
		} else {
			testenv.Exec(t, sink.DB(), "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
		}
		for _, columns := range []string{"id TEXT PRIMARY KEY, rev TEXT", "id TEXT" + rest, mergingKeys[0] + rest, mergingKeys[1] + rest} {
			sink := open(t, sqlsink.Options{})
			testenv.Exec(t, sink.DB(), "CREATE TABLE documents ("+columns+")")
			for _, err := range []error{sink.Check(t.Context()), sink.Start(t.Context(), couchflow.Env{})} {
				require.ErrorContains(t, err, "these options need a table like: CREATE TABLE")
				require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
			}
		}
	})
}

func TestDryRunCreatesNoTableAndAMissingOneIsFatal(t *testing.T) {
	eachEngine(t, func(t *testing.T, open opener) {
		sink := open(t, sqlsink.Options{})
		require.NoError(t, sink.Check(t.Context()))
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{DryRun: true}))
		err := sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{change("a", "1-a", couchflow.Upsert)}})
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), err)
	})
}

func TestBadRowsAreIsolated(t *testing.T) {
	eachEngine(t, func(t *testing.T, open opener) {
		sink, db := open(t, sqlsink.Options{}), testenv.FakeCouch(t)
		testenv.Exec(t, sink.DB(), "CREATE TABLE documents (id TEXT PRIMARY KEY CHECK (id <> 'doc37'), rev TEXT, doc JSONB, updated_at TIMESTAMP)")
		db.Fill("doc", 100)
		spoil := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
			if spoiled, ok := map[string]string{"doc1": `{"private`, "doc2": ""}[c.ID]; ok {
				c.Doc = []byte(spoiled)
			}
			return c, nil
		})
		p, queue := testenv.Pipeline(t, db.URL, sink, couchflow.WithTransformers(spoil))
		require.NoError(t, p.CatchUp(t.Context()))

		want := db.Docs()
		letters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: p.Status().Job})
		require.NoError(t, err)
		require.Len(t, letters, 3)
		for _, l := range letters {
			require.Contains(t, []string{"doc1", "doc2", "doc37"}, l.Change.ID)
			require.NotContains(t, l.Cause, "private")
			delete(want, l.Change.ID)
		}
		testenv.RequireSame(t, want, testenv.Rows(t, sink.DB()))
	})
}
