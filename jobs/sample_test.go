package jobs_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestASampleCoversTheWholeInput(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	input := r.fill(`{"inputs":[{"url":"SOURCE"}]}`)
	assert.Equal(t, "[]", r.api.OK("POST /api/drafts/jobs/sample", input).Get("docs").Raw)

	r.db.Fill("a", 700)
	r.db.Put("z", `"type":"rare"`)
	sample := r.api.OK("POST /api/drafts/jobs/sample", input)
	assert.Equal(t, "z", sample.Get(`docs.#(type=="rare")._id`).Str)
	assert.Equal(t, `[500,701,701,false,"Read the whole database, and kept 500 of 701 documents."]`, sample.Get("[docs.#,read,total,only_start,summary]").Raw)
}

func TestAMappingIsInferredByTheChosenKindField(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	const body = `{"kind_field":%s,"docs":[{"_id":"a","type":"x","shop":"north"},{"_id":"b","type":"y","shop":"south"}]}`
	assert.Contains(t, r.api.OK("POST /api/mappings/infer", fmt.Sprintf(body, `"shop"`)).Get("text").Str, `"field": "shop", "value": "north"`)
	assert.Contains(t, r.api.Call(http.StatusBadRequest, "POST /api/mappings/infer", fmt.Sprintf(body, `"absent"`)).Get("error").Str, "absent")
}
