package jobs_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func TestKeysOfManyDatabasesAreCheckedAtTheirKey(t *testing.T) {
	t.Parallel()
	const (
		many   = `"gateway":{"url":"http://127.0.0.1:1","databases":"u-*"`
		stdout = `"output":{"mode":"stdout"}`
	)
	for name, tt := range map[string]struct{ config, wantErr, wantWarning string }{
		"a database beside databases": {config: many + `,"database":"a"},` + stdout, wantErr: `gateway.database: .*databases`},
		"a URL with a database":       {config: `"gateway":{"url":"http://127.0.0.1:1/a","databases":"u-*"},` + stdout, wantErr: `gateway.url: .*without a database`},
		"a proxy's path":              {config: `"gateway":{"url":"http://127.0.0.1:1/couch/","databases":["a","u-*"]},` + stdout},
		"collections of a database":   {config: `"gateway":{"url":"http://127.0.0.1:1/a","collections":"sales.*"},` + stdout},
		"a bad glob":                  {config: `"gateway":{"url":"http://127.0.0.1:1","databases":"u-["},` + stdout, wantErr: `gateway.databases: "u-\["`},
		"an origin":                   {config: many + `,"origin":"a"},` + stdout, wantErr: `gateway.origin: `},
		"a since":                     {config: many + `},"changes_feed":{"since":"now"},` + stdout, wantErr: `changes_feed.since: `},
		"a checkpoint in the source":  {config: many + `},"checkpoint":{"store":"source"},` + stdout, wantErr: `checkpoint.store: .*use state or file`},
		"parts with a file":           {config: many + `,"parts":2},"checkpoint":{"file":"c.json"},` + stdout, wantErr: `gateway.parts: .*in the state`},
		"too many parts":              {config: many + `,"parts":257},` + stdout, wantErr: `gateway.parts: .*at most 256`},
		"removal from a stream":       {config: many + `,"on_database_deleted":"remove"},` + stdout, wantErr: `gateway.on_database_deleted: .*cannot list`},
		"a feed type":                 {config: many + `},"changes_feed":{"feed_type":"continuous"},` + stdout, wantWarning: `changes_feed.feed_type`},
		"parts of one database":       {config: `"gateway":{"url":"SOURCE","parts":2},` + stdout, wantWarning: `gateway.parts`},
		"a table without the origin":  {config: many + `},"output":{"mode":"sqlite","path":"a.db"}`, wantErr: `output: .*output.key_by_origin`},
		"objects without the origin":  {config: many + `},"output":{"mode":"filesystem","base_path":"out"}`, wantErr: `output: .*output.key_template`},
		"a URL without the origin":    {config: many + `},"output":{"mode":"http","target_url":"http://127.0.0.1:1"}`, wantErr: `output: .*output.url_template`},
		"the layout couch2pg": {
			config:  many + `},"output":{"mode":"postgres","url":"postgres://127.0.0.1:1/a","layout":"couch2pg"}`,
			wantErr: `gateway.databases: the layout couch2pg`,
		},
		"files without the origin": {
			config: many + `},` + stdout + `,"attachments":{"enabled":true,` +
				`"destination":{"type":"filesystem","filesystem":{"base_path":"out"},"key_template":"{doc_id}/{attachment_name}"}}`,
			wantErr: `attachments: .*attachments.destination.key_template`,
		},
		"a purge through another address": {
			config: `"gateway":{"url":"http://127.0.0.1:1/a","collections":"sales.*"},` + stdout + `,"attachments":{"enabled":true,` +
				`"destination":{"type":"filesystem","filesystem":{"base_path":"out"}},"post_process":{"action":"purge","admin_url":"http://127.0.0.1:2"}}`,
		},
		"databases replace a default database": {
			config: `"gateway":{"url":"http://127.0.0.1:1","database":"a"},` + stdout + `,"pipelines":[{"gateway":{"databases":"u-*"}}]`,
		},
		"a database replaces default databases": {config: many + `,"parts":2},` + stdout + `,"pipelines":[{"gateway":{"database":"a"}}]`},
	} {
		t.Run(name, func(t *testing.T) {
			file, err := newRig(t).load("{" + tt.config + "}")
			if tt.wantErr != "" {
				require.Error(t, err)
				require.Regexp(t, `\A[^\n]*`+tt.wantErr+`[^\n]*\z`, err.Error())
				return
			}
			require.NoError(t, err)
			if tt.wantWarning == "" {
				require.Empty(t, file.Warnings)
			}
			require.Contains(t, strings.Join(file.Warnings, "\n"), tt.wantWarning)
		})
	}
}

// newUsersJob creates a job for databases named u-00 and up, each with the document "a". It returns the job's ID.
func newUsersJob(r *rig, count int, output, more string) (*couchtest.Server, string) {
	_, server := testenv.FakeCouchOf(r.t, couchtest.Config{})
	for i := range count {
		_, err := server.DB(fmt.Sprintf("u-%02d", i)).Put("a", map[string]int{"n": i})
		require.NoError(r.t, err)
	}
	input := fmt.Sprintf(`{"url":%q,"databases":"u-*","changes_feed":{"poll_interval_seconds":0.05}}`, server.URL())
	body := fmt.Sprintf(`{"name":"users","inputs":[%s],"outputs":[%s]%s}`, input, output, more)
	return server, r.api.Call(http.StatusCreated, "POST /api/jobs", body).Get("job_id").Str
}

// allOrigins reads every page of the list, and returns the origins' names.
func allOrigins(r *rig, query string) (names []string) {
	for after := ""; ; {
		page := r.api.OK("GET /api/jobs/users/origins?" + query + "&after=" + url.QueryEscape(after))
		for _, name := range page.Get("origins.#.origin").Array() {
			names = append(names, name.Str)
		}
		if page.Get("next").Type == gjson.Null {
			return names
		}
		after = page.Get("next").Str
	}
}

func TestOriginsAreListedFailingOnesFirst(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r := newRig(t)
		r.state = state
		server, id := newUsersJob(r.open().run(), 5, `{"mode":"stdout"}`, `,"system":{"checkpoint":{"client_id":"c","interval":0.01}}`)
		require.Empty(t, allOrigins(r, ""))
		server.DB("u-01").Forbid()
		server.DB("u-03").Forbid()
		r.api.OK("POST /api/jobs/users/start")
		r.api.Await(id, "origins.[failing,current]", "[2,3]")
		r.api.OK("POST /api/jobs/users/stop")

		r.restart()
		require.Equal(t, "[2,3]", r.api.OK("GET /api/jobs/users/state").Get("origins.[failing,current]").Raw)
		for _, limit := range []int{1, 2, 3, 5, 100} {
			require.Equal(t, []string{"u-01", "u-03", "u-00", "u-02", "u-04"}, allOrigins(r, fmt.Sprint("limit=", limit)))
		}
		require.Equal(t, []string{"u-00", "u-02", "u-04"}, allOrigins(r, "limit=2&state=current"))
		failing := r.api.OK("GET /api/jobs/users/origins?origin=u-03").Get("origins").Array()
		require.Len(t, failing, 1)
		require.NotEmpty(t, failing[0].Get("problem").Str)
		require.NotEmpty(t, failing[0].Get("problem_since").Str)
		require.NotEmpty(t, r.api.OK("GET /api/jobs/users/checkpoint?origin=u-00").Get("position").Str)

		saved := couchflow.OriginQuery{Job: id + "@c"}
		origins, err := checkpoint.NewSQL(r.cfg.DB).ListOrigins(t.Context(), saved)
		require.NoError(t, err)
		require.Len(t, origins, 5)
		r.api.OK("DELETE /api/jobs/users")
		origins, err = checkpoint.NewSQL(r.cfg.DB).ListOrigins(t.Context(), saved)
		require.NoError(t, err)
		require.Empty(t, origins)
	})
}

func TestMistakenOriginsAreRefused(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	newUsersJob(r, 1, `{"mode":"stdout"}`, "")
	r.create("one", `{"mode":"stdout"}`)
	for _, tt := range []struct {
		request, body string
		status        int
		want          string
	}{
		{"GET /api/jobs/one/origins", "", 409, "does not read many databases"},
		{"GET /api/jobs/users/origins?state=fine", "", 400, "state must be"},
		{"GET /api/jobs/users/origins?after=u-00", "", 400, "after must be"},
		{"GET /api/jobs/users/origins?limit=0", "", 400, "limit must be"},
		{"PUT /api/jobs/users/checkpoint", `{"position":"1"}`, 400, "a position of its own"},
		{"DELETE /api/jobs/users/checkpoint?origin=", "", 400, "cannot be empty"},
		{"DELETE /api/jobs/users/checkpoint?origin=u-99", "", 404, "has not seen"},
		{"POST /api/jobs/users/erase", `{"origin":"u-00"}`, 400, "doc_ids must be"},
		{"POST /api/jobs/users/erase", `{"all":true}`, 400, "origin must be"},
		{"POST /api/jobs/users/erase", `{"origin":"u-00","all":false}`, 400, "all must be true"},
		{"POST /api/jobs/users/backfill", `{"origin":""}`, 400, "origin must be"},
		{"POST /api/jobs/users/backfill", `{"origin":"other"}`, 400, "other"},
		{"POST /api/jobs/users/verify", `{"origin":""}`, 400, "origin must be"},
		{"POST /api/jobs/users/verify?origin=u-00", `{"repair":true}`, 400, "in the body"},
		{"POST /api/jobs/users/backfill?origin=u-00", "", 400, "in the body"},
		{"DELETE /api/jobs/users/checkpoint", `{"origin":"u-00"}`, 400, "takes only ?origin="},
		{"DELETE /api/jobs/users/checkpoint?database=u-00", "", 400, "takes only ?origin="},
		{"POST /api/dlq/replay?origin=u-00;u-01", "", 400, "cannot be read"},
		{"POST /api/dlq/replay?origin=", "", 400, "cannot be empty"},
		{"PUT /api/jobs/users", `{"outputs":[{"mode":"http","target_url":"http://127.0.0.1:1"}]}`, 400, "url_template"},
	} {
		reply := r.serve(t.Context(), tt.request, tt.body)
		require.Equal(t, tt.status, reply.Code, "%s %s: %s", tt.request, tt.body, reply.Body)
		require.Contains(t, reply.Body.String(), tt.want, tt.request)
	}
}

func TestDeadLettersOfOneOriginAreReplayed(t *testing.T) {
	t.Parallel()
	r, hook := newRig(t).run(), newHook(t)
	hook.always(http.StatusUnprocessableEntity)
	_, id := newUsersJob(r, 2, hook.output(`,"url_template":"{target_url}/{origin}/{doc_id}","halt_on_failure":false`), "")
	require.Equal(t, "[2,true]", r.api.OK("POST /api/drafts/jobs/sample", `{"id":"`+id+`"}`).Get("[docs.#,key_by_origin]").Raw)
	r.api.OK("POST /api/jobs/users/start")
	r.api.Await(id, "dead_letters", "2")
	require.Equal(t, `["u-01"]`, r.api.OK("GET /api/dlq?origin=u-01").Get("entries.#.origin").Raw)

	hook.always(http.StatusOK)
	require.EqualValues(t, 1, r.api.OK("POST /api/dlq/replay?origin=u-01").Get("resolved").Int())
	require.Equal(t, `["u-00"]`, r.api.OK("GET /api/dlq").Get("entries.#.origin").Raw)
}
