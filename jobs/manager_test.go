package jobs_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/source/couch"
)

func (r *rig) add(id string, sink couchflow.SinkFunc, more ...couchflow.Option) {
	source, err := couch.New(couch.Config{URL: r.db.URL})
	require.NoError(r.t, err)
	require.NoError(r.t, r.Add(jobs.Job{ID: id, Options: append(more, couchflow.WithSource(source), couchflow.WithSink(sink))}))
}

func discard(context.Context, couchflow.Batch) error { return nil }

func TestOnlyATransientFailureRestartsAndNoneTouchesAnotherJob(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.db.Fill("doc", 3)
	var isDown atomic.Bool
	isDown.Store(true)
	r.add("healthy", discard)
	r.add("fatal", func(context.Context, couchflow.Batch) error { return couchflow.Fatal(errors.New("no such table")) })
	r.add("panics", func(context.Context, couchflow.Batch) error { panic("oh") })
	r.add("flaky", func(context.Context, couchflow.Batch) error {
		if isDown.Load() {
			return errors.New("down")
		}
		return nil
	}, couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MaxAttempts: 1}))
	r.run()

	r.api.Await("healthy", "counts.written", "3")
	state := r.api.Await("fatal", "status", "error")
	require.Equal(t, `["no such table","sink","fatal",null]`, state.Get("[error.message,error.stage,error.class,restart_at]").Raw)
	halted, err := r.Status("fatal")
	require.NoError(t, err)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(halted.Err))
	text, err := json.Marshal(struct {
		jobs.Status
		Host string
	}{halted, "beside it"})
	require.NoError(t, err)
	require.Regexp(t, `"Err":"[^,]*no such table".*"LastError":"[^,]*no such table".*"beside it"`, string(text))
	r.api.Await("panics", "status", "error")
	require.NotEmpty(t, r.api.Await("flaky", "status", "error").Get("restart_at").Str)
	require.Equal(t, "degraded", r.api.OK("GET /_status").Get("status").Str)
	isDown.Store(false)
	require.Positive(t, r.api.Await("flaky", "counts.written", "3").Get("restarts").Int())
	require.Zero(t, r.api.OK("GET /api/jobs/fatal/state").Get("restarts").Int())
	require.Regexp(t, `job_failed\{job_id="fatal",pipeline="fatal"\} 1\n.*job_failed\{job_id="flaky",pipeline="flaky"\} 0`, r.scrape())
	require.Regexp(t, `job_restarts_total\{job_id="flaky",pipeline="flaky"\} [1-9]`, r.scrape())
}

func TestStopDrainsAndKillDoesNot(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.db.Fill("doc", 1)
	entered, release := make(chan struct{}, 8), make(chan struct{})
	r.add("job", func(ctx context.Context, _ couchflow.Batch) error {
		entered <- struct{}{}
		select {
		case <-release:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}, couchflow.WithDrainTimeout(time.Hour))
	r.run()
	var stopping sync.WaitGroup
	stop := func() {
		<-entered
		stopping.Go(func() { require.NoError(t, r.Stop(t.Context(), "job")) })
		require.Equal(t, "running", r.api.Await("job", "phase", "draining").Get("status").Str)
	}

	stop()
	require.JSONEq(t, `{"status":"killed","job_id":"job"}`, r.api.OK("POST /api/jobs/job/kill").Raw)
	stopping.Wait()
	require.Equal(t, `["stopped",0,""]`, r.api.OK("GET /api/jobs/job/state").Get("[status,counts.written,position]").Raw)

	require.NoError(t, r.Start(t.Context(), "job"))
	stop()
	close(release)
	stopping.Wait()
	require.Equal(t, `["stopped",1]`, r.api.OK("GET /api/jobs/job/state").Get("[status,counts.written]").Raw)
	require.NotEmpty(t, r.api.OK("GET /api/jobs/job/checkpoint").Get("position").Str)
}

func TestWhatAnOperatorChoseOutlastsTheProcess(t *testing.T) {
	t.Parallel()
	for name, state := range map[string]func(*testing.T) string{"SQLite": nil, "PostgreSQL": func(t *testing.T) string { return testsql.Postgres(t) }} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			if state != nil {
				r.state = state(t)
			}
			r.open().run()
			r.db.Fill("doc", 5)
			const stdout = `{"mode":"stdout"}`
			running, stopped, disabled := r.create("a", stdout), r.create("b", stdout), r.create("c", stdout, `,"enabled":false`)
			statuses := func() string { return r.api.OK("GET /api/jobs").Get("jobs.#.state.status").Raw }
			require.Equal(t, `["idle","idle","idle"]`, statuses())
			require.JSONEq(t, `{"status":"started","job_id":"`+running+`"}`, r.api.OK("POST /api/jobs/"+running+"/start").Raw)
			require.Equal(t, `["already_running","`+running+`"]`, r.api.Call(409, "POST /api/jobs/"+running+"/start").Get("[status,job_id]").Raw)
			require.Equal(t, "disabled", r.api.Call(409, "POST /api/jobs/"+disabled+"/start").Get("status").Str)
			require.JSONEq(t, `{"status":"stopped","job_id":"`+stopped+`"}`, r.api.OK("POST /api/jobs/"+stopped+"/stop").Raw)
			r.api.Await(running, "counts.written", "5")

			r.restart()
			require.Zero(t, r.api.Await(running, "phase", "following").Get("counts.read").Int())
			r.api.OK("POST /api/_restart")
			require.Equal(t, `["running","stopped","idle"]`, statuses())
			require.Regexp(t, `state_size_bytes\{.*\} [1-9]`, r.scrape())

			r.api.OK("POST /api/_offline")
			r.restart()
			require.Equal(t, `["stopped","stopped","idle"]`, statuses())
			require.Equal(t, `["offline",false]`, r.api.OK("GET /_status").Get("[status,online]").Raw)
			r.api.Call(409, "POST /api/jobs/"+running+"/start")
			r.api.Call(409, "POST /api/_restart")
			r.api.OK("POST /api/_online")
			r.api.OK("PUT /api/jobs/"+disabled, `{"enabled":true}`)
			require.Equal(t, `["running","stopped","running"]`, statuses())
		})
	}
}

func TestRenamingLosesNothing(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	h.always(http.StatusUnprocessableEntity)
	r.db.Fill("doc", 2)
	id := r.create("before", h.output(`,"halt_on_failure":false,"dlq":{"replay_at_start":false}`))
	require.Regexp(t, `^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`, id)
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "counts.dead_lettered", "2")
	r.create("taken", h.output())
	require.Equal(t, "name_taken", r.api.Call(409, "PUT /api/jobs/"+id, `{"name":"taken"}`).Get("status").Str)

	r.api.OK("PUT /api/jobs/"+id, `{"name":"after"}`)
	require.Equal(t, `["after",0,2]`, r.api.Await(id, "phase", "following").Get("[name,counts.read,dead_letters]").Raw)
	require.Contains(t, r.scrape(), `pipeline_up{job_id="after",pipeline="after"} 1`)
	require.NotContains(t, r.scrape(), `job_failed{job_id="before"`)
	require.NotContains(t, r.scrape(), id)
	require.Contains(t, r.logs.String(), `msg="pipeline starting" job_id=after pipeline=after`)
}

func TestApplyDisturbsOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write("map.json", `{"output_format":"json","mapping":{"n":"$.n"}}`)
	file := func(pipelines string) string {
		return `{"gateway":{"url":"SOURCE"},"output":{"mode":"stdout"},"pipelines":[` + pipelines + `]}`
	}
	r.apply(file(`{"name":"same","processing":{"max_concurrent":2}},{"name":"changed"},{"name":"gone"},{"name":"mapped","output":{"mapping_file":"map.json"}}`))
	r.add("code", discard)
	r.run()
	for _, name := range []string{"changed", "mapped", "gone"} {
		r.api.Await(name, "phase", "following")
	}
	r.write("map.json", `{"output_format":"json","mapping":{"m":"$.n"}}`)
	r.apply(file(`{"name":"new"}, // It is only moved.
		{"processing":{"max_concurrent":2},"name":"same"},{"name":"changed","checkpoint":{"interval":2}},{"name":"mapped","output":{"mapping_file":"map.json"}}`))
	for name, starts := range map[string]int{"same": 1, "code": 1, "new": 1, "changed": 2, "mapped": 2} {
		r.api.Await(name, "phase", "following")
		require.Equal(t, starts, strings.Count(r.logs.String(), `msg="pipeline starting" job_id=`+name), name)
	}
	r.api.Call(404, "GET /api/jobs/gone/state")
	require.Contains(t, r.logs.String(), `msg="pipeline stopped" job_id=gone`)

	f, err := r.load(file(`{"name":"code"}`))
	require.NoError(t, err)
	require.ErrorContains(t, r.Apply(f), `a job that is managed by code already has the name or id of "code"`)
	require.Len(t, r.Statuses(), 5)
	require.Equal(t, "read_only", r.api.Call(409, "PUT /api/jobs/same", `{}`).Get("status").Str)
	r.api.Call(409, "DELETE /api/jobs/code")
	require.ErrorContains(t, r.Remove("same"), "managed by config")
	require.NoError(t, r.Remove("code"))
	require.ErrorIs(t, r.Start(t.Context(), "code"), jobs.ErrNotFound)
}

func TestCatchUpWaitsForAllAndReturnsTheirFailures(t *testing.T) {
	r := newRig(t)
	r.db.Fill("doc", 50)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	r.add("bad", func(context.Context, couchflow.Batch) error { return couchflow.Fatal(errors.New("no such table")) })
	require.ErrorIs(t, r.Start(t.Context(), "bad"), couchflow.ErrNotRunning)
	for range 2 {
		require.ErrorContains(t, r.catchUp(`{"gateway":{"url":"SOURCE"},"output":{"mode":"stdout"},"checkpoint":{"file":"at.json"}}`), `job "bad": sink`)
		require.Equal(t, 50, strings.Count(r.stdout.String(), "\n"))
		require.Equal(t, jobs.StateStopped, r.status("stdout"))
	}
	require.ErrorContains(t, r.Add(jobs.Job{ID: "empty"}), "no source")
	require.ErrorContains(t, r.Add(jobs.Job{ID: "orders@eu"}), "cannot have an @")
}

func TestRacingControlsLeaveOneRun(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.add("job", discard)
	r.run()
	var racing sync.WaitGroup
	for _, control := range []func(context.Context, string) error{r.Start, r.Stop, r.Kill, r.Restart,
		func(ctx context.Context, _ string) error { return errors.Join(r.Offline(ctx), r.Online(ctx)) },
	} {
		racing.Go(func() {
			for range 15 {
				_ = control(t.Context(), "job")
			}
		})
	}
	racing.Wait()
	require.NoError(t, r.Restart(t.Context(), "job"))
	r.api.Await("job", "phase", "following")
	logs := r.logs.String()
	require.Equal(t, 1, strings.Count(logs, "pipeline starting")-strings.Count(logs, "pipeline stopped"), logs)
}

func TestDocumentThatCannotRunAnyMoreFailsAloneAndCanBeFixed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.cfg.Folder = r.dir
	r.open().run()
	files, fine := r.create("files", `{"mode":"filesystem","base_path":"out"}`), r.create("fine", `{"mode":"stdout"}`)
	_, err := r.cfg.DB.ExecContext(t.Context(), `INSERT INTO couchflow_jobs (id, record, mode) VALUES ('later', '{"version":99}', 'started')`)
	require.NoError(t, err)
	r.cfg.Folder = ""
	r.restart()
	r.api.Await(fine, "phase", "following")
	require.Contains(t, r.api.Await(files, "status", "error").Get("error.message").Str, "outputs[0].base_path: a job made through the API may use no files")
	require.Contains(t, r.api.Await("later", "status", "error").Get("error.message").Str, "upgrade couchflow")
	r.api.Call(409, "PUT /api/jobs/later", `{}`)
	require.ErrorContains(t, r.Check(t.Context()), "may use no files")
	r.api.OK("PUT /api/jobs/"+files, `{"outputs":[{"mode":"stdout"}]}`)
	r.api.Await(files, "phase", "following")
}

// Every later release must open these rows.
func TestStoredRecordsOfFormat1(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	_, err := r.cfg.DB.ExecContext(t.Context(), r.fill(`
		CREATE TABLE couchflow_records (kind TEXT NOT NULL, id TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (kind, id));
		INSERT INTO couchflow_records VALUES
		('inputs_changes', 'in', '{"version":1,"body":{"id":"in","url":"SOURCE"}}'),
		('outputs_stdout', 'out', '{"version":1,"body":{"id":"out"}}'),
		('job', 'j', '{"version":1,"body":{"type":"job","id":"j","name":"n","output_type":"stdout","inputs":[{"id":"in","url":"SOURCE"}],"outputs":[{"id":"out"}]}}'),
		('stopped', 'j', '{"version":1,"body":true}'),
		('offline', 'all', '{"version":1,"body":true}')`))
	require.NoError(t, err)
	r.run()
	require.Equal(t, "offline", r.api.OK("GET /_status").Get("status").Str)
	r.api.OK("POST /api/_online")
	r.api.OK("POST /api/jobs/j/refresh-input")
	r.api.OK("POST /api/jobs/j/refresh-output")
	require.Equal(t, `["n","stopped"]`, r.api.OK("GET /api/jobs/j").Get("[name,state.status]").Raw)
	r.api.OK("POST /api/jobs/j/start")
	r.api.Await("j", "phase", "following")
}

func TestDeleteCountsTheDeadLettersOfTheDrain(t *testing.T) {
	t.Parallel()
	r, hook := newRig(t).run(), newHook(t)
	r.db.Put("doc", `"n":1`)
	id := r.create("a", hook.output(`,"data_error_action":"dlq"`))
	hook.answers(func(*http.Request) int {
		testenv.Eventually(t, "it drains", func() bool { return r.api.Call(200, "GET /api/jobs/a/state", "").Get("phase").Str == "draining" })
		hook.always(http.StatusBadRequest)
		return http.StatusBadRequest
	})
	r.api.Call(200, "POST /api/jobs/a/start", "")
	testenv.Eventually(t, "it writes", func() bool { return len(hook.seen()) > 0 })
	r.api.Call(409, "DELETE /api/jobs/a", "")
	require.Equal(t, jobs.StateRunning, r.status(id))
	require.EqualValues(t, 1, r.api.Call(200, "GET /api/dlq", "").Get("total").Int())
}

func TestAnAutomaticRestartTakesARefreshedEntry(t *testing.T) {
	t.Parallel()
	r, old, moved := newRig(t).run(), newHook(t), newHook(t)
	r.db.Put("doc", `"n":1`)
	refreshed := make(chan struct{})
	old.answers(func(*http.Request) int { <-refreshed; return http.StatusServiceUnavailable })
	r.api.Call(200, "PUT /api/outputs_http/out", old.output())
	r.api.Call(201, "POST /api/jobs", r.fill(`{"name":"a","inputs":[{"url":"SOURCE"}],"output_id":"out","output_type":"http"}`))
	r.api.Call(200, "POST /api/jobs/a/start", "")
	r.api.Call(200, "PUT /api/outputs_http/out", moved.output())
	r.api.Call(200, "POST /api/jobs/a/refresh-output", "")
	close(refreshed)
	testenv.Eventually(t, "the new address has the document", func() bool { return len(moved.seen()) > 0 })
	require.Contains(t, r.api.Call(404, "POST /api/jobs/a/refresh-input", "").Get("error").Str, "inline")
}

func TestAReloadRestartsAJobThatHasFailed(t *testing.T) {
	t.Parallel()
	r, hook := newRig(t), newHook(t)
	r.db.Put("doc", `"n":1`)
	hook.always(http.StatusUnauthorized)
	text := `{` + gateway + `"output":` + hook.output() + `}`
	r.apply(text)
	r.run()
	testenv.Eventually(t, "it fails", func() bool { return r.status("http") == jobs.StateError })
	hook.always(http.StatusOK)
	r.apply(text)
	testenv.Eventually(t, "it delivers", func() bool { return r.api.Call(200, "GET /api/jobs/http/state", "").Get("counts.written").Int() == 1 })

	r.api.Call(200, "POST /api/jobs/http/stop", "")
	require.NoError(t, r.stop())
	require.ErrorContains(t, r.CatchUp(t.Context()), "has not caught up, since it was stopped")
}

func TestFailuresAreInTheWordsOfTheConfig(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	err := r.catchUp(`{` + gateway + `"output":{"mode":"sqlite","path":"a.db"},"mapping":{"tables":[{"name":"t","primary_key":"id","columns":{"id":"$._id"}}]}}`)
	require.ErrorContains(t, err, "set output.create_tables")
	require.Contains(t, r.logs.String(), "set output.create_tables")

	r.write("old.json", `{"seq":"12"}`)
	require.ErrorContains(t, r.catchUp(`{`+gateway+`"output":{"mode":"stdout"},"checkpoint":{"file":"old.json"}}`), "if the Python worker wrote that file")
	require.Contains(t, r.logs.String(), "if the Python worker wrote that file")
	require.ErrorContains(t, r.Check(t.Context()), "if the Python worker wrote that file")
}

type panickingOutput struct{ couchflow.SinkFunc }

func (panickingOutput) Close() error { panic("closed") }

func (*panickingOutput) Open(env driver.Env) (couchflow.Sink, error) {
	discard := couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil })
	if env.Trial {
		return discard, nil
	}
	return panickingOutput{discard}, nil
}

func TestAPanicInADriversCloseIsOnlyLogged(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.Driver{Name: "odd", Output: func() driver.Output { return &panickingOutput{} }})
	require.NoError(t, r.catchUp(`{`+gateway+`"output":{"mode":"odd"}}`))
	require.Contains(t, r.logs.String(), "panic in a driver: closed")
}
