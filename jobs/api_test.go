package jobs_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/jobs"
)

func TestOpenAPIHasTheHandlersRoutes(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	require.NoError(t, r.api.Spec.Validate(t.Context()))
	documented, _ := r.api.Operations()
	require.ElementsMatch(t, documented, jobs.Routes(r.Handler(jobs.HandlerConfig{})))
	for _, route := range documented {
		if strings.Contains(route, "{job_id}") {
			require.Equal(t, "not_found", r.api.Call(404, strings.Replace(route, "{job_id}", "nobody", 1), `{"position":"1"}`).Get("status").Str)
		}
	}
}

func TestJobIsACopyUntilItIsRefreshed(t *testing.T) {
	t.Parallel()
	r, first, second := newRig(t).run(), newHook(t), newHook(t)
	r.db.Fill("a", 1)
	input := r.fill(`{"id":"in","url":"SOURCE","host":"127.0.0.1","src":"couchdb","source_type":"couchdb","threads":2}`)
	require.Equal(t, `["ignored, since they only tuned the Python worker: src[0].threads"]`, r.api.OK("POST /api/inputs_changes", `{"src":[`+input+`]}`).Get("warnings").Raw)
	r.api.Call(201, "POST /api/outputs_http", `{"id":"out","target_url":"`+first.URL+`"}`)
	r.api.Call(409, "POST /api/outputs_http", `{"id":"out","target_url":"`+first.URL+`"}`)
	for body, want := range map[string]string{
		`{"output_id":"out","output_type":"http"}`:                                                 "input_id is required",
		`{"input_id":"nope","output_id":"out","output_type":"http"}`:                               `inputs_changes has no entry with the id "nope"`,
		`{"input_id":"in","output_id":"out","output_type":"cloud"}`:                                "outputs_cloud has no entry",
		`{"input_id":"in","output_id":"out"}`:                                                      "output_type must be one of",
		`{"input_id":"in","output_id":"out","output_type":"http","system":{"retyr":{}},"namex":1}`: "namex: the key is unknown; the nearest is name",
		`[]`: "must be a JSON object", `{"password": hunter2}`: "lacks its double quotes", strings.Repeat("[", 200): "nested deeper",
	} {
		reply := r.api.Call(400, "POST /api/jobs", body)
		require.Contains(t, reply.Get("error").Str, want)
		require.NotContains(t, reply.Raw, "hunter2")
	}
	id := r.api.Call(201, "POST /api/jobs", `{"input_id":"in","output_id":"out","output_type":"http"}`).Get("job_id").Str
	job := r.api.OK("GET /api/jobs/" + id)
	require.Equal(t, "in-"+id[:8], job.Get("name").Str)
	require.Equal(t, r.api.OK("GET /api/inputs_changes").Get("src").Raw, job.Get("inputs").Raw)
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "counts.written", "1")

	r.api.OK("PUT /api/outputs_http/out", `{"target_url":"`+second.URL+`"}`)
	require.Equal(t, first.URL, r.api.OK("GET /api/jobs/"+id).Get("outputs.0.target_url").Str)
	require.JSONEq(t, `{"status":"ok","job_id":"`+id+`","input_id":"in"}`, r.api.OK("POST /api/jobs/"+id+"/refresh-input").Raw)
	require.False(t, r.api.OK("GET /api/jobs/"+id+"/state").Get("needs_restart").Bool())
	require.JSONEq(t, `{"status":"ok","job_id":"`+id+`","output_id":"out","output_type":"http"}`, r.api.OK("POST /api/jobs/"+id+"/refresh-output").Raw)
	require.True(t, r.api.OK("GET /api/jobs/"+id+"/state").Get("needs_restart").Bool())
	r.api.OK("POST /api/jobs/" + id + "/restart")
	r.db.Fill("b", 1)
	r.api.Await(id, "counts.written", "1")
	require.Equal(t, [][]string{{"PUT /a0"}, {"PUT /b0"}}, [][]string{first.seen(), second.seen()})

	r.api.OK("DELETE /api/outputs_http/out")
	r.api.Call(404, "DELETE /api/outputs_http/out")
	r.api.Call(404, "POST /api/jobs/"+id+"/refresh-output")
	require.Equal(t, jobs.StateRunning, r.status(id))
}

func TestListIsReplacedWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	ids := func() string { return r.api.OK("GET /api/outputs_stdout").Get("src.#.id").Raw }
	r.api.OK("POST /api/outputs_stdout", `{"src":[{"id":"a"},{"id":"b"}]}`)
	mistakes := r.api.Call(400, "POST /api/outputs_stdout", `{"src":[{"id":"c"},{"id":"c"},{"id":"d","mode":"http"},{}]}`).Get("mistakes.#.key").Raw
	require.Equal(t, `["src[1].id","src[2].mode","src[3].id"]`, mistakes)
	require.Equal(t, `["a","b"]`, ids())
	r.api.OK("POST /api/outputs_stdout", `{"src":[{"id":"b"},{"id":"c"}]}`)
	require.Equal(t, `["b","c"]`, ids())
	r.api.Call(400, "PUT /api/outputs_stdout/b", `{"id":"c"}`)
}

func TestDeadLetters(t *testing.T) {
	t.Parallel()
	r, h := newRig(t), newHook(t)
	r.db.Fill("doc", 4)
	r.db.Put("a/b \x00é", `"big":12345678901234567890123`)
	h.always(http.StatusUnprocessableEntity)
	r.apply(`{"name":"in/file","gateway":{"url":"SOURCE"},"output":` + h.output(`,"data_error_action":"dlq","dead_letter_path":"dead.jsonl"`) + `}`)
	r.run()
	id, other := r.create("job", h.output(`,"halt_on_failure":false`)), "in%2Ffile"
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "counts.dead_lettered", "5")
	r.api.Await(other, "counts.dead_lettered", "5")

	letters := map[string]string{}
	for after, pages := "", 0; pages == 0 || after != ""; pages++ {
		page := r.api.OK("GET /api/dlq?limit=3&after=" + after)
		require.EqualValues(t, 10, page.Get("total").Int())
		require.Less(t, pages, 4)
		for _, entry := range page.Get("entries").Array() {
			require.False(t, entry.Get("doc").Exists())
			letters[entry.Get("name").Str+" "+entry.Get("doc_id").Str] = entry.Get("id").Str
		}
		after = page.Get("next").Str
	}
	require.Len(t, letters, 10)
	require.Len(t, r.api.OK("GET /api/dlq?job_id="+other).Get("entries").Array(), 5)
	r.api.Call(400, "GET /api/dlq?after=nonsense")
	letter := r.api.OK("GET /api/dlq/" + letters["job a/b \x00é"])
	require.Equal(t, `[12345678901234567890123,"sink","rejected"]`, letter.Get("[doc.big,stage,class]").Raw)

	require.Equal(t, `[0,1]`, r.api.OK("POST /api/dlq/"+letters["job doc0"]+"/retry").Get("[resolved,failed]").Raw)
	h.always(http.StatusOK)
	require.Equal(t, `[1,0]`, r.api.OK("POST /api/dlq/"+letters["job doc0"]+"/retry").Get("[resolved,failed]").Raw)
	r.api.Call(404, "POST /api/dlq/"+letters["job doc0"]+"/retry")
	r.api.OK("DELETE /api/dlq/" + letters["job doc1"])
	r.api.Call(404, "DELETE /api/dlq/"+letters["job doc1"])

	r.api.OK("POST /api/jobs/" + id + "/stop")
	r.api.Call(409, "POST /api/dlq/replay?job_id="+id)
	require.Equal(t, `[5,["`+id+`"]]`, r.api.OK("POST /api/dlq/replay").Get("[resolved,not_running]").Raw)
	require.Equal(t, "has_dead_letters", r.api.Call(409, "DELETE /api/jobs/"+id).Get("status").Str)
	r.api.OK("DELETE /api/jobs/" + id + "?discard_dead_letters=true")
	var rows int
	require.NoError(t, r.cfg.DB.QueryRowContext(t.Context(), `SELECT (SELECT count(*) FROM couchflow_dead_letters) + (SELECT count(*) FROM couchflow_records WHERE id LIKE $1) + (SELECT count(*) FROM couchflow_jobs)`, "%"+id+"%").Scan(&rows))
	require.Zero(t, rows)
}

func TestDeadLettersLeaveByAgeOnlyIfAsked(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	r.db.Fill("doc", 1)
	h.always(http.StatusBadRequest)
	keeps, forgets := r.create("keeps", h.output(`,"halt_on_failure":false`)), r.create("forgets", h.output(`,"halt_on_failure":false,"dlq":{"retention_seconds":0.05}`))
	r.api.OK("POST /api/_online")
	r.api.Await(keeps, "counts.dead_lettered", "1")
	r.api.Await(forgets, "counts.dead_lettered", "1")
	r.api.Await(forgets, "dead_letters", "0")
	require.Equal(t, `["keeps"]`, r.api.OK("GET /api/dlq").Get("entries.#.name").Raw)
}

func TestCheckpointMovesOnlyWhileTheJobIsStopped(t *testing.T) {
	t.Parallel()
	for _, keys := range []string{`"store":"state"`, `"store":"source"`, `"file":"at.json","client_id":"blue"`} {
		r := newRig(t)
		r.db.Fill("old", 3)
		r.apply(`{"name":"j","gateway":{"url":"SOURCE"},"changes_feed":{"since":"NOW","live_only":true},"output":{"mode":"stdout"},"checkpoint":{"interval":0,` + keys + `}}`)
		r.run()
		const route = " /api/jobs/j/checkpoint"
		rerun := func(read int) {
			r.api.OK("POST /api/jobs/j/start")
			r.api.Await("j", "counts.written", fmt.Sprint(read))
			r.api.Await("j", "phase", "following")
			r.api.OK("POST /api/jobs/j/stop")
			require.EqualValues(t, read, r.api.OK("GET /api/jobs/j/state").Get("counts.read").Int(), keys)
		}
		r.api.Await("j", "phase", "following")
		r.api.Call(409, "DELETE"+route)
		r.api.OK("POST /api/jobs/j/stop")
		start := r.api.OK("GET" + route).Get("position").Str
		r.db.Fill("new", 2)
		rerun(2)
		r.api.Call(400, "PUT"+route, `{"position":""}`)
		r.api.OK("PUT"+route, fmt.Sprintf(`{"position":%q}`, start))
		rerun(2)
		require.True(t, r.api.OK("DELETE"+route).Get("from_beginning").Bool())
		rerun(5)
	}
}

func TestCheckNamesEachFailureAndWritesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	id := r.create("job", `{"mode":"postgres","host":"127.0.0.1","port":"1","database":"d","user":"u","password":"hunter2"}`)
	r.db.Must(http.MethodDelete, "", "")
	reply := r.api.OK("POST /api/jobs/" + id + "/test")
	require.Equal(t, `["failed",["source","sink"]]`, reply.Get("[status,failures.#.stage]").Raw)
	require.NotContains(t, reply.Raw, "hunter2")
	require.Equal(t, jobs.StateIdle, r.status(id))
}
