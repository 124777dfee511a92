package couch_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

type corrupter func(w http.ResponseWriter, r *http.Request, server http.Handler)

// isFeedRequest tells the feed's own requests from those that check its position.
func isFeedRequest(r *http.Request) bool {
	return r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, "/_changes") && r.Header.Get("Cache-Control") == ""
}

// corruptFeed lets corrupt answer the nth GET of the feed, counting from 1.
func corruptFeed(t *testing.T, db *testenv.Couch, nth int32, corrupt corrupter) string {
	var requests atomic.Int32
	return testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if isFeedRequest(r) && requests.Add(1) == nth {
			r.Header.Del("Accept-Encoding")
			corrupt(w, r, server)
			return
		}
		server.ServeHTTP(w, r)
	})
}

func firstRows(answer []byte, n int) []byte {
	return bytes.Join(bytes.SplitAfter(answer, []byte("\n"))[:n+1], nil)
}

func TestCorruptResponseLosesNothing(t *testing.T) {
	parallelUnlessRealGateway(t)
	for name, tt := range map[string]struct {
		corrupt corrupter
		want    string
	}{
		"the body ends cleanly after 8 of 10 rows": {func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			_, _ = w.Write(firstRows(testenv.Answer(server, r), 8))
		}, "after 8 rows: unexpected EOF"},
		"the connection is cut after 8 rows": {func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			_, _ = w.Write(firstRows(testenv.Answer(server, r), 8))
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		}, "unexpected EOF"},
		"an error follows 8 rows": {func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			_, _ = w.Write(append(firstRows(testenv.Answer(server, r), 8), `{"error":"timeout","reason":"no shard"}`...))
		}, "gave up: timeout no shard"},
		"two rows, then silence": {func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			_, _ = w.Write(firstRows(testenv.Answer(server, r), 2))
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}, "fell silent for 3s"},
		"no headers at all": {func(_ http.ResponseWriter, r *http.Request, _ http.Handler) { <-r.Context().Done() }, "fell silent"},
		"a proxy's page with status 200": {func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			_, _ = io.WriteString(w, "<html>Please wait</html>")
		}, "not a changes feed"},
		"valid JSON without last_seq": {func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			_, _ = io.WriteString(w, `{"results":[]}`)
		}, "no last_seq"},
		"503": {func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			http.Error(w, "down", http.StatusServiceUnavailable)
		}, "503 Service Unavailable"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
				db.Fill("doc", 10)
				f := follow(t, couch.Config{URL: corruptFeed(t, db, 1, tt.corrupt), Heartbeat: time.Second})
				p := f.pipeline()
				require.NoError(t, p.CatchUp(t.Context()))
				testenv.RequireSame(t, db.Docs(), f.Docs(t))
				require.ErrorContains(t, p.Status().LastError, tt.want)
			})
		})
	}
}

func TestFeedThatIsAlwaysCutStillGetsThrough(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		for i := range 20 {
			db.Bulk(fmt.Sprintf(`{"_id":"large%d","text":%q}`, i, strings.Repeat("x", 50_000)))
		}
		f := follow(t, couch.Config{URL: testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			answer := testenv.Answer(server, r)
			_, _ = w.Write(answer[:min(len(answer), 400_000)])
		})})
		f.catchUp(couchflow.WithMemoryBudget(1 << 20))
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
	})
}

func TestDatabaseReplacedBetweenTwoPagesIsNoticedBeforeCatchingUp(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t) // Its time of creation differs even within a second.
	db.Fill("old", 20)
	f := follow(t, couch.Config{URL: corruptFeed(t, db, 2, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		db.Recreate()
		db.Fill("new", 40)
		server.ServeHTTP(w, r)
	})})
	require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceReset)
}

func TestCancelDuringAHandshakeLeavesNoConnection(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	running := testenv.Run(t, follow(t, couch.Config{URL: "https://" + listener.Addr().String() + "/db"}).pipeline())
	conn, err := listener.Accept()
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(t, running.Stop())

	require.NoError(t, conn.SetReadDeadline(time.Now().Add(10*time.Second))) // Sooner than the handshake would time out.
	_, err = io.Copy(io.Discard, conn)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestFeedThatRewindsDropsNothingForLookingOld(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 100)
		f := follow(t, couch.Config{URL: db.URL, PageSize: 10})
		f.catchUp()
		db.Put("doc5", `"n":"new"`)
		f.cfg.URL = corruptFeed(t, db, 1, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			query := r.URL.Query()
			query.Set("since", "0")
			r.URL.RawQuery = query.Encode()
			server.ServeHTTP(w, r)
		})
		f.catchUp()
		require.Len(t, f.Changes(), 200)
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
	})
}

// recordFeed returns the queries of the requests for the feed.
func recordFeed(t *testing.T, db *testenv.Couch) (address string, queries func() []url.Values) {
	var mu sync.Mutex
	var seen []url.Values
	address = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/_changes") {
			mu.Lock()
			seen = append(seen, r.URL.Query())
			mu.Unlock()
		}
		server.ServeHTTP(w, r)
	})
	return address, func() []url.Values {
		mu.Lock()
		defer mu.Unlock()
		return seen
	}
}

func TestCatchingUpIsTunedAndReadsAheadOfTheSink(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 3000)
		address, queries := recordFeed(t, db)
		release := make(chan struct{})
		defer close(release)
		testenv.Run(t, follow(t, couch.Config{URL: address}).pipelineTo(couchflow.SinkFunc(func(context.Context, couchflow.Batch) error {
			<-release
			return nil
		})))
		testenv.Eventually(t, "it polls", func() bool { return len(queries()) == 5 })

		var got []string
		for _, q := range queries() {
			require.Equal(t, "true", q.Get("include_docs"))
			got = append(got, fmt.Sprint(q["feed"], q.Has("seq_interval") && q.Get("seq_interval") != "1", q["buffer_response"]))
		}
		require.Equal(t, []string{"[] false []", "[] true [true]", "[] true [true]", "[] true [true]", "[longpoll] false []"}, got)
	})
}

func TestPagesFollowTheSizeOfDocuments(t *testing.T) {
	t.Parallel()
	const pageBytes = 256 << 10
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("small", 200)
		for i := range 30 {
			db.Bulk(fmt.Sprintf(`{"_id":"large%d","text":%q}`, i, strings.Repeat("x", 60_000)))
		}
		db.Bulk(fmt.Sprintf(`{"_id":"huge","text":%q}`, strings.Repeat("x", 5<<20)))
		feed, err := newSource(t, couch.Config{URL: db.URL}).Open(t.Context(), couchflow.OpenRequest{PageBytes: pageBytes})
		require.NoError(t, err)
		defer func() { require.NoError(t, feed.Close()) }()

		var got testenv.Recorder
		for page := (couchflow.Page{}); !page.CaughtUp; {
			page, err = feed.Next(t.Context())
			require.NoError(t, err)
			require.NoError(t, got.Write(t.Context(), couchflow.Batch{Changes: page.Changes}))
			bodies, largest := 0, 0
			for _, c := range page.Changes {
				bodies, largest = bodies+len(c.Doc), max(largest, len(c.Doc))
			}
			require.LessOrEqual(t, bodies, page.Bytes)
			require.LessOrEqual(t, bodies, max(pageBytes, 2*largest))
		}
		testenv.RequireSame(t, db.Docs(), got.Docs(t))
	})
}

// scripted is a server whose feed a function writes.
func scripted(t *testing.T, info string, changes http.HandlerFunc) string {
	mux := http.NewServeMux()
	mux.HandleFunc("/db/{$}", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, info) })
	mux.HandleFunc("/{$}", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"couchdb":"Welcome"}`) })
	mux.HandleFunc("/db/_changes", changes)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL + "/db"
}

const farAhead = `{"update_seq":"999999999-x"}`

func TestEndlessLargeDocumentsPauseAtTheBudgetAndThatIsNotSilence(t *testing.T) {
	const budget, heartbeat = 16 << 20, 200 * time.Millisecond
	text := strings.Repeat("x", 1<<20)
	var sent, requests atomic.Int32
	address := scripted(t, farAhead, func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		_, err := io.WriteString(w, `{"results":[`)
		for ; err == nil; sent.Add(1) { // It even ignores the limit.
			_, err = fmt.Fprintf(w, `{"seq":null,"id":"%d","doc":{"_rev":"1-a","text":"%s"}},`, sent.Load(), text)
		}
	})
	release := make(chan struct{})
	p := follow(t, couch.Config{URL: address, Heartbeat: heartbeat}).pipelineTo(couchflow.SinkFunc(func(context.Context, couchflow.Batch) error {
		<-release
		return nil
	}), couchflow.WithMemoryBudget(budget))
	testenv.Run(t, p)
	testenv.Eventually(t, "the budget is used", func() bool { return p.Status().PendingBytes >= budget/4*3 })
	full := time.Now()
	testenv.Eventually(t, "the watchdog has had its time", func() bool { return time.Since(full) > 5*heartbeat })
	require.LessOrEqual(t, p.Status().Counts.Read, int64(budget>>20))
	require.LessOrEqual(t, sent.Load(), int32(64), "the rest is in the buffers of the sockets")

	close(release)
	testenv.Eventually(t, "reading goes on", func() bool { return p.Status().Counts.Written > 100 })
	require.EqualValues(t, 1, requests.Load())
}

func TestPositionsGoBackUnchanged(t *testing.T) {
	t.Parallel()
	token := "12-" + strings.Repeat("g1AA+/=&", 750)
	for lastSeq, want := range map[string]string{`7`: "7", `"7"`: "7", `"40::43"`: "40::43", `"90:15"`: "90:15", strconv.Quote(token): token, `[3,"g1"]`: `[3,"g1"]`} {
		var since atomic.Value
		f := follow(t, couch.Config{URL: scripted(t, farAhead, func(w http.ResponseWriter, r *http.Request) {
			since.Store(r.URL.Query().Get("since"))
			_, _ = fmt.Fprintf(w, `{"results":[],"last_seq":%s}`, lastSeq)
		})})
		f.catchUp()
		f.catchUp()
		require.Equal(t, want, since.Load())
	}
}

func TestPositionPastTheEndIsAResetExceptInACluster(t *testing.T) {
	t.Parallel()
	for copies, want := range map[int]error{1: couchflow.ErrSourceReset, 3: nil} {
		address := scripted(t, fmt.Sprintf(`{"update_seq":"3-x","cluster":{"n":%d}}`, copies), func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, `{"results":[],"last_seq":"5000-x"}`)
		})
		require.ErrorIs(t, follow(t, couch.Config{URL: address, Since: "5000-x"}).pipeline().CatchUp(t.Context()), want)
	}
}

func TestOtherServicesAndRedirectsAreFatal(t *testing.T) {
	t.Parallel()
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the redirect was followed") }))
	defer elsewhere.Close()
	for want, address := range map[string]string{
		"not what a database would send": scripted(t, "<html></html>", http.NotFound),
		"this is no database":            scripted(t, `{"couchdb":"Welcome"}`, http.NotFound),
		"redirects are not followed":     scripted(t, farAhead, http.RedirectHandler(elsewhere.URL, http.StatusFound).ServeHTTP),
		"HTTP response to HTTPS client":  strings.Replace(elsewhere.URL, "http:", "https:", 1) + "/db",
	} {
		err := follow(t, couch.Config{URL: address, Username: "u", Password: "p"}).pipeline().Run(t.Context())
		require.ErrorContains(t, err, want)
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	}
}

func TestRowPastTheSizeLimitIsAClearError(t *testing.T) {
	testenv.FullOnly(t)
	megabyte := bytes.Repeat([]byte("x"), 1<<20)
	err := follow(t, couch.Config{URL: scripted(t, farAhead, func(w http.ResponseWriter, _ *http.Request) {
		_, err := io.WriteString(w, `{"results":[{"id":"endless","doc":{"text":"`)
		for err == nil {
			_, err = w.Write(megabyte)
		}
	})}).pipeline().Run(t.Context())
	require.ErrorContains(t, err, "larger than the limit of 128 MiB")
}

func TestBodyPastTheNestingLimitIsRejectedAlone(t *testing.T) {
	t.Parallel()
	nested := func(depth int) string { return strings.Repeat("[", depth-1) + strings.Repeat("]", depth-1) }
	f, queue := follow(t, couch.Config{URL: scripted(t, farAhead, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintf(w, `{"results":[{"id":"fits","doc":{"_rev":"1-a","text":"\"%s","v":%s}},{"id":"deep","doc":{"_rev":"1-a","v":%s}}],"last_seq":1,"pending":0}`,
			strings.Repeat("[", 30_000), nested(20_000), nested(20_001))
	})}), dlq.NewMemory()
	f.catchUp(couchflow.WithDLQ(queue))
	require.Len(t, f.Changes(), 1)
	deadLetters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "test"})
	require.NoError(t, err)
	require.Equal(t, []string{"deep", "couch: the body is nested deeper than the limit of 20000 levels"}, []string{deadLetters[0].Change.ID, deadLetters[0].Cause})
}
