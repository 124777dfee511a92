package jobs_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
)

const jobToStdout = `{"name":"job",` + gateway + `"output":{"mode":"stdout"},"checkpoint":{"interval":0}}`

func TestCatchUpBesideARunningWorkerHaltsNothing(t *testing.T) {
	t.Parallel()
	worker := newRig(t)
	worker.apply(jobToStdout)
	worker.run()
	worker.create("draft", `{"mode":"stdout"}`)
	worker.db.Put("before", `"n":1`)
	worker.api.Await("job", "counts.written", "1")

	once := newProcess(t, worker.state, worker)
	err := once.catchUp(`{` + gateway + `"output":{"mode":"stdout"},"pipelines":[{"name":"job"},{"name":"own"}]}`)
	require.ErrorIs(t, err, couchflow.ErrLeaseHeld)
	require.NotContains(t, err.Error(), `"own"`)
	require.Equal(t, jobs.StateStopped, once.status("own"))

	saved := worker.api.OK("GET /api/jobs/job/checkpoint").Get("position").Str
	worker.db.Put("after", `"n":1`)
	testenv.Eventually(t, "the worker has saved again", func() bool { return worker.api.OK("GET /api/jobs/job/checkpoint").Get("position").Str != saved })
	require.Equal(t, `["running",2,0]`, worker.api.Await("job", "counts.written", "2").Get("[status,counts.read,restarts]").Raw)
	require.Equal(t, "idle", worker.api.OK("GET /api/jobs/draft/state").Get("status").Str)
}

func TestASecondWorkerOnSQLiteWaitsAndTakesOver(t *testing.T) {
	t.Parallel()
	first := newRig(t)
	first.apply(jobToStdout)
	first.run().db.Put("one", `"n":1`)
	first.api.Await("job", "counts.written", "1")
	second := newProcess(t, first.state, first)
	second.apply(jobToStdout)
	second.run().api.Await("job", "counts.written", "1")

	second.api.OK("POST /api/jobs/job/stop")
	require.Equal(t, 1, strings.Count(first.logs.String(), "pipeline stopped"), "the other process has drained by the reply")
	first.api.OK("POST /api/jobs/job/start")
	require.NoError(t, first.stop())
	first.db.Put("two", `"n":1`)
	testenv.Eventually(t, "the second has taken over", func() bool { return strings.Contains(second.stdout.String(), `"two"`) })
	require.NotContains(t, second.stdout.String(), `"one"`)
}

func TestARestartAfterACrashOnSQLiteWaitsForNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.create("job", `{"mode":"stdout"}`)
	require.NoError(t, r.stop())
	testsql.Exec(t, r.cfg.DB, `INSERT INTO couchflow_processes VALUES ('crashed', 9e12, '{"version":1}')`)
	r.open().run().api.Await("job", "phase", "following")
	r.api.OK("POST /api/_offline")
}

func TestJobsResumeOnceAFullStateHasRoomAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.cfg.DB.SetMaxOpenConns(1) // The limit on pages holds for one connection.
	h := newHook(t)
	h.always(http.StatusUnprocessableEntity)
	r.apply(`{"name":"job",` + gateway + `"output":` + h.output(`,"data_error_action":"dlq"`) + `}`)
	r.db.Put("small", `"n":1`)
	r.run().api.Await("job", "dead_letters", "1")

	testsql.Exec(t, r.cfg.DB, "VACUUM", "PRAGMA max_page_count = 1")
	r.db.Put(strings.Repeat("large", 5000), `"text":"`+strings.Repeat("x", 100_000)+`"`)
	testenv.Eventually(t, "the job shows the cause", func() bool {
		return strings.Contains(r.api.OK("GET /api/jobs/job/state").Get("last_error.message").Str, "disk is full")
	})
	testsql.Exec(t, r.cfg.DB, "PRAGMA max_page_count = 1000000")
	r.api.Await("job", "dead_letters", "2")
	r.api.Await("job", "phase", "following")
}

func TestAJobWithoutACheckpointRunsInOneProcess(t *testing.T) {
	t.Parallel()
	first := newRig(t).run()
	first.create("job", `{"mode":"stdout"}`, `,"system":{"checkpoint":{"enabled":false}}`)
	first.api.OK("POST /api/jobs/job/start")
	first.api.Await("job", "phase", "following")
	second := newReplica(t, first.state, first)
	testenv.Eventually(t, "the second process waits", func() bool { return strings.Contains(second.logs.String(), "another process on this state") })
	require.NotContains(t, second.logs.String(), "pipeline starting")
}
