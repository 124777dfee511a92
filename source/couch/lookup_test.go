package couch_test

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func getMany(t *testing.T, source *couch.Source, ids ...string) map[string]json.RawMessage {
	t.Helper()
	bodies, err := source.GetMany(t.Context(), ids)
	require.NoError(t, err)
	return bodies
}

func TestGetManyGivesTheLiveDocumentsWhateverTheFilter(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 30)
		db.Delete("doc1")
		odd := []string{"a+b", "a b", "a/b", "/a", "a%41", "aA", "100%", "a?b#c", "é😀", "line\nbreak", `q"uote\`, "\uFFFD"}
		if db.Kind != couchtest.EdgeServer {
			odd = append(odd, ".", "..")
		}
		for _, id := range odd {
			db.Put(id, `"n":9007199254740993`)
		}
		want := db.Docs()
		absent := []string{"", "doc1", "unknown", "_changes", "_local/x", "_design/", "_design/x", "\xff", "nul\x00", ".", "..", strings.Repeat("long", 5000)}
		ids := slices.Concat(slices.Collect(maps.Keys(want)), absent, odd)
		asked := slices.Clone(ids)

		source := newSource(t, couch.Config{URL: db.URL, DocIDs: []string{"doc0"}, FetchSize: 7})
		got := map[string]testenv.Doc{}
		for id, body := range getMany(t, source, ids...) {
			got[id] = testenv.Doc{Rev: gjson.GetBytes(body, "_rev").Str, Body: testenv.Canonical(t, body)}
		}
		require.Equal(t, want, got)
		require.Equal(t, asked, ids)
		require.Empty(t, getMany(t, source))
		require.Empty(t, getMany(t, source, "\xff"))
	})
}

func TestGetManyGivesTheWinnerOfAConflict(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Replicate(`{"_id":"a","_rev":"9-zz","_deleted":true}`, `{"_id":"a","_rev":"2-bb","n":2}`, `{"_id":"a","_rev":"1-cc"}`)
		db.Replicate(`{"_id":"_design/app","_rev":"1-aa"}`)
		require.Equal(t, map[string]json.RawMessage{
			"a": []byte(`{"_id":"a","_rev":"2-bb","n":2}`), "_design/app": []byte(`{"_id":"_design/app","_rev":"1-aa"}`),
		}, getMany(t, newSource(t, couch.Config{URL: db.URL}), "a", "_design/app"))
	})
}

func TestGetManyTakesAnIDWithoutAPartitionForMissing(t *testing.T) {
	t.Parallel()
	db := testenv.NewCouchWith(t, testenv.Shared(t, testserver.CouchDB), "partitioned=true")
	db.Put("north:1", `"n":1`)
	bodies := getMany(t, newSource(t, couch.Config{URL: db.URL}), "north:1", "plain", ":", "north:", "north:_x")
	require.Equal(t, []string{"north:1"}, slices.Collect(maps.Keys(bodies)))
}

func TestGetManyLeavesOutWhatTheAccountCannotRead(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Grant("a", "b")
		for _, channel := range []string{"a", "b", "c"} {
			db.Put(channel, inChannels(channel))
		}
		db.Put("moved", inChannels("a"))
		db.Put("moved", inChannels("c"))
		bodies := getMany(t, newSource(t, couch.Config{URL: db.URL, Channels: []string{"a"}}), "a", "b", "c", "moved")
		require.Equal(t, []string{"a", "b"}, slices.Sorted(maps.Keys(bodies)))
	})
}

func TestGetManyRemovesPasswordHashes(t *testing.T) {
	t.Parallel()
	_, server := testenv.FakeCouchOf(t, couchtest.Config{})
	users := server.DB("_users")
	_, err := users.Put("ann", `{"name":"ann","derived_key":"abc","salt":"def"}`)
	require.NoError(t, err)
	hidden := getMany(t, newSource(t, couch.Config{URL: users.URL()}), "ann")["ann"]
	require.Equal(t, `["_id","_rev","name"]`, gjson.GetBytes(hidden, "@keys").Raw)
	require.Contains(t, string(getMany(t, newSource(t, couch.Config{URL: users.URL(), IncludePasswordHashes: true}), "ann")["ann"]), "derived_key")
}

func TestFailedLookupIsRetriedAndNeverTakenForAMissingDocument(t *testing.T) {
	t.Parallel()
	asMultipart := func(parts string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "multipart/mixed; boundary=b")
			_, _ = fmt.Fprint(w, parts)
		}
	}
	reply := func(status int, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(status)
			_, _ = fmt.Fprint(w, body)
		}
	}
	for name, tt := range map[string]struct {
		kind  couchtest.Kind
		fault http.HandlerFunc
	}{
		"a row has failed":      {couchtest.CouchDB, reply(200, `{"results":[{"id":"parent","docs":[{"error":{"error":"internal_fabric_error"}}]}]}`)},
		"a row has no answer":   {couchtest.CouchDB, reply(200, `{"results":[{"id":"parent","docs":[]}]}`)},
		"a row is left out":     {couchtest.CouchDB, reply(200, `{"results":[]}`)},
		"the reply is cut":      {couchtest.CouchDB, reply(200, `{"results":[`)},
		"the server is down":    {couchtest.CouchDB, reply(503, ``)},
		"a proxy has a page":    {couchtest.CouchDB, reply(200, `<html>`)},
		"a proxy has no server": {couchtest.CouchDB, reply(404, `not found`)},
		"a part has failed":     {couchtest.SyncGateway, asMultipart("--b\r\n\r\n" + `{"id":"parent","status":500}` + "\r\n--b--\r\n")},
		"a part is left out":    {couchtest.SyncGateway, asMultipart("--b--\r\n")},
		"a GET has failed":      {couchtest.EdgeServer, reply(500, ``)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, _ := testenv.FakeCouchOf(t, couchtest.Config{Kind: tt.kind})
			db.Put("parent", `"n":1`)
			var lookups atomic.Int32
			url := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				isLookup := strings.HasSuffix(r.URL.Path, "/_bulk_get") || strings.HasSuffix(r.URL.Path, "/parent")
				if isLookup && lookups.Add(1) == 1 {
					server = tt.fault
				}
				server.ServeHTTP(w, r)
			})
			parents := newSource(t, couch.Config{URL: url})
			enrich := couchflow.TransformerFunc(func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
				bodies, err := parents.GetMany(ctx, []string{"parent"})
				c.Doc = fmt.Appendf(nil, `{"parents":%d}`, len(bodies))
				return c, err
			})
			f := follow(t, couch.Config{URL: db.URL})
			f.catchUp(couchflow.WithTransformers(enrich), couchflow.WithDLQ(dlq.NewMemory()))
			require.JSONEq(t, `{"parents":1}`, string(f.Last("parent").Doc))
			require.EqualValues(t, 2, lookups.Load())
		})
	}
}

func TestGetManyFailsForADatabaseThatIsGone(t *testing.T) {
	t.Parallel()
	for _, kind := range []couchtest.Kind{couchtest.CouchDB, couchtest.SyncGateway, couchtest.EdgeServer} {
		db, server := testenv.FakeCouchOf(t, couchtest.Config{Kind: kind})
		source := newSource(t, couch.Config{URL: db.URL})
		require.Empty(t, getMany(t, source, "parent"))
		server.Drop(db.Name)
		_, err := source.GetMany(t.Context(), []string{"parent"})
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), "%v: %v", kind, err)
	}
}

func TestGetManyBelievesOnlyMostOfAClusterThatADocumentIsMissing(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 2, Nodes: 3})
	fake := server.DB(db.Name)
	backup := fake.Backup()
	db.Put("parent", `"n":1`)
	endLag := fake.Lag(backup)
	_, err := newSource(t, couch.Config{URL: db.URL}).GetMany(t.Context(), []string{"parent"})
	require.ErrorContains(t, err, "only 1 of a shard's 3 copies")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	endLag()

	withoutThirdNode := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		query := r.URL.Query()
		if since, ok := couchseq.Parse(query.Get("since")); ok && strings.HasPrefix(since[0].Node, "node3") {
			query.Set("since", "now") // The first node answers.
			r.URL.RawQuery = query.Encode()
		}
		server.ServeHTTP(w, r)
	})
	require.Len(t, getMany(t, newSource(t, couch.Config{URL: withoutThirdNode}), "parent", "unknown"), 1)
}

func testLookupOnACluster(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	source := newSource(t, couch.Config{URL: cluster.AddMember(t, db)})
	cluster.Nodes[2].Crash()
	cluster.At(db, 0).Put("parent", `"n":1`)
	lookUp := func() (map[string]json.RawMessage, error) {
		return source.GetMany(t.Context(), []string{"parent", "unknown"})
	}
	testenv.Eventually(t, "two nodes answer", func() bool {
		bodies, err := lookUp()
		require.True(t, err != nil || len(bodies) == 1, "the parent was taken for missing")
		return err == nil
	})

	cluster.Nodes[0].Crash()
	cluster.Nodes[1].Crash()
	cluster.Resume(t, 2)
	testenv.Eventually(t, "the node that is behind answers alone", func() bool {
		_, err := lookUp()
		require.Error(t, err, "the parent was taken for missing")
		return strings.Contains(err.Error(), "only 1 of a shard's 3 copies")
	})
}

func TestGetManyReusesConnectionsWhileAFeedIsOpen(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("parent", `"n":1`)
		var mu sync.Mutex
		clients := map[string]bool{}
		source := newSource(t, couch.Config{URL: testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			mu.Lock()
			clients[r.RemoteAddr] = true
			mu.Unlock()
			server.ServeHTTP(w, r)
		})})
		feed, err := source.Open(t.Context(), couchflow.OpenRequest{})
		require.NoError(t, err)
		defer func() { require.NoError(t, feed.Close()) }()
		for range 20 {
			require.Len(t, getMany(t, source, "parent"), 1)
		}
		mu.Lock()
		defer mu.Unlock()
		require.Less(t, len(clients), 5)
	})
}
