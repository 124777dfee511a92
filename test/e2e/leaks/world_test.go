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

// A world is a job manager, and every place to which its job can write.
type world struct {
	folder  string
	manager *jobs.Manager
	replies *testenv.Buffer
	// places give the content of whatever is not a file in folder.
	places map[string]func() string
	// isHealed ends the failures that documents ask for with their ids.
	isHealed atomic.Bool
}

func newWorld(t *testing.T) *world {
	w := &world{folder: t.TempDir(), places: map[string]func() string{}}
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(w.folder, "state.db")})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, state.Close()) })

	meters, scrape := testmetrics.Prometheus(t)
	spans := tracetest.NewInMemoryExporter()
	w.manager, err = jobs.New(jobs.Config{
		DB:             state.DB(),
		Logger:         slog.New(slog.NewJSONHandler(w.newBuffer("the log"), &slog.HandlerOptions{Level: slog.LevelDebug})),
		MeterProvider:  meters,
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans)),
	})
	require.NoError(t, err)

	w.places["the metrics"] = scrape
	w.places["the spans"] = func() string { return fmt.Sprintf("%+v", spans.GetSpans()) }
	w.places["the status"] = func() string { return fmt.Sprintf("%+v", w.manager.Statuses()) }
	w.replies = w.newBuffer(apiPlace)
	return w
}

func (w *world) newBuffer(place string) *testenv.Buffer {
	buffer := &testenv.Buffer{}
	w.places[place] = buffer.String
	return buffer
}

func (w *world) newStore(t *testing.T, name string) blob.Store {
	root := filepath.Join(w.folder, name)
	require.NoError(t, os.Mkdir(root, 0o700))
	store, err := fileblob.New(fileblob.Config{Root: root})
	require.NoError(t, err)
	return store
}

func (w *world) call(t *testing.T, method, path string) gjson.Result {
	const token = "a-token-for-this-test"
	request := httptest.NewRequestWithContext(t.Context(), method, path, nil)
	request.Header.Set("Authorization", "Bearer "+token)
	reply := httptest.NewRecorder()
	w.manager.Handler(jobs.HandlerConfig{Token: token}).ServeHTTP(reply, request)
	require.Equal(t, http.StatusOK, reply.Code, "%s: %s", path, reply.Body)
	_, _ = w.replies.Write(reply.Body.Bytes())
	return gjson.Parse(reply.Body.String())
}

// replay runs the job, replays its dead letters, and reads all that the API says of it.
// It returns the letters that are left.
func (w *world) replay(t *testing.T) []gjson.Result {
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- w.manager.Run(ctx) }()
	defer func() {
		stop()
		require.NoError(t, <-ended)
	}()
	testenv.Eventually(t, "the job runs", func() bool { return w.manager.Statuses()[0].State == jobs.StateRunning })

	w.call(t, http.MethodPost, "/api/dlq/replay?job_id="+jobID)
	for _, path := range []string{"/api/jobs", "/api/jobs/" + jobID, "/api/jobs/" + jobID + "/state", "/api/history"} {
		w.call(t, http.MethodGet, path)
	}
	letters := w.call(t, http.MethodGet, "/api/dlq").Get("entries").Array()
	for _, letter := range letters {
		w.call(t, http.MethodGet, "/api/dlq/"+letter.Get("id").Str)
	}
	return letters
}

// contents returns all that was stored, logged, traced or served, by place.
func (w *world) contents(t *testing.T) map[string]string {
	contents := map[string]string{}
	for place, read := range w.places {
		contents[place] = read()
		require.True(t, contents[place] != "" || place == apiPlace, "%s is empty", place)
	}
	folder := os.DirFS(w.folder)
	require.NoError(t, fs.WalkDir(folder, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := fs.ReadFile(folder, name)
		contents["the file "+name] = name + "\n" + string(data)
		return err
	}))
	return contents
}

// fault rejects a document if its id, or a text with its id, asks to fail at that point.
func (w *world) fault(point, id string) error {
	if !w.isHealed.Load() && strings.Contains(id, "fails-at-"+point) {
		return couchflow.Reject(errors.New("it fails at " + point))
	}
	return nil
}

// A faultySink notes all of each change, since a sink of the user's own may store all of it.
type faultySink struct {
	couchflow.Sink
	world   *world
	changes *testenv.Buffer
}

func (s faultySink) Unwrap() couchflow.Sink { return s.Sink }

func (s faultySink) Write(ctx context.Context, b couchflow.Batch) error {
	for _, c := range b.Changes {
		_, _ = fmt.Fprintf(s.changes, "%s %s %+v\n", c.ID, c.Doc, c.Attachments)
		if err := s.world.fault("sink", c.ID); err != nil {
			return err
		}
	}
	return s.Sink.Write(ctx, b)
}

type faultyStore struct {
	blob.Store
	world *world
}

func (s faultyStore) Put(ctx context.Context, o blob.Object) error {
	if err := s.world.fault("upload", o.Key); err != nil {
		return err
	}
	return s.Store.Put(ctx, o)
}

type faultyWriter struct {
	*couch.Source
	world *world
}

func (s faultyWriter) WriteDocument(ctx context.Context, next attachsource.Revision) error {
	if err := s.world.fault("write-back", gjson.GetBytes(next.Doc, "_id").Str); err != nil {
		return err
	}
	return s.Source.WriteDocument(ctx, next)
}
