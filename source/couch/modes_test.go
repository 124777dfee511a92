package couch_test

import (
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func modesOf(db *testenv.Couch) []couch.FeedMode {
	stream := couch.FeedEventSource
	if db.Kind == couchtest.SyncGateway {
		stream = couch.FeedWebSocket
	}
	return []couch.FeedMode{couch.FeedNormal, couch.FeedLongpoll, couch.FeedContinuous, stream}
}

// liveInEachMode starts a pipeline for each mode that the server has.
func liveInEachMode(t *testing.T, db *testenv.Couch, cfg couch.Config) map[*follower]*couchflow.Pipeline {
	pipelines := map[*follower]*couchflow.Pipeline{}
	for _, cfg.Feed = range modesOf(db) {
		cfg.PollInterval = 20 * time.Millisecond
		f := follow(t, cfg)
		pipelines[f], _ = f.live()
	}
	return pipelines
}

func TestEachModeDeliversLiveChangesOverItsOwnRequest(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 20)
		address, queries := recordFeed(t, db)
		pipelines := liveInEachMode(t, db, couch.Config{URL: address, Heartbeat: time.Minute})
		modes := func() map[string]int {
			counts := map[string]int{}
			for _, q := range queries() {
				counts[q.Get("feed")]++
			}
			return counts
		}
		testenv.Eventually(t, "each mode is asked for", func() bool { return len(modes()) == 4 })

		db.Fill("burst", 300)
		big, gone := db.Put("big", `"text":"`+strings.Repeat("x", 5<<20)+`"`), db.Delete("doc1")
		want := db.Docs()
		for f, p := range pipelines {
			f.await("big", big)
			require.Equal(t, couchflow.Delete, f.await("doc1", gone).Op)
			testenv.Eventually(t, "all arrive", func() bool { return p.Status().Counts.Written == 322 })
			testenv.RequireSame(t, want, f.Docs(t))
			require.NoError(t, p.Status().LastError, f.cfg.Feed)
		}
		for mode, requests := range modes() {
			require.True(t, mode == "" || mode == "longpoll" || requests == 1, "%d requests of %s", requests, mode)
		}
	})
}

func TestIdleFeedsAreRenewedWithoutErrors(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		t.Parallel()
		db.Put("first", `"n":1`)
		pipelines := liveInEachMode(t, db, couch.Config{URL: db.URL, Heartbeat: time.Second})
		idleFrom := time.Now()
		for _, p := range pipelines {
			testenv.Eventually(t, "it has been idle for long", func() bool { return p.Status().LastProgress.Sub(idleFrom) > 3*time.Second })
		}
		rev := db.Put("second", `"n":2`)
		for f, p := range pipelines {
			f.await("second", rev)
			require.Len(t, f.Changes(), 2)
			require.NoError(t, p.Status().LastError, f.cfg.Feed)
		}
	})
}

func TestEachModeSurvivesACrashOfTheServer(t *testing.T) {
	testenv.FullOnly(t)
	for _, kind := range []testserver.Kind{testserver.CouchDB, testserver.SyncGateway} {
		t.Run(kind.Name, func(t *testing.T) {
			server := testenv.Private(t, kind)
			var db *testenv.Couch
			if server.AdminURL == "" {
				db = testenv.NewCouch(t, server.URL)
			} else {
				db = testenv.Gateway{Public: server.URL, Admin: server.AdminURL}.NewDatabase(t, "")
			}
			pipelines := liveInEachMode(t, db, couch.Config{URL: db.URL})
			rev := db.Put("before", `"n":1`)
			for f := range pipelines {
				f.await("before", rev)
			}

			server.Crash()
			for _, p := range pipelines {
				testenv.Eventually(t, "the outage shows", func() bool { return p.Status().State == couchflow.StateRetrying })
			}
			require.NoError(t, server.Resume(t.Context()))
			rev = db.Put("after", `"n":2`)
			for f := range pipelines {
				f.await("after", rev)
			}
		})
	}
}

func TestFeedThatSendsOnlyHeartbeatsIsReplaced(t *testing.T) {
	t.Parallel()
	for mode, text := range map[couch.FeedMode][2]string{
		couch.FeedLongpoll: {`{"results":[`, "\n"}, couch.FeedContinuous: {"", "\n"}, couch.FeedEventSource: {"", "event: heartbeat\ndata: \n\n"},
	} {
		db, deaf := testenv.FakeCouch(t), make(chan struct{}, 100)
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if !r.URL.Query().Has("feed") {
				server.ServeHTTP(w, r)
				return
			}
			deaf <- struct{}{}
			_, err := io.WriteString(w, text[0])
			for beat := time.Tick(10 * time.Millisecond); err == nil; <-beat {
				_, _ = io.WriteString(w, text[1])
				err = http.NewResponseController(w).Flush()
			}
		})
		f := follow(t, couch.Config{URL: address, Feed: mode, Heartbeat: 300 * time.Millisecond})
		_, running := f.live()
		<-deaf
		f.await("a", db.Put("a", `"n":1`))
		require.NoError(t, running.Stop())
	}
}

func TestFeedsSurviveWhatStallsSyncGateway(t *testing.T) {
	parallelUnlessRealGateway(t)
	db := testenv.RealGateway(t).NewDatabase(t, "")
	pipelines := liveInEachMode(t, db, couch.Config{URL: db.URL, Heartbeat: time.Second})
	for _, disturb := range [][]string{{"/_config"}, {"/_offline", "/_online"}} {
		rev := db.Put("a", `"n":1`)
		for f := range pipelines {
			f.await("a", rev)
		}
		for _, path := range disturb {
			db.Must(http.MethodPost, path, `{"revs_limit":77}`)
		}
		testenv.Eventually(t, "it is online", func() bool { return strings.Contains(string(db.Must(http.MethodGet, "/", "")), `"Online"`) })
		rev = db.Put("b", `"n":2`)
		for f := range pipelines {
			f.await("b", rev)
		}
	}
}

func TestSilentStreamIsAFailureAndIsReplaced(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		for _, mode := range []couch.FeedMode{couch.FeedContinuous, couch.FeedWebSocket} {
			var spoiled atomic.Bool
			address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if r.URL.Query().Has("feed") && !spoiled.Swap(true) {
					<-r.Context().Done()
					return
				}
				server.ServeHTTP(w, r)
			})
			f := follow(t, couch.Config{URL: address, Feed: mode, Heartbeat: 700 * time.Millisecond})
			p, running := f.live()
			f.await("a", db.Put("a", `"n":1`))
			require.ErrorContains(t, p.Status().LastError, "fell silent")
			require.NoError(t, running.Stop())
		}
	})
}

func TestServerIsDetectedAndAskedOnlyForWhatItHas(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		identity, err := newSource(t, couch.Config{URL: db.URL}).Identify(t.Context())
		require.NoError(t, err)
		require.Equal(t, []string{string(db.Kind), db.Name}, []string{identity.Server, identity.Database})

		lacking := couch.FeedWebSocket
		if db.Kind == couchtest.SyncGateway {
			lacking = couch.FeedEventSource
		}
		err = follow(t, couch.Config{URL: db.URL, Feed: lacking}).pipeline().Run(t.Context())
		require.ErrorContains(t, err, "has no "+string(lacking)+" feed; it has continuous")
	})
}

func TestNamedServerNeedsNoRootPage(t *testing.T) {
	t.Parallel()
	db := testenv.FakeGateway(t).NewDatabase(t, "")
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Path == "/" {
			server = http.NotFoundHandler()
		}
		server.ServeHTTP(w, r)
	})
	require.ErrorContains(t, newSource(t, couch.Config{URL: address}).Check(t.Context()), "set Server")
	identity, err := newSource(t, couch.Config{URL: address, Server: couch.AppServices}).Identify(t.Context())
	require.NoError(t, err)
	require.Equal(t, "app_services", identity.Server)
}
