package jobs_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// startStuckReplay gives a job two dead letters, and begins a replay that hangs in the sink.
// It returns the operation's route, and the channel on which the replay's reply arrives.
func startStuckReplay(ctx context.Context, r *rig, h *hook) (route string, reply <-chan *httptest.ResponseRecorder) {
	r.db.Fill("doc", 2)
	h.always(http.StatusUnprocessableEntity)
	output := h.output(`,"data_error_action":"dlq","request_timeout_seconds":3600,"dlq":{"replay_at_start":false}`)
	r.create("job", output, `,"system":{"shutdown":{"drain_timeout_seconds":0.1}}`)
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await("job", "dead_letters", "2")
	testenv.Eventually(r.t, "the checkpoint has passed them", func() bool { return r.api.OK("GET /api/jobs/job/checkpoint").Get("position").Str != "" })

	h.answers(func(req *http.Request) int {
		select {
		case <-req.Context().Done():
		case <-r.t.Context().Done():
		}
		return http.StatusServiceUnavailable
	})
	replies := make(chan *httptest.ResponseRecorder, 1)
	go func() { replies <- r.serve(ctx, "POST /api/dlq/replay?job_id=job", "") }()
	var op gjson.Result
	testenv.Eventually(r.t, "the replay has queued both dead letters", func() bool {
		op = r.api.OK("GET /api/operations?job_id=job").Get("operations.0")
		return op.Get("progress.done").Int() == 2 && len(h.seen()) == 4
	})
	require.Equal(r.t, `["replay","running",2,null]`, op.Get("[kind,state,progress.total,result]").Raw)
	return " /api/operations/" + op.Get("operation_id").Str, replies
}

func (r *rig) awaitOperation(route, state string) (op gjson.Result) {
	r.t.Helper()
	testenv.Eventually(r.t, "the operation has "+state, func() bool {
		op = r.api.OK("GET" + route)
		return op.Get("state").Str == state
	})
	return op
}

func TestAnOperationSurvivesItsCallerAndARestart(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, h := newReplica(t, state), newHook(t)
		ctx, hangUp := context.WithCancel(t.Context())
		route, reply := startStuckReplay(ctx, r, h)
		hangUp()
		<-reply
		require.NoError(t, r.stop())

		h.always(http.StatusOK)
		r.open().run()
		require.JSONEq(t, `{"resolved":2,"failed":0}`, r.awaitOperation(route, "succeeded").Get("result").Raw)
		r.api.Await("job", "dead_letters", "0")
		require.Equal(t, []string{""}, testsql.Table(t, r.cfg.DB, "SELECT request FROM couchflow_operations"))
	})
}

func TestAnOperationOfADeadProcessIsTakenOver(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, h := newReplica(t, state), newHook(t)
		route, reply := startStuckReplay(t.Context(), r, h)
		require.NoError(t, r.stop())
		<-reply
		// A process that is killed leaves its claim behind, and a report that has yet to expire.
		testsql.Exec(t, r.cfg.DB, "UPDATE couchflow_operations SET state = 'running', process_id = 'dead'",
			`INSERT INTO couchflow_processes VALUES ('dead', 9e12, '{"version":1}')`)

		h.always(http.StatusOK)
		r.open().run().api.Await("job", "phase", "following")
		if strings.Contains(state, "://") { // On SQLite, the free lock shows at once that the process is dead.
			require.Equal(t, "running", r.api.OK("GET"+route).Get("state").Str)
			testsql.Exec(t, r.cfg.DB, "UPDATE couchflow_processes SET expires_at = 0 WHERE id = 'dead'")
		}
		require.EqualValues(t, 2, r.awaitOperation(route, "succeeded").Get("result.resolved").Int())
	})
}

func TestAnOperationFollowsItsJobToAnotherReplica(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	owner := newReplica(t, state)
	route, _ := startStuckReplay(t.Context(), owner, h)
	other := newReplica(t, state, owner)
	h.always(http.StatusOK)
	require.NoError(t, owner.stop())
	require.EqualValues(t, 2, other.awaitOperation(route, "succeeded").Get("result.resolved").Int())
}

func TestAnOperationCanBeCanceled(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r := newReplica(t, state)
		route, reply := startStuckReplay(t.Context(), r, newHook(t))
		require.Equal(t, "canceled", r.api.OK("DELETE"+route).Get("state").Str)
		require.Equal(t, "canceled", gjson.Get((<-reply).Body.String(), "status").Str)
		r.api.Call(http.StatusNotFound, "DELETE /api/operations/%00")
		r.api.Call(http.StatusNotFound, "GET /api/operations/3f0c0a52-6f0e-4f55-9d5e-0a1c6a1f7c11")
		r.api.Call(http.StatusNotFound, "GET /api/operations?job_id=nobody")
	})
}

func TestAReplayFailsWhenItsJobIsStopped(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	route, reply := startStuckReplay(t.Context(), r, newHook(t))
	r.api.OK("POST /api/jobs/job/kill")
	require.Equal(t, http.StatusConflict, (<-reply).Code)
	require.Contains(t, r.awaitOperation(route, "failed").Get("error.message").Str, "not running")
	require.Equal(t, "failed", r.api.OK("DELETE"+route).Get("state").Str, "an operation that has ended stays as it is")
}

func TestOldOperationsAreDeleted(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.create("job", `{"mode":"stdout"}`)
	r.api.OK("PUT /api/jobs/job/checkpoint", `{"position":"old"}`)
	_, err := r.cfg.DB.ExecContext(t.Context(), "UPDATE couchflow_operations SET updated_at = $1", time.Now().AddDate(0, 0, -8).UnixMilli())
	require.NoError(t, err)
	r.api.OK("DELETE /api/jobs/job/checkpoint")
	r.restart()
	testenv.Eventually(t, "only the recent one is left", func() bool {
		return r.api.OK("GET /api/operations").Get("operations.#.result.from_beginning").Raw == "[true]"
	})
}

func TestAnOperationThatNoProcessCanRunFails(t *testing.T) {
	t.Parallel()
	r := newProcess(t, testsql.Postgres(t))
	r.cfg.Lease = time.Second
	_, err := checkpoint.NewSQL(r.cfg.DB).Acquire(t.Context(), couchflow.Lease{Job: "standby", Duration: time.Hour})
	require.NoError(t, err)
	r.open().add("standby", discard)
	r.run().api.Await("standby", "phase", "standby")
	r.enqueue("removed", "replay")

	reply := r.api.Call(http.StatusConflict, "POST /api/jobs/standby/erase", `{"doc_ids":["a"]}`)
	require.Contains(t, reply.Get("error").Str, "no process could run the operation")
	r.awaitOperation(queuedOperation, "failed")
}

const queuedOperation = " /api/operations/3f0c0a52-6f0e-4f55-9d5e-0a1c6a1f7c11"

// enqueue stores [queuedOperation] as a process would that died at once.
func (r *rig) enqueue(jobID, kind string) {
	_, err := r.cfg.DB.ExecContext(r.t.Context(), `
		INSERT INTO couchflow_operations (id, job_id, kind, state, process_id, request, created_at, updated_at)
		VALUES ($1, $2, $3, 'queued', 'dead', '{}', $4, $4)`, path.Base(queuedOperation), jobID, kind, time.Now().UnixMilli())
	require.NoError(r.t, err)
	testsql.Exec(r.t, r.cfg.DB, "UPDATE couchflow_desired SET generation = generation + 1")
}

func TestAQueuedResetComesBeforeTheStartOfItsJob(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r := newReplica(t, state)
		r.db.Fill("doc", 1)
		id := r.create("job", `{"mode":"stdout"}`)
		r.api.OK("POST /api/jobs/job/start")
		r.api.Await("job", "counts.written", "1")
		require.NoError(t, r.stop())

		r.enqueue(id, "checkpoint")
		r.open().run().awaitOperation(queuedOperation, "succeeded")
		r.api.Await("job", "counts.written", "1")
	})
}
