package jobs_test

import (
	"context"
	"database/sql"
	"encoding/pem"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/stdoutdriver"
	"github.com/couchflow/couchflow/source/couch"
)

const gateway = `"gateway":{"url":"SOURCE"},`

func TestShapesAndTheirIDs(t *testing.T) {
	r := newRig(t)
	const document = `"inputs":[{"host":"SOURCE","source_type":"CouchDB"}],"outputs":[{"engine":"sqlite","database":"a.db"}],"output_type":"rdbms","mapping":{}`
	for text, want := range map[string][]string{
		`{` + gateway + `"output":{"mode":"STDOUT"}}`:                                                                                                       {"stdout"},
		`{` + gateway + `"output":{"mode":"db","db":{"engine":"PostgreSQL","host":"h","port":"1"}}}`:                                                        {"postgres"},
		`{` + gateway + `"output":{"target_url":"http://h","job_id":"id"}}`:                                                                                 {"id"},
		`{` + gateway + `"name":"name","output":{"mode":"stdout","job_id":"id"}}`:                                                                           {"name"},
		`{` + gateway + `"pipelines":[{"name":"a","output":{"mode":"stdout"}},{"output":{"mode":"mysql","mysql":{"host":"h","database":"d","user":"u"}}}]}`: {"a", "mysql"},
		`{"type":"job","id":"1234","name":"n","state":{"status":"idle","last_updated":null},` + document + `}`:                                              {"1234"},
		`{"jobs":[{"name":"n",` + document + `}],"metrics":{"enabled":true}}`:                                                                               {"n"},
		`[{"name":"a",` + document + `},{"name":"b",` + document + `}]`:                                                                                     {"a", "b"},
		`{"admin_ui":{"enabled":true}}`: nil,
	} {
		f, err := r.load(text)
		require.NoError(t, err, text)
		require.Equal(t, want, f.Jobs)
		require.Equal(t, filepath.Join(r.dir, "couchflow.db"), f.StateURL)
	}
}

func TestWhatHasNoEffectDrawsAWarning(t *testing.T) {
	f, err := newRig(t).load(`{` + gateway + `"threads":4,"logging":{"file":{"path":"x"},"console":{"log_level":"WARNING","color":true}},
		"auth":{"method":"none","username":"u","password":""},"changes_feed":{"throttle_feed":10,"poll_interval_seconds":3},
		"output":{"mode":"stdout","target_url":"http://h","postgres":{"nonsense":1},"health_check":{"enabled":true}},
		"attachments":{"filter":{"min_size_bytes":1}},"metrics":{"port":1}}`)
	require.NoError(t, err)
	require.Equal(t, slog.LevelWarn, f.LogLevel)
	require.ElementsMatch(t, []string{
		"ignored, since they only tuned the Python worker: logging.file, logging.console.color, threads, changes_feed.throttle_feed, output.health_check",
		"ignored, since they are for a mode that is not in use: output.target_url, output.postgres",
		"ignored, since the method of logging in is none: auth.username",
		"ignored, since only the normal feed pauses: changes_feed.poll_interval_seconds",
		`ignored, since their block does not have "enabled": true: metrics.port, attachments`,
	}, f.Warnings)
}

func TestFileAsPeopleSaveIt(t *testing.T) {
	t.Setenv("PORT", "9191")
	const text = "// é\n{\n" + gateway + "\n\"name\":\"é $${PORT}\",\"output\":{\"mode\":\" Stdout\"},\n\"metrics\":{\"enabled\":\"TRUE\",\"port\":\"${PORT}\",},\n}"
	r := newRig(t)
	utf16LE := "\xff\xfe"
	for _, unit := range utf16.Encode([]rune(r.fill(text))) {
		utf16LE += string([]byte{byte(unit), byte(unit >> 8)})
	}
	for _, saved := range []string{text, "\ufeff" + text, strings.ReplaceAll(text, "\n", "\r\n"), utf16LE} {
		f, err := r.load(saved)
		require.NoError(t, err)
		require.Equal(t, "[é ${PORT}] 127.0.0.1:9191", fmt.Sprint(f.Jobs, " ", f.MetricsAddress))
	}
	for saved, want := range map[string]string{"": "the file is empty", "{\n\"a\": \"\xe9\"}": "config.json:2: the text is not UTF-8", "{\n\n": "not valid JSON", "3": "must be an object"} {
		_, err := r.load(saved)
		require.ErrorContains(t, err, want)
	}
}

func TestDeletingActionsNeedAWordAboutDeletes(t *testing.T) {
	const toDirectory = `"mode":"filesystem","base_path":"out"`
	for members, staysInOutput := range map[string]bool{
		`"output":{` + toDirectory + `},"processing":{"ignore_delete":true}`:  true,
		`"output":{` + toDirectory + `,"on_delete":"ignore"}`:                 true,
		`"output":{` + toDirectory + `},"processing":{"ignore_delete":false}`: false,
		`"output":{` + toDirectory + `,"on_delete":"delete"}`:                 false,
		`"output":{"mode":"stdout"}`:                                          false,
	} {
		r := newRig(t)
		r.db.Put("doc", `"_attachments":{"a":{"data":"aGk="}}`)
		for range 2 {
			require.NoError(t, r.catchUp(`{`+gateway+members+`,"attachments":{"enabled":true,"post_process":{"action":"delete_doc"},
				"destination":{"type":"filesystem","filesystem":{"base_path":"files","dir_template":"{doc_id}","preserve_filename":false}}}}`))
		}
		require.Empty(t, r.db.Docs())
		require.FileExists(t, filepath.Join(r.dir, "files/doc/49f68a5c8493ec2c0bf489821c21fc3b"))
		_, err := os.Stat(filepath.Join(r.dir, "out/couchdb-changes/doc.json"))
		require.Equal(t, staysInOutput, err == nil, members)
	}
}

func TestDeletingActionIsRefusedWithAMappingThatDropsTheLinks(t *testing.T) {
	r := newRig(t)
	r.db.Put("doc", oneAttachment)
	err := r.catchUp(`{` + gateway + `"output":{"mode":"sqlite","database":"out.db","create_tables":true},"processing":{"ignore_delete":true},
		"mapping":{"tables":[{"name":"things","primary_key":"id","columns":{"id":"$._id"}}]},
		"attachments":{"enabled":true,"post_process":{"action":"delete_doc"},"destination":{"type":"filesystem","filesystem":{"base_path":"files"}}}}`)
	require.ErrorContains(t, err, "the sink must store the links")
	require.Len(t, r.db.Docs(), 1)
}

func TestFailuresFollowTheKeys(t *testing.T) {
	for name, tt := range map[string]struct {
		status   int
		keys     string
		requests int
		outcome  string
	}{
		"a bad document halts":        {422, ``, 1, "error 0 0"},
		"or is dead-lettered":         {422, `,"data_error_action":"dlq"`, 1, "stopped 1 0"},
		"or is skipped":               {422, `,"data_error_action":"skip"`, 1, "stopped 0 1"},
		"a refusal halts even so":     {403, `,"data_error_action":"dlq"`, 1, "error 0 0"},
		"and without halt_on_failure": {403, `,"halt_on_failure":false`, 1, "error 0 0"},
		"which covers a bad document": {422, `,"halt_on_failure":false`, 1, "stopped 1 0"},
	} {
		t.Run(name, func(t *testing.T) {
			r, h := newRig(t), newHook(t)
			r.db.Fill("doc", 1)
			h.always(tt.status)
			_ = r.catchUp(`{` + gateway + `"retry":{"backoff_base_seconds":0},"output":{"target_url":"` + h.URL + `"` + tt.keys + `}}`)
			s := r.Statuses()[0]
			require.Equal(t, tt.outcome, fmt.Sprint(s.State, " ", s.Pipeline.Counts.DeadLettered, " ", s.Pipeline.Counts.Skipped))
			require.Len(t, h.seen(), tt.requests)
		})
	}
}

func TestOutageDeadLettersNothingWithoutHaltOnFailure(t *testing.T) {
	for status, retryKeys := range map[int]string{503: `{}`, 409: `{"retry_on_status":[409]}`} {
		r, h := newRig(t), newHook(t)
		r.db.Fill("doc", 1)
		var requests atomic.Int32
		h.answers(func(*http.Request) int {
			if requests.Add(1) <= 20 {
				return status
			}
			return http.StatusOK
		})
		require.NoError(t, r.catchUp(`{`+gateway+`"retry":{"backoff_base_seconds":0,"backoff_max_seconds":0},
			"output":{"target_url":"`+h.URL+`","halt_on_failure":false,"retry":`+retryKeys+`}}`))
		require.Equal(t, couchflow.Counts{Read: 1, Written: 1, Retries: 20}, r.Statuses()[0].Pipeline.Counts)
	}
}

func TestCatchUpFailsWhenTheOutputRejectsEverything(t *testing.T) {
	r, h := newRig(t), newHook(t)
	r.db.Fill("doc", 120)
	h.always(http.StatusUnprocessableEntity)
	err := r.catchUp(`{` + gateway + `"output":{"target_url":"` + h.URL + `","halt_on_failure":false}}`)
	require.ErrorIs(t, err, couchflow.ErrAllRejected)
	require.ErrorContains(t, err, "120 documents in a row")
}

func TestHealthIsDegradedWhileTheOutputRejectsEverything(t *testing.T) {
	r, h := newRig(t), newHook(t)
	r.db.Fill("doc", 120)
	h.always(http.StatusUnprocessableEntity)
	r.apply(`{"name":"job",` + gateway + `"output":{"target_url":"` + h.URL + `","halt_on_failure":false}}`)
	r.run()
	r.api.Await("job", "counts.dead_lettered", "120")
	require.Equal(t, "degraded", r.api.OK("GET /_status").Get("status").Str)
}

func TestHTTPKeys(t *testing.T) {
	r, files := newRig(t), newHook(t)
	var seen []string
	server := httptest.NewTLSServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		user, password, _ := req.BasicAuth()
		seen = append(seen, fmt.Sprint(req.Method, " ", req.URL, " ", user, ":", password, " ", req.Header.Get("X-Team"), " ", req.ContentLength > 0))
	}))
	defer server.Close()
	r.write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	files.answers(func(r *http.Request) int { return map[bool]int{true: 404, false: 201}[r.Method == http.MethodHead] })
	r.db.Put("a b", `"_attachments":{"x.png":{"data":"aGk="}}`)
	r.db.Delete("gone")
	require.NoError(t, r.catchUp(`{`+gateway+`"processing":{"sequential":true},"output":{"mode":"http","target_url":"`+server.URL+`/v1/","url_template":"{target_url}/docs/{doc_id}",
		"write_method":"POST","send_delete_body":true,"ca_file":"ca.pem","target_auth":{"method":"basic","username":"u","password":1234},
		"request_options":{"headers":{"X-Team":"data"},"params":{"v":2}},"output_format":"json"},
		"attachments":{"enabled":true,"destination":{"type":"http","http":{"url_template":"`+files.URL+`/up/{doc_id}/{attachment_name}?k=1","method":"POST"}}}}`))
	require.Equal(t, []string{"POST /v1/docs/a%20b?v=2 u:1234 data true", "DELETE /v1/docs/gone?v=2 u:1234 data true"}, seen)
	require.Contains(t, files.seen(), "POST /up/a%2520b/x.png?k=1")
}

func TestFeedKeysOnSyncGateway(t *testing.T) {
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		r := newRig(t)
		db.Put("in", `"channels":["a"],"_attachments":{"x":{"data":"aGk="}}`)
		db.Put("out", `"channels":["c"]`)
		public, _ := url.Parse(db.URL)
		require.NoError(t, r.catchUp(`{"gateway":{"src":"sync_gateway","url":"http://`+public.Host+`","database":"`+db.Name+`","origin":"shop"},
			"auth":{"method":"session","username":"alice","password":"secret"},"output":{"mode":"stdout"},
			"changes_feed":{"feed_type":"websocket","channels":"a, b","filter":"sync_gateway/bychannel","include_docs":false,"active_only":true,"heartbeat_ms":30000},
			"attachments":{"enabled":true,"fetch":{"use_bulk_get":true},"destination":{"type":"filesystem","filesystem":{"base_path":"files"}},
				"post_process":{"action":["update_doc","purge"],"admin_url":"`+strings.TrimSuffix(db.AdminURL, db.Name)+`"}}}`))
		require.Regexp(t, `^\{"op":"upsert","origin":"shop","id":"in".*attachments_external.*\n$`, r.stdout.String())
		require.Len(t, db.Docs(), 1)
	})
}

func TestOutputsOnTheirServers(t *testing.T) {
	run := func(t *testing.T, output string) {
		r := newRig(t)
		r.db.Put("p:1", `"n":7,"_attachments":{"a":{"data":"aGk="}}`)
		f, err := r.load(`{` + gateway + output + `}`)
		require.NoError(t, err)
		require.Empty(t, f.Warnings)
		require.NoError(t, r.Apply(f))
		require.NoError(t, r.Check(t.Context()))
		require.NoError(t, r.CatchUp(t.Context()))
	}
	for mode, server := range map[string]testserver.Kind{"postgres": testserver.PostgreSQL, "mysql": testserver.MySQL} {
		t.Run(mode, func(t *testing.T) {
			u, _ := url.Parse(testsql.EmptyDatabase(t, testenv.Shared(t, server)))
			run(t, fmt.Sprintf(`"output":{"mode":%q,%[1]q:{"host":%q,"port":%q,"database":%q,"user":%q,"ssl":false,"pool_min":1,"pool_max":3,"create_tables":true}},
				"mapping":{"tables":[{"name":"things","primary_key":"id","columns":{"id":"$._id","n":"$.n"}}]}`, mode, u.Hostname(), u.Port(), u.Path[1:], u.User.Username()))
			open := map[string]func(testing.TB, string) *sql.DB{
				"postgres": testsql.OpenPostgres, "mysql": func(t testing.TB, address string) *sql.DB { return testsql.OpenMySQL(t, address, nil) },
			}[mode]
			require.Equal(t, []string{"7"}, testsql.Table(t, open(t, u.String()), "SELECT n FROM things"))
		})
	}
}

// A program's own driver: a source, an output and a transform under one name.
type mine struct {
	Address string `json:"address" is:"required,address"`
	PIN     string `json:"pin" is:"secret"`
}

type (
	mySource struct{ mine }
	myOutput struct {
		mine
		got *[]string
	}
)

func (s *mySource) Open(driver.Env) (couchflow.Source, error) {
	return couch.New(couch.Config{URL: s.Address})
}

func (o *myOutput) Open(driver.Env) (couchflow.Sink, error) {
	if o.Address == "panic" {
		panic("oh")
	}
	return couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		*o.got = append(*o.got, o.PIN+" "+string(b.Changes[0].Doc))
		return nil
	}), nil
}

func TestProgramAddsItsOwnDriverAndHasNoOthers(t *testing.T) {
	var got []string
	r := newRig(t)
	r.cfg.Drivers = []driver.Driver{stdoutdriver.New(&r.stdout), {
		Name: "mine", Source: func() driver.Source { return &mySource{} }, Output: func() driver.Output { return &myOutput{got: &got} },
		Transform: func(any, ...any) (any, error) { return "called", nil },
	}}
	r.open().db.Fill("doc", 1)
	require.NoError(t, r.catchUp(`{"gateway":{"src":"mine","mine":{"address":"SOURCE"}},"output":{"mode":"mine","address":"x","pin":"1"},
		"mapping":{"output_format":"json","mapping":{"n":{"path":"$.n","transform":"mine()"}}}}`))
	require.Equal(t, []string{`1 {"n":"called"}`}, got)

	r.run()
	r.api.OK("PUT /api/outputs_cloud/a", `{"mode":"mine","address":"x","pin":"1"}`)
	require.Equal(t, "********", r.api.OK("GET /api/outputs_cloud").Get("src.0.pin").Str)
	r.api.Call(400, "PUT /api/outputs_cloud/a", `{"mode":"mine","address":"y","pin":"********"}`)
	require.Contains(t, r.api.Call(400, "PUT /api/outputs_cloud/a", `{"mode":"mine","address":"panic"}`).Raw, "panic in a driver")
	require.Contains(t, r.api.Call(400, "PUT /api/outputs_cloud/a", `{"mode":"s3"}`).Raw, "this program has mine, stdout")
	require.True(t, r.api.OK("GET /api/schema").Get(`$defs.output\.mine.properties.pin.writeOnly`).Bool())

	_, err := jobs.New(jobs.Config{Drivers: []driver.Driver{{Name: "mode"}}})
	require.Regexp(t, `(?s)"mode" is taken.*DB: a SQLite or PostgreSQL handle is required`, err)
}

func TestOfTwoDriversWithOneNameTheLaterCounts(t *testing.T) {
	var later testenv.Buffer
	r := newRig(t, stdoutdriver.New(&later))
	r.db.Put("doc", `"n":1`)
	require.NoError(t, r.catchUp(`{`+gateway+`"output":{"mode":"stdout"}}`))
	require.Contains(t, later.String(), `"n":1`)
	require.Empty(t, r.stdout.String())
}

func TestTheAPIMayLogInAsTheProcessOnlyOnRequest(t *testing.T) {
	for text, want := range map[string]bool{`{}`: false, `{"api":{"machine_identity":true}}`: true} {
		f, err := newRig(t).load(text)
		require.NoError(t, err)
		require.Equal(t, want, f.MachineIdentity)
	}
}
