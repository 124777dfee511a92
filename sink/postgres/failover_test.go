package postgres_test

import (
	"context"
	"database/sql"
	"net"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

func requireStandbyError(t *testing.T, err error) {
	t.Helper()
	require.ErrorContains(t, err, "the server is a standby")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
}

func hostOf(t *testing.T, server *testserver.Server) string {
	u, err := url.Parse(server.URL)
	require.NoError(t, err)
	return u.Host
}

// movingName returns the settings of a pool whose host's name leads to one server, and a
// function that makes it lead to another, as DNS would. Open connections stay where they are.
func movingName(t *testing.T, from, to *testserver.Server) (config *pgxpool.Config, move func()) {
	config, err := pgxpool.ParseConfig(from.URL)
	require.NoError(t, err)
	var host atomic.Value
	host.Store(hostOf(t, from))
	config.ConnConfig.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, host.Load().(string))
	}
	return config, func() { host.Store(hostOf(t, to)) }
}

// openConnections leaves three idle connections in the pool of db.
func openConnections(t *testing.T, db *sql.DB) {
	var conns []*sql.Conn
	for range 3 {
		conn, err := db.Conn(t.Context())
		require.NoError(t, err)
		conns = append(conns, conn)
	}
	for _, conn := range conns {
		require.NoError(t, conn.Close())
	}
}

func TestFailover(t *testing.T) {
	testenv.FullOnly(t)
	primary := testenv.Private(t, testserver.PostgreSQL)
	setUp := startSink(t, postgres.Config{URL: primary.URL}).DB()
	require.NoError(t, checkpoint.NewSQL(setUp).Start(t.Context(), couchflow.Env{}))
	require.NoError(t, dlq.NewSQL(setUp).Start(t.Context(), couchflow.Env{}))
	standby := testsql.PrivateBehind(t, testserver.PostgreSQLStandby, primary.URL)
	write := func(sink couchflow.Sink) error { return sink.Write(t.Context(), batch("a", `{}`)) }

	t.Run("Check names a standby", func(t *testing.T) {
		requireStandbyError(t, newSink(t, postgres.Config{URL: standby.URL}).Check(t.Context()))
		requireStandbyError(t, newSink(t, postgres.Config{URL: standby.URL + "&target_session_attrs=any"}).Check(t.Context()))
		requireStandbyError(t, checkpoint.NewSQL(testsql.OpenPostgres(t, standby.URL)).Check(t.Context()))
	})

	t.Run("a lent pool leaves the standby", func(t *testing.T) {
		config, move := movingName(t, standby, primary)
		pool, err := pgxpool.NewWithConfig(t.Context(), config)
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		sink := newSink(t, postgres.Config{Pool: pool})
		openConnections(t, sink.DB())
		move()
		requireStandbyError(t, write(sink))
		require.NoError(t, write(sink))
	})

	t.Run("the stores leave the standby", func(t *testing.T) {
		for _, store := range []func(*sql.DB) error{
			func(db *sql.DB) error {
				return checkpoint.NewSQL(db).Save(t.Context(), couchflow.Checkpoint{Job: "job"})
			},
			func(db *sql.DB) error {
				return dlq.NewSQL(db).Delete(t.Context(), "job", []couchflow.DocKey{{ID: "a"}})
			},
			func(db *sql.DB) error {
				_, err := checkpoint.NewSQL(db).Acquire(t.Context(), couchflow.Lease{Job: "job"})
				return err
			},
		} {
			config, move := movingName(t, standby, primary)
			db := stdlib.OpenDB(*config.ConnConfig)
			t.Cleanup(func() { require.NoError(t, db.Close()) })
			db.SetMaxIdleConns(3)
			openConnections(t, db)
			move()
			requireStandbyError(t, store(db))
			require.NoError(t, store(db))
		}
	})

	t.Run("PgBouncer loses its own connection to the standby", func(t *testing.T) {
		pooler := testsql.PrivateBehind(t, testserver.PgBouncer, standby.URL)
		backend := testsql.Value[int](t, testsql.OpenPostgres(t, pooler.URL), "SELECT pg_backend_pid()")
		sink := newSink(t, postgres.Config{URL: pooler.URL})
		direct := testsql.OpenPostgres(t, standby.URL)
		testenv.Eventually(t, "the pooler's backend has ended", func() bool {
			require.Error(t, write(sink))
			return testsql.Value[int](t, direct, "SELECT count(*) FROM pg_stat_activity WHERE pid = $1", backend) == 0
		})
	})

	t.Run("of several hosts it follows the primary through a promotion", func(t *testing.T) {
		sink := startSink(t, postgres.Config{URL: "postgres://postgres@" + hostOf(t, standby) + "," + hostOf(t, primary) + "/postgres?sslmode=disable"})
		require.NoError(t, sink.Write(t.Context(), batch("before", `{}`)))
		oldInstance, err := sink.ServerInstance(t.Context())
		require.NoError(t, err)
		primary.Stop()
		testenv.Eventually(t, "the standby is all that is left", func() bool {
			err := write(sink)
			require.Error(t, err)
			require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
			return strings.Contains(err.Error(), "the server is a standby")
		})
		testsql.Exec(t, testsql.OpenPostgres(t, standby.URL), "SELECT pg_promote()")
		require.NoError(t, sink.Write(t.Context(), batch("after", `{}`)))
		require.Equal(t, []string{"after", "before"}, testsql.Table(t, sink.DB(), "SELECT id FROM documents WHERE id <> 'a'"))
		newInstance, err := sink.ServerInstance(t.Context())
		require.NoError(t, err)
		require.NotEqual(t, oldInstance, newInstance)
	})
}

func TestFailoverToAStandbyThatIsBehindLosesNothing(t *testing.T) {
	testenv.FullOnly(t)
	t.Run("a checkpoint in the same server goes back", func(t *testing.T) {
		failOverToAStandbyThatIsBehind(t, func(source string, sink *postgres.Sink) *couchflow.Pipeline {
			p, _ := testsql.Pipeline(t, source, sink, couchflow.WithCheckpointInterval(0))
			return p
		})
	})
	t.Run("with a checkpoint elsewhere the job verifies and repairs", func(t *testing.T) {
		failOverToAStandbyThatIsBehind(t, func(source string, sink *postgres.Sink) *couchflow.Pipeline {
			p, _ := testsql.MemoryPipeline(t, source, sink, couchflow.WithCheckpointInterval(0))
			return p
		})
	})
}

// failOverToAStandbyThatIsBehind requires the promoted standby to get the documents that it lacked.
func failOverToAStandbyThatIsBehind(t *testing.T, newPipeline func(source string, sink *postgres.Sink) *couchflow.Pipeline) {
	primary := testenv.Private(t, testserver.PostgreSQL)
	standby := testsql.PrivateBehind(t, testserver.PostgreSQLStandby, primary.URL)
	sink := newSink(t, postgres.Config{URL: "postgres://postgres@" + hostOf(t, primary) + "," + hostOf(t, standby) + "/postgres?sslmode=disable"})
	source := testenv.FakeCouch(t)
	p := newPipeline(source.URL, sink)
	testenv.Run(t, p)
	onStandby := testsql.OpenPostgres(t, standby.URL)
	awaitOnStandby := func(documents int) {
		testenv.Eventually(t, "the standby has the documents", func() bool {
			var n int
			err := onStandby.QueryRowContext(t.Context(), "SELECT count(*) FROM documents").Scan(&n)
			return err == nil && n == documents
		})
	}
	source.Fill("replicated", 10)
	awaitOnStandby(10)

	testsql.Exec(t, onStandby, "ALTER SYSTEM SET primary_conninfo = ''", "SELECT pg_reload_conf()")
	testenv.Eventually(t, "replication has stopped", func() bool {
		return testsql.Value[int](t, onStandby, "SELECT count(*) FROM pg_stat_wal_receiver") == 0
	})
	source.Fill("lost", 10)
	testenv.Eventually(t, "the checkpoint has passed them", func() bool {
		status := p.Status()
		return status.Counts.Written == 20 && status.CheckpointAge == 0
	})

	primary.Stop()
	testsql.Exec(t, onStandby, "SELECT pg_promote()")
	source.Fill("later", 10)
	awaitOnStandby(30)
}
