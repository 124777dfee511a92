package couch_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// foreignReplies are what proxies answer while they have no backend.
func foreignReplies() map[string]http.HandlerFunc {
	replies := map[string]http.HandlerFunc{
		"plain 404": http.NotFound,
		"redirect":  http.RedirectHandler("/maintenance.html", http.StatusFound).ServeHTTP,
		"a gateway's JSON": func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusNotFound)
			_, _ = io.WriteString(w, `{"message":"no route matched"}`)
		},
	}
	for _, status := range []int{200, 400, 401, 403, 404} {
		replies[fmt.Sprint("page with ", status)] = func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(status)
			_, _ = io.WriteString(w, "<html>Back soon</html>")
		}
	}
	return replies
}

func TestProxysOwnReplyIsAnOutageOnceTheServerWasReached(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		for name, reply := range foreignReplies() {
			var isDown atomic.Bool
			address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if isDown.Load() {
					server = reply
				}
				server.ServeHTTP(w, r)
			})
			f := follow(t, couch.Config{URL: address, Feed: couch.FeedNormal, PollInterval: 5 * time.Millisecond})
			outlast := func(p *couchflow.Pipeline) {
				testenv.Eventually(t, name+" is retried", func() bool {
					require.NotEqual(t, couchflow.StateHalted, p.Status().State, "%s: %v", name, p.Status().LastError)
					return p.Status().Counts.Retries > 10
				})
				isDown.Store(false)
				f.await("a", db.Put("a", `"n":1`))
			}

			isDown.Store(true)
			for _, err := range []error{f.pipeline().Check(t.Context()), f.pipeline().Run(t.Context())} {
				require.ErrorIs(t, err, couchflow.ErrNotSource, name)
				require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), "%s at first set-up", name)
			}

			isDown.Store(false)
			p, running := f.live()
			isDown.Store(true)
			outlast(p)
			require.NoError(t, running.Stop())

			isDown.Store(true) // The process restarts during the outage.
			p = f.pipeline()
			running = testenv.Run(t, p)
			outlast(p)
			require.NoError(t, running.Stop())
		}
	})
}

func TestJobOutlastsEachOutageOfTheFakeServer(t *testing.T) {
	t.Parallel()
	for fault, text := range map[couchtest.Fault]string{
		couchtest.NodeDown:      "412 Precondition Failed: progress not possible",
		couchtest.ProxyNotFound: "404 Not Found",
		couchtest.ProxyPage:     "not what a database would send",
		couchtest.ProxyRedirect: "302 Found",
	} {
		db, server := testenv.FakeCouchOf(t, couchtest.Config{})
		f := follow(t, couch.Config{URL: db.URL, Heartbeat: 300 * time.Millisecond})
		p, _ := f.live()
		end := server.Inject(fault)
		testenv.Eventually(t, "it reports "+text, func() bool { return reports(p, text) })
		end()
		f.await("a", db.Put("a", `"n":1`))
	}
}

func TestLoginsOfTheFakeServerExpireAndAreRenewedOnce(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	var tokens atomic.Int32
	source := newSource(t, couch.Config{URL: withoutLogin(db.URL), Credentials: func(context.Context) (auth.Credentials, error) {
		tokens.Add(1)
		return auth.Credentials{Token: server.NewToken()}, nil
	}})
	require.NoError(t, source.Check(t.Context()))
	server.ExpireLogins()
	require.NoError(t, source.Check(t.Context()))
	require.EqualValues(t, 2, tokens.Load())
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// This server is harsher than CouchDB: each request during the lockout starts it again.
func TestLockoutIsWaitedOutWithoutProlongingIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lockout = 5 * time.Minute
		lockedUntil, refusals := time.Now().Add(lockout), 0
		client := &http.Client{Transport: roundTripFunc(func(*http.Request) (*http.Response, error) {
			reply := httptest.NewRecorder()
			if time.Now().Before(lockedUntil) {
				lockedUntil = time.Now().Add(lockout)
				refusals++
				reply.WriteHeader(http.StatusForbidden)
				_, _ = io.WriteString(reply, `{"error":"forbidden","reason":"Account is temporarily locked due to multiple authentication failures"}`)
			} else {
				_, _ = io.WriteString(reply, `{"couchdb":"Welcome","results":[],"last_seq":"0","update_seq":"0"}`)
			}
			return reply.Result(), nil
		})}
		source := newSource(t, couch.Config{URL: "http://alice:secret@127.0.0.1/db", Client: client})
		for range 20 {
			require.ErrorContains(t, source.Check(t.Context()), "temporarily locked")
		}
		require.Equal(t, 1, refusals, "callers share the wait")

		p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}), quickRetries)
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Less(t, refusals, 10)
	})
}

func TestLockoutOfTheFakeServerIsTransient(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	server.Inject(couchtest.Lockout)
	for _, session := range []bool{false, true} {
		err := newSource(t, couch.Config{URL: db.URL, Server: couch.CouchDB, Session: session}).Check(t.Context())
		require.ErrorContains(t, err, "403 Forbidden: Account is temporarily locked")
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	}
}

func TestWrongPasswordCostsOneFailedLogin(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	var attempts atomic.Int32
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		attempts.Add(1)
		server.ServeHTTP(w, r)
	})
	err := follow(t, couch.Config{URL: address, Username: "mallory", Password: "hunter2"}).pipeline().Run(t.Context())
	require.ErrorContains(t, err, "401 Unauthorized: Name or password is incorrect")
	require.EqualValues(t, 1, attempts.Load())
}

// Such a stream never ends, and nginx holds its rows back until they fill a buffer.
func TestSlowStreamBehindABufferingNginxDelivers(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	db := testenv.RealCouch(t)
	address := testenv.Nginx(t, "proxy_pass http://backend; proxy_buffer_size 1m; proxy_buffers 4 1m;", db.URL)
	f := follow(t, couch.Config{URL: address, Feed: couch.FeedContinuous, Heartbeat: 500 * time.Millisecond})
	f.live()
	keepWriting(t, db, `"n":1`)
	f.await("a", db.Put("a", `"n":1`))
}

func TestEachModeWorksBehindNginx(t *testing.T) {
	testenv.FullOnly(t)
	parallelUnlessRealGateway(t)
	for name, directives := range testenv.NginxSetups() {
		t.Run(name, func(t *testing.T) {
			test := func(t *testing.T, db *testenv.Couch) {
				db.Fill("a/b c+d", 300)
				address := testenv.Nginx(t, directives, db.URL)
				pipelines := liveInEachMode(t, db, couch.Config{URL: address, Heartbeat: time.Second})
				fetching := follow(t, couch.Config{URL: address, Heartbeat: time.Second, IDsOnly: true})
				pipelines[fetching], _ = fetching.live()
				db.Put("live", `"n":1`)
				db.Delete("a/b c+d7")
				for f, p := range pipelines {
					f.awaitSame(p, db.Docs())
				}
			}
			t.Run("CouchDB", func(t *testing.T) { test(t, testenv.RealCouch(t)) })
			t.Run("Sync Gateway", func(t *testing.T) { test(t, testenv.RealGateway(t).NewDatabase(t, "")) })
			t.Run("couchtest as Sync Gateway", func(t *testing.T) { test(t, testenv.FakeGateway(t).NewDatabase(t, "")) })
		})
	}
}

func TestTransformerThatLooksUpADocumentRejectsNothingInAnOutage(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Put("place", `"name":"Oslo"`)
	var lookups atomic.Int32
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Path == "/" || lookups.Add(1) > 3 {
			server.ServeHTTP(w, r)
			return
		}
		w.Header().Set("Content-Length", "100")
		_, _ = io.WriteString(w, `{"cut`)
	})
	places, err := couch.New(couch.Config{URL: address})
	require.NoError(t, err)
	lookUp := couchflow.TransformerFunc(func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
		_, err := places.ReadDocument(ctx, "place")
		return c, err
	})
	p, _ := testsql.MemoryPipeline(t, db.URL, &testenv.Recorder{}, couchflow.WithTransformers(lookUp))
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, couchflow.Counts{Read: 1, Written: 1, Retries: 3}, p.Status().Counts)
}
