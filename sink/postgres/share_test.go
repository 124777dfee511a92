package postgres_test

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

func openPool(t *testing.T, address string, size int, tracer pgx.QueryTracer) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(fmt.Sprint(address, "&pool_max_conns=", size))
	require.NoError(t, err)
	config.ConnConfig.Tracer = tracer
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func lockTables(t *testing.T, db *sql.DB, tables string) (unlock func()) {
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = tx.ExecContext(t.Context(), "LOCK TABLE "+tables)
	require.NoError(t, err)
	return func() { require.NoError(t, tx.Rollback()) }
}

// A usageTracer records the most connections of a pool that were in use at once.
type usageTracer struct {
	mu          sync.Mutex
	inUse, peak int
}

func (*usageTracer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (*usageTracer) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func (*usageTracer) TraceAcquireStart(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireStartData) context.Context {
	return ctx
}

func (u *usageTracer) TraceAcquireEnd(_ context.Context, _ *pgxpool.Pool, data pgxpool.TraceAcquireEndData) {
	if data.Err == nil {
		u.add(1)
	}
}

func (u *usageTracer) TraceRelease(*pgxpool.Pool, pgxpool.TraceReleaseData) { u.add(-1) }

func (u *usageTracer) add(n int) (peak int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.inUse += n
	u.peak = max(u.peak, u.inUse)
	return u.peak
}

func TestHalfOfABorrowedPoolStaysFreeWhileTablesAreLocked(t *testing.T) {
	t.Parallel()
	for _, size := range []int{4, 9, 16} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			address := testsql.Postgres(t)
			var usage usageTracer
			pool, admin := openPool(t, address, size, &usage), testsql.OpenPostgres(t, address)
			sink := startSink(t, postgres.Config{Pool: pool})
			store, queue := checkpoint.NewSQL(sink.DB()), dlq.NewSQL(sink.DB())
			require.NoError(t, store.Start(t.Context(), couchflow.Env{}))
			require.NoError(t, queue.Start(t.Context(), couchflow.Env{}))

			unlock := lockTables(t, admin, "documents, couchflow_checkpoints, couchflow_dead_letters")
			var callers sync.WaitGroup
			for i := range size {
				id := fmt.Sprint(i)
				callers.Go(func() { assert.NoError(t, sink.Write(t.Context(), batch(id, `{}`))) })
				callers.Go(func() {
					_, err := sink.Compare(t.Context(), batch("other", `{}`).Changes, couchflow.DepthContents)
					assert.NoError(t, err)
				})
				callers.Go(func() { assert.NoError(t, store.Save(t.Context(), couchflow.Checkpoint{Job: id})) })
				callers.Go(func() {
					_, err := queue.Count(t.Context(), id)
					assert.NoError(t, err)
				})
			}
			testenv.Eventually(t, "the sink and the stores wait for the locks", func() bool { return waitingSessions(t, admin) >= size/2 })
			unlock()
			callers.Wait()
			require.Equal(t, size/2, usage.add(0))
			require.Len(t, testenv.Rows(t, admin), size)
		})
	}
}

func TestTheCallersOwnQueriesOnTheHandleAreNotLimited(t *testing.T) {
	t.Parallel()
	db := newSink(t, postgres.Config{Pool: openPool(t, testsql.Postgres(t), 4, nil)}).DB()
	for range 4 {
		conn, err := db.Conn(t.Context())
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, conn.Close()) })
	}
}

// A countingLeaser counts what becomes of a pipeline's lease.
type countingLeaser struct {
	couchflow.Leaser
	acquired, renewed atomic.Int64
}

func (l *countingLeaser) Acquire(ctx context.Context, lease couchflow.Lease) (int64, error) {
	l.acquired.Add(1)
	return l.Leaser.Acquire(ctx, lease)
}

func (l *countingLeaser) Renew(ctx context.Context, lease couchflow.Lease) error {
	err := l.Leaser.Renew(ctx, lease)
	if err == nil {
		l.renewed.Add(1)
	}
	return err
}

func TestLeasesAreRenewedWhileTheTableIsLocked(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	for name, size := range map[string]int{"borrowed pool of 1": 1, "borrowed pool of 2": 2, "borrowed pool of 4": 4, "own pool": 0} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			address, db := testsql.Postgres(t), testenv.FakeCouch(t)
			cfg := postgres.Config{URL: address + "&pool_max_conns=2"}
			if size > 0 {
				cfg = postgres.Config{Pool: openPool(t, address, size, nil)}
			}
			sink, admin := newSink(t, cfg), testsql.OpenPostgres(t, address)
			store := checkpoint.NewSQL(sink.DB())
			leasers := []*countingLeaser{{Leaser: store}, {Leaser: store}}
			db.Fill("before", 1)
			for i, leaser := range leasers {
				source, err := couch.New(couch.Config{URL: db.URL})
				require.NoError(t, err)
				p, err := couchflow.New(fmt.Sprint("job", i), couchflow.WithSource(source), couchflow.WithSink(sink),
					couchflow.WithCheckpoints(store), couchflow.WithDLQ(dlq.NewSQL(sink.DB())), couchflow.WithLease(leaser, 6*time.Second),
					couchflow.WithLimits(couchflow.Limits{MaxChanges: 1, Concurrency: 16}))
				require.NoError(t, err)
				testenv.Run(t, p)
				testenv.Eventually(t, "the job follows", func() bool { return p.Status().State == couchflow.StateFollowing })
			}

			unlock := lockTables(t, admin, "documents")
			db.Fill("during", 20)
			testenv.Eventually(t, "a write waits for the lock", func() bool { return waitingSessions(t, admin) > 0 })
			for _, leaser := range leasers {
				leaser.renewed.Store(0)
			}
			for _, leaser := range leasers {
				testenv.Eventually(t, "the lease has outlasted its duration", func() bool { return leaser.renewed.Load() > 4 || leaser.acquired.Load() > 1 })
				require.EqualValues(t, 1, leaser.acquired.Load(), "the lease was lost")
			}
			unlock()
			testenv.Eventually(t, "every document is stored", func() bool { return len(testenv.Rows(t, admin)) == 21 })
		})
	}
}
