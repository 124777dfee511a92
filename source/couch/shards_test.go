package couch_test

import (
	"crypto/rand"
	"fmt"
	"net/http"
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

const evenDesign = `{
	"filters": {"even": "function(doc) { return doc._deleted || doc.even }"},
	"views": {"even": {"map": "function(doc) { if (doc.even) emit(null) }"}}
}`

// fillHalfEven writes n documents, and returns the ids of the half that has "even": true.
func fillHalfEven(db *testenv.Couch, prefix string, n int) (evenIDs []string) {
	docs := make([]string, n)
	for i := range docs {
		docs[i] = fmt.Sprintf(`{"_id":"%s%d","even":%t}`, prefix, i, i%2 == 0)
		if i%2 == 0 {
			evenIDs = append(evenIDs, fmt.Sprint(prefix, i))
		}
	}
	db.Bulk(docs...)
	return evenIDs
}

// eachEvenFilter runs a test with each kind of filter that selects the even documents,
// on eight shards of a real and an imitated CouchDB.
func eachEvenFilter(t *testing.T, evenIDs []string, test func(*testing.T, *testenv.Couch, couch.Config)) {
	for name, cfg := range map[string]couch.Config{
		"selector": {Selector: []byte(`{"even":true}`)},
		"function": {Filter: "app/even"},
		"view":     {Filter: "_view", FilterParams: map[string]string{"view": "app/even"}},
		"id list":  {DocIDs: evenIDs},
	} {
		t.Run("couchtest/"+name, func(t *testing.T) {
			db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 8})
			server.DB(db.Name).SetFilter("app/even", func(doc []byte) bool { return gjson.GetBytes(doc, "even").Bool() })
			cfg.URL = db.URL
			test(t, db, cfg)
		})
		t.Run("CouchDB/"+name, func(t *testing.T) {
			db := testenv.RealShardedCouch(t)
			db.Must(http.MethodPut, "/_design/app", evenDesign)
			cfg.URL = db.URL
			test(t, db, cfg)
		})
	}
}

func TestFilteredFeedOnSeveralShardsDeliversEveryMatch(t *testing.T) {
	t.Parallel()
	var evenIDs []string
	for i := 0; i < 600; i += 2 {
		evenIDs = append(evenIDs, fmt.Sprint("old", i), fmt.Sprint("new", i))
	}
	eachEvenFilter(t, evenIDs, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		fullOnlyOnRealCouch(t)
		oldIDs := fillHalfEven(db, "old", 600)
		cfg.PageSize = 20
		once := follow(t, cfg)
		once.catchUp()
		require.ElementsMatch(t, oldIDs, once.ids())

		cfg.Since = "now"
		pipelines := liveInEachMode(t, db, cfg)
		newIDs := fillHalfEven(db, "new", 600)
		for f := range pipelines {
			testenv.Eventually(t, string(f.cfg.Feed)+" has every match", func() bool { return len(f.Changes()) >= len(newIDs) })
			require.ElementsMatch(t, newIDs, f.ids())
		}
	})
}

func TestReplayAppliesEachFilterOnSeveralShards(t *testing.T) {
	t.Parallel()
	eachEvenFilter(t, []string{"doc0", "doc2", "doc4", "doc6", "doc8"}, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		fillHalfEven(db, "doc", 200)
		for i := range 10 {
			want := []couchflow.Op{couchflow.Upsert, couchflow.Remove}[i%2]
			require.Equal(t, want, reread(t, cfg, db, fmt.Sprint("doc", i)), i)
		}
	})
}

// keepWriting writes documents with the given members, until the test ends.
func keepWriting(t *testing.T, db *testenv.Couch, members string) {
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		pace := time.Tick(5 * time.Millisecond)
		for t.Context().Err() == nil {
			<-pace
			_, _, _ = db.Do(http.MethodPut, "/busy"+rand.Text(), "{"+members+"}") // The test does not count them.
		}
	}()
	t.Cleanup(func() { <-stopped })
}

func TestCatchUpEndsUnderWritesThatTheFilterHides(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		evenIDs := fillHalfEven(db, "doc", 32) // They make one full page.
		for range 3 {
			keepWriting(t, db, `"even":false`)
		}
		f := follow(t, couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`), PageSize: 16, Heartbeat: time.Minute})
		f.catchUp()
		f.catchUp()
		require.ElementsMatch(t, evenIDs, f.ids())
	})
}

func TestOneSlowPageDoesNotKeepABusyFilteredFeedFromCatchingUp(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	for range 3 {
		keepWriting(t, db, `"even":false`)
	}
	var hasHung atomic.Bool
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Has("include_docs") && hasHung.CompareAndSwap(false, true) {
			<-r.Context().Done()
			return
		}
		server.ServeHTTP(w, r)
	})
	follow(t, couch.Config{URL: address, Selector: []byte(`{"even":true}`), Heartbeat: 200 * time.Millisecond}).catchUp()
	require.True(t, hasHung.Load())
}
