package testenv

import (
	"database/sql"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
)

// Databases returns ways to get a handle on an empty database, as a user of the
// SQL stores would get one.
func Databases() map[string]func(*testing.T) *sql.DB {
	viaSink := func(address func(testing.TB) string) func(*testing.T) *sql.DB {
		return func(t *testing.T) *sql.DB {
			sink, err := postgres.New(postgres.Config{URL: address(t)})
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, sink.Close()) })
			return sink.DB()
		}
	}
	return map[string]func(*testing.T) *sql.DB{
		"PostgreSQL": viaSink(Postgres),
		"PgBouncer":  viaSink(PgBouncer),
		"SQLite": func(t *testing.T) *sql.DB {
			sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, sink.Close()) })
			return sink.DB()
		},
	}
}

// Exec runs statements that have to succeed.
func Exec(t testing.TB, db *sql.DB, statements ...string) {
	t.Helper()
	for _, statement := range statements {
		_, err := db.ExecContext(t.Context(), statement)
		require.NoError(t, err, statement)
	}
}

// Value returns the single value that a query gives.
func Value[T any](t testing.TB, db *sql.DB, query string, args ...any) (value T) {
	t.Helper()
	require.NoError(t, db.QueryRowContext(t.Context(), query, args...).Scan(&value), query)
	return value
}

// A SQLSink is a sink whose database can also hold a pipeline's state.
type SQLSink interface {
	couchflow.Sink
	DB() *sql.DB
}

// Pipeline returns one from a CouchDB database to sink, with its state there too.
func Pipeline(t testing.TB, source string, sink SQLSink, opts ...couchflow.Option) (*couchflow.Pipeline, couchflow.DLQ) {
	t.Helper()
	src, err := couch.New(couch.Config{URL: source})
	require.NoError(t, err)
	queue := dlq.NewSQL(sink.DB())
	p, err := couchflow.New("test", append(opts,
		couchflow.WithSource(src), couchflow.WithSink(sink), couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())), couchflow.WithDLQ(queue))...)
	require.NoError(t, err)
	return p, queue
}
