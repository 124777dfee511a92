package jobs_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
)

// newReplica shares a state, and the source of like if that is given.
func newReplica(t *testing.T, state string, like ...*rig) *rig {
	return newProcess(t, state, like...).run()
}

// newProcess is newReplica, without running the manager.
func newProcess(t *testing.T, state string, like ...*rig) *rig {
	r := newRig(t)
	r.state = state
	r.cfg.Lease = 4 * time.Second
	if len(like) > 0 {
		r.db = like[0].db
	}
	return r.open()
}

// awaitSpread waits until each job follows its feed, and the replicas have these numbers of them.
func (r *rig) awaitSpread(want ...int) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint("the jobs are spread as ", want), func() bool {
		loads, got := map[string]int{}, []int{}
		for _, state := range r.api.OK("GET /api/jobs").Get(`jobs.#(state.phase=="following")#.state`).Array() {
			loads[state.Get("replicas").Raw]++
		}
		for _, load := range loads {
			got = append(got, load)
		}
		return slices.Equal(want, slices.Sorted(slices.Values(got)))
	})
}

func TestJobsSpreadOverReplicasAsTheyComeAndGo(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	a := newReplica(t, state)
	for i := range 5 {
		a.create(fmt.Sprint("job", i), h.output())
	}
	a.api.OK("POST /api/_online")
	a.awaitSpread(5)
	b := newReplica(t, state, a)
	c := newReplica(t, state, a)
	for _, r := range []*rig{a, b, c} {
		r.awaitSpread(1, 2, 2)
	}
	a.db.Put("one", `"n":1`)
	testenv.Eventually(t, "each job has delivered it", func() bool { return len(h.seen()) >= 5 })
	require.NoError(t, a.stop())
	c.awaitSpread(2, 3)
	assert.Len(t, h.seen(), 5, "a job that moves in good order repeats nothing")
}

func TestAnyReplicaShowsAndControlsEveryJob(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	owner := newReplica(t, state)
	other := newReplica(t, state, owner)
	id := owner.create("job", h.output(`,"data_error_action":"dlq"`))
	path := "/api/jobs/" + id
	assert.Equal(t, "idle", other.api.OK("GET "+path+"/state").Get("status").Str)
	// After each start, the job may be on either.
	start := func() {
		t.Helper()
		other.api.OK("POST " + path + "/start")
		if replica := other.api.Await(id, "phase", "following").Get("replicas.0").Str; strings.Contains(other.logs.String(), "replica="+replica) {
			owner, other = other, owner
		}
		other.api.Await(id, "phase", "following")
	}
	start()
	other.api.Call(http.StatusConflict, "POST "+path+"/start")
	other.api.Call(http.StatusConflict, "DELETE "+path+"/checkpoint")

	h.always(http.StatusUnprocessableEntity)
	owner.db.Put("bad", `"n":1`)
	assert.Equal(t, "bad", other.api.Await(id, "counts.dead_lettered", "1").Get("last_error.doc_id").Str)
	other.api.Call(http.StatusConflict, "DELETE "+path)
	h.always(http.StatusOK)
	assert.EqualValues(t, 1, other.api.OK("POST /api/dlq/replay").Get("resolved").Int())

	h.always(http.StatusUnauthorized)
	owner.db.Put("refused", `"n":1`)
	assert.Equal(t, `["fatal","sink"]`, other.api.Await(id, "status", "error").Get("error.[class,stage]").Raw)
	mended := newHook(t)
	other.api.OK("PUT "+path, `{"outputs":[`+mended.output()+`]}`)
	testenv.Eventually(t, "the edit has reached the owner", func() bool { return len(mended.seen()) == 1 })

	other.api.OK("POST " + path + "/stop")
	assert.Equal(t, 0, testsql.Value[int](t, owner.cfg.DB, "SELECT count(*) FROM couchflow_leases WHERE ends_at > now()"), "it has drained by the reply")
	assert.Equal(t, "stopped", owner.api.OK("GET "+path+"/state").Get("status").Str)
	other.api.OK("DELETE " + path + "/checkpoint")
	start()
	testenv.Eventually(t, "it has read from the beginning", func() bool { return len(mended.seen()) == 3 })

	other.api.OK("POST /api/_offline")
	assert.Equal(t, "offline", owner.api.OK("GET /_status").Get("status").Str)
	owner.api.OK("POST /api/_online")
	other.api.Await(id, "phase", "following")
	other.api.OK("DELETE " + path)
	testenv.Eventually(t, "both have forgotten it", func() bool { return len(owner.Statuses())+len(other.Statuses()) == 0 })
	assert.Equal(t, 0, testsql.Value[int](t, owner.cfg.DB, "SELECT (SELECT count(*) FROM couchflow_records) + (SELECT count(*) FROM couchflow_jobs)"))
}

func TestEachJobRunsWhateverJobsTheOtherReplicasHave(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	job := func(name, more string) string {
		return fmt.Sprintf(`{"name":%q,"gateway":{"url":"SOURCE"},"output":%s%s}`, name, h.output(), more)
	}
	a := newReplica(t, state)
	draft := a.create("draft", h.output())
	a.apply(`{"pipelines":[` + job("a", "") + `,` + job("both", "") + `,` + job("real", "") + `,` + job("on", "") + `]}`)
	a.awaitSpread(4)
	b := newReplica(t, state, a)
	b.apply(`{"pipelines":[` + job("b", "") + `,` + job("both", "") + `,` + job("real", `,"processing":{"dry_run":true}`) + `,` + job("on", `,"enabled":false`) + `]}`)
	testenv.Eventually(t, "the one job that can move has", func() bool {
		return strings.Contains(b.logs.String(), "replica="+a.api.Await("both", "phase", "following").Get("replicas.0").Str)
	})
	a.db.Put("one", `"n":1`)
	testenv.Eventually(t, "five jobs have delivered it", func() bool { return len(h.seen()) == 5 })
	assert.Equal(t, "idle", b.api.OK("GET /api/jobs/"+draft+"/state").Get("status").Str, "a replica that joins does not start it")

	output := h.output(`,"dead_letter_path":"letters"`)
	b.apply(`{"name":"files","gateway":{"url":"SOURCE"},"output":` + output + `}`)
	assert.Contains(t, b.api.Await("files", "status", "error").Get("error.message").Str, "another replica")
}

func TestADrainIsSeenAndCanBeCutShortFromAnotherReplica(t *testing.T) {
	t.Parallel()
	for _, isShutdown := range []bool{false, true} {
		state, h := testsql.Postgres(t), newHook(t)
		h.answers(func(r *http.Request) int { <-r.Context().Done(); return http.StatusOK })
		owner := newReplica(t, state)
		owner.db.Put("one", `"n":1`)
		id := owner.create("job", h.output(`,"request_timeout_seconds":3600`), `,"system":{"shutdown":{"drain_timeout_seconds":3600}}`)
		owner.api.OK("POST /api/jobs/job/start")
		owner.api.Await(id, "pending", "1")
		other := newReplica(t, state, owner)
		other.api.Await(id, "pending", "1")
		var ending errgroup.Group
		if isShutdown {
			ending.Go(owner.stop)
			other.api.Await(id, "phase", "standby")
			ending.Go(func() error { return other.Offline(t.Context()) })
		} else {
			ending.Go(func() error { return other.Stop(t.Context(), id) })
		}
		other.api.Await(id, "phase", "draining")
		other.api.Call(http.StatusConflict, "DELETE /api/jobs/job/checkpoint")
		other.api.OK("POST /api/jobs/job/kill")
		require.NoError(t, ending.Wait())
		other.api.Await(id, "status", "stopped")
	}
}

// newBusyReplica has a job of its own, so that the next goes to another.
func newBusyReplica(t *testing.T, state string) *rig {
	r := newReplica(t, state)
	r.apply(`{"name":"busy","gateway":{"url":"SOURCE"},"output":` + newHook(t).output() + `}`)
	r.api.Await("busy", "phase", "following")
	return r
}

func TestADryRunThatIsMadeRealDelivers(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	a := newBusyReplica(t, state)
	b := newReplica(t, state, a)
	id := a.create("job", h.output(), `,"system":{"processing":{"dry_run":true}}`)
	a.api.OK("POST /api/jobs/job/start")
	b.api.Await(id, "phase", "following")
	a.api.OK("PUT /api/jobs/job", `{"system":{"processing":{"dry_run":false}}}`)
	a.db.Put("one", `"n":1`)
	testenv.Eventually(t, "it is delivered", func() bool { return len(h.seen()) == 1 })
}

func TestAJobStaysOffAReplicaThatCannotBuildIt(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	a, b := newBusyReplica(t, state), newRig(t)
	b.state, b.cfg.Lease, b.db = state, a.cfg.Lease, a.db
	b.cfg.Drivers = slices.DeleteFunc(b.cfg.Drivers, func(d driver.Driver) bool { return d.Name == "http" })
	b.open().run()
	id := a.create("job", h.output())
	a.api.OK("POST /api/jobs/job/start")
	b.api.Await(id, "phase", "following")
	require.NoError(t, a.stop())
	assert.Contains(t, b.api.Await(id, "status", "error").Get("error.message").Str, "http")
}

func TestAReplicaIsControlledWhileItsPoolIsUsedUp(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	a, b := newBusyReplica(t, state), newRig(t)
	b.state, b.cfg.Lease, b.cfg.LeaseDB, b.db = state, a.cfg.Lease, a.cfg.DB, a.db
	b.open().run()
	id := a.create("job", h.output())
	a.api.OK("POST /api/jobs/job/start")
	b.api.Await(id, "phase", "following")
	b.cfg.DB.SetMaxOpenConns(1)
	last, err := b.cfg.DB.Conn(t.Context())
	require.NoError(t, err)
	defer func() { require.NoError(t, last.Close()) }()
	a.api.OK("POST /api/jobs/job/kill")
	status, err := b.Status(id)
	require.NoError(t, err)
	assert.Equal(t, jobs.StateStopped, status.State)
}

func TestAReplicaThatCannotPublishGivesUpItsJobs(t *testing.T) {
	t.Parallel()
	testenv.FullOnly(t)
	state, h := testsql.Postgres(t), newHook(t)
	a := newBusyReplica(t, state)
	b := newReplica(t, state, a)
	id := a.create("job", h.output())
	a.api.OK("POST /api/jobs/job/start")
	a.awaitSpread(1, 1)
	owner := b.api.Await(id, "phase", "following").Get("replicas.0").Str
	require.Contains(t, b.logs.String(), "replica="+owner)

	// The owner can still renew its lease, and so must let go of the job by itself.
	testsql.Exec(t, a.cfg.DB, "ALTER TABLE couchflow_processes ADD CONSTRAINT silenced CHECK (id <> '"+owner+"') NOT VALID")
	a.awaitSpread(2)
	require.Contains(t, b.api.Await(id, "phase", "retrying").Get("last_error.message").Str, "cannot reach the state")
	testsql.Exec(t, a.cfg.DB, "ALTER TABLE couchflow_processes DROP CONSTRAINT silenced")
	a.awaitSpread(1, 1)
}

func TestTwoReplicasAskedToCreateOneNameAnswer201And409(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		a := newReplica(t, state)
		b := newReplica(t, state, a)
		for round := range 20 {
			body := a.fill(fmt.Sprintf(`{"name":"job%d","inputs":[{"url":"SOURCE"}],"outputs":[{"mode":"stdout"}]}`, round))
			statuses := make([]int, 2)
			var creating sync.WaitGroup
			for i, r := range []*rig{a, b} {
				creating.Go(func() { statuses[i] = r.serve(t.Context(), "POST /api/jobs", body).Code })
			}
			creating.Wait()
			require.ElementsMatch(t, []int{http.StatusCreated, http.StatusConflict}, statuses)
		}
		require.Len(t, b.api.OK("GET /api/jobs").Get("jobs").Array(), 20)
	})
}

func TestAJobThatIsDeletedAndCreatedAgainFailsOver(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	a := newReplica(t, state)
	b := newReplica(t, state, a)
	a.create("job", h.output())
	a.api.OK("POST /api/jobs/job/start")
	b.api.Await("job", "phase", "following")
	a.api.OK("DELETE /api/jobs/job")
	id := a.create("job", h.output())
	a.api.OK("POST /api/jobs/job/start")
	a.api.Await(id, "phase", "following")

	require.NoError(t, a.stop())
	a.db.Put("after", `"n":1`)
	require.Equal(t, "job", b.api.Await(id, "counts.written", "1").Get("name").Str)
}

func TestAChangeCompletesAfterItsCallerHasGone(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	owner := newReplica(t, state)
	id := owner.create("job", h.output())
	owner.api.OK("POST /api/jobs/job/start")
	other := newReplica(t, state, owner)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorContains(t, other.Stop(ctx, id), "the change is saved")
	owner.api.Await(id, "status", "stopped")
}

func TestACheckpointIsNotMovedUnderAnotherProcess(t *testing.T) {
	t.Parallel()
	state := testsql.Postgres(t)
	a := newBusyReplica(t, state)
	b := newReplica(t, state, a)
	b.apply(`{"name":"busy","enabled":false,"gateway":{"url":"SOURCE"},"output":` + newHook(t).output() + `}`)
	b.api.Await("busy", "phase", "following")
	b.api.Call(http.StatusConflict, "DELETE /api/jobs/busy/checkpoint")

	b.api.OK("POST /api/jobs/busy/stop")
	_, err := a.cfg.DB.ExecContext(t.Context(), "UPDATE couchflow_leases SET ends_at = now() + interval '1 hour'") // As -once would.
	require.NoError(t, err)
	b.api.OK("POST /api/jobs/busy/stop")
	assert.Contains(t, b.api.Call(http.StatusConflict, "DELETE /api/jobs/busy/checkpoint").Raw, "lease")
}

// A freezer stops its process, once, in the middle of a change of the desired state.
type freezer struct {
	isArmed atomic.Bool
	frozen  chan struct{}
	thaw    <-chan struct{}
}

func (f *freezer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	if strings.Contains(data.SQL, "INSERT INTO couchflow_jobs") && f.isArmed.Swap(false) {
		close(f.frozen)
		<-f.thaw
	}
	return ctx
}

func (*freezer) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestAReplicaThatFreezesInAChangeBlocksNoOther(t *testing.T) {
	t.Parallel()
	state := testsql.Postgres(t)
	healthy := newReplica(t, state)
	healthy.create("job", `{"mode":"stdout"}`)

	tracer := &freezer{frozen: make(chan struct{}), thaw: t.Context().Done()}
	connection, err := pgx.ParseConfig(state)
	require.NoError(t, err)
	connection.Tracer = tracer
	frozen := newProcess(t, state, healthy)
	frozen.cfg.DB = stdlib.OpenDB(*connection)
	t.Cleanup(func() { _ = frozen.cfg.DB.Close() })
	frozen.Manager, err = jobs.New(frozen.cfg)
	require.NoError(t, err)
	frozen.run()

	tracer.isArmed.Store(true)
	go frozen.serve(t.Context(), "POST /api/jobs/job/start", "")
	<-tracer.frozen
	healthy.api.OK("POST /api/jobs/job/kill")
}
