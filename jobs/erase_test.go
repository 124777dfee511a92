package jobs_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestEraseTakesOutRowsFilesAndDeadLetters(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"running", "stopped"} {
		t.Run(state, func(t *testing.T) {
			r := newRig(t)
			r.db.Put("jane", `"name":"Jane Doe","_attachments":{"photo":{"data":"aGk="}}`)
			r.db.Put("john", `"name":"John Roe","_attachments":{"photo":{"data":"aGk="}}`)
			r.apply(`{"name":"job",` + gateway + `"output":{"mode":"sqlite","database":"out.db","on_delete":"soft"},
				"attachments":{"enabled":true,"destination":{"type":"filesystem","filesystem":{"base_path":"files"}}}}`)
			r.run()
			r.api.Await("job", "counts.written", "2")
			r.db.Delete("jane")
			r.api.Await("job", "counts.written", "3")
			if state == "stopped" {
				r.api.OK("POST /api/jobs/job/stop")
			}

			reply := r.api.OK("POST /api/jobs/job/erase", `{"doc_ids":["jane","nobody"]}`)
			require.Equal(t, "[1,1,0,[]]", reply.Get("[rows,files,dead_letters,still_in_source]").Raw)
			var stored strings.Builder
			require.NoError(t, filepath.WalkDir(r.dir, func(path string, entry os.DirEntry, err error) error {
				if err == nil && !entry.IsDir() {
					content, _ := os.ReadFile(path)
					stored.WriteString(strings.TrimPrefix(path, r.dir) + string(content))
				}
				return err
			}))
			require.True(t, strings.Contains(stored.String(), "John Roe"))
			require.False(t, strings.Contains(stored.String(), "Jane Doe") || strings.Contains(stored.String(), "jane/"))

			require.Equal(t, `["john"]`, r.api.OK("POST /api/jobs/job/erase", `{"doc_ids":["john"]}`).Get("still_in_source").Raw)
		})
	}
}

func TestEraseRefusesABadRequest(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	r.create("job", h.output())
	for body, want := range map[string]string{
		`{}`:                                 "doc_ids must be a list",
		`{"doc_ids":[]}`:                     "doc_ids must be a list",
		`{"ids":["a"]}`:                      `"ids" is unknown`,
		`{"doc_ids":["a",7]}`:                "doc_ids[1] must be text",
		`{"doc_ids":["a"],"origin":"other"}`: `has the origin "other"`,
		`{"doc_ids":[` + strings.Repeat(`"a",`, 1000) + `"a"]}`: "1 to 1000",
	} {
		require.Contains(t, r.api.Call(http.StatusBadRequest, "POST /api/jobs/job/erase", body).Get("error").Str, want)
	}
	r.api.Call(http.StatusNotFound, "POST /api/jobs/other/erase", `{"doc_ids":["a"]}`)
	require.Empty(t, h.seen())
}

func TestEraseThroughAnotherReplica(t *testing.T) {
	t.Parallel()
	state, h := testsql.Postgres(t), newHook(t)
	owner := newReplica(t, state)
	id := owner.create("job", h.output(`,"data_error_action":"dlq"`))
	owner.api.OK("POST /api/jobs/" + id + "/start")
	h.always(http.StatusUnprocessableEntity)
	owner.db.Put("jane", `"name":"Jane Doe"`)
	owner.api.Await(id, "dead_letters", "1")
	h.always(http.StatusOK)

	other := newReplica(t, state, owner)
	reply := other.api.OK("POST /api/jobs/"+id+"/erase", `{"doc_ids":["jane"]}`)
	require.EqualValues(t, 1, reply.Get("dead_letters").Int())
	require.NotEmpty(t, reply.Get("unreachable").Array())
	other.api.Await(id, "dead_letters", "0")
}

func TestOnUnmatchedChoosesWhoGetsRemovals(t *testing.T) {
	t.Parallel()
	for processing, want := range map[string]int{`{}`: 1, `{"on_unmatched":"keep"}`: 2, `{"ignore_remove":true}`: 2} {
		r := newRig(t)
		file := `{` + gateway + `"changes_feed":{"selector":{"open":true}},"processing":` + processing + `,
			"output":{"mode":"filesystem","base_path":"out"}}`
		r.db.Put("a", `"open":true`)
		r.db.Put("b", `"open":true`)
		require.NoError(t, r.catchUp(file))
		r.db.Put("b", `"open":false`)
		require.NoError(t, r.catchUp(file))
		objects, err := filepath.Glob(filepath.Join(r.dir, "out/couchdb-changes/?.json"))
		require.NoError(t, err)
		require.Len(t, objects, want, processing)
	}
}

func TestErasedDeadLetterIsGoneFromTheStateFile(t *testing.T) {
	t.Parallel()
	r, h := newRig(t).run(), newHook(t)
	id := r.create("job", h.output(`,"data_error_action":"dlq"`))
	h.always(http.StatusUnprocessableEntity)
	r.db.Put("jane", `"name":"Jane Doe"`)
	r.api.OK("POST /api/jobs/" + id + "/start")
	r.api.Await(id, "dead_letters", "1")
	stateHasTheName := func() bool {
		file, _ := os.ReadFile(r.state)
		wal, _ := os.ReadFile(r.state + "-wal")
		return strings.Contains(string(file)+string(wal), "Jane Doe")
	}
	require.True(t, stateHasTheName())

	h.always(http.StatusOK)
	r.api.OK("POST /api/jobs/"+id+"/erase", `{"doc_ids":["jane"]}`)
	require.False(t, stateHasTheName())
}
