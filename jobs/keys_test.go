package jobs_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/internal/testutil/testauth"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/sink/stream"
	"github.com/couchflow/couchflow/source/couch"
)

const oneAttachment = `"_attachments":{"a.txt":{"data":"aGk="}}`

// newStalledStore returns the address of an HTTP store that never answers an upload.
func newStalledStore(t *testing.T) string {
	store := newHook(t)
	store.answers(func(req *http.Request) int {
		if req.Method == http.MethodPut {
			<-req.Context().Done()
		}
		return http.StatusNotFound
	})
	return store.URL
}

// awaitRetriedError waits until the job is retrying after an error with the given text.
func (r *rig) awaitRetriedError(id, text string) {
	r.t.Helper()
	testenv.Eventually(r.t, "the status and the log have "+text, func() bool {
		state := r.api.OK("GET /api/jobs/" + id + "/state")
		isRetrying := state.Get("phase").Str == "retrying"
		return isRetrying && strings.Contains(state.Get("last_error.message").Str, text) && strings.Contains(r.logs.String(), text)
	})
}

func TestRetriedErrorOfAConfigJobNamesKeys(t *testing.T) {
	r := newRig(t)
	r.db.Put("doc", oneAttachment)
	r.apply(fmt.Sprintf(`{"name":"job",`+gateway+`"output":{"mode":"stdout"},"attachments":{"enabled":true,"retry":{"max_retries":-1},
		"destination":{"type":"http","upload_timeout_seconds":0.1,"http":{"url_template":%q}}}}`, newStalledStore(t)))
	r.run()
	r.awaitRetriedError("job", "raise attachments.destination.upload_timeout_seconds or lower attachments.fetch.max_concurrent_downloads_global")
	require.NotContains(t, r.logs.String(), "UploadTimeout")
	r.api.OK("POST /api/jobs/job/kill")
}

func TestRetriedErrorOfAGoJobNamesFields(t *testing.T) {
	r := newRig(t)
	r.db.Put("doc", oneAttachment)
	source, err := couch.New(couch.Config{URL: r.db.URL})
	require.NoError(t, err)
	sink, err := stream.New(stream.Config{Writer: &r.stdout})
	require.NoError(t, err)
	store, err := httpblob.New(httpblob.Config{URL: newStalledStore(t)})
	require.NoError(t, err)
	files, err := attach.New(attach.Config{Source: source, Store: store, UploadTimeout: 100 * time.Millisecond, Spool: attach.Spool{Dir: t.TempDir()}})
	require.NoError(t, err)
	options := []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithAttachments(files)}
	require.NoError(t, r.Add(jobs.Job{ID: "job", Options: options}))
	r.run()
	r.awaitRetriedError("job", "raise UploadTimeout or lower Fetch.Overall")
	r.api.OK("POST /api/jobs/job/kill")
}

func TestDeadLetterNamesKeys(t *testing.T) {
	r := newRig(t)
	r.db.Put("doc", oneAttachment)
	r.apply(`{"name":"job",` + gateway + `"output":{"mode":"stdout"},"attachments":{"enabled":true,"halt_on_failure":false,
		"fetch":{"always_spool":true,"temp_dir":"spool","temp_dir_max_bytes":1,"stream_to_disk_threshold_bytes":1},
		"destination":{"type":"filesystem","filesystem":{"base_path":"files"}}}}`)
	r.run()
	r.api.Await("job", "counts.dead_lettered", "1")
	require.Contains(t, r.api.OK("GET /api/dlq").Raw, "more than attachments.fetch.temp_dir_max_bytes")
}

// hideRootPage returns an address for a database whose server does not say what it is.
func hideRootPage(t *testing.T, address string) string {
	return testenv.Proxy(t, address, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		if req.URL.Path != "/" {
			server.ServeHTTP(w, req)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusForbidden)
		_, _ = fmt.Fprint(w, `{"error":"forbidden","reason":"hidden"}`)
	})
}

func TestCheckNamesTheKeyOfTheBlockAtFault(t *testing.T) {
	db := testenv.FakeCouch(t)
	refusedLogin := fmt.Sprintf(`{"token_url":%q,"client_id":"a","client_secret":"wrong"}`, testauth.NewIssuer(t, nil).OAuthURL)
	placeholders := strings.NewReplacer(
		"ANONYMOUS", strings.Replace(db.URL, "admin:secret@", "", 1),
		"HIDDEN", hideRootPage(t, db.URL),
		"GATEWAY", testenv.FakeGateway(t).NewDatabase(t, "").URL,
		"EDGE", testenv.FakeEdge(t).URL,
		"HOOK", newHook(t).URL,
		"REFUSED_LOGIN", refusedLogin,
		"STDOUT", `"output":{"mode":"stdout"}`,
		"FOLDER", `"destination":{"type":"filesystem","filesystem":{"base_path":"files"}}`,
	)
	for _, tt := range []struct {
		name, config string
		want         []string
	}{
		{
			"options that CouchDB lacks",
			`{"gateway":{"url":"SOURCE","collection":"c"},"changes_feed":{"channels":["a"],"active_only":true,"revocations":true},STDOUT}`,
			[]string{
				"changes_feed.channels: CouchDB does not", "changes_feed.active_only: CouchDB does not",
				"changes_feed.revocations: CouchDB does not", "gateway.collection: CouchDB does not",
				"changes_feed.doc_ids", "changes_feed.selector", "changes_feed.filter", "changes_feed.include_design_docs",
				`changes_feed.style "all_docs"`, `auth.method "session"`,
			},
		},
		{
			"a source's filter beside the filter of attachments",
			`{"gateway":{"url":"GATEWAY"},"changes_feed":{"filter":"a/b"},STDOUT,"attachments":{"enabled":true,"filter":{"max_size_bytes":1},FOLDER}}`,
			[]string{"changes_feed.filter: Sync Gateway does not"},
		},
		{
			"a job in a list",
			`{"pipelines":[{"gateway":{"url":"HIDDEN"},STDOUT}]}`,
			[]string{"set pipelines[0].gateway.src"},
		},
		{
			"a source's login beside that of an output",
			`{"gateway":{"url":"ANONYMOUS"},"auth":REFUSED_LOGIN,"output":{"mode":"http","target_url":"HOOK","target_auth":REFUSED_LOGIN}}`,
			[]string{"set auth.client_id to"},
		},
		{
			"the login of a destination",
			`{"gateway":{"url":"SOURCE"},STDOUT,"attachments":{"enabled":true,"destination":{"type":"http","http":{"url_template":"HOOK","auth":REFUSED_LOGIN}}}}`,
			[]string{"set attachments.destination.http.auth.client_id to"},
		},
		{
			"an upstream server",
			`{"gateway":{"url":"EDGE"},STDOUT,"attachments":{"enabled":true,"edge_server_upstream":{"url":"HIDDEN"},FOLDER}}`,
			[]string{"attach: attachments.edge_server_upstream: ", "set attachments.edge_server_upstream.src"},
		},
		{
			"the login for purging",
			`{"gateway":{"url":"SOURCE"},STDOUT,"attachments":{"enabled":true,FOLDER,
				"post_process":{"action":"purge","admin_url":"HOOK","admin_auth":REFUSED_LOGIN}}}`,
			[]string{"attach: attachments.post_process.admin_url: ", "set attachments.post_process.admin_auth.client_id to"},
		},
	} {
		t.Run(tt.name, func(t *testing.T) {
			r := newRig(t)
			r.apply(placeholders.Replace(tt.config))
			err := r.Check(t.Context())
			for _, want := range tt.want {
				require.ErrorContains(t, err, want)
			}
		})
	}
}

func TestChangedDatabaseNamesStartOver(t *testing.T) {
	r := newRig(t)
	r.db.Put("a", `"n":1`)
	const job = `{` + gateway + `"output":{"mode":"stdout"}`
	require.NoError(t, r.catchUp(job+`}`))
	const remedy = "let the job start over with checkpoint.start_over"
	r.db = testenv.FakeCouch(t)
	require.ErrorContains(t, r.catchUp(job+`}`), remedy)
	require.ErrorContains(t, r.Check(t.Context()), remedy)
	require.Equal(t, 1, strings.Count(r.logs.String(), "level=ERROR"), "the failure is logged once")
}

func TestSecondOriginNamesTheKeyTemplateOfTheDestination(t *testing.T) {
	r := newRig(t)
	r.db.Put("doc", oneAttachment)
	const job = `{"name":%q,"gateway":{"url":"SOURCE","origin":%[1]q},"output":{"mode":"filesystem","base_path":"files"},"attachments":{"enabled":true}}`
	require.NoError(t, r.catchUp(fmt.Sprintf(job, "first")))
	err := r.catchUp(fmt.Sprintf(job, "second"))
	require.ErrorContains(t, err, "put {origin} in the attachments.destination.key_template")
	require.ErrorContains(t, err, "its old gateway.origin")
}

func TestRoutesThatCallASourceNameKeys(t *testing.T) {
	r := newRig(t)
	hidden := hideRootPage(t, r.db.URL)
	r.apply(fmt.Sprintf(`{"name":"job","enabled":false,"gateway":{"url":%q},"output":{"mode":"stdout"}}`, hidden))
	r.run()
	input := fmt.Sprintf(`{"url":%q}`, hidden)
	draft := `{"name":"draft","inputs":[` + input + `],"outputs":[{"mode":"stdout"}]}`

	require.Contains(t, r.api.OK("POST /api/jobs/job/test").Raw, "set gateway.src")
	require.Contains(t, r.api.OK("POST /api/drafts/jobs/test", draft).Raw, "set inputs[0].src")
	require.Contains(t, r.api.Call(http.StatusBadGateway, "POST /api/drafts/jobs/sample", draft).Raw, "set inputs[0].src")
	require.Contains(t, r.api.OK("POST /api/drafts/inputs_changes/test", input).Raw, "set src")
}
