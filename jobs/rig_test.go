package jobs_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testapi"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

const (
	firstKey  = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAE="
	secondKey = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAI="
)

// eachState runs a test on a new SQLite state and on a new PostgreSQL state.
func eachState(t *testing.T, test func(t *testing.T, state string)) {
	t.Parallel()
	t.Run("SQLite", func(t *testing.T) {
		t.Parallel()
		test(t, filepath.Join(t.TempDir(), "state.db"))
	})
	t.Run("PostgreSQL", func(t *testing.T) {
		t.Parallel()
		test(t, testsql.Postgres(t))
	})
}

// A rig is a manager with its state, which it keeps when it is restarted.
type rig struct {
	*jobs.Manager
	t            *testing.T
	dir, state   string
	cfg          jobs.Config
	stdout, logs testenv.Buffer
	scrape       func() string
	db           *testenv.Couch
	api          *testapi.Client
	stop         func() error
	// lacksKey keeps a PostgreSQL state from getting an encryption key.
	lacksKey bool
}

func newRig(t *testing.T, more ...driver.Driver) *rig {
	r := &rig{t: t, dir: t.TempDir(), db: testenv.FakeCouch(t)}
	r.state = filepath.Join(t.TempDir(), "state.db")
	r.cfg = jobs.Config{Drivers: append(alldrivers.New(&r.stdout), more...), Logger: slog.New(slog.NewTextHandler(&r.logs, nil))}
	return r.open()
}

// open makes a new manager, as a new process would.
func (r *rig) open() *rig {
	var state testsql.SQLSink
	var err error
	if strings.Contains(r.state, "://") {
		state, err = postgres.New(postgres.Config{URL: r.state})
	} else {
		state, err = sqlite.New(sqlite.Config{Path: r.state})
	}
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, state.(io.Closer).Close()) })
	r.cfg.DB = state.DB()
	if strings.Contains(r.state, "://") && !r.lacksKey {
		r.cfg.StateKey = cmp.Or(r.cfg.StateKey, firstKey)
	}
	r.cfg.MeterProvider, r.scrape = testmetrics.Prometheus(r.t)
	r.Manager, err = jobs.New(r.cfg)
	require.NoError(r.t, err)
	return r
}

// run starts the manager, with its API under a prefix.
func (r *rig) run() *rig {
	ctx, cancel := context.WithCancel(context.Background())
	ended, m := make(chan error), r.Manager
	go func() { ended <- m.Run(ctx) }()
	server := httptest.NewServer(http.StripPrefix("/admin/sync", m.Handler(jobs.HandlerConfig{Token: "token"})))
	stop := sync.OnceValue(func() error { cancel(); defer server.Close(); return <-ended })
	r.t.Cleanup(func() { require.NoError(r.t, stop()) })
	r.stop, r.api = stop, testapi.New(r.t, server.URL+"/admin/sync", "token")
	return r
}

// serve answers a request, given as "METHOD /path", whatever its status is.
func (r *rig) serve(ctx context.Context, request, body string) *httptest.ResponseRecorder {
	method, path, _ := strings.Cut(request, " ")
	reply := httptest.NewRecorder()
	admitAll := jobs.HandlerConfig{Authorize: func(*http.Request) error { return nil }}
	r.Handler(admitAll).ServeHTTP(reply, httptest.NewRequestWithContext(ctx, method, path, strings.NewReader(body)))
	return reply
}

func (r *rig) restart() {
	require.NoError(r.t, r.stop())
	r.open().run()
}

// fill puts the rig's database in the place of SOURCE.
func (r *rig) fill(text string) string { return strings.ReplaceAll(text, "SOURCE", r.db.URL) }

func (r *rig) write(name, text string) string {
	path := filepath.Join(r.dir, name)
	require.NoError(r.t, os.WriteFile(path, []byte(r.fill(text)), 0o600))
	return path
}

func (r *rig) load(text string) (*jobs.File, error) {
	return jobs.Load(r.write("config.json", text), r.cfg.Drivers)
}

func (r *rig) apply(text string) *jobs.File {
	r.t.Helper()
	f, err := r.load(text)
	require.NoError(r.t, err)
	require.NoError(r.t, r.Apply(f))
	return f
}

// catchUp runs a file once.
func (r *rig) catchUp(text string) error {
	r.t.Helper()
	r.apply(text)
	return r.CatchUp(r.t.Context())
}

// create makes a job that reads the rig's database, with more members, and returns its id.
func (r *rig) create(name, output string, more ...string) string {
	r.t.Helper()
	body := fmt.Sprintf(`{"name":%q,"inputs":[{"url":"SOURCE"}],"outputs":[%s]%s}`, name, output, strings.Join(more, ""))
	return r.api.Call(http.StatusCreated, "POST /api/jobs", r.fill(body)).Get("job_id").Str
}

func (r *rig) status(id string) jobs.State {
	state, err := r.Status(id)
	require.NoError(r.t, err)
	return state.State
}

// A hook is a web service that notes its requests, and answers as it is told.
type hook struct {
	*httptest.Server
	mu       sync.Mutex
	requests []*http.Request
	bodies   []string
	answer   func(*http.Request) int
}

func newHook(t *testing.T) *hook {
	h := &hook{}
	h.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		h.mu.Lock()
		h.requests, h.bodies = append(h.requests, r), append(h.bodies, string(body))
		answer := h.answer
		h.mu.Unlock()
		if answer != nil {
			w.WriteHeader(answer(r))
		}
	}))
	t.Cleanup(h.Close)
	return h
}

func (h *hook) answers(answer func(*http.Request) int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.answer = answer
}

func (h *hook) always(status int) { h.answers(func(*http.Request) int { return status }) }

// seen returns each request as "METHOD /path?query".
func (h *hook) seen() (lines []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, r := range h.requests {
		lines = append(lines, r.Method+" "+r.URL.RequestURI())
	}
	return lines
}

func (h *hook) output(more ...string) string {
	return fmt.Sprintf(`{"mode":"http","target_url":%q,"retry":{"backoff":0}%s}`, h.URL, strings.Join(more, ""))
}
