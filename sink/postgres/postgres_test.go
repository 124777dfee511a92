package postgres_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

// The conformance suite runs in internal/tables/sqlsink, once for all the SQL sinks.

func newSink(t *testing.T, cfg postgres.Config) *postgres.Sink {
	t.Helper()
	sink, err := postgres.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

func startSink(t *testing.T, cfg postgres.Config) *postgres.Sink {
	t.Helper()
	sink := newSink(t, cfg)
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	return sink
}

func batch(idsAndDocs ...string) (b couchflow.Batch) {
	for i := 0; i < len(idsAndDocs); i += 2 {
		b.Changes = append(b.Changes, couchflow.Change{ID: idsAndDocs[i], Rev: "1-a", Doc: []byte(idsAndDocs[i+1])})
	}
	return b
}

func TestNULIsReplacedCountedAndLogged(t *testing.T) {
	t.Parallel()
	sink := startSink(t, postgres.Config{URL: testsql.Postgres(t)})
	var logs bytes.Buffer
	provider, scrape := testmetrics.Prometheus(t)
	ctx := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "j", MeterProvider: provider, Logger: slog.New(slog.NewTextHandler(&logs, nil))})
	require.NoError(t, sink.Write(ctx, batch("nul", `{"a\u0000":"a\u0000b\\\u0000"}`, "path", `{"p":"C:\\u0000dir"}`)))

	require.Equal(t, "a\ufffdb\\\ufffd", testsql.Value[string](t, sink.DB(), "SELECT doc->>'a\ufffd' FROM documents WHERE id = 'nul'"))
	require.Equal(t, `C:\u0000dir`, testsql.Value[string](t, sink.DB(), "SELECT doc->>'p' FROM documents WHERE id = 'path'"))
	require.Contains(t, scrape(), `changes_worker_db_nul_replaced_total{engine="postgres",job_id="j",pipeline="j"} 1`)
	require.Contains(t, logs.String(), "doc_id=nul")
}

func TestNULCanBeRejectedAndAlwaysIsInAnID(t *testing.T) {
	t.Parallel()
	sink := startSink(t, postgres.Config{URL: testsql.Postgres(t), RejectNUL: true})
	b := batch("nul", `{"a":"\u0000"}`, "x", `{"p":"C:\\u0000dir"}`, "x\x00", `{}`, "x\x00\x00", `{}`)
	b.Changes[3].Op = couchflow.Delete
	var failed *couchflow.BatchError
	require.ErrorAs(t, sink.Write(t.Context(), b), &failed)
	require.Len(t, failed.Failed, 3)
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed.Failed[0]))
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed.Failed[2]))
	require.ErrorIs(t, failed.Failed[3], couchflow.ErrSkip)
	require.Equal(t, "x", testsql.Value[string](t, sink.DB(), "SELECT string_agg(id, ',') FROM documents"))
}

func TestBadValuesAreRejectedWithoutBeingQuoted(t *testing.T) {
	t.Parallel()
	sink := startSink(t, postgres.Config{URL: testsql.Postgres(t)})
	testsql.Exec(t, sink.DB(), "ALTER TABLE documents ADD age int GENERATED ALWAYS AS ((doc->>'age')::int) STORED")
	for _, members := range []string{`"age":"pri\"vate"`, `"age":99999999999`, `"n":1e200000`, `"s":"\ud800"`, "\"s\":\"\xff\"", `"deep":` + strings.Repeat("[", 1e6)} {
		reason := testsql.Rejection(t, sink, `{"_id":"a",`+members+`}`)
		require.NotContains(t, reason, "vate")
		require.NotContains(t, reason, "9999")
	}
}

func TestDefaultPoolWorksBehindPgBouncer(t *testing.T) {
	t.Parallel()
	address := testsql.PgBouncer(t)
	pool, err := pgxpool.New(t.Context(), address)
	require.NoError(t, err)
	defer pool.Close()
	sink := startSink(t, postgres.Config{Pool: pool})
	var writers sync.WaitGroup
	for writer := range 4 {
		writers.Go(func() {
			for i := range 25 {
				if err := sink.Write(t.Context(), batch(fmt.Sprint(writer, "-", i), `{}`)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	writers.Wait()
	require.Equal(t, 100, testsql.Value[int](t, testsql.OpenPostgres(t, address), "SELECT count(*) FROM documents"))
	require.NoError(t, sink.Close())
	require.NoError(t, pool.Ping(t.Context()), "the caller's pool stays open")
}

func TestCommitsAreSynchronousWhateverTheDefault(t *testing.T) {
	t.Parallel()
	sink := newSink(t, postgres.Config{URL: testsql.Postgres(t) + "&synchronous_commit=off"})
	testsql.Exec(t, sink.DB(), "CREATE TABLE documents (id text PRIMARY KEY, rev text, doc jsonb, updated_at timestamptz, mode text DEFAULT current_setting('synchronous_commit'))")
	require.NoError(t, sink.Write(t.Context(), batch("a", `{}`)))
	require.Equal(t, "on off", testsql.Value[string](t, sink.DB(), "SELECT mode || ' ' || current_setting('synchronous_commit') FROM documents"))
}

func TestAbandonedWriteNeverLandsLater(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	sink, admin := startSink(t, postgres.Config{URL: address}), testsql.OpenPostgres(t, address)
	blocker, err := admin.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = blocker.ExecContext(t.Context(), "LOCK TABLE documents IN SHARE MODE")
	require.NoError(t, err)
	writes := func() int {
		return testsql.Value[int](t, admin, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'INSERT%'")
	}

	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() { result <- sink.Write(ctx, batch("stale", `{}`)) }()
	testenv.Eventually(t, "the write waits for the lock", func() bool { return writes() == 1 })
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	require.NoError(t, blocker.Rollback())
	testenv.Eventually(t, "its backend is gone", func() bool { return writes() == 0 })
	require.Empty(t, testenv.Rows(t, admin))
}

func TestManySinksCanCreateTheTableAtOnce(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	testsql.Exec(t, testsql.OpenPostgres(t, address), `CREATE SCHEMA "Other"`)
	var starts sync.WaitGroup
	for range 6 {
		sink := newSink(t, postgres.Config{URL: address, Schema: "Other"})
		starts.Go(func() {
			if err := sink.Start(t.Context(), couchflow.Env{}); err != nil {
				t.Error(err)
			}
		})
	}
	starts.Wait()
	require.Zero(t, testsql.Value[int](t, testsql.OpenPostgres(t, address), `SELECT count(*) FROM "Other".documents`))
}

func TestSetUpErrorsAreFatal(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	noDatabase, _ := url.Parse(address)
	noDatabase.Path = "/no_such_database"
	for want, cfg := range map[string]postgres.Config{
		`database "no_such_database" does not exist`: {URL: noDatabase.String()},
		`schema "nowhere" does not exist`:            {URL: address, Schema: "nowhere"},
	} {
		err := newSink(t, cfg).Start(t.Context(), couchflow.Env{})
		require.ErrorContains(t, err, want)
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	}
}

func TestBadConfigIsNamedWithoutItsPassword(t *testing.T) {
	for address, want := range map[string]string{
		"":                                          "set either URL or Pool",
		"postgres://u:hunter2/x@host/db":            "percent-encoded",
		"postgres://u:hunter2%@host/db":             "percent-encoded",
		"postgres://u:p@hunter2@host/db":            "percent-encoded",
		"postgres://u:12/hunter2@host/db":           "percent-encoded",
		"host=x password='hunter2":                  "malformed",
		"postgres://u:hunter2@host/db?sslmode=nope": "sslmode is invalid",
	} {
		_, err := postgres.New(postgres.Config{URL: address, Table: strings.Repeat("t", 64)})
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "longer than 63 bytes")
		require.NotContains(t, err.Error(), "hunter2")
	}
}

// A severed connection never passes on a COMMIT, or its own end.
type severed struct {
	net.Conn
	isCut *atomic.Bool
}

func (c severed) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte("COMMIT")) && bytes.HasPrefix(p, []byte("Q")) {
		c.isCut.Store(true)
	}
	if c.isCut.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func (severed) Close() error { return nil }

func TestAWriteThatIsCutOffDoesNotKeepItsRowsLocked(t *testing.T) {
	t.Parallel()
	address, batch := testsql.Postgres(t), testsql.Batch(`{"_id":"a"}`)
	healthy, err := postgres.New(postgres.Config{URL: address})
	require.NoError(t, err)
	defer func() { require.NoError(t, healthy.Close()) }()
	require.NoError(t, healthy.Start(t.Context(), couchflow.Env{}))

	config, err := pgxpool.ParseConfig(address)
	require.NoError(t, err)
	var isCut atomic.Bool
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil {
			t.Cleanup(func() { _ = conn.Close() })
		}
		return severed{conn, &isCut}, err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	lost, err := postgres.New(postgres.Config{Pool: pool})
	require.NoError(t, err)
	write := func(sink couchflow.Sink, timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		return sink.Write(ctx, batch)
	}
	testenv.Eventually(t, "a write gets as far as its commit", func() bool { return write(lost, time.Second) != nil && isCut.Load() })
	require.NoError(t, write(healthy, time.Minute))
}

func TestAUsedUpSequenceIsFatalWhileAnIDTooLongForTheIndexIsRejected(t *testing.T) {
	t.Parallel()
	sink := startSink(t, postgres.Config{URL: testsql.Postgres(t)})
	longID := ""
	for len(longID) < 6000 {
		longID += rand.Text() // The server cannot compress it.
	}
	require.Regexp(t, "^postgres: table documents: .*54000", testsql.Rejection(t, sink, `{"_id":"`+longID+`"}`))

	for sequenceType, reason := range map[string]string{"integer": "reached maximum value", "bigint": "the column n, of type integer, has used up its numbers"} {
		testsql.Exec(t, sink.DB(), "ALTER TABLE documents DROP IF EXISTS n, ADD n serial",
			"ALTER SEQUENCE documents_n_seq AS "+sequenceType, "SELECT setval('documents_n_seq', 2147483647)")
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		err := sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`))
		assert.ErrorContains(t, err, reason)
		assert.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	}
}

// A measured connection records its largest write.
type measured struct {
	net.Conn
	largest *atomic.Int64
}

func (c measured) Write(p []byte) (int, error) {
	c.largest.Store(max(c.largest.Load(), int64(len(p))))
	return c.Conn.Write(p)
}

func TestManyChildRowsAreSentInPiecesOfOneTransaction(t *testing.T) {
	t.Parallel()
	config, err := pgxpool.ParseConfig(testsql.Postgres(t))
	require.NoError(t, err)
	var largest atomic.Int64
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return measured{conn, &largest}, err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	sink := startSink(t, postgres.Config{Pool: pool, CreateTables: true, Mapping: testsql.Mapping(t, `{"tables": [
		{"name": "orders", "primary_key": "id", "columns": {"id": "$._id"}},
		{"name": "items", "parent": "orders", "source_array": "$.items", "foreign_key": {"column": "id"}, "columns": {"id": "$._id", "note": "$"}}]}`)})
	order := func(id, lastItem string) string {
		return `{"_id":"` + id + `","items":[` + strings.Repeat(`"`+strings.Repeat("x", 2000)+`",`, 5999) + `"` + lastItem + `"]}`
	}
	testsql.Exec(t, sink.DB(), "ALTER TABLE items ADD CHECK (note <> 'refused')")

	require.NoError(t, sink.Write(t.Context(), testsql.Batch(order("a", "accepted"))))
	require.Less(t, largest.Load(), int64(3<<20))
	require.Contains(t, testsql.Rejection(t, sink, order("b", "refused")), "table items")
	require.Equal(t, []string{"a|6000"}, testsql.Table(t, sink.DB(), "SELECT id, count(*) FROM items GROUP BY id"))
}

func TestAnAccountThatCannotCreateTablesIsToldWhatToRun(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	testsql.Exec(t, admin, "CREATE TABLE documents (id text PRIMARY KEY, rev text, doc jsonb, updated_at timestamptz)")
	sink := newSink(t, postgres.Config{URL: address + "&role=pg_monitor"})
	testsql.Exec(t, admin, "GRANT ALL ON documents TO pg_monitor")
	err := sink.Start(t.Context(), couchflow.Env{})
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	_, create, found := strings.Cut(err.Error(), ", in: ")
	require.True(t, found, err)

	testsql.Exec(t, admin, create, "GRANT SELECT, INSERT, UPDATE ON couchflow_stamps TO pg_monitor")
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	require.NoError(t, sink.Write(t.Context(), batch("a", `{}`)))
}
