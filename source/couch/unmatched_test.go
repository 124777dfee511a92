package couch_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

var (
	removeUnmatched = couchflow.WithUnmatched(couchflow.RemoveUnmatched)
	everyChange     = couchflow.WithLimits(couchflow.Limits{EveryChange: true})
)

// strictDesign passes no tombstone, unless that has "even": true.
const strictDesign = `{
	"filters": {"even": "function(doc) { return doc.even === true }"},
	"views": {"even": {"map": "function(doc) { if (doc.even) emit(null) }"}}
}`

func searchingFilters() map[string]couch.Config {
	return map[string]couch.Config{
		"selector": {Selector: []byte(`{"even":true}`)},
		"function": {Filter: "app/even"},
		"view":     {Filter: "_view", FilterParams: map[string]string{"view": "app/even"}},
	}
}

// eachSearchingFilter runs a test on eight shards of a real and an imitated CouchDB.
func eachSearchingFilter(t *testing.T, test func(*testing.T, *testenv.Couch, couch.Config)) {
	for name, cfg := range searchingFilters() {
		t.Run("couchtest/"+name, func(t *testing.T) {
			db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 8})
			server.DB(db.Name).SetFilter("app/even", func(doc []byte) bool { return gjson.GetBytes(doc, "even").Bool() })
			cfg.URL = db.URL
			test(t, db, cfg)
		})
		t.Run("CouchDB/"+name, func(t *testing.T) {
			db := testenv.RealShardedCouch(t)
			db.Must(http.MethodPut, "/_design/app", strictDesign)
			cfg.URL = db.URL
			test(t, db, cfg)
		})
	}
}

func requireBare(t *testing.T, c couchflow.Change, op couchflow.Op) {
	t.Helper()
	marker := map[couchflow.Op]string{couchflow.Delete: "_deleted", couchflow.Remove: "_removed"}[op]
	require.Equal(t, op, c.Op)
	require.Equal(t, op == couchflow.Remove, c.Unmatched)
	require.JSONEq(t, fmt.Sprintf(`{"_id":%q,"_rev":%q,%q:true}`, c.ID, c.Rev, marker), string(c.Doc))
}

func TestDocumentThatStopsMatchingIsRemovedInEveryMode(t *testing.T) {
	t.Parallel()
	eachSearchingFilter(t, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		evenIDs := fillHalfEven(db, "doc", 20)
		var followers []*follower
		for i, mode := range modesOf(db) {
			cfg.Feed, cfg.IDsOnly, cfg.PollInterval = mode, i%2 == 1, 20*time.Millisecond
			f := follow(t, cfg)
			f.live(removeUnmatched)
			testenv.Eventually(t, "the first load is delivered", func() bool { return len(f.Changes()) >= len(evenIDs) })
			require.ElementsMatch(t, evenIDs, f.ids(), "a first load removes nothing")
			followers = append(followers, f)
		}
		left := db.Put("doc0", `"even":false,"name":"secret"`)
		joined := db.Put("doc1", `"even":true`)
		deleted := db.Put("doc2", `"_deleted":true,"name":"secret"`)
		for _, f := range followers {
			requireBare(t, f.await("doc0", left), couchflow.Remove)
			require.Contains(t, string(f.await("doc1", joined).Doc), `"even":true`)
			requireBare(t, f.await("doc2", deleted), couchflow.Delete)
		}
	})
}

func TestBacklogOfFullPagesRemovesOnlyWhatDoesNotMatch(t *testing.T) {
	t.Parallel()
	eachSearchingFilter(t, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		fullOnlyOnRealCouch(t)
		cfg.PageSize = 30
		f := follow(t, cfg)
		f.catchUp(removeUnmatched)
		evenIDs := fillHalfEven(db, "doc", 300)
		db.Fill("hidden", 200)
		f.catchUp(removeUnmatched, everyChange)
		require.ElementsMatch(t, evenIDs, f.ids())
		require.Len(t, f.Changes(), 500)
	})
}

func TestFirstLoadMissesNothingThatChangesDuringIt(t *testing.T) {
	t.Parallel()
	eachSearchingFilter(t, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		evenIDs := fillHalfEven(db, "doc", 60)
		cfg.PageSize = 4
		f := follow(t, cfg)
		p := f.pipelineTo(stopAfter(f, 10), couchflow.WithSequential(), removeUnmatched)
		require.ErrorContains(t, p.CatchUp(t.Context()), "enough")
		require.Regexp(t, `^first_load \S+ [1-9]`, p.Status().Position)

		left, deleted := f.Changes()[0].ID, f.Changes()[1].ID
		db.Put(left, `"even":false`)
		db.Delete(deleted)
		f.catchUp(removeUnmatched)
		require.Equal(t, "remove delete none", f.ops(left, deleted, "doc1"))
		require.Len(t, f.ids(), len(evenIDs)-2)
	})
}

func TestWriteBetweenTwoRequestsRemovesNoMatch(t *testing.T) {
	t.Parallel()
	eachSearchingFilter(t, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		f := follow(t, cfg)
		f.catchUp(removeUnmatched)
		db.Put("hot", `"even":true`)
		db.Put("deleted", `"even":true`)
		fillHalfEven(db, "doc", 100)

		deleteOnce := sync.OnceFunc(func() { db.Delete("deleted") })
		f.cfg.PageSize = 20
		f.cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.URL.Query().Has("filter") {
				db.Put("hot", `"even":true`)
				deleteOnce()
			}
			server.ServeHTTP(w, r)
		})
		f.catchUp(removeUnmatched, everyChange)
		require.Equal(t, "upsert delete", f.ops("hot", "deleted"))
		for _, c := range f.Changes() {
			require.True(t, c.Op != couchflow.Remove || strings.HasPrefix(c.ID, "doc"), "%s was removed", c.ID)
		}
	})
}

func TestFilterThatRunsOnACopyThatIsBehindRemovesNothing(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 2, Nodes: 3})
	f := follow(t, couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`)})
	db.Put("doc", `"even":false`)
	f.catchUp(removeUnmatched)
	behind := server.DB(db.Name).Backup()
	db.Put("doc", `"even":true`)

	var searches atomic.Int32
	f.cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Query().Get("filter") == "_selector" && searches.Add(1) <= 2 {
			catchUp := server.DB(db.Name).Lag(behind)
			defer catchUp()
		}
		next.ServeHTTP(w, r)
	})
	f.catchUp(removeUnmatched, everyChange)
	require.Len(t, f.Changes(), 1)
	require.Equal(t, "upsert", f.ops("doc"))
}

func TestOldRevisionFromACopyThatIsBehindRemovesNothing(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 2, Nodes: 3})
	f := follow(t, couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`)})
	f.catchUp(removeUnmatched)
	db.Put("doc", `"even":false`)
	db.Put("other", `"even":false`)
	behind := server.DB(db.Name).Backup()
	db.Put("doc", `"even":true`)

	var oneAtATime sync.Mutex
	f.cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		oneAtATime.Lock()
		defer oneAtATime.Unlock()
		if strings.HasSuffix(r.URL.Path, "_changes") { // A quorum still has the new revision.
			catchUp := server.DB(db.Name).Lag(behind)
			defer catchUp()
		}
		next.ServeHTTP(w, r)
	})
	f.catchUp(removeUnmatched)
	require.Equal(t, "none remove", f.ops("doc", "other"))
}

func TestRestoreIsNoticedWhileRemovingUnmatchedDocuments(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 2})
	backup := server.DB(db.Name).Backup()
	for _, loadsBeforeTheWrites := range []bool{false, true} {
		f := follow(t, couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`)})
		server.DB(db.Name).Restore(backup)
		if loadsBeforeTheWrites {
			f.catchUp(removeUnmatched)
		}
		fillHalfEven(db, "lost", 20)
		f.catchUp(removeUnmatched)
		server.DB(db.Name).Restore(backup)
		fillHalfEven(db, "new", 60)
		require.ErrorIs(t, f.pipeline(removeUnmatched).CatchUp(t.Context()), couchflow.ErrSourceReset)
	}
}

func TestLargeMatchesArriveWithinASmallBudget(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		f := follow(t, couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`)})
		f.catchUp(removeUnmatched)
		for i := range 12 {
			db.Put(fmt.Sprint("big", i), `"even":true,"text":"`+strings.Repeat("x", 200<<10)+`"`)
		}
		f.catchUp(removeUnmatched, couchflow.WithMemoryBudget(1<<20))
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
	})
}

func TestSequencesOfAnUnknownFormatStillGiveRemovals(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	const prefix = "-g"
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		r.URL.RawQuery = strings.ReplaceAll(r.URL.RawQuery, "-opaque.", prefix)
		_, _ = w.Write([]byte(strings.ReplaceAll(string(testenv.Answer(server, r)), prefix, "-opaque.")))
	})
	evenIDs := fillHalfEven(db, "doc", 20)
	f := follow(t, couch.Config{URL: address, Selector: []byte(`{"even":true}`), PageSize: 7})
	f.catchUp(removeUnmatched)
	db.Put("doc0", `"even":false`)
	evenIDs = append(evenIDs[1:], fillHalfEven(db, "new", 40)...)
	f.catchUp(removeUnmatched)
	require.ElementsMatch(t, evenIDs, f.ids())
	saved, err := f.store.Load(t.Context(), "test")
	require.NoError(t, err)
	require.Contains(t, saved.Position, "opaque")
}

func TestEventSinkGetsEveryDeleteAndNoRemoval(t *testing.T) {
	t.Parallel()
	eachSearchingFilter(t, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		fillHalfEven(db, "doc", 8)
		db.Delete("doc6")
		f := follow(t, cfg)
		f.catchUp()
		db.Put("doc0", `"even":false`)
		db.Put("doc2", `"_deleted":true,"name":"secret"`)
		db.Put("doc4", `"_deleted":true,"even":true`)
		f.catchUp()
		require.Equal(t, "upsert none delete delete delete", f.ops("doc0", "doc1", "doc2", "doc4", "doc6"))
		require.Contains(t, string(f.Last("doc4").Doc), "even")
		if cfg.Selector == nil {
			requireBare(t, f.Last("doc2"), couchflow.Delete)
		}

		again, err := newSource(t, cfg).Reread(t.Context(), f.Last("doc2"))
		require.NoError(t, err)
		requireBare(t, again, couchflow.Delete)
	})
}

func TestMissingFunctionHaltsAnIdleJob(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		err := follow(t, couch.Config{URL: db.URL, Filter: "app/missing"}).pipeline().CatchUp(t.Context())
		require.ErrorIs(t, err, couchflow.ErrSourceMissing)
		require.ErrorContains(t, err, "lacks the function or view")
	})
}

func TestEraseLearnsWhatAFilterHides(t *testing.T) {
	t.Parallel()
	eachSearchingFilter(t, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		fillHalfEven(db, "doc", 4)
		db.Put("doc2", `"_deleted":true,"name":"secret"`)
		db.Delete("doc3")
		hidden, err := newSource(t, cfg).Reread(t.Context(), couchflow.Change{ID: "doc1", Origin: db.Name})
		require.NoError(t, err)
		requireBare(t, hidden, couchflow.Remove)

		var keys []couchflow.DocKey
		for i := range 5 {
			keys = append(keys, couchflow.DocKey{ID: fmt.Sprint("doc", i)})
		}
		erasure, err := follow(t, cfg).pipeline().Erase(t.Context(), keys...)
		require.NoError(t, err)
		require.Equal(t, []couchflow.DocKey{{Origin: db.Name, ID: "doc0"}, {Origin: db.Name, ID: "doc1"}, {Origin: db.Name, ID: "doc2"}}, erasure.StillInSource)
	})
}

func TestRereadNeedsNoRevision(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("listed", `"n":1`)
		db.Put("hidden", `"n":1`)
		source := newSource(t, couch.Config{URL: db.URL, DocIDs: []string{"listed", "absent"}})
		for id, want := range map[string]string{"listed": "upsert false", "hidden": "remove true", "absent": "remove false"} {
			c, err := source.Reread(t.Context(), couchflow.Change{ID: id, Origin: db.Name, Op: couchflow.Remove})
			require.NoError(t, err)
			require.Equal(t, want, fmt.Sprint(c.Op, " ", c.Unmatched), id)
		}
	})
}

func TestOnlyAFirstAndOnlyRevisionIsNew(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("new", `"n":1`)
		db.Put("updated", `"n":1`)
		db.Put("updated", `"n":2`)
		db.Replicate(`{"_id":"rivals","_rev":"1-aa"}`, `{"_id":"rivals","_rev":"1-bb"}`)
		for _, idsOnly := range []bool{false, true} {
			f := follow(t, couch.Config{URL: db.URL, IDsOnly: idsOnly})
			f.catchUp()
			require.Equal(t, []bool{true, false, false}, []bool{f.Last("new").IsNew, f.Last("updated").IsNew, f.Last("rivals").IsNew})
		}
	})
}

func TestGatewayMarksOnlyTheRemovalsThatAnEventSinkDoesNotGet(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Grant("a", "b", "lost")
		db.Put("readable", inChannels("a"))
		db.Put("unreadable", inChannels("a"))
		db.Put("revoked", inChannels("lost"))
		wanted := map[*follower]string{}
		add := func(want string, cfg couch.Config) {
			cfg.URL, cfg.Channels = db.URL, []string{"a", "lost"}
			wanted[follow(t, cfg)] = want
		}
		add("unmatched remove unmatched", couch.Config{})
		add("unmatched remove unmatched", couch.Config{IDsOnly: true})
		add("unmatched remove remove", couch.Config{Revocations: true})
		add("unmatched remove upsert", couch.Config{NoRevocations: true})
		add("unmatched remove upsert", couch.Config{Feed: couch.FeedWebSocket})
		for f := range wanted {
			f.catchUp(removeUnmatched)
		}
		db.Put("readable", inChannels("b"))
		db.Put("unreadable", inChannels("z"))
		db.Grant("a", "b")
		for f, want := range wanted {
			f.catchUp(removeUnmatched)
			var got []string
			for _, id := range []string{"readable", "unreadable", "revoked"} {
				if f.Last(id).Unmatched {
					requireBare(t, f.Last(id), couchflow.Remove)
					got = append(got, "unmatched")
				} else {
					got = append(got, f.ops(id))
				}
			}
			require.Equal(t, want, strings.Join(got, " "), "%+v", f.cfg)
		}

		admin := follow(t, couch.Config{URL: db.AdminURL})
		admin.catchUp(removeUnmatched)
		require.Len(t, admin.ids(), 3)
	})
}

func testUnmatchedLeaveWhileANodeIsLost(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	evenIDs := fillHalfEven(db, "doc", 60)
	cluster.AwaitCopies(t, db)
	f := follow(t, couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`), PageSize: 10})
	f.live(removeUnmatched, everyChange)
	require.Len(t, f.Changes(), len(evenIDs), "a first load removes nothing")
	requireBare(t, f.await("doc0", db.Put("doc0", `"even":false`)), couchflow.Remove)

	cluster.Nodes[2].Crash()
	db = cluster.At(db, 0)
	evenIDs = append(evenIDs[2:], fillHalfEven(db, "more", 60)...)
	db.Put("doc2", `"even":false`)
	slices.Sort(evenIDs)
	testenv.Eventually(t, "the sink has the matches", func() bool { return slices.Equal(evenIDs, f.ids()) })
	for _, c := range f.Changes() {
		require.False(t, c.Op == couchflow.Remove && slices.Contains(evenIDs, c.ID), "%s was removed", c.ID)
	}
}

// BenchmarkUnmatchedLoad reads 5,000 documents of about 1 KB from CouchDB, of which one in
// a hundred or one in two match. A backlog is the same load into a sink that is not empty.
func BenchmarkUnmatchedLoad(b *testing.B) {
	const documents = 5000
	db := testenv.RealCouch(b)
	docs := make([]string, documents)
	for i := range docs {
		docs[i] = fmt.Sprintf(`{"_id":"doc%d","n":%d,"text":%q}`, i, i%100, strings.Repeat("text ", 200))
	}
	db.Bulk(docs...)
	loads := map[string]couchflow.OpenRequest{
		"keep":       {},
		"first-load": {Unmatched: true, FirstLoad: true},
		"backlog":    {Unmatched: true},
	}
	for _, percent := range []int{1, 50} {
		source, err := couch.New(couch.Config{URL: db.URL, Selector: fmt.Appendf(nil, `{"n":{"$lt":%d}}`, percent)})
		require.NoError(b, err)
		b.Run(fmt.Sprintf("%d%% match", percent), func(b *testing.B) {
			elapsed := map[string]time.Duration{}
			for b.Loop() { // The loads take turns, so that other work on the machine slows them alike.
				for name, req := range loads {
					began := time.Now()
					require.Equal(b, documents*percent/100, countUpserts(b, source, req))
					elapsed[name] += time.Since(began)
				}
			}
			for name, took := range elapsed {
				b.ReportMetric(float64(documents*b.N)/took.Seconds(), name+"-docs/s")
			}
		})
	}
}

func countUpserts(b *testing.B, source *couch.Source, req couchflow.OpenRequest) (upserts int) {
	feed, err := source.Open(b.Context(), req)
	require.NoError(b, err)
	for page := (couchflow.Page{}); !page.CaughtUp; {
		page, err = feed.Next(b.Context())
		require.NoError(b, err)
		for _, c := range page.Changes {
			if c.Op == couchflow.Upsert {
				upserts++
			}
		}
	}
	require.NoError(b, feed.Close())
	return upserts
}
