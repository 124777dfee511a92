package dashboard_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testapi"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/dashboard"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/filedriver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/jobs/driver/postgresdriver"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/test/testbrowser"
)

const prefix, token = "/admin/sync", "the-token"

// A site is a service that has the dashboard under a prefix.
type site struct {
	*testapi.Client
	manager *jobs.Manager
	isDown  atomic.Bool
	// checkpoints delays the replies about checkpoints while it is locked.
	checkpoints sync.RWMutex
}

func newSite(t *testing.T) *site {
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
	require.NoError(t, err)
	s := &site{}
	s.manager, err = jobs.New(jobs.Config{DB: state.DB(), Folder: t.TempDir(), Drivers: []driver.Driver{postgresdriver.New(), httpdriver.New(), filedriver.New()}})
	require.NoError(t, err)
	ctx, stop := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- s.manager.Run(ctx) }()
	handler := http.StripPrefix(prefix, s.manager.Handler(jobs.HandlerConfig{Token: token, Dashboard: dashboard.New()}))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.isDown.Load() {
			panic(http.ErrAbortHandler)
		}
		if strings.HasSuffix(r.URL.Path, "/checkpoint") {
			s.checkpoints.RLock()
			defer s.checkpoints.RUnlock()
		}
		handler.ServeHTTP(w, r)
	}))
	t.Cleanup(func() {
		stop()
		server.Close()
		require.NoError(t, errors.Join(<-ended, state.Close()))
	})
	s.Client = testapi.New(t, server.URL+prefix, token)
	return s
}

func (s *site) signIn(t *testing.T) *testbrowser.Browser {
	b := testbrowser.New(t)
	b.Open(s.Base) // Without the slash.
	b.Fill("token", token+"\r")
	b.See("New job")
	return b
}

func TestJobIsCreatedWatchedAndFixedFromThePage(t *testing.T) {
	const markup = `<img src=x onerror="window.ran=1"><script>window.ran=1</script>`
	source, address := testenv.RealCouch(t), testsql.Postgres(t)
	db, s := testsql.OpenPostgres(t, address), newSite(t)
	for i := range 20 {
		source.Put(fmt.Sprint("order:", i), fmt.Sprintf(`"type":"order","total":%d,"items":[{"sku":"lamp"}]`, i))
	}
	b := s.signIn(t)
	b.See("No jobs yet")

	couch, err := url.Parse(source.URL)
	require.NoError(t, err)
	password, _ := couch.User.Password()
	b.Click("Inputs")
	b.Click("Create the first input")
	b.Fill("id", "shop")
	b.Fill("url", "http://"+couch.Host+couch.Path)
	b.Fill("auth.username", couch.User.Username())
	b.Fill("auth.password", "wrong")
	b.Click("Test connection")
	b.See("Name or password is incorrect")
	b.Fill("auth.password", password)
	b.Click("Test connection")
	b.See("The connection works")
	b.Click("Save")
	b.Click("shop")
	assert.Empty(t, b.Value("auth.password"))
	b.Click("Test connection")
	b.See("The connection works") // With the stored password.

	postgres, err := url.Parse(address)
	require.NoError(t, err)
	b.Click("Outputs")
	b.Click("New output")
	b.Fill("id", "tables")
	b.Fill("host", postgres.Hostname())
	b.Fill("port", "five")
	b.Fill("username", postgres.User.Username())
	b.Fill("database", postgres.Path[1:])
	b.Click("Create tables")
	b.Fill("data_error_action", "dlq")
	b.Click("Save")
	b.Until(`document.querySelector("[name=port][aria-invalid] ~ .field-error")`)
	b.Fill("port", postgres.Port()+"\r")
	b.See("Drivers in this build Directory HTTP PostgreSQL")

	b.Click("Jobs")
	b.Click("New job")
	b.Fill("name", "orders")
	b.Click("Infer a mapping")
	b.See("order_items 1 row doc_id position sku")
	b.Click("Create and start")
	b.See("orders Following")
	b.See("20 written")
	b.See("Mode: Data Only")
	assert.Equal(t, "Source Process Output", testbrowser.Eval[string](b, `[...document.querySelectorAll(".diagram li")].map(e => e.dataset.key).join(" ")`))
	b.Until(`document.querySelector(".chart svg") && !document.querySelector(".plot p")`)

	testsql.Exec(t, db, `ALTER TABLE order_ ADD CONSTRAINT "<b>not_negative</b>" CHECK (total >= 0)`)
	source.Bulk(fmt.Sprintf(`{"_id":%q,"type":"order","total":-1,"note":%[1]q,"serial":12345678901234567890123}`, markup), `{"_id":"spare","type":"order","total":-2}`)
	b.See("2 errors")
	b.Click("2")
	b.See("2 shown of 2")
	b.Fill("Search", "ONERROR")
	b.See("1 shown of 2")
	b.See("<b>not_negative</b>")
	b.Click(markup)
	b.See(`"serial": 12345678901234567890123`)
	b.See(`<script>window.ran=1</script>"`)
	assert.False(t, testbrowser.Eval[bool](b, `Boolean(window.ran || document.querySelector("main :is(img, b), dialog :is(img, b), body script"))`))
	b.Click("Retry")
	b.See("1 failed again")

	testsql.Exec(t, db, `ALTER TABLE order_ DROP CONSTRAINT "<b>not_negative</b>"`)
	b.Click("Retry " + markup)
	b.See("1 document delivered")
	assert.Equal(t, -1, testsql.Value[int](t, db, `SELECT total FROM order_ WHERE doc_id = $1`, markup))
	b.Fill("Search", "")
	b.Click("Discard spare")
	b.Click("Cancel")
	b.Click("Discard spare")
	b.Click("Discard")
	b.See("No dead letters")
	assert.Equal(t, 21, testsql.Value[int](t, db, `SELECT count(*) FROM order_`))

	b.Click("Jobs")
	b.Click("orders")
	b.Click("Reset checkpoint")
	b.Click("Reset")
	b.See("22 written")
}

func TestEditingKeepsSecretsAndAppliesAtOnce(t *testing.T) {
	const secret = "a-secret-that-is-never-shown"
	source, s := testenv.FakeCouch(t), newSite(t)
	var last atomic.Value
	hook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		last.Store(strings.Join([]string{r.Method, r.URL.Path, r.Header.Get("Authorization"), r.Header.Get("X-Key")}, " "))
	}))
	defer hook.Close()
	s.OK("PUT /api/outputs_http/hook", fmt.Sprintf(`{"description":"kept","http":{"target_url":%q,"target_auth":{"bearer_token":%q},"request_options":{"headers":{"X-Key":%[2]q}}}, "mode":"http"}`, hook.URL, secret))
	s.Call(http.StatusCreated, "POST /api/jobs", fmt.Sprintf(`{"name":"a/b c","inputs":[{"url":%q}],"output_id":"hook","output_type":"http"}`, source.URL))
	b := s.signIn(t)
	b.Click("Start a/b c")
	b.See("Every job is syncing")

	b.Click("Outputs")
	b.Click("hook")
	b.Fill("http.target_url", hook.URL+"/elsewhere\r")
	b.See("Give this secret again")
	b.Fill("http.target_url", hook.URL)
	b.Click("Jobs")
	b.See("Leave without saving?")
	b.Click("Cancel")
	b.Click("More settings")
	b.Fill("write_method", "patch")
	assert.NotContains(t, testbrowser.Eval[string](b, `document.body.outerHTML + [...document.querySelectorAll("input")].map(e => e.value)`), secret)
	b.Click("Save")
	b.See("Saved.")
	source.Put("first", `"n":1`)
	testenv.Eventually(t, "the hook is called in the new way", func() bool { return last.Load() == "PATCH /first Bearer "+secret+" "+secret })
	assert.Equal(t, "kept", s.OK("GET /api/outputs_http").Get("src.0.description").Str)

	b.Click("a/b c")
	b.Click("Edit")
	b.Click("Copy attachments")
	b.Fill("system.attachments.destination.type", "filesystem")
	b.Click("Save")
	b.See("Base path (required): it is required")
	b.Fill("system.attachments.destination.filesystem.base_path", "files\r")
	b.See("No document with attachments has arrived")
	b.See("Mode: Attachments + Data")
	source.Put("second", `"_attachments":{"a.txt":{"content_type":"text/plain","data":"aGk="}}`)
	b.See("Attachments 1 stored 2 B")
	b.See("text/plain")
	b.Click("Delete")
	b.Click("Delete")
	b.See("No jobs yet")
}

func TestThePageSaysWhatIsWrong(t *testing.T) {
	source, s := testenv.FakeCouch(t), newSite(t)
	s.Call(http.StatusCreated, "POST /api/jobs", fmt.Sprintf(`{"name":"lost","inputs":[{"url":%q}],"outputs":[{"mode":"filesystem","base_path":"out"}]}`, source.URL+"_gone"))
	b := testbrowser.New(t)
	b.Open(s.Base + "/#/jobs/lost")
	b.Fill("token", "wrong\r")
	b.See("That token was refused")
	b.Fill("token", token+"\r")
	b.See("This job has not been started")

	// The keyboard focus stays on its button while the page is redrawn.
	b.Type("\t\r")
	b.See("Fix the cause or edit the job")
	assert.Equal(t, "Start lost", testbrowser.Eval[string](b, "document.activeElement.ariaLabel"))
	assert.Equal(t, "Source", testbrowser.Eval[string](b, `document.querySelector(".diagram .failing").dataset.key`))
	b.Click("Jobs")
	b.See("Failing: lost.")

	b.Click("Take all offline")
	b.Click("Take offline")
	b.See("All jobs are offline")
	s.isDown.Store(true)
	b.See("Disconnected. The server does not answer")
	s.isDown.Store(false)
	b.Click("Go online")
	b.See("Halted")
}

func TestJobThatDeliversNothingIsShownAsFailing(t *testing.T) {
	testenv.FullOnly(t) // A job counts as stalled only after 12 seconds.
	source, s := testenv.FakeCouch(t), newSite(t)
	released := make(chan struct{})
	hook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/hangs") {
			<-released
		}
		w.WriteHeader(http.StatusUnprocessableEntity)
	}))
	defer hook.Close()
	defer close(released)
	source.Put("a", `"n":1`)
	for _, name := range []string{"hangs", "refused"} {
		s.Call(http.StatusCreated, "POST /api/jobs", fmt.Sprintf(`{"name":%q,"inputs":[{"url":%q}],"outputs":[{"target_url":"%s/%[1]s","halt_on_failure":false}]}`, name, source.URL, hook.URL))
	}
	s.OK("POST /api/_online")
	b := s.signIn(t)
	b.See("Failing: hangs, refused.")
	b.See("Stalled")
	b.See("Rejecting")
}

func TestFormKeepsSettingsThatWereNotEdited(t *testing.T) {
	source, s := testenv.FakeCouch(t), newSite(t)
	const output = `{"id":"lake","description":"kept","mode":"filesystem","base_path":"out","key_prefix":"","key_template":"{doc_id}.txt"}`
	s.OK("PUT /api/outputs_cloud/lake", output)
	create := func(name, output string) {
		s.Call(http.StatusCreated, "POST /api/jobs", fmt.Sprintf(`{"name":%q,"inputs":[{"url":%q}],"output_type":"cloud",%s}`, name, source.URL, output))
	}
	create("copy", `"output_id":"lake"`)
	create("changed", `"outputs":[`+strings.Replace(output, "out", "own", 1)+`]`)
	b := s.signIn(t)
	b.Click("copy")
	b.Click("Edit")
	b.Fill("outputs[0].mode", "postgres")
	b.Fill("outputs[0].mode", "filesystem")
	testbrowser.Eval[string](b, `sessionStorage[Object.keys(sessionStorage)[0]] = "stale"`)
	b.Fill("token", token+"\r")
	b.Fill("name", "renamed\r")
	b.See("renamed Idle")
	assert.JSONEq(t, output, s.OK("GET /api/jobs/renamed").Get("outputs.0").Raw)

	b.Click("Outputs")
	b.Click("lake")
	b.Fill("base_path", "moved\r")
	b.See("Drivers in this build")
	assert.Equal(t, `["own","moved"]`, s.OK("GET /api/jobs").Get("jobs.#.outputs.0.base_path").Raw)
}

func TestFilesAreGuardedLikeTheAPIUnlessThereIsAToken(t *testing.T) {
	m := newSite(t).manager
	refuse := func(*http.Request) error { return errors.New("no") }
	for _, tt := range []struct {
		cfg     jobs.HandlerConfig
		request string
		want    int
	}{
		{jobs.HandlerConfig{Token: token}, "GET /", http.StatusOK},
		{jobs.HandlerConfig{Token: token}, "GET /ui/main.js", http.StatusOK},
		{jobs.HandlerConfig{Token: token}, "GET /ui/none.js", http.StatusNotFound},
		{jobs.HandlerConfig{Token: token}, "POST /", http.StatusMethodNotAllowed},
		{jobs.HandlerConfig{Token: token}, "GET /ui/../api/jobs", http.StatusUnauthorized},
		{jobs.HandlerConfig{Token: token}, "GET /ui/%2e%2e/api/jobs", http.StatusNotFound},
		{jobs.HandlerConfig{Authorize: refuse}, "GET /", http.StatusUnauthorized},
		{jobs.HandlerConfig{}, "GET /ui/main.js", http.StatusForbidden},
	} {
		method, path, _ := strings.Cut(tt.request, " ")
		tt.cfg.Dashboard = dashboard.New()
		reply := httptest.NewRecorder()
		m.Handler(tt.cfg).ServeHTTP(reply, httptest.NewRequest(method, path, nil))
		if assert.Equal(t, tt.want, reply.Code, tt.request) && tt.want == http.StatusOK {
			assert.Contains(t, reply.Header().Get("Content-Security-Policy"), "default-src 'none'; script-src 'self';")
		}
	}
}
