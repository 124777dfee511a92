package couch_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func TestIDsOnlyFetchesInBulkAndKeepsPagesSmall(t *testing.T) {
	parallelUnlessRealGateway(t)
	const pageBytes = 128 << 10
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("small", 300)
		for i := range 20 {
			db.Bulk(fmt.Sprintf(`{"_id":"large%d","text":%q}`, i, strings.Repeat("x", 50_000)))
		}
		db.Delete("small7")
		var bulk, single atomic.Int32
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			switch {
			case r.URL.Query().Has("include_docs"):
				t.Errorf("it asked for bodies: %s", r.URL)
			case strings.HasSuffix(r.URL.Path, "/_bulk_get"):
				bulk.Add(1)
			case r.URL.Query().Has("rev"):
				single.Add(1)
			}
			server.ServeHTTP(w, r)
		})
		feed, err := newSource(t, couch.Config{URL: address, IDsOnly: true, FetchSize: 50}).Open(t.Context(), couchflow.OpenRequest{PageBytes: pageBytes})
		require.NoError(t, err)
		defer func() { require.NoError(t, feed.Close()) }()

		var got testenv.Recorder
		for page := (couchflow.Page{}); !page.CaughtUp; {
			page, err = feed.Next(t.Context())
			require.NoError(t, err)
			require.NoError(t, got.Write(t.Context(), couchflow.Batch{Changes: page.Changes}))
			size := 0
			for _, c := range page.Changes {
				size += len(c.Doc)
			}
			require.Less(t, size, pageBytes+51_000)
		}
		testenv.RequireSame(t, db.Docs(), got.Docs(t))
		require.Len(t, got.Changes(), 320)
		if db.Kind == couchtest.EdgeServer {
			require.Zero(t, bulk.Load())
		} else {
			require.Less(t, bulk.Load()+single.Load(), int32(30))
		}
	})
}

// rewriting lets edit change the body of each request, and of its reply.
func rewriting(t *testing.T, db *testenv.Couch, editRequest, editReply func(r *http.Request, body []byte) []byte) string {
	return testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		body, _ := io.ReadAll(r.Body)
		body = editRequest(r, body)
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
		r.Header.Del("Accept-Encoding")
		reply := httptest.NewRecorder()
		server.ServeHTTP(reply, r)
		w.Header().Set("Content-Type", reply.Header().Get("Content-Type"))
		w.WriteHeader(reply.Code)
		_, _ = w.Write(editReply(r, reply.Body.Bytes()))
	})
}

func unchanged(_ *http.Request, body []byte) []byte { return body }

func TestBulkReadThatLacksADocumentIsRetriedAndReported(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 3)
		var mended atomic.Bool
		f := follow(t, couch.Config{IDsOnly: true, URL: rewriting(t, db, func(_ *http.Request, body []byte) []byte {
			if mended.Load() {
				return body
			}
			return bytes.ReplaceAll(body, []byte(`"doc1"`), []byte(`"doc2"`))
		}, unchanged)})
		p := f.pipeline()
		testenv.Run(t, p)
		testenv.Eventually(t, "it has retried", func() bool { return p.Status().Counts.Retries > 2 })
		require.ErrorContains(t, p.Status().LastError, `"doc1"`)
		require.Equal(t, []string{"none", ""}, []string{f.ops("doc1"), p.Status().Position})

		mended.Store(true)
		testenv.Eventually(t, "all three arrive", func() bool { return len(f.ids()) == 3 })
	}
	testenv.EachCouch(t, test)
	testenv.EachGateway(t, test)
}

func TestRowWithoutABodyIsFetched(t *testing.T) {
	parallelUnlessRealGateway(t)
	body := regexp.MustCompile(`,"doc":\{[^}]*"_id":"doc1"[^}]*\}`)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 3)
		for _, replacement := range []string{``, `,"doc":null`, `,"doc":{"error":"internal"}`} {
			var spoiled atomic.Bool
			f := follow(t, couch.Config{URL: rewriting(t, db, unchanged, func(_ *http.Request, reply []byte) []byte {
				spoiled.CompareAndSwap(false, body.Match(reply))
				return body.ReplaceAll(reply, []byte(replacement))
			})})
			f.catchUp()
			require.True(t, spoiled.Load())
			testenv.RequireSame(t, db.Docs(), f.Docs(t))
		}
	})
}

func TestRevisionThatIsGoneGivesWayToTheCurrentOne(t *testing.T) {
	parallelUnlessRealGateway(t)
	revision := regexp.MustCompile(`"rev":"1-[0-9a-f]+"`)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 3)
		f := follow(t, couch.Config{IDsOnly: true, URL: rewriting(t, db, unchanged, func(r *http.Request, reply []byte) []byte {
			if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, "/_changes") {
				return revision.ReplaceAll(reply, []byte(`"rev":"1-00000000000000000000000000000000"`))
			}
			return reply
		})})
		f.catchUp()
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
	})
}

func TestBodiesAreNotFetchedFarAheadOfRevisionsThatAreGone(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	for i := range 16 {
		db.Bulk(fmt.Sprintf(`{"_id":"doc%x","text":%q}`, i, strings.Repeat("x", 60_000)))
	}
	var bulkReads atomic.Int32
	gone := regexp.MustCompile(`("id":"doc[0-4]","rev":)"[^"]*"`)
	address := rewriting(t, db, func(r *http.Request, body []byte) []byte {
		if strings.HasSuffix(r.URL.Path, "/_bulk_get") && bytes.Contains(body, []byte(`"rev"`)) {
			bulkReads.Add(1)
		}
		return gone.ReplaceAll(body, []byte(`$1"1-0"`))
	}, unchanged)
	feed, err := newSource(t, couch.Config{URL: address, IDsOnly: true}).Open(t.Context(), couchflow.OpenRequest{PageBytes: 100_000})
	require.NoError(t, err)
	defer func() { require.NoError(t, feed.Close()) }()
	for delivered := 0; delivered < 5; {
		page, err := feed.Next(t.Context())
		require.NoError(t, err)
		delivered += len(page.Changes)
	}
	require.EqualValues(t, 1, bulkReads.Load())
}

func TestPanicInATokenFunctionIsAnError(t *testing.T) {
	t.Parallel()
	server := couchtest.NewServer(couchtest.Config{Kind: couchtest.EdgeServer})
	defer server.Close()
	_, err := server.DB("db").Put("a", `{}`)
	require.NoError(t, err)
	for _, fatalCall := range []int32{1, 4, 5} { // The last is that for the document.
		var calls atomic.Int32
		f := follow(t, couch.Config{URL: server.DB("db").URL(), IDsOnly: true, Token: func(context.Context) (string, error) {
			if calls.Add(1) >= fatalCall {
				panic("boom")
			}
			return "token", nil
		}})
		require.ErrorContains(t, f.pipeline().CatchUp(t.Context()), "panic: boom")
	}
}

func TestEveryChangeHasASequenceThatDiffersWhenARevisionReturns(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		f, seqs := follow(t, couch.Config{URL: db.URL}), map[string]bool{}
		for i, write := range []func(){
			func() { db.Replicate(`{"_id":"a","_rev":"1-aa"}`) }, func() { db.Replicate(`{"_id":"a","_rev":"1-bb"}`) }, func() { db.Delete("a") },
		} {
			db.Fill(fmt.Sprint("before", i, "-"), 100)
			write()
			f.catchUp()
			seqs[f.Last("a").Seq] = true
		}
		require.Equal(t, "1-aa", f.Last("a").Rev)
		require.Len(t, seqs, 3)
		require.NotContains(t, seqs, "")
	})
}

func TestLocalDocumentsAreComparedAndSetOnSyncGateway(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		source := newSource(t, couch.Config{URL: db.URL})
		require.NoError(t, source.PutLocal(t.Context(), "x", []byte(`{}`)))
		for name, doc := range map[string]string{"x": `{"_rev":"0-9"}`, "expired": `{"_rev":"0-1"}`} {
			err := source.PutLocal(t.Context(), name, []byte(doc))
			require.Error(t, err)
			require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), "the store reads it again")
		}
	})
}

func TestEdgeServerHasNoPlaceForCheckpoints(t *testing.T) {
	t.Parallel()
	source := newSource(t, couch.Config{URL: "http://127.0.0.1:1/db", Server: couch.EdgeServer})
	_, err := checkpoint.NewLocal(source).Load(t.Context(), "test")
	require.ErrorContains(t, err, "Edge Server has no _local documents")
}
