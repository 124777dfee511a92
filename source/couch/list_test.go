package couch_test

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// readListing reads a listing to its end or its first error. It calls afterPage, if set, between two pages.
func readListing(t *testing.T, source *couch.Source, req couchflow.ListRequest, afterPage func(couchflow.Page)) (entries []couchflow.Change, err error) {
	t.Helper()
	listing, err := source.List(t.Context(), req)
	if err != nil {
		return nil, err
	}
	defer func() { require.NoError(t, listing.Close()) }()
	for range 1000 {
		page, err := listing.Next(t.Context())
		entries = append(entries, page.Changes...)
		if err != nil || page.CaughtUp {
			return entries, err
		}
		if afterPage != nil {
			afterPage(page)
		}
	}
	require.FailNow(t, "the listing does not end")
	return nil, nil
}

func list(t *testing.T, cfg couch.Config, req couchflow.ListRequest) []couchflow.Change {
	t.Helper()
	entries, err := readListing(t, newSource(t, cfg), req, nil)
	require.NoError(t, err)
	return entries
}

// idsWith returns the ids of the entries that have the given Op, with any repeats.
func idsWith(op couchflow.Op, entries []couchflow.Change) (ids []string) {
	for _, c := range entries {
		if c.Op == op {
			ids = append(ids, c.ID)
		}
	}
	return ids
}

// requireListed fails the test unless entries has each of the documents once, and nothing else.
func requireListed(t *testing.T, want map[string]testenv.Doc, entries []couchflow.Change) {
	t.Helper()
	require.ElementsMatch(t, slices.Collect(maps.Keys(want)), idsWith(couchflow.Upsert, entries))
	for _, c := range entries {
		require.Equal(t, want[c.ID].Rev, c.Rev, c.ID)
		require.Nil(t, c.Doc)
	}
}

// positionNow returns the position of a feed that has read all there is.
func positionNow(t *testing.T, db *testenv.Couch) string {
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	saved, err := f.store.Load(t.Context(), "test")
	require.NoError(t, err)
	return saved.Position
}

// eachListing runs a test on every server, and on CouchDB both with _all_docs and with the feed.
func eachListing(t *testing.T, test func(*testing.T, *testenv.Couch, couchflow.ListRequest)) {
	fromStart := func(t *testing.T, db *testenv.Couch) { test(t, db, couchflow.ListRequest{}) }
	testenv.EachShardedCouch(t, fromStart)
	testenv.EachGateway(t, fromStart)
	t.Run("couchtest as Edge Server", func(t *testing.T) { fromStart(t, testenv.FakeEdge(t)) })
	t.Run("couchtest as a cluster", func(t *testing.T) {
		db, _ := testenv.FakeCouchOf(t, couchtest.Config{Shards: 4, Nodes: 3})
		fromStart(t, db)
	})
	t.Run("since", func(t *testing.T) {
		testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) { test(t, db, couchflow.ListRequest{Since: positionNow(t, db)}) })
	})
}

func TestListingHasEachLiveDocumentOnceAndResumesFromAnyPage(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachListing(t, func(t *testing.T, db *testenv.Couch, req couchflow.ListRequest) {
		db.Fill("doc", 60)
		for _, id := range []string{"a+b", "a b", "A/b", "100%", "a&b=c", "é😀", "\uFFFD", "line\nbreak", `q"uote\`, "<z>"} {
			db.Put(id, `"n":1`)
		}
		db.Put("doc1", `"n":"updated"`)
		db.Delete("doc2")
		if db.Kind == couchtest.CouchDB {
			db.Bulk(`{"_id":"_design/app"}`)
		}
		cfg := couch.Config{URL: db.URL, Origin: "clinic", PageSize: 3}
		var listed int
		listedBefore := map[string]int{}
		entries, err := readListing(t, newSource(t, cfg), req, func(page couchflow.Page) {
			listed += len(page.Changes)
			listedBefore[page.Position] = listed
			if db.Kind == couchtest.CouchDB { // It also counts the tombstone and the design document.
				require.True(t, page.BacklogKnown)
				require.InDelta(t, 70-listed, page.Backlog, 1)
			}
		})
		require.NoError(t, err)
		requireListed(t, db.Docs(), entries)
		require.Equal(t, couchflow.DocKey{Origin: "clinic", ID: entries[0].ID}, entries[0].Key())
		require.Equal(t, couchflow.Keyspace{Database: db.Name}, entries[0].Keyspace)

		require.Greater(t, len(listedBefore), 15)
		cfg.PageSize = 0
		for position, n := range listedBefore {
			req.Position = position
			requireListed(t, db.Docs(), append(entries[:n:n], list(t, cfg, req)...))
		}
	})
}

func TestListingAppliesCouchDBsFilters(t *testing.T) {
	t.Parallel()
	var evenIDs, oddIDs []string
	for i := 0; i < 120; i += 2 {
		evenIDs = append(evenIDs, fmt.Sprint("doc", i))
		oddIDs = append(oddIDs, fmt.Sprint("doc", i+1))
	}
	eachEvenFilter(t, evenIDs, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		fillHalfEven(db, "doc", 120)
		db.Delete("doc0")
		db.Delete("doc1")
		cfg.PageSize = 15
		cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.URL.Query().Has("include_docs") {
				t.Errorf("it asked for bodies: %s", r.URL)
			}
			server.ServeHTTP(w, r)
		})
		selected := list(t, cfg, couchflow.ListRequest{})
		require.ElementsMatch(t, evenIDs[1:], idsWith(couchflow.Upsert, selected))
		require.Len(t, selected, 59)

		all := slices.DeleteFunc(list(t, cfg, couchflow.ListRequest{Unmatched: true}), func(c couchflow.Change) bool { return c.ID == "_design/app" })
		require.ElementsMatch(t, evenIDs[1:], idsWith(couchflow.Upsert, all))
		require.ElementsMatch(t, oddIDs[1:], idsWith(couchflow.Remove, all))
		docs := db.Docs()
		for _, c := range all {
			require.Equal(t, []any{docs[c.ID].Rev, c.Op == couchflow.Remove, 0}, []any{c.Rev, c.Unmatched, len(c.Doc)})
		}
	})
}

func TestListingHasDesignDocumentsOnlyIfTheFeedDoes(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Bulk(`{"_id":"_design/app"}`)
		want := []string{"_design/app"}
		require.Empty(t, list(t, couch.Config{URL: db.URL}, couchflow.ListRequest{}))
		require.Equal(t, want, idsWith(couchflow.Remove, list(t, couch.Config{URL: db.URL}, couchflow.ListRequest{Unmatched: true})))
		require.Equal(t, want, idsWith(couchflow.Upsert, list(t, couch.Config{URL: db.URL, IncludeDesignDocs: true}, couchflow.ListRequest{})))
	})
}

func TestListingKeepsToTheChannelsOfTheFilterAndTheAccount(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, gateway testenv.Gateway) {
		db := gateway.NewEmptyDatabase(t, "")
		db.Grant("a", "other", "lost")
		idsIn := map[string][]string{}
		for i := range 8 {
			for _, name := range []string{"a", "late", "other", "lost", "secret"} {
				idsIn[name] = append(idsIn[name], fmt.Sprint(name, i))
				db.Put(fmt.Sprint(name, i), inChannels(name))
			}
		}
		for id, to := range map[string][]string{"moved within": {"late"}, "moved out": {"other"}, "moved away": {"secret"}} {
			db.Put(id, inChannels("a"))
			db.Put(id, inChannels(to...))
		}
		db.Put("deleted", inChannels("a"))
		db.Delete("deleted")
		db.Grant("a", "late", "other")
		selected := slices.Concat(idsIn["a"], idsIn["late"], []string{"moved within"})
		hidden := slices.Concat(idsIn["other"], []string{"moved out"})

		cfg := couch.Config{URL: db.URL, PageSize: 3}
		require.ElementsMatch(t, slices.Concat(selected, hidden), idsWith(couchflow.Upsert, list(t, cfg, couchflow.ListRequest{})))
		for _, cfg := range []couch.Config{{Channels: []string{"a", "late"}}, {DocIDs: append([]string{"secret1"}, selected...)}} {
			cfg.URL, cfg.PageSize = db.URL, 3
			require.ElementsMatch(t, selected, idsWith(couchflow.Upsert, list(t, cfg, couchflow.ListRequest{})))
			all := list(t, cfg, couchflow.ListRequest{Unmatched: true})
			require.ElementsMatch(t, selected, idsWith(couchflow.Upsert, all))
			require.ElementsMatch(t, hidden, idsWith(couchflow.Remove, all))
		}
	}
	t.Run("couchtest", func(t *testing.T) { test(t, testenv.FakeGateway(t)) })
	t.Run("Sync Gateway", func(t *testing.T) { test(t, testenv.RealGateway(t)) })
}

// spoilSecondPage lets spoil change the second page of a listing with a PageSize of 10.
func spoilSecondPage(t *testing.T, db *testenv.Couch, spoil func(reply []byte) []byte) couch.Config {
	var pages atomic.Int32
	return couch.Config{PageSize: 10, URL: rewriting(t, db, unchanged, func(r *http.Request, reply []byte) []byte {
		if limit := r.URL.Query().Get("limit"); (limit == "10" || limit == "11") && pages.Add(1) == 2 {
			return spoil(reply)
		}
		return reply
	})}
}

func withoutRows(reply []byte) []byte {
	return slices.Concat(reply[:bytes.IndexByte(reply, '[')+1], reply[bytes.LastIndexByte(reply, ']'):])
}

func TestListingThatIsCutShortFails(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachListing(t, func(t *testing.T, db *testenv.Couch, req couchflow.ListRequest) {
		db.Fill("doc", 40)
		spoilers := map[string]func([]byte) []byte{
			"half a reply":   func(reply []byte) []byte { return reply[:len(reply)/2] },
			"no reply":       func([]byte) []byte { return nil },
			"a proxy's page": func([]byte) []byte { return []byte("<html>Back soon</html>") },
			"no trailer":     func([]byte) []byte { return []byte(`{"results":[]}`) },
		}
		if db.Kind == couchtest.CouchDB { // No other server counts what is left.
			spoilers["no rows"] = withoutRows
		}
		for name, spoil := range spoilers {
			_, err := readListing(t, newSource(t, spoilSecondPage(t, db, spoil)), req, nil)
			require.Error(t, err, name)
			require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), name)
		}
	})
}

func TestListingGoesOnAfterAnErrorInsideSyncGateway(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 40)
		var pages atomic.Int32
		address := rewriting(t, db, unchanged, func(r *http.Request, reply []byte) []byte {
			if r.URL.Query().Has("active_only") && pages.Add(1)%2 == 0 {
				return fmt.Appendf(nil, `{"results":[],"last_seq":%q}`, r.URL.Query().Get("since"))
			}
			return reply
		})
		requireListed(t, db.Docs(), list(t, couch.Config{URL: address, PageSize: 10}, couchflow.ListRequest{}))
	})
}

func TestListingReadsTheFeedIfAProxyRefusesAllDocs(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 10)
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if strings.HasSuffix(r.URL.Path, "/_all_docs") {
				http.Error(w, "<html>Forbidden</html>", http.StatusForbidden)
				return
			}
			server.ServeHTTP(w, r)
		})
		requireListed(t, db.Docs(), list(t, couch.Config{URL: address}, couchflow.ListRequest{}))
	})
}

func TestListingRefusesAPositionOfTheFeed(t *testing.T) {
	t.Parallel()
	_, err := newSource(t, couch.Config{URL: testenv.FakeCouch(t).URL}).List(t.Context(), couchflow.ListRequest{Position: "12-g1AAAA"})
	require.ErrorContains(t, err, "is not the position of a listing")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}

func testListingOfACluster(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	memberURL := cluster.AddMember(t, db)
	db.Fill("old", 100)
	cluster.AwaitCopies(t, db)
	source := newSource(t, couch.Config{URL: memberURL, PageSize: 20})
	round := 0
	entries, err := readListing(t, source, couchflow.ListRequest{}, func(couchflow.Page) {
		round++
		require.Less(t, round, 50, "the listing has no goal")
		db.Fill(fmt.Sprint("new", round, "-"), 30)
	})
	require.NoError(t, err)
	isNew := func(id string) bool { return strings.HasPrefix(id, "new") }
	require.Len(t, slices.DeleteFunc(idsWith(couchflow.Upsert, entries), isNew), 100)

	cluster.AwaitCopies(t, db)
	cluster.Nodes[2].Crash()
	survivor := cluster.At(db, 0)
	survivor.Fill("missed", 200)
	want := survivor.Docs()
	requireListed(t, want, list(t, couch.Config{URL: survivor.URL}, couchflow.ListRequest{}))

	cluster.Nodes[0].Crash()
	cluster.Nodes[1].Crash()
	cluster.Resume(t, 2)
	stale := newSource(t, couch.Config{URL: cluster.At(db, 2).URL, PageSize: 50})
	_, err = readListing(t, stale, couchflow.ListRequest{}, nil)
	require.ErrorContains(t, err, "only 1 of a shard's 3 copies")
	_, err = stale.Reread(t.Context(), couchflow.Change{ID: "missed1", Origin: db.Name})
	require.ErrorContains(t, err, "a node does not answer", "without a revision to look for, too")

	cluster.Resume(t, 1) // The third node is still catching up.
	testenv.Eventually(t, "two nodes answer", func() bool {
		entries, err = readListing(t, stale, couchflow.ListRequest{}, nil)
		return err == nil
	})
	requireListed(t, want, entries)

	cluster.Resume(t, 0)
	cluster.AwaitCopies(t, db)
	crashOne := sync.OnceFunc(cluster.Nodes[0].Crash)
	var req couchflow.ListRequest
	listed := map[string]testenv.Doc{}
	testenv.Eventually(t, "the listing ends", func() bool {
		entries, err := readListing(t, stale, req, func(page couchflow.Page) {
			req.Position = page.Position
			crashOne()
		})
		for _, c := range entries {
			listed[c.ID] = want[c.ID]
		}
		return err == nil
	})
	testenv.RequireSame(t, want, listed)
}
