package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testapi"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
)

// threeJobs is a source with three jobs: to PostgreSQL, to S3, and to a webhook with the
// attachments in S3.
type threeJobs struct {
	t        *testing.T
	api      *testapi.Client
	source   *testenv.Couch
	postgres string
	bucket   *minio.Bucket
	hook     *httptest.Server
	isBroken atomic.Bool
	received sync.Map // the webhook's documents by id
	// The ids of the jobs.
	tables, lake, webhook string
}

func newThreeJobs(t *testing.T) *threeJobs {
	s := &threeJobs{t: t, source: testenv.RealCouch(t), postgres: testsql.Postgres(t), bucket: minio.NewBucket(t)}
	s.hook = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		isAuthorized := r.Header.Get("Authorization") == "Bearer hunter2" || r.Method == http.MethodHead
		switch {
		case s.isBroken.Load() || !isAuthorized:
			w.WriteHeader(http.StatusUnprocessableEntity)
		case r.Method == http.MethodPut:
			s.received.Store(r.URL.Path[1:], string(body))
		case r.Method == http.MethodDelete:
			s.received.Delete(r.URL.Path[1:])
		}
	}))
	t.Cleanup(s.hook.Close)
	return s
}

func (s *threeJobs) createJobs() {
	source, _ := url.Parse(s.source.URL)
	password, _ := source.User.Password()
	c := s.bucket.Config
	s3 := fmt.Sprintf(`"bucket":%q,"endpoint_url":%q,"access_key_id":%q,"secret_access_key":%q`, c.Bucket, c.Endpoint, c.AccessKeyID, c.SecretAccessKey)
	for list, entry := range map[string]string{
		"inputs_changes": fmt.Sprintf(`"src":"couchdb","url":"http://%s","database":%q,"auth":{"username":%q,"password":%q}`, source.Host, s.source.Name, source.User.Username(), password),
		"outputs_rdbms":  fmt.Sprintf(`"mode":"postgres","engine":"postgres","url":%q`, s.postgres),
		"outputs_cloud":  `"mode":"s3","key_prefix":"docs",` + s3,
		"outputs_http":   fmt.Sprintf(`"target_url":%q,"target_auth":{"bearer_token":"hunter2"},"halt_on_failure":false,"retry":{"backoff":0.01},"dlq":{"replay_at_start":false}`, s.hook.URL),
		"outputs_stdout": `"mode":"stdout"`,
	} {
		s.api.OK("POST /api/"+list, `{"src":[{"id":"main",`+entry+`}]}`)
		s.api.OK("PUT /api/"+list+"/spare", `{`+entry+`}`)
		require.Equal(s.t, "[]", s.api.OK("POST /api/drafts/"+list+"/test", s.api.OK("GET /api/"+list).Get("src.0").Raw).Get("failures").Raw)
		s.api.OK("DELETE /api/" + list + "/spare")
		require.Equal(s.t, `["main"]`, s.api.OK("GET /api/"+list).Get("src.#.id").Raw)
	}
	create := func(name, outputType, system string) string {
		id := s.api.Call(201, "POST /api/jobs", fmt.Sprintf(`{"name":%q,"input_id":"main","output_id":"main","output_type":%q,"system":{%s}}`, name, outputType, system)).Get("job_id").Str
		require.Equal(s.t, `["ok",[]]`, s.api.OK("POST /api/jobs/"+id+"/test").Get("[status,failures]").Raw)
		s.api.OK("POST /api/jobs/" + id + "/start")
		return id
	}
	s.tables, s.lake = create("tables", "rdbms", ""), create("lake", "cloud", "")
	s.webhook = create("webhook", "http", `"attachments":{"enabled":true,"destination":{"type":"s3","s3":{`+s3+`}}}`)
	s.api.OK("DELETE /api/jobs/" + create("scratch", "stdout", ""))
}

func (s *threeJobs) write(prefix string, n int) {
	for i := range n {
		s.source.Put(fmt.Sprint(prefix, i), fmt.Sprintf(`"n":%d,"_attachments":{"a.txt":{"content_type":"text/plain","data":"aGk="}}`, i))
	}
}

// converge waits until the jobs have done all that the source has, and compares their copies with it.
func (s *threeJobs) converge(ids ...string) {
	want, rows := s.source.Docs(), testsql.OpenPostgres(s.t, s.postgres)
	revOf := func(job, id string) string {
		var doc []byte
		switch job {
		case s.tables:
			_ = rows.QueryRowContext(s.t.Context(), "SELECT doc FROM documents WHERE id = $1", id).Scan(&doc)
		case s.lake:
			doc, _ = s.bucket.Read(s.t.Context(), "docs/"+id+".json")
		default:
			body, _ := s.received.Load(id)
			doc = fmt.Append(nil, body)
			if file, _ := s.bucket.Read(s.t.Context(), gjson.GetBytes(doc, `attachments_external.a\.txt.key`).Str); string(file) != "hi" {
				return ""
			}
		}
		return gjson.GetBytes(doc, "_rev").Str
	}
	for _, job := range ids {
		for id, doc := range want {
			testenv.Eventually(s.t, id+" has arrived", func() bool { return revOf(job, id) == doc.Rev })
		}
	}
	testenv.RequireSame(s.t, want, testenv.Rows(s.t, rows))
}

func TestEndToEnd(t *testing.T) {
	t.Parallel()
	s, dir := newThreeJobs(t), t.TempDir()
	testworker.WriteConfig(t, dir, `{"metrics":{"enabled":true,"port":0}}`)
	args := []string{"--listen", "127.0.0.1:0"}
	p := startRun(t, dir, args...)
	s.api = p.API()
	api := s.api
	s.write("first", 20)
	s.createJobs()
	s.converge(s.tables, s.lake, s.webhook)

	s.isBroken.Store(true)
	s.write("second", 10)
	s.converge(s.tables, s.lake)
	api.Await(s.webhook, "dead_letters", "10")
	awaitOperation(t, api, "/api/jobs/"+s.tables+"/verify", "")
	requireMonitoredMetrics(t, p.Address("metrics"))

	state, err := os.Stat(filepath.Join(dir, "couchflow.db"))
	require.NoError(t, err)
	require.EqualValues(t, 0o600, state.Mode().Perm(), "it holds secrets")

	// A new process has all that the killed one had.
	before := api.OK("GET /api/jobs").Get("jobs.#.[id,name,inputs,outputs,system]").Raw
	for _, id := range []string{s.tables, s.lake, s.webhook} {
		api.Await(id, "checkpoint_age_seconds", "0")
	}
	p.Signal(syscall.SIGKILL)
	p.Wait()
	s.isBroken.Store(false)
	s.write("third", 5)
	p = startRun(t, dir, args...)
	api.Base = p.Address("the API")
	api.AwaitReady()
	require.Equal(t, before, api.OK("GET /api/jobs").Get("jobs.#.[id,name,inputs,outputs,system]").Raw)
	for _, id := range []string{s.tables, s.lake, s.webhook} {
		require.EqualValues(t, 5, api.Await(id, "counts.written", "5").Get("counts.read").Int())
	}

	deadLetters := api.OK("GET /api/dlq?job_id=" + s.webhook).Get("entries").Array()
	require.Len(t, deadLetters, 10)
	require.Contains(t, api.OK("GET /api/dlq/"+deadLetters[0].Get("id").Str).Get("cause").Str, "422")
	require.EqualValues(t, 1, api.OK("POST /api/dlq/"+deadLetters[0].Get("id").Str+"/retry").Get("resolved").Int())
	api.OK("DELETE /api/dlq/" + deadLetters[1].Get("id").Str)
	api.OK("POST /api/dlq/discard", `{"entries":[`+deadLetters[1].Get("{id,failed_at}").Raw+`]}`)
	require.Equal(t, `[8,0]`, api.OK("POST /api/dlq/replay").Get("[resolved,failed]").Raw)
	s.source.Delete(deadLetters[1].Get("doc_id").Str)
	api.Await(s.tables, "counts.written", "6")
	s.converge(s.tables, s.lake, s.webhook)

	tables := "/api/jobs/" + s.tables
	for _, route := range []string{"/api/_offline", "/api/_online", "/api/_restart", tables + "/refresh-input", tables + "/refresh-output", tables + "/restart", tables + "/kill", tables + "/stop"} {
		api.OK("POST " + route)
	}
	api.OK("PUT "+tables, api.OK("GET "+tables).Raw)
	api.OK("PUT "+tables+"/checkpoint", api.OK("GET "+tables+"/checkpoint").Raw)
	api.OK("DELETE " + tables + "/checkpoint")
	api.OK("POST " + tables + "/start")
	api.Await(s.tables, "counts.written", "35")
	s.write("first", 3)
	s.converge(s.tables, s.lake, s.webhook)

	api.OK("POST /api/drafts/jobs/test", api.OK("GET "+tables).Raw)
	sample := api.OK("POST /api/drafts/jobs/sample", `{"id":"`+s.tables+`"}`)
	api.OK("POST /api/mappings/preview", api.OK("POST /api/mappings/infer", sample.Raw).Raw)
	for _, route := range []string{"/", "/_status", "/_metrics", "/api/history", "/api/schema", "/api/openapi.yaml"} {
		api.OK("GET " + route)
	}
	require.EqualValues(t, 1, api.OK("POST "+tables+"/erase", `{"doc_ids":["third0"]}`).Get("rows").Int())
	operation := "/api/operations/" + api.OK("GET /api/operations?job_id="+s.tables).Get("operations.0.operation_id").Str
	require.Equal(t, `["erase","succeeded"]`, api.OK("GET "+operation).Get("[kind,state]").Raw)
	require.Equal(t, "succeeded", api.OK("DELETE "+operation).Get("state").Str, "an operation that has ended cannot be canceled")
	verification := awaitOperation(t, api, tables+"/verify", "")
	require.Equal(t, `[["third0","missing"]]`, api.OK("GET "+verification+"/differences").Get("differences.#.[doc_id,kind]").Raw)
	awaitOperation(t, api, tables+"/backfill", `{"doc_ids":["third0"]}`)
	s.converge(s.tables)
	api.OK("POST " + tables + "/stop")
	api.OK("PUT "+tables, `{"mapping":{"tables":[{"name":"ids","primary_key":"id","columns":{"id":"$._id"}}]}}`)
	api.OK("GET " + tables + "/drift")
	proposal := api.OK("POST " + tables + "/drift/proposal")
	testsql.Exec(t, testsql.OpenPostgres(t, s.postgres), proposal.Get("ddl").Str)
	api.OK("POST "+tables+"/drift/accept", proposal.Raw)
	s.followManyDatabases()
	_, uncalled := api.Operations()
	require.Empty(t, uncalled)
	p.Signal(syscall.SIGTERM)
	require.Zero(t, p.Wait())
	require.NotRegexp(t, "hunter2|secret", p.Logs.String())
}

// followManyDatabases runs a job whose saved input has a glob.
func (s *threeJobs) followManyDatabases() {
	user := newSibling(s.t, s.source, "-ann")
	user.Put("note", `"n":1`)
	server := strings.TrimSuffix(s.source.URL, s.source.Name)
	s.api.OK("PUT /api/inputs_changes/users", fmt.Sprintf(`{"url":%q,"databases":"%s-*"}`, server, s.source.Name))
	job := s.api.Call(201, "POST /api/jobs", `{"name":"users","input_id":"users","output_id":"main","output_type":"stdout"}`).Get("job_id").Str
	s.api.OK("POST /api/jobs/users/start")
	s.api.Await(job, "counts.written", "1")
	testenv.Eventually(s.t, "the database is current", func() bool {
		return s.api.OK("GET /api/jobs/users/origins").Get("origins.#.[origin,state]").Raw == fmt.Sprintf(`[[%q,"current"]]`, user.Name)
	})
}

// awaitOperation begins an operation, waits until it has succeeded, and returns its path.
func awaitOperation(t *testing.T, api *testapi.Client, route, body string) string {
	path := "/api/operations/" + api.Call(http.StatusAccepted, "POST "+route, body).Get("operation_id").Str
	testenv.Eventually(t, route+" has succeeded", func() bool { return api.OK("GET "+path).Get("state").Str == "succeeded" })
	return path
}

func scrape(t *testing.T, address string) string {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address+"/_metrics", nil)
	require.NoError(t, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer func() { _ = resp.Body.Close() }()
	exported, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(exported)
}

// requireMonitoredMetrics checks that the worker exports every metric that the alert rules and the Grafana dashboard use.
func requireMonitoredMetrics(t *testing.T, address string) {
	exported := scrape(t, address)
	for _, path := range []string{"../../deploy/monitoring/alerts.yml", "../../deploy/monitoring/grafana.json"} {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		names := regexp.MustCompile(`\b(changes_worker|process|go)_\w+`).FindAllString(string(text), -1)
		require.Greater(t, len(names), 8)
		for _, name := range names {
			if name == "changes_worker_backfill_done" { // It exists only during a backfill, so the test of that checks it.
				continue
			}
			require.True(t, regexp.MustCompile(`(?m)^`+name+`[{ ]`).MatchString(exported), "%s names %s", path, name)
		}
		require.True(t, !strings.HasSuffix(path, ".json") || gjson.ValidBytes(text))
	}
}
