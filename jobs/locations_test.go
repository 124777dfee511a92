package jobs_test

import (
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
)

func TestTwoFilesDoNotShareACheckpointByAccident(t *testing.T) {
	t.Parallel()
	r, hook := newRig(t), newHook(t)
	r.db.Put("doc", `"n":1`)
	run := func(file, path, more string) error {
		f, err := jobs.Load(r.write(file, `{`+gateway+more+`"output":{"target_url":"`+hook.URL+path+`"}}`), r.cfg.Drivers)
		require.NoError(t, err)
		require.NoError(t, r.open().Apply(f))
		checked := r.Check(t.Context())
		err = r.CatchUp(t.Context())
		require.Equal(t, err == nil, checked == nil, "the check foretells the run: %v", checked)
		return err
	}
	require.NoError(t, run("staging.json", "/staging", ""))
	require.ErrorContains(t, run("live.json", "/live", ""), "a job in staging.json, with the same id and another destination")
	require.NoError(t, run("live.json", "/live", `"name":"live",`))
	require.NoError(t, run("third.json", "/third", `"checkpoint":{"file":"own.json"},`))
	require.NoError(t, run("renamed.json", "/staging", ""))
	require.Equal(t, []string{"PUT /staging/doc", "PUT /live/doc", "PUT /third/doc"}, slices.DeleteFunc(hook.seen(), func(line string) bool { return line == "HEAD /" }))
	require.NotContains(t, r.logs.String(), "backfill")

	require.NoError(t, run("renamed.json", "/moved", ""))
	require.Contains(t, r.logs.String(), "backfill", "within one file, a new destination is an edit")
	require.Zero(t, testsql.Value[int](t, r.cfg.DB, "SELECT count(*) FROM couchflow_operations"), "catching up makes no operations")
}

func TestTheCheckSeesACheckpointOfAnotherFeed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.db.Put("doc", `"n":1`)
	const job = `{` + gateway + `"output":{"mode":"stdout"}`
	require.NoError(t, r.catchUp(job+`}`))
	r.apply(job + `,"changes_feed":{"doc_ids":["a"]}}`)
	require.NoError(t, r.Check(t.Context()), "a new filter needs only a backfill")
	r.db = testenv.FakeCouch(t)
	r.apply(job + `}`)
	require.ErrorContains(t, r.Check(t.Context()), "reset the checkpoint")
	r.apply(job + `,"checkpoint":{"start_over":true}}`)
	require.NoError(t, r.Check(t.Context()))
}

func TestDeadLettersAreNotLeftBehindByANewPath(t *testing.T) {
	t.Parallel()
	r, hook := newRig(t), newHook(t)
	r.cfg.Folder = t.TempDir()
	r.open().run().db.Put("doc", `"n":1`)
	hook.always(http.StatusBadRequest)
	r.create("a", hook.output(`,"data_error_action":"dlq"`))
	r.api.Call(200, "POST /api/jobs/a/start", "")
	testenv.Eventually(t, "it is dead-lettered", func() bool { return r.api.Call(200, "GET /api/dlq?job_id=a", "").Get("total").Int() == 1 })
	moved := `{"outputs":[` + hook.output(`,"dead_letter_path":"letters"`) + `]}`
	require.Contains(t, r.api.Call(409, "PUT /api/jobs/a", moved).Get("error").Str, "1 dead letters in the state")

	hook.always(http.StatusOK)
	r.api.Call(400, "POST /api/dlq/replay", `{"job_id":"a"}`)
	r.api.Call(200, "POST /api/dlq/replay?job_id=a", "")
	require.Empty(t, r.api.Call(200, "PUT /api/jobs/a", moved).Get("warnings").Array())
}
