package webhook_test

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/source/couch"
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
		test(t, service, newStoreSink(t, service.start(t)))
	})
}

func newStoreSink(t *testing.T, address string) couchflow.Sink {
	store, err := httpblob.New(httpblob.Config{URL: address})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, store.Close()) })
	sink, err := object.New(object.Config{Store: store, Key: "{doc_id}"})
	require.NoError(t, err)
	return sink
}

// tombstones returns n deleted documents, for [testenv.Couch.Replicate].
func tombstones(n int) (docs []string) {
	for i := range n {
		docs = append(docs, fmt.Sprintf(`{"_id":"gone%d","_rev":"2-a","_deleted":true}`, i))
	}
	return docs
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
		p, _ := testsql.MemoryPipeline(t, db.URL, sink)
		catchUpThroughOutage(t, p, service)
		require.False(t, service.has("a"))
	})
}

func TestWritesAndDeletesOutliveAProxys404(t *testing.T) {
	eachSink(t, func(t *testing.T, service *backend, sink couchflow.Sink) {
		db := testenv.FakeCouch(t)
		db.Put("old", `"n":1`)
		p, _ := testsql.MemoryPipeline(t, db.URL, sink)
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
	testenv.FullOnly(t)
	eachSink(t, func(t *testing.T, service *backend, sink couchflow.Sink) {
		db := testenv.FakeCouch(t)
		db.Replicate(tombstones(2000)...)
		db.Put("live", `"n":1`)
		p, _ := testsql.MemoryPipeline(t, db.URL, sink)
		running := testenv.Run(t, p)
		testenv.Eventually(t, "the whole load", func() bool { return p.Status().Counts.Written == 2001 })
		require.NoError(t, running.Stop())
		require.True(t, service.has("live"))
	})
}

func TestWaitingDeletesUseNoAttemptsAndLetAWriteConfirmThem(t *testing.T) {
	t.Parallel()
	// The service answers OPTIONS with its usual 404, so only the write can show that it is up.
	for name, newTarget := range map[string]func(address string) couchflow.Sink{
		"webhook": func(address string) couchflow.Sink { return newSink(t, webhook.Config{URL: address + "/{doc_id}"}) },
		"store":   func(address string) couchflow.Sink { return newStoreSink(t, address) },
	} {
		for _, batchSize := range []int{1, 500} {
			t.Run(fmt.Sprint(name, " in batches of ", batchSize), func(t *testing.T) {
				const unknown = 500
				deletes, repeated := map[string]int{}, atomic.Int32{}
				s := serve(t, func(w http.ResponseWriter, r received) {
					if r.Method == http.MethodDelete {
						deletes[r.URL.Path]++
						if deletes[r.URL.Path] == 2 {
							repeated.Add(1)
						}
					}
					if r.Method != http.MethodPut {
						w.WriteHeader(http.StatusNotFound)
					}
				})
				db := testenv.FakeCouch(t)
				db.Replicate(tombstones(unknown)...)
				p, _ := testsql.MemoryPipeline(t, db.URL, newTarget(s.url), couchflow.WithLimits(couchflow.Limits{MaxChanges: batchSize}),
					couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MaxAttempts: 1}))
				running := testenv.Run(t, p)
				testenv.Eventually(t, "every delete has been tried twice", func() bool { return repeated.Load() == unknown })
				require.ErrorContains(t, p.Status().LastError, "404 Not Found")
				require.Zero(t, p.Status().Counts.Written)

				db.Put("live", `"n":1`)
				testenv.Eventually(t, "the whole load", func() bool { return p.Status().Counts.Written == unknown+1 })
				require.NoError(t, running.Stop())
			})
		}
	}
}

func TestAWaitingDeleteHoldsBackOnlyItsOwnDocumentInABatch(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, r received) {
		if r.Method != http.MethodPut {
			w.WriteHeader(http.StatusNotFound)
		}
	})
	changes := []couchflow.Change{change("a", couchflow.Delete), change("a", couchflow.Upsert), change("b", couchflow.Upsert)}
	var failed *couchflow.BatchError
	require.ErrorAs(t, newSink(t, webhook.Config{URL: s.url + "/{doc_id}"}).Write(t.Context(), couchflow.Batch{Changes: changes}), &failed)
	require.Equal(t, []int{0, 1}, slices.Sorted(maps.Keys(failed.Failed)))
}

func TestJobThatRestartsDuringAnOutageOf404sDoesNotHalt(t *testing.T) {
	db, checkpoints := testenv.FakeCouch(t), checkpoint.NewMemory()
	var notFoundsLeft atomic.Int32
	s := serve(t, func(w http.ResponseWriter, _ received) {
		if notFoundsLeft.Add(-1) >= 0 {
			w.WriteHeader(http.StatusNotFound)
		}
	})
	runNewProcess := func() error {
		source, err := couch.New(couch.Config{URL: db.URL})
		require.NoError(t, err)
		p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithCheckpoints(checkpoints),
			couchflow.WithSink(newSink(t, webhook.Config{URL: s.url + "/{doc_id}"})))
		require.NoError(t, err)
		return p.CatchUp(t.Context())
	}
	db.Fill("first", 1)
	notFoundsLeft.Store(1)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(runNewProcess()), "the address of a new job is probably wrong")
	require.NoError(t, runNewProcess())

	db.Fill("second", 1)
	notFoundsLeft.Store(2)
	require.NoError(t, runNewProcess())
}
