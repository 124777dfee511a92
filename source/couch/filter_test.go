package couch_test

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func (f *follower) ids() []string { return slices.Sorted(maps.Keys(f.Docs(f.t))) }

func reread(t *testing.T, cfg couch.Config, db *testenv.Couch, id string) couchflow.Op {
	t.Helper()
	c, err := newSource(t, cfg).Reread(t.Context(), couchflow.Change{ID: id, Origin: db.Name, Rev: "1-old"})
	require.NoError(t, err)
	require.Contains(t, string(c.Doc), `"_rev":"`)
	return c.Op
}

func TestDocIDsWorkInEveryMode(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 30)
		cfg := couch.Config{URL: db.URL, DocIDs: []string{"doc7", "doc3", "a,b"}}
		pipelines := liveInEachMode(t, db, cfg)
		db.Put("other", `"n":1`)
		gone, rev := db.Delete("doc3"), db.Put("a,b", `"n":1`)
		for f := range pipelines {
			f.await("doc3", gone)
			f.await("a,b", rev)
			require.Equal(t, []string{"a,b", "doc7"}, f.ids())
		}
		require.Equal(t, couchflow.Remove, reread(t, cfg, db, "other"))
	})
}

func TestSelectorLetsDeletesThrough(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		for id, kind := range map[string]string{"a": "order", "b": "order", "c": "note"} {
			db.Put(id, fmt.Sprintf(`"kind":%q`, kind))
		}
		cfg := couch.Config{URL: db.URL, Selector: []byte(`{"kind":"order"}`)}
		pipelines := liveInEachMode(t, db, cfg)
		db.Put("d", `"kind":"note"`)
		gone := db.Delete("a")
		for f := range pipelines {
			require.Equal(t, couchflow.Delete, f.await("a", gone).Op)
			require.Equal(t, []string{"b"}, f.ids())
		}
		require.Equal(t, []couchflow.Op{couchflow.Delete, couchflow.Upsert, couchflow.Remove},
			[]couchflow.Op{reread(t, cfg, db, "a"), reread(t, cfg, db, "b"), reread(t, cfg, db, "c")})
	})
}

func TestCheckpointAdvancesPastWhatTheServerFiltersOut(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 10_000)
		pipelines := liveInEachMode(t, db, couch.Config{URL: db.URL, Selector: []byte(`{"kind":"none"}`), Heartbeat: time.Second})
		db.Fill("more", 5)
		for f, p := range pipelines {
			testenv.Eventually(t, string(f.cfg.Feed)+" gets to the end", func() bool { return strings.HasPrefix(p.Status().Position, "10005-") })
			require.Empty(t, f.Changes())
		}
	})
}

func TestFilterFunction(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Must(http.MethodPut, "/_design/app", `{"filters":{"kind":"function(doc, req) { return doc._deleted || doc.kind == req.query.kind }"}}`)
	db.Bulk(`{"_id":"a","kind":"a&b"}`, `{"_id":"b","kind":"a&b"}`, `{"_id":"c","kind":"note"}`)
	cfg := couch.Config{URL: db.URL, Filter: "app/kind", FilterParams: map[string]string{"kind": "a&b"}}
	pipelines := liveInEachMode(t, db, cfg)
	gone := db.Delete("a")
	for f := range pipelines {
		f.await("a", gone)
		require.Equal(t, []string{"b"}, f.ids())
	}
	require.Equal(t, []couchflow.Op{couchflow.Upsert, couchflow.Remove}, []couchflow.Op{reread(t, cfg, db, "b"), reread(t, cfg, db, "c")})

	cfg.Filter = "app/missing"
	require.ErrorContains(t, newSource(t, cfg).Check(t.Context()), `404 Not Found: missing json key: missing`)
}

func TestSlowFilterIsNotSilence(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Must(http.MethodPut, "/_design/app", `{"filters":{"slow":"function(doc) { for (var t = Date.now(); Date.now() - t < 100;); return false }"}}`)
	db.Fill("doc", 70)
	p := follow(t, couch.Config{URL: db.URL, Filter: "app/slow", Heartbeat: 800 * time.Millisecond}).pipeline()
	require.NoError(t, p.CatchUp(t.Context()))
	require.NoError(t, p.Status().LastError)
}

func TestAllLeavesStillDeliversTheWinner(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Replicate(`{"_id":"a","_rev":"5-aa","kind":"x"}`, `{"_id":"a","_rev":"3-bb","kind":"x"}`, `{"_id":"a","_rev":"9-cc","_deleted":true}`)
		hidden := follow(t, couch.Config{URL: db.URL, AllLeaves: true, Selector: []byte(`{"kind":"y"}`)})
		hidden.catchUp()
		require.Empty(t, hidden.Changes(), "a deleted leaf is no reason to deliver it")

		for _, cfg := range []couch.Config{{AllLeaves: true}, {Selector: []byte(`{ }`)}, {AllLeaves: true, IDsOnly: true, Selector: []byte(`{"kind":"x"}`)}, {IDsOnly: true}} {
			cfg.URL = db.URL
			f := follow(t, cfg)
			f.catchUp()
			require.Equal(t, []any{"5-aa", couchflow.Upsert}, []any{f.Last("a").Rev, f.Last("a").Op})
			require.Equal(t, cfg.AllLeaves, strings.Contains(string(f.Last("a").Doc), `"_conflicts":["3-bb"]`))
		}
	})
}
