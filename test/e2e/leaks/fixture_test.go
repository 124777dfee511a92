package leaks_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
)

const (
	jobID    = "leaks"
	apiPlace = "a reply of the API"
)

// A fixture is a job manager, and every place to which its job can write.
type fixture struct {
	dir     string
	manager *jobs.Manager
	replies *testenv.Buffer
	// places give the content of whatever is not a file in dir.
	places map[string]func() string
	// isHealed ends the failures that documents ask for with their ids.
	isHealed atomic.Bool
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{dir: t.TempDir(), places: map[string]func() string{}}
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(f.dir, "state.db")})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, state.Close()) })

	meters, scrape := testmetrics.Prometheus(t)
	spans := tracetest.NewInMemoryExporter()
	f.manager, err = jobs.New(jobs.Config{
		DB:             state.DB(),
		Logger:         slog.New(slog.NewJSONHandler(f.newBuffer("the log"), &slog.HandlerOptions{Level: slog.LevelDebug})),
		MeterProvider:  meters,
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans)),
	})
	require.NoError(t, err)

	f.places["the metrics"] = scrape
	f.places["the spans"] = func() string { return fmt.Sprintf("%+v", spans.GetSpans()) }
	f.places["the status"] = func() string { return fmt.Sprintf("%+v", f.manager.Statuses()) }
	f.replies = f.newBuffer(apiPlace)
	return f
}

func (f *fixture) newBuffer(place string) *testenv.Buffer {
	buffer := &testenv.Buffer{}
	f.places[place] = buffer.String
	return buffer
}

func (f *fixture) newStore(t *testing.T, name string) blob.Store {
	root := filepath.Join(f.dir, name)
	require.NoError(t, os.Mkdir(root, 0o700))
	store, err := fileblob.New(fileblob.Config{Root: root})
	require.NoError(t, err)
	return store
}

func (f *fixture) call(t *testing.T, method, path string) gjson.Result {
	const token = "a-token-for-this-test"
	request := httptest.NewRequestWithContext(t.Context(), method, path, nil)
	request.Header.Set("Authorization", "Bearer "+token)
	reply := httptest.NewRecorder()
	f.manager.Handler(jobs.HandlerConfig{Token: token}).ServeHTTP(reply, request)
	require.Equal(t, http.StatusOK, reply.Code, "%s: %s", path, reply.Body)
	_, _ = f.replies.Write(reply.Body.Bytes())
	return gjson.Parse(reply.Body.String())
}

// replay runs the job, replays its dead letters, and reads all that the API says of it.
// It returns the dead letters that are left.
func (f *fixture) replay(t *testing.T) []gjson.Result {
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- f.manager.Run(ctx) }()
	defer func() {
		stop()
		require.NoError(t, <-ended)
	}()
	testenv.Eventually(t, "the job runs", func() bool { return f.manager.Statuses()[0].State == jobs.StateRunning })

	f.call(t, http.MethodPost, "/api/dlq/replay?job_id="+jobID)
	for _, path := range []string{"/api/jobs", "/api/jobs/" + jobID, "/api/jobs/" + jobID + "/state", "/api/history"} {
		f.call(t, http.MethodGet, path)
	}
	deadLetters := f.call(t, http.MethodGet, "/api/dlq").Get("entries").Array()
	for _, deadLetter := range deadLetters {
		f.call(t, http.MethodGet, "/api/dlq/"+deadLetter.Get("id").Str)
	}
	return deadLetters
}

// contents returns all that was stored, logged, traced or served, by place.
func (f *fixture) contents(t *testing.T) map[string]string {
	contents := map[string]string{}
	for place, read := range f.places {
		contents[place] = read()
		require.True(t, contents[place] != "" || place == apiPlace, "%s is empty", place)
	}
	dir := os.DirFS(f.dir)
	require.NoError(t, fs.WalkDir(dir, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := fs.ReadFile(dir, name)
		contents["the file "+name] = name + "\n" + string(data)
		return err
	}))
	return contents
}

// fault rejects a document if its id, or a text with its id, asks to fail at that point.
func (f *fixture) fault(point, id string) error {
	if !f.isHealed.Load() && strings.Contains(id, "fails-at-"+point) {
		return couchflow.Reject(errors.New("it fails at " + point))
	}
	return nil
}

// A faultySink notes all of each change, since a sink of the user's own may store all of it.
type faultySink struct {
	couchflow.Sink
	fixture *fixture
	changes *testenv.Buffer
}

func (s faultySink) Unwrap() couchflow.Sink { return s.Sink }

func (s faultySink) Write(ctx context.Context, b couchflow.Batch) error {
	for _, c := range b.Changes {
		_, _ = fmt.Fprintf(s.changes, "%s %s %+v\n", c.ID, c.Doc, c.Attachments)
		if err := s.fixture.fault("sink", c.ID); err != nil {
			return err
		}
	}
	return s.Sink.Write(ctx, b)
}

type faultyStore struct {
	blob.Store
	fixture *fixture
}

func (s faultyStore) Put(ctx context.Context, o blob.Object) error {
	if err := s.fixture.fault("upload", o.Key); err != nil {
		return err
	}
	return s.Store.Put(ctx, o)
}

type faultyWriter struct {
	*couch.Source
	fixture *fixture
}

func (s faultyWriter) WriteDocument(ctx context.Context, next attachsource.Revision) error {
	if err := s.fixture.fault("write-back", gjson.GetBytes(next.Doc, "_id").Str); err != nil {
		return err
	}
	return s.Source.WriteDocument(ctx, next)
}
