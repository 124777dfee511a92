//go:build unix

package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
)

func TestAnotherReplicaTakesOverFromOneThatIsKilledFrozenOrCutOff(t *testing.T) {
	testenv.FullOnly(t)
	const lease = 4 * time.Second
	source, address := testenv.RealCouch(t), testsql.Postgres(t)
	db := testsql.OpenPostgres(t, address)
	type replica struct {
		*testworker.Process
		id          string
		state, sink *testenv.Link
	}
	join := func() replica {
		dir := t.TempDir()
		state, stateURL := testenv.Through(t, address)
		sink, sinkURL := testenv.Through(t, address)
		testworker.WriteConfig(t, dir, fmt.Sprintf(`{"state":{"url":%q,"lease_seconds":%v},"name":"job","gateway":{"url":%q},"output":{"mode":"postgres","url":%q}}`,
			stateURL, lease.Seconds(), source.URL, sinkURL))
		p := startRun(t, dir, "--listen", "127.0.0.1:0")
		return replica{p, p.AwaitLog(`replica=(\S+)`), state, sink}
	}
	replicas := []replica{join(), join(), join()}
	epoch := func() int64 { return testsql.Value[int64](t, db, "SELECT epoch FROM couchflow_checkpoints") }
	// owner waits until all agree on one that has written something.
	owner := func() (at int) {
		testenv.Eventually(t, "the replicas agree on an owner", func() bool {
			seen := map[string]bool{}
			for _, r := range replicas {
				state := r.API().OK("GET /api/jobs/job/state")
				at = slices.IndexFunc(replicas, func(r replica) bool { return r.id == state.Get("replicas.0").Str })
				seen[fmt.Sprint(at, state.Get("phase").Str == "following" && state.Get("counts.written").Int() > 0)] = true
			}
			return at >= 0 && len(seen) == 1 && seen[fmt.Sprint(at, true)]
		})
		return at
	}

	for _, fault := range []struct {
		name       string
		begin, end func(*replica)
	}{
		{"killed", func(r *replica) { r.Signal(syscall.SIGKILL) }, func(r *replica) { *r = join() }},
		{"frozen", func(r *replica) { r.Signal(syscall.SIGSTOP) }, func(r *replica) { r.Signal(syscall.SIGCONT); r.AwaitLog("lost the lease") }},
		{"cut off", func(r *replica) { r.state.Flow.Lock(); r.sink.Flow.Lock() }, func(r *replica) { r.state.Flow.Unlock(); r.sink.Flow.Unlock() }},
		{"cut off from the state alone", func(r *replica) { r.state.Flow.Lock() }, func(r *replica) { r.state.Flow.Unlock() }},
	} {
		stopWriting := testworker.KeepWriting(t, source)
		victim, before := &replicas[owner()], epoch()
		// With the table locked, the fault finds the owner in a transaction.
		lock, err := db.BeginTx(t.Context(), nil)
		require.NoError(t, err)
		_, err = lock.ExecContext(t.Context(), "LOCK TABLE documents IN SHARE MODE")
		require.NoError(t, err)
		testenv.Eventually(t, "the owner is writing", func() bool {
			return testsql.Value[bool](t, db, "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'documents'::regclass AND NOT granted")
		})
		fault.begin(victim)
		began := time.Now()
		require.NoError(t, lock.Rollback())

		testenv.Eventually(t, "another has taken over from one that is "+fault.name, func() bool { return epoch() > before })
		took := time.Since(began)
		t.Logf("%s: taken over in %v", fault.name, took)
		require.Less(t, took, 2*lease)
		stopWriting()
		testworker.AwaitEqual(t, source, db)

		// Nothing is written any more, so a late write of the old owner would stay.
		fault.end(victim)
		victim.API().Await("job", "phase", "following")
		testenv.RequireSame(t, source.Docs(), testenv.Rows(t, db))
	}
	for _, r := range replicas {
		r.Signal(syscall.SIGTERM)
		require.Zero(t, r.Wait())
	}
	testenv.RequireSame(t, source.Docs(), testenv.Rows(t, db))
}

func TestABackfillResumesOnAnotherReplicaAfterAKill(t *testing.T) {
	testenv.FullOnly(t)
	const docs, beforeKill = 100, 50
	source, state := testenv.RealCouch(t), testsql.Postgres(t)
	source.Fill("doc", docs)
	var received atomic.Int64
	killed := make(chan struct{})
	hook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut && received.Add(1) > docs+beforeKill {
			select {
			case <-killed:
			case <-t.Context().Done():
			}
		}
	}))
	t.Cleanup(hook.Close)
	join := func() *testworker.Process {
		dir := t.TempDir()
		testworker.WriteConfig(t, dir, fmt.Sprintf(`{"state":{"url":%q,"lease_seconds":4},"name":"job","gateway":{"url":%q},
			"metrics":{"enabled":true,"port":0},"changes_feed":{"limit":20},"output":{"mode":"http","target_url":%q}}`, state, source.URL, hook.URL))
		return startRun(t, dir, "--listen", "127.0.0.1:0")
	}
	owner := join()
	owner.API().Await("job", "counts.written", fmt.Sprint(docs))
	owner.API().Await("job", "checkpoint_age_seconds", "0")
	api := join().API()

	operation := "GET /api/operations/" + api.Call(http.StatusAccepted, "POST /api/jobs/job/backfill").Get("operation_id").Str
	testenv.Eventually(t, "the backfill has stored its progress", func() bool { return api.OK(operation).Get("progress.done").Int() > 0 })
	require.Contains(t, scrape(t, owner.Address("metrics")), "\nchanges_worker_backfill_done{")
	owner.Signal(syscall.SIGKILL)
	owner.Wait()
	before := received.Load()
	close(killed)
	testenv.Eventually(t, "the backfill has succeeded", func() bool { return api.OK(operation).Get("state").Str == "succeeded" })
	require.EqualValues(t, docs, api.OK(operation).Get("result.delivered").Int())
	require.Less(t, received.Load()-before, int64(docs), "it did not begin again")
}
