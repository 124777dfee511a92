package jobs_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestDraftsAreCheckedAndNotSaved(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	assert.Equal(t, "ok", r.api.OK("POST /api/drafts/inputs_changes/test", r.fill(`{"url":"SOURCE"}`)).Get("status").Str)
	assert.Equal(t, `["source"]`, r.api.OK("POST /api/drafts/inputs_changes/test", r.fill(`{"url":"SOURCE_gone"}`)).Get("failures.#.stage").Raw)
	assert.Equal(t, "colour", r.api.Call(http.StatusBadRequest, "POST /api/drafts/outputs_http/test", h.output(`,"colour":1`)).Get("mistakes.0.key").Str)
	job := fmt.Sprintf(`{"inputs":[{"url":"SOURCE"}],"outputs":[%s]}`, h.output())
	assert.Equal(t, "ok", r.api.OK("POST /api/drafts/jobs/test", r.fill(job)).Get("status").Str)
	r.api.Call(http.StatusNotFound, "POST /api/drafts/jobs/test", `{"id":"none"}`)
	h.Close()
	assert.Equal(t, `["sink"]`, r.api.OK("POST /api/drafts/jobs/test", r.fill(job)).Get("failures.#.stage").Raw)
	assert.Equal(t, `[][]`, r.api.OK("GET /api/jobs").Get("jobs").Raw+r.api.OK("GET /api/inputs_changes").Get("src").Raw)
}

func TestADraftTakesNoStoredSecretToAnotherAddress(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	const input = `{"id":"in","url":%q,"auth":{"username":"u","password":%q}}`
	r.api.OK("PUT /api/inputs_changes/in", fmt.Sprintf(input, "http://127.0.0.1:1/db", "secret"))
	id := r.api.Call(http.StatusCreated, "POST /api/jobs", `{"input_id":"in","outputs":[{"mode":"stdout"}]}`).Get("job_id").Str
	moved := fmt.Sprintf(input, h.URL+"/db", "********")
	for route, body := range map[string]string{"inputs_changes/test": moved, "jobs/test": `{"id":"` + id + `","inputs":[` + moved + `]}`, "jobs/sample": `{"id":"` + id + `","inputs":[` + moved + `]}`} {
		assert.Contains(t, r.api.Call(http.StatusBadRequest, "POST /api/drafts/"+route, body).Raw, "give this secret again", route)
	}
	assert.Empty(t, h.seen())
}

func TestAMappingIsInferredFromSamplesAndPreviewed(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.db.Put("huge", `"text":"`+strings.Repeat("x", 600_000)+`"`)
	r.db.Put("a", `"type":"order","total":12345678901234567890.5,"items":["x","y"]`)
	r.db.Put("b", `"type":"order"`)
	r.db.Delete("b")
	r.api.Call(http.StatusBadGateway, "POST /api/drafts/jobs/sample", r.fill(`{"inputs":[{"url":"SOURCE_gone"}]}`))
	sample := r.api.OK("POST /api/drafts/jobs/sample", r.fill(`{"inputs":[{"url":"SOURCE","changes_feed":{"since":"now"}}]}`))
	assert.Equal(t, `["a"]`, sample.Get("docs.#._id").Raw)

	text := r.api.OK("POST /api/mappings/infer", sample.Raw).Get("text").Raw
	preview := r.api.OK("POST /api/mappings/preview", `{"text":`+text+`,"doc":`+sample.Get("docs.0").Raw+`}`)
	assert.Equal(t, "12345678901234567890.5", preview.Get("tables.0.rows.0.2").Raw)
	assert.Equal(t, `[["a",0,"x",null],["a",1,"y",null]]`, preview.Get("tables.1.rows").Raw)

	history := r.api.OK("POST /api/mappings/preview", `{"text":"{\"tables\":[{\"name\":\"log\",\"history\":true}]}","doc":{"_id":"a","_rev":"1-a"}}`)
	assert.True(t, history.Get("mapping.tables.0.history").Bool())
	assert.Equal(t, `[["a","1-a","upsert"]]`, history.Get("tables.0.rows").Raw)

	const reshape = `{"text":"// A comment.\n{\"output_format\":\"json\",\"mapping\":{\"n\":{\"path\":\"$.n\",\"transform\":\"%s\"}}}","doc":{"_id":"a","n":%q}}`
	assert.Equal(t, `{"n":7}`, r.api.OK("POST /api/mappings/preview", fmt.Sprintf(reshape, "parseInt()", "7")).Get("doc").Raw)
	assert.Contains(t, r.api.OK("POST /api/mappings/preview", fmt.Sprintf(reshape, "parseInt()", "x")).Get("rejected").Str, "field n")
	wide := fmt.Sprintf(`{"text":%q,"doc":{"_id":"a","note":%q,"items":[%s0]}}`,
		`{"tables":[{"name":"items","source_array":"$.items","columns":{"id":"$._id","note":"$._root.note"}}]}`,
		strings.Repeat("x", 100_000), strings.Repeat("0,", 100_000))
	tooLarge := r.api.OK("POST /api/mappings/preview", wide)
	assert.Contains(t, tooLarge.Get("rejected").Str, "the limit of 64 MiB")
	assert.Equal(t, "[]", tooLarge.Get("tables").Raw)
	assert.Contains(t, r.api.Call(http.StatusBadRequest, "POST /api/mappings/preview", fmt.Sprintf(reshape, "nope()", "7")).Get("error").Str, "line:2")
}

func TestHistoryAndStagesFollowAJob(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	h.answers(func(r *http.Request) int {
		return map[bool]int{false: http.StatusOK, true: http.StatusUnprocessableEntity}[strings.Contains(r.URL.Path, "bad")]
	})
	r.db.Fill("bad", 230)
	r.db.Put("good", `"n":1`)
	id := r.create("job", h.output(`,"data_error_action":"dlq"`))
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await(id, "counts.dead_lettered", "230")
	state := r.api.Await(id, "counts.written", "1")
	assert.Equal(t, `{"calls":231,"errors":230}`, state.Get("stages.sink.{calls,errors}").Raw)
	assert.False(t, state.Get("stages.attachments").Exists())

	var at string
	testenv.Eventually(t, "a sample has the writes", func() bool {
		sample := r.api.OK("GET /api/history").Get("jobs." + id + ".#(written>0)")
		at = sample.Get("at").Raw
		return sample.Get("sink_ms").Float() > 0
	})
	assert.False(t, r.api.OK("GET /api/history?after="+at).Get("jobs."+id+".#(written>0)").Exists())

	all := r.api.OK("GET /api/dlq?limit=1000").Get("entries").Array()
	last := all[len(all)-1].Get("doc_id").Str
	assert.Contains(t, r.api.OK("GET /api/dlq?limit=20&search="+strings.ToUpper(last)).Get("entries.#.doc_id").Raw, `"`+last+`"`, "it is beyond the first page")
	assert.Len(t, r.api.OK("GET /api/dlq?limit=7&search=422&stage=sink").Get("entries").Array(), 7)
	assert.Empty(t, r.api.OK("GET /api/dlq?stage=source").Get("entries").Array())
}
