package dashboard_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestMappingEditorKeepsOverflowAndMatchAndSaysWhatItSampled(t *testing.T) {
	const mapping = `{"tables":[
		{"name":"records","primary_key":"id","columns":{"id":"$._id","extra":{"path":"$","overflow":true,"except":["$.password"]}}},
		{"name":"births","parent":"records","match":{"field":"form","value":"birth"},"foreign_key":{"column":"id"},"columns":{"place":"$.fields.place"}}]}`
	source, s := testenv.FakeCouch(t), newSite(t)
	source.Put("a", `"form":"birth","ward":"north","password":"hidden","fields":{"place":"home"}`)
	source.Put("b", `"form":"visit","ward":"south"`)
	job := fmt.Sprintf(`{"name":"health","inputs":[{"url":%q}],"outputs":[{"mode":"postgres","url":%q}],"mapping":%s}`, source.URL, testsql.Postgres(t), mapping)
	id := s.Call(http.StatusCreated, "POST /api/jobs", job).Get("job_id").Str

	b := s.signIn(t)
	b.Click("health")
	b.Click("Edit")
	b.Click("Fetch a sample")
	b.See("Read the whole database, and kept 2 of 2 documents.")
	b.See(`records 1 row id extra a {"form":"birth","ward":"north"} births 1 row`)
	b.Click("Fetch a sample")
	b.See(`b {"form":"visit","ward":"south"}`)
	b.Fill("name", "renamed")
	b.Click("Save")
	b.See("Saved.")
	saved := s.OK("GET /api/jobs/" + id)
	assert.Equal(t, "renamed", saved.Get("name").Str)
	assert.JSONEq(t, mapping, saved.Get("mapping").Raw)

	b.Click("Edit")
	b.Fill("kind_field", "ward")
	b.Click("Infer a mapping")
	b.Click("Replace")
	b.See("north 1 row")

	b.Fill("mapping", `{"tables":[{"name":"t","primary_key":"id","columns":{"id":"$._id","n":{"path":"$.ward","transform":"parseInt()"}}}]}`)
	b.See("This document would fail")
}
