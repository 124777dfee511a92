package checkpoint_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// A splitJob is a job with parts whose sink, checkpoints, leases and dead letters are in one PostgreSQL database.
type splitJob struct {
	t      *testing.T
	server *couchtest.Server
	sink   *postgres.Sink
}

const splitDatabases = 12

func (j splitJob) putEverywhere(id string) {
	for i := range splitDatabases {
		_, err := j.server.DB(fmt.Sprint("user-", i)).Put(id, `{}`)
		require.NoError(j.t, err)
	}
}

func (j splitJob) start(count int) (parts []*couchflow.Pipeline, stop func()) {
	var runs []*testenv.Running
	for index := range count {
		source, err := couch.NewMulti(couch.MultiConfig{
			Config: couch.Config{URL: j.server.URL(), PollInterval: 50 * time.Millisecond}, Databases: []string{"user-*"},
		})
		require.NoError(j.t, err)
		store := checkpoint.NewSQL(j.sink.DB())
		p, err := couchflow.New("users", couchflow.WithSource(source), couchflow.WithSink(j.sink), couchflow.WithCheckpoints(store),
			couchflow.WithDLQ(dlq.NewSQL(j.sink.DB())), couchflow.WithLease(store, 5*time.Second), couchflow.WithPart(index, count))
		require.NoError(j.t, err)
		parts = append(parts, p)
		runs = append(runs, testenv.Run(j.t, p))
	}
	return parts, func() {
		for _, run := range runs {
			require.NoError(j.t, run.Stop())
		}
	}
}

// awaitWritten waits until the parts have written a number of changes for each database, and fails if they write more.
func (j splitJob) awaitWritten(parts []*couchflow.Pipeline, each int64) {
	j.t.Helper()
	var written int64
	testenv.Eventually(j.t, "the parts to write", func() bool {
		written = 0
		current := 0
		for _, p := range parts {
			status := p.Status()
			written += status.Counts.Written
			current += status.Origins.Current
		}
		return written >= each*splitDatabases && current == splitDatabases
	})
	require.Equal(j.t, each*splitDatabases, written)
}

func TestAJobInPostgreSQLChangesItsNumberOfParts(t *testing.T) {
	t.Parallel()
	testenv.FullOnly(t)
	for name, create := range map[string]func(testing.TB) string{"PostgreSQL": testsql.Postgres, "PgBouncer": testsql.PgBouncer} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sink, err := postgres.New(postgres.Config{URL: create(t), Table: "docs", KeyByOrigin: true})
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, sink.Close()) })
			j := splitJob{t, couchtest.NewServer(couchtest.Config{}), sink}
			t.Cleanup(j.server.Close)

			j.putEverywhere("a")
			three, stopThree := j.start(3)
			j.awaitWritten(three, 1)
			two, _ := j.start(2)
			testenv.Eventually(t, "the reason for the standby", func() bool {
				return strings.Contains(strings.Join(two[1].Status().Warnings, ""), "from 3 to 2")
			})
			j.putEverywhere("b")
			j.awaitWritten(three, 2)

			gone := couchflow.Lease{Job: couchflow.PartName("users", 2), Epoch: three[2].Status().Epoch, Duration: time.Minute}
			stopThree()
			j.putEverywhere("c")
			j.awaitWritten(two, 1)
			requireFenced(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "users", ManyOrigins: true, Lease: gone}), t, sink)
			require.Equal(t, 3*splitDatabases, testsql.Value[int](t, sink.DB(), "SELECT count(*) FROM docs"))

			require.NoError(t, two[1].Reset(t.Context()))
			j.awaitWritten(two, 1+3)
		})
	}
}

// requireFenced checks that the run whose lease is in ctx can write neither to the sink nor to its stores.
func requireFenced(ctx context.Context, t *testing.T, sink *postgres.Sink) {
	lease := couchflow.EnvFrom(ctx).Lease
	late := couchflow.Change{Origin: "user-0", ID: "late", Rev: "1-a", Doc: []byte(`{}`)}
	require.ErrorIs(t, sink.Write(ctx, couchflow.Batch{Changes: []couchflow.Change{late}}), couchflow.ErrFenced)
	require.ErrorIs(t, dlq.NewSQL(sink.DB()).Put(ctx, []couchflow.DeadLetter{{Job: "users", Change: late}}), couchflow.ErrFenced)
	err := checkpoint.NewSQL(sink.DB()).SaveWithOrigins(ctx, couchflow.Checkpoint{Job: lease.Job, Epoch: lease.Epoch}, originsAt("late", 1))
	require.ErrorIs(t, err, couchflow.ErrFenced)
}
