package jobs_test

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/source/couch"
)

// A queryCounter counts the statements of a PostgreSQL handle, and separately those that renew leases.
type queryCounter struct{ all, renewals atomic.Int64 }

func (c *queryCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	c.all.Add(1)
	if strings.Contains(data.SQL, "UPDATE couchflow_leases") {
		c.renewals.Add(1)
	}
	return ctx
}

func (*queryCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func (c *queryCounter) open(t testing.TB, url string) *sql.DB {
	cfg, err := pgx.ParseConfig(url)
	require.NoError(t, err)
	cfg.Tracer = c
	db := stdlib.OpenDB(*cfg)
	db.SetMaxOpenConns(4)
	db.SetMaxIdleConns(4)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

// runIdleJobs spreads jobs whose database never changes over replicas, and returns once all follow their feed.
func runIdleJobs(t testing.TB, counter *queryCounter, jobCount, replicaCount int) {
	state := testsql.Postgres(t)
	source, err := couch.New(couch.Config{URL: testenv.FakeCouch(t).URL})
	require.NoError(t, err)
	options := []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(couchflow.SinkFunc(discard))}
	var manager *jobs.Manager
	for range replicaCount {
		replica, err := jobs.New(jobs.Config{DB: counter.open(t, state), LeaseDB: counter.open(t, state)})
		require.NoError(t, err)
		for i := range jobCount {
			require.NoError(t, replica.Add(jobs.Job{ID: fmt.Sprint("job", i), Options: options}))
		}
		ended := make(chan error)
		go func() { ended <- replica.Run(t.Context()) }()
		t.Cleanup(func() { require.NoError(t, <-ended) })
		manager = replica
	}
	testenv.Eventually(t, "the jobs are spread, and follow their feeds", func() bool {
		loads := map[string]int{}
		for _, status := range manager.Statuses() {
			if status.Pipeline.State != couchflow.StateFollowing || status.Pipeline.Position == "" {
				return false
			}
			loads[status.Replicas[0]]++
		}
		return len(loads) == replicaCount && slices.Max(slices.Collect(maps.Values(loads))) <= jobCount/replicaCount+1
	})
}

// queriesPerSecond measures the rate of statements over some renewals of leases.
func (c *queryCounter) queriesPerSecond(t testing.TB, renewals int64) float64 {
	began, before, until := time.Now(), c.all.Load(), c.renewals.Load()+renewals
	testenv.Eventually(t, "the leases have been renewed", func() bool { return c.renewals.Load() >= until })
	return float64(c.all.Load()-before) / time.Since(began).Seconds()
}

// A slower machine makes no more queries a second, so the limit holds on any.
func TestIdleJobsCostABoundedNumberOfQueries(t *testing.T) {
	testenv.FullOnly(t)
	var counter queryCounter
	runIdleJobs(t, &counter, 500, 1)
	counter.queriesPerSecond(t, 1) // The first checkpoints are saved meanwhile.
	require.Less(t, counter.queriesPerSecond(t, 3), 10.0)
}

func BenchmarkIdleJobs(b *testing.B) {
	for _, size := range []struct{ jobs, replicas int }{{5, 1}, {500, 1}, {500, 3}} {
		b.Run(fmt.Sprintf("%d jobs on %d", size.jobs, size.replicas), func(b *testing.B) {
			var counter queryCounter
			runIdleJobs(b, &counter, size.jobs, size.replicas)
			counter.queriesPerSecond(b, int64(2*size.replicas))
			for b.Loop() {
				b.ReportMetric(counter.queriesPerSecond(b, int64(4*size.replicas)), "queries/s")
			}
		})
	}
}
