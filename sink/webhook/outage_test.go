package webhook_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/internal/testenv"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/webhook"
)

// A backend keeps documents by id, and answers 404 to the delete of one that it lacks.
// While it is down it cuts every connection.
type backend struct {
	docs   sync.Map
	isDown atomic.Bool
	// refused counts the requests that it has cut.
	refused atomic.Int32
}

func (b *backend) has(id string) bool {
	_, ok := b.docs.Load(id)
	return ok
}

// start returns the address of a real nginx, which answers 404 while the backend is down.
func (b *backend) start(t *testing.T) string {
	mux := http.NewServeMux()
	mux.HandleFunc("PUT /{id}", func(_ http.ResponseWriter, r *http.Request) { b.docs.Store(r.PathValue("id"), true) })
	mux.HandleFunc("DELETE /{id}", func(w http.ResponseWriter, r *http.Request) {
		if _, had := b.docs.LoadAndDelete(r.PathValue("id")); !had {
			http.NotFound(w, r)
		}
	})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if b.isDown.Load() {
			b.refused.Add(1)
			panic(http.ErrAbortHandler)
		}
		mux.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return testenv.Nginx(t, `proxy_pass http://backend; error_page 502 =404 /down; location = /down { return 404; }`, server.URL)
}

// eachSink runs a test with the webhook sink, and with an object sink on the HTTP store.
func eachSink(t *testing.T, test func(t *testing.T, service *backend, sink couchflow.Sink)) {
	t.Run("webhook", func(t *testing.T) {
		service := &backend{}
		test(t, service, newSink(t, webhook.Config{URL: service.start(t) + "/{doc_id}"}))
	})
	t.Run("store", func(t *testing.T) {
		service := &backend{}
		store, err := httpblob.New(httpblob.Config{URL: service.start(t)})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, store.Close()) })
		sink, err := object.New(object.Config{Store: store, Key: "{doc_id}"})
		require.NoError(t, err)
		test(t, service, sink)
	})
}

// catchUpThroughOutage brings the backend back once it has missed some requests.
func catchUpThroughOutage(t *testing.T, p *couchflow.Pipeline, service *backend) {
	service.isDown.Store(true)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	result := make(chan error, 1)
	go func() { result <- p.CatchUp(ctx) }()
	testenv.Eventually(t, "requests during the outage", func() bool { return service.refused.Load() >= 6 || len(result) > 0 })
	service.isDown.Store(false)
	require.NoError(t, <-result)
}

func TestLoneDeleteOutlivesAProxys404(t *testing.T) {
	eachSink(t, func(t *testing.T, service *backend, sink couchflow.Sink) {
		db := testenv.FakeCouch(t)
		db.Put("a", `"n":1`)
		db.Delete("a")
		service.docs.Store("a", true)
		p, _ := testenv.MemoryPipeline(t, db.URL, sink)
		catchUpThroughOutage(t, p, service)
		require.False(t, service.has("a"))
	})
}

func TestWritesAndDeletesOutliveAProxys404(t *testing.T) {
	eachSink(t, func(t *testing.T, service *backend, sink couchflow.Sink) {
		db := testenv.FakeCouch(t)
		db.Put("old", `"n":1`)
		p, _ := testenv.MemoryPipeline(t, db.URL, sink)
		require.NoError(t, p.CatchUp(t.Context()))
		db.Delete("old")
		db.Put("new", `"n":1`)
		catchUpThroughOutage(t, p, service)
		require.False(t, service.has("old"))
		require.True(t, service.has("new"))
		require.Zero(t, p.Status().DeadLetters)
	})
}

func TestTombstonesOfUnknownDocumentsDoNotBlockAFirstLoad(t *testing.T) {
	eachSink(t, func(t *testing.T, service *backend, sink couchflow.Sink) {
		db := testenv.FakeCouch(t)
		var tombstones []string
		for i := range 2000 {
			tombstones = append(tombstones, fmt.Sprintf(`{"_id":"gone%d","_rev":"2-a","_deleted":true}`, i))
		}
		db.Replicate(tombstones...)
		db.Put("live", `"n":1`)
		p, _ := testenv.MemoryPipeline(t, db.URL, sink)
		running := testenv.Run(t, p)
		testenv.Eventually(t, "the whole load", func() bool { return p.Status().Counts.Written == 2001 })
		require.NoError(t, running.Stop())
		require.True(t, service.has("live"))
	})
}
