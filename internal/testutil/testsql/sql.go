package testsql

import (
	"database/sql"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
)

// Databases returns a function for each kind of state database, by its name. The function
// opens an empty database through a sink, as a user of the SQL stores would.
func Databases() map[string]func(*testing.T) *sql.DB {
	viaSink := func(address func(testing.TB) string) func(*testing.T) *sql.DB {
		return func(t *testing.T) *sql.DB { return openViaSink(t, address(t)) }
	}
	return map[string]func(*testing.T) *sql.DB{"PostgreSQL": viaSink(Postgres), "PgBouncer": viaSink(PgBouncer), "SQLite": openSQLite}
}

// LinkedDatabases is like [Databases], but each function also returns one that cuts the
// database off. That one is nil for SQLite.
func LinkedDatabases() map[string]func(*testing.T) (*sql.DB, func() (restore func())) {
	viaLink := func(address func(testing.TB) string) func(*testing.T) (*sql.DB, func() func()) {
		return func(t *testing.T) (*sql.DB, func() func()) {
			link, linked := testenv.Through(t, address(t))
			return openViaSink(t, linked), link.CutOff
		}
	}
	return map[string]func(*testing.T) (*sql.DB, func() func()){
		"PostgreSQL": viaLink(Postgres),
		"PgBouncer":  viaLink(PgBouncer),
		"SQLite":     func(t *testing.T) (*sql.DB, func() func()) { return openSQLite(t), nil },
	}
}

func openViaSink(t *testing.T, address string) *sql.DB {
	sink, err := postgres.New(postgres.Config{URL: address})
	require.NoError(t, err)
	return closeAtEnd(t, sink).DB()
}

func openSQLite(t *testing.T) *sql.DB {
	sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
	require.NoError(t, err)
	return closeAtEnd(t, sink).DB()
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

// Table returns what a query gives, sorted, with | between the values of a row.
// Numbers lose the zeros that pad their fraction, and NULL is ~.
func Table(t testing.TB, db *sql.DB, query string) (lines []string) {
	t.Helper()
	rows, err := sqlsink.Handle{DB: db}.Query(t.Context(), query)
	require.NoError(t, err, query)
	for _, row := range rows {
		values := make([]string, len(row))
		for i, value := range row {
			values[i] = "~"
			if value.Valid {
				values[i] = (&coltype.Type{Kind: coltype.Decimal}).Comparable(value.String)
			}
		}
		lines = append(lines, strings.Join(values, "|"))
	}
	slices.Sort(lines)
	return lines
}

// A SQLSink is a sink whose database can also hold a pipeline's state.
type SQLSink interface {
	couchflow.Sink
	DB() *sql.DB
}

// Pipeline returns a pipeline from a CouchDB database to sink, and its dead-letter queue.
// The state is kept in the sink's database.
func Pipeline(t testing.TB, source string, sink SQLSink, opts ...couchflow.Option) (*couchflow.Pipeline, couchflow.DLQ) {
	t.Helper()
	queue := dlq.NewSQL(sink.DB())
	return pipeline(t, source, sink, checkpoint.NewSQL(sink.DB()), queue, opts), queue
}

// MemoryPipeline is Pipeline with its state in memory.
func MemoryPipeline(t testing.TB, source string, sink couchflow.Sink, opts ...couchflow.Option) (*couchflow.Pipeline, couchflow.DLQ) {
	t.Helper()
	queue := dlq.NewMemory()
	return pipeline(t, source, sink, checkpoint.NewMemory(), queue, opts), queue
}

func pipeline(
	t testing.TB, source string, sink couchflow.Sink, store couchflow.CheckpointStore, queue couchflow.DLQ, opts []couchflow.Option,
) *couchflow.Pipeline {
	t.Helper()
	src, err := couch.New(couch.Config{URL: source})
	require.NoError(t, err)
	opts = append(opts, couchflow.WithSource(src), couchflow.WithSink(sink), couchflow.WithCheckpoints(store), couchflow.WithDLQ(queue))
	p, err := couchflow.New("test", opts...)
	require.NoError(t, err)
	return p
}

// Mapping compiles the text of a mapping file.
func Mapping(t testing.TB, text string) *mapping.Set {
	t.Helper()
	set, err := mapping.Parse("test.json", []byte(text))
	require.NoError(t, err)
	return set
}

// Batch returns a batch with an upsert for each JSON document, and a delete for each bare ID.
func Batch(docs ...string) (b couchflow.Batch) {
	for _, doc := range docs {
		c := couchflow.Change{ID: gjson.Get(doc, "_id").Str, Rev: "1-a", Origin: "db", Doc: []byte(doc)}
		if !strings.HasPrefix(doc, "{") {
			c.ID = doc
			c.Op = couchflow.Delete
			c.Doc = []byte(`{"_id":` + rawjson.Quote(doc) + `,"_rev":"1-a"}`)
		}
		b.Changes = append(b.Changes, c)
	}
	return b
}

// Rejection writes one document that must be rejected, and returns the reason.
func Rejection(t testing.TB, sink couchflow.Sink, doc string) string {
	t.Helper()
	err := sink.Write(t.Context(), Batch(doc))
	if partial, ok := errors.AsType[*couchflow.BatchError](err); ok {
		err = partial.Failed[0]
	}
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err), "%.100s: %v", doc, err)
	return err.Error()
}
