package couch_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func asListed(entries []couchflow.Change) (docs []couchflow.Reread) {
	for _, c := range entries {
		docs = append(docs, couchflow.Reread{Seen: c, IsListed: true})
	}
	return docs
}

func byID(db *testenv.Couch, ids ...string) (docs []couchflow.Reread) {
	for _, id := range ids {
		docs = append(docs, couchflow.Reread{Seen: couchflow.Change{ID: id, Origin: db.Name}})
	}
	return docs
}

func rereadAll(t *testing.T, source *couch.Source, docs []couchflow.Reread) []couchflow.Change {
	t.Helper()
	changes, err := source.RereadAll(t.Context(), docs, 1<<20)
	require.NoError(t, err)
	require.Len(t, changes, len(docs))
	for i, c := range changes {
		require.Equal(t, docs[i].Seen.ID, c.ID)
	}
	return changes
}

// countRequests returns an address of the database, and the number of requests that it has had.
func countRequests(t *testing.T, db *testenv.Couch) (string, *atomic.Int32) {
	var requests atomic.Int32
	return testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		requests.Add(1)
		server.ServeHTTP(w, r)
	}), &requests
}

func TestRereadAllGivesTheChangesOfTheFeed(t *testing.T) {
	parallelUnlessRealGateway(t)
	const file = `"_attachments":{"b.txt":{"content_type":"text/plain","data":"aGVsbG8="},"a.bin":{"content_type":"image/png","data":"aGVsbG8="}}`
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 30)
		db.Put("doc1", `"z":9007199254740993,"Upper":1.10,"html":"<&>\u2028","nested":{"_revisions":1,"b":[],"a":{}}`)
		switch db.Kind {
		case couchtest.CouchDB:
			db.Replicate(`{"_id":"conflict","_rev":"2-cc",`+file+`}`, `{"_id":"conflict","_rev":"1-aa"}`, `{"_id":"conflict","_rev":"2-bb"}`,
				`{"_id":"conflict","_rev":"3-dd","_deleted":true}`, `{"_id":"rivals","_rev":"1-aa"}`, `{"_id":"rivals","_rev":"1-bb"}`)
			fallthrough
		case couchtest.SyncGateway:
			db.Put("files", file+`,"n":1`)
		}
		configs := []couch.Config{{}, {IDsOnly: true}, {DocIDs: []string{"doc1", "conflict", "files"}}}
		if db.Kind != couchtest.EdgeServer {
			configs = append(configs, couch.Config{AllLeaves: true})
		}
		for _, cfg := range configs {
			cfg.URL = db.URL
			f := follow(t, cfg)
			f.catchUp()
			source := newSource(t, cfg)
			listed := rereadAll(t, source, asListed(list(t, cfg, couchflow.ListRequest{})))
			require.Len(t, listed, len(f.ids()))
			for _, c := range append(listed, rereadAll(t, source, byID(db, f.ids()...))...) {
				want := f.Last(c.ID)
				want.Seq = ""
				want.IsNew = want.IsNew && db.Kind == couchtest.CouchDB // Only there does a reread see the other leaves.
				require.Equal(t, string(want.Doc), string(c.Doc), "%+v", cfg)
				require.Equal(t, want, c, "%+v", cfg)
			}
		}
	})
}

func TestRereadAllTellsDeletedFromUnknownAndStopsBeforeARejection(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 2)
		db.Delete("doc1")
		source := newSource(t, couch.Config{URL: db.URL})
		docs := byID(db, "unknown", "doc0", "doc1", "doc0", "_reserved", strings.Repeat("long", 100))
		var ops []couchflow.Op
		for _, c := range rereadAll(t, source, docs) {
			ops = append(ops, c.Op)
			require.False(t, c.Unmatched)
		}
		require.Equal(t, []couchflow.Op{couchflow.Remove, couchflow.Upsert, couchflow.Delete, couchflow.Upsert, couchflow.Remove, couchflow.Remove}, ops)

		docs[2].Seen.Origin = "other"
		changes, err := source.RereadAll(t.Context(), docs, 1<<20)
		require.NoError(t, err)
		require.Len(t, changes, 2)
		_, err = source.RereadAll(t.Context(), docs[2:], 1<<20)
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err))
	}
	testenv.EachCouch(t, test)
	testenv.EachGateway(t, test)
}

func TestRereadAllStopsAtMaxBytes(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		var ids []string
		for i := range 10 {
			db.Put(fmt.Sprint("large", i), fmt.Sprintf(`"text":%q`, strings.Repeat("x", 10_000)))
			ids = append([]string{fmt.Sprint("large", i)}, ids...) // Sync Gateway answers in the order of the writes.
		}
		source := newSource(t, couch.Config{URL: db.URL})
		for maxBytes, want := range map[int]int{0: 1, 1: 1, 25_000: 3, 1 << 20: 10} {
			changes, err := source.RereadAll(t.Context(), byID(db, ids...), maxBytes)
			require.NoError(t, err)
			require.Equal(t, ids[:want], idsWith(couchflow.Upsert, changes))
		}
	})
}

// requireFilterIsAskedOnlyAfterAChange takes a filter that selects doc0 and hides doc1, among many,
// and the members of documents that it selects and hides.
func requireFilterIsAskedOnlyAfterAChange(t *testing.T, db *testenv.Couch, cfg couch.Config, selected, hidden string) {
	var requests *atomic.Int32
	cfg.URL, requests = countRequests(t, db)
	source := newSource(t, cfg)
	entries, err := readListing(t, source, couchflow.ListRequest{Unmatched: true}, nil)
	require.NoError(t, err)
	requests.Store(0)
	for i, c := range rereadAll(t, source, asListed(entries)) {
		require.Equal(t, []any{entries[i].Op, entries[i].Unmatched}, []any{c.Op, c.Unmatched})
	}
	require.LessOrEqual(t, requests.Load(), int32(2))

	db.Put("doc1", selected)
	db.Put("doc0", hidden)
	db.Put("last", selected)
	changes := rereadAll(t, source, asListed(entries))
	require.Contains(t, idsWith(couchflow.Remove, changes), "doc0")
	require.Contains(t, idsWith(couchflow.Upsert, changes), "doc1")
}

func TestRereadAllAsksTheFilterOnlyAboutDocumentsThatHaveChangedSinceTheListing(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		fillHalfEven(db, "doc", 100)
		requireFilterIsAskedOnlyAfterAChange(t, db, couch.Config{Selector: []byte(`{"even":true}`)}, `"even":true`, `"even":false`)
	})
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		for i := range 30 {
			db.Bulk(fmt.Sprintf(`{"_id":"doc%d",%s}`, i, inChannels([]string{"a", "b"}[i%2])))
		}
		requireFilterIsAskedOnlyAfterAChange(t, db, couch.Config{Channels: []string{"a"}}, inChannels("a"), inChannels("b"))
	})
}

func TestRereadAnswersForADocumentThatChangesBeforeEveryRequest(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		for channel, want := range map[string]couchflow.Op{"a": couchflow.Upsert, "b": couchflow.Remove} {
			first := db.Put("hot", inChannels(channel))
			cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				db.Put("hot", inChannels(channel))
				server.ServeHTTP(w, r)
			})
			c := rereadAll(t, newSource(t, cfg), byID(db, "hot"))[0]
			require.Equal(t, []any{want, want == couchflow.Remove}, []any{c.Op, c.Unmatched})
			require.NotEqual(t, first, c.Rev)
			require.Contains(t, string(c.Doc), c.Rev)
		}
	}
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		test(t, db, couch.Config{Selector: []byte(`{"channels":["a"]}`)})
	})
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) { test(t, db, couch.Config{Channels: []string{"a"}}) })
}

func TestClusterIsNeitherListedNorTakenForEmptyWhileOnlyAStaleNodeAnswers(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 2, Nodes: 3})
	fake := server.DB(db.Name)
	backup := fake.Backup()
	db.Fill("doc", 2)
	endLag := fake.Lag(backup)
	source := newSource(t, couch.Config{URL: db.URL})
	_, listErr := source.List(t.Context(), couchflow.ListRequest{})
	_, rereadErr := source.RereadAll(t.Context(), byID(db, "doc0", "doc1"), 1<<20)
	for _, err := range []error{listErr, rereadErr} {
		require.ErrorContains(t, err, "a node does not answer")
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	}
	endLag()
	require.Equal(t, []string{"unknown"}, idsWith(couchflow.Remove, rereadAll(t, source, byID(db, "doc0", "unknown", "doc1"))))
}
