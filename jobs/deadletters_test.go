package jobs_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// rigWithDeadLetters runs the job "job", whose webhook has rejected the documents doc0 to doc3.
func rigWithDeadLetters(t *testing.T) (*rig, *hook) {
	r, h := newRig(t), newHook(t)
	r.db.Fill("doc", 4)
	h.answers(func(*http.Request) int { return http.StatusUnprocessableEntity })
	r.run()
	id := r.create("job", h.output(`,"data_error_action":"dlq"`))
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "dead_letters", "4")
	return r, h
}

func TestDeadLettersAreChosenByCauseAndDocument(t *testing.T) {
	t.Parallel()
	r, h := rigWithDeadLetters(t)
	count := func(query string) int64 { return r.api.OK("GET /api/dlq?" + query).Get("entries.#").Int() }
	assert.EqualValues(t, 4, count("cause=unPROCESSABLE"))
	assert.Zero(t, count("cause=no+such+cause"))
	assert.EqualValues(t, 2, count("doc_id=doc1&doc_id=doc2&doc_id=doc"))

	ids := r.api.OK("GET /api/dlq?doc_id=doc1&doc_id=doc2").Get("entries.#.id").Raw
	h.always(http.StatusOK)
	for _, body := range []string{`{"ids":[]}`, `{"ids":null}`, `{"ids":["doc1"]}`} {
		r.api.Call(400, "POST /api/dlq/replay", body)
	}
	assert.Equal(t, `[2,0]`, r.api.OK("POST /api/dlq/replay", `{"ids":`+ids+`}`).Get("[resolved,failed]").Raw)
	assert.EqualValues(t, 2, count("doc_id=doc0&doc_id=doc3"))
}

func TestDiscardKeepsDeadLettersThatFailedAgain(t *testing.T) {
	t.Parallel()
	r, _ := rigWithDeadLetters(t)
	listed := r.api.OK("GET /api/dlq?doc_id=doc0&doc_id=doc1&doc_id=doc2").Get("entries")
	r.api.OK("POST /api/dlq/" + listed.Get(`#(doc_id=="doc0").id`).Str + "/retry")
	r.api.OK("DELETE /api/dlq/" + listed.Get(`#(doc_id=="doc1").id`).Str)

	body := `{"entries":` + listed.Get("#.{id,failed_at}").Raw + `}`
	for _, mistake := range []string{`{}`, `{"entries":[]}`, strings.ReplaceAll(body, "failed_at", "at")} {
		r.api.Call(400, "POST /api/dlq/discard", mistake)
	}
	require.Equal(t, `[1,1]`, r.api.OK("POST /api/dlq/discard", body).Get("[discarded,kept]").Raw)
	assert.ElementsMatch(t, []any{"doc0", "doc3"}, r.api.OK("GET /api/dlq").Get("entries.#.doc_id").Value())
}
