package couch_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

// withOccurrences asks for occurrences, as the webhook sink does.
func withOccurrences() couchflow.Option {
	return couchflow.WithLimits(couchflow.Limits{Occurrences: true})
}

// readOnce runs a new pipeline to the end of the feed.
func readOnce(t testing.TB, cfg couch.Config, opts ...couchflow.Option) (*couch.Source, *testenv.Recorder, error) {
	t.Helper()
	source, err := couch.New(cfg)
	require.NoError(t, err)
	sink := &testenv.Recorder{}
	twoAttempts := couchflow.WithPolicy(couchflow.StageSource, couchflow.Policy{MaxAttempts: 2})
	p, err := couchflow.New("test", append(opts, couchflow.WithSource(source), couchflow.WithSink(sink), twoAttempts)...)
	require.NoError(t, err)
	return source, sink, p.CatchUp(t.Context())
}

// requireSameOccurrence checks that a reread matches the feed, from the change itself and from an older one.
func requireSameOccurrence(t *testing.T, source *couch.Source, delivered couchflow.Change) {
	t.Helper()
	stored, err := wire.NewChange(&delivered).Load(delivered.Key())
	require.NoError(t, err)
	older := stored
	older.Rev, older.Occurrence = "", "another"
	for _, failed := range []couchflow.Change{stored, older} {
		reread, err := source.Reread(t.Context(), failed)
		require.NoError(t, err)
		require.Equal(t, delivered.Occurrence, reread.Occurrence, delivered.ID)
	}
}

func TestAFilterSeesTheWinnerWithItsConflicts(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Must(http.MethodPut, "/_design/d", `{"filters": {
		"conflicts": "function(doc) { return !!doc._conflicts }",
		"tags": "function(doc) { return doc._id[0] != '_' && doc.tags.indexOf('x') >= 0 }"
	}}`)
	db.Replicate(
		`{"_id":"conflicted","_rev":"3-bb","tags":["x"]}`, `{"_id":"conflicted","_rev":"5-aa","tags":["x"]}`,
		`{"_id":"resolved","_rev":"3-bb","tags":["x"]}`, `{"_id":"resolved","_rev":"5-aa","_deleted":true}`,
		`{"_id":"plain","_rev":"1-aa","tags":["x"]}`,
	)
	hasConflicts := json.RawMessage(`{"_conflicts":{"$exists":true}}`)
	for name, tt := range map[string]struct {
		cfg  couch.Config
		want []string
	}{
		"a selector on conflicts":               {couch.Config{Selector: hasConflicts}, []string{"conflicted"}},
		"the same with all leaves":              {couch.Config{Selector: hasConflicts, AllLeaves: true}, []string{"conflicted"}},
		"a function on conflicts":               {couch.Config{Filter: "d/conflicts"}, []string{"conflicted"}},
		"a function that throws on a tombstone": {couch.Config{Filter: "d/tags"}, []string{"conflicted", "resolved", "plain"}},
	} {
		t.Run(name, func(t *testing.T) {
			tt.cfg.URL = db.URL
			_, sink, err := readOnce(t, tt.cfg, withOccurrences())
			require.NoError(t, err)
			var ids []string
			for _, c := range sink.Changes() {
				ids = append(ids, c.ID)
			}
			require.ElementsMatch(t, tt.want, ids)
		})
	}
}

func TestAFilteredFeedAndARereadGiveOneOccurrence(t *testing.T) {
	t.Parallel()
	db := testenv.RealShardedCouch(t)
	db.Must(http.MethodPut, "/_design/d", `{
		"filters": {"f": "function(doc) { return doc.k == 1 }"},
		"views": {"v": {"map": "function(doc) { if (doc.k == 1) emit(1) }"}}
	}`)
	for id, leaves := range map[string][2]string{
		"returned":              {`"k":1`, `"_deleted":true`},
		"winner matches":        {`"k":2`, `"k":1`},
		"loser matches":         {`"k":1`, `"k":2`},
		"only a tombstone does": {`"k":2`, `"_deleted":true`},
	} {
		db.Replicate(fmt.Sprintf(`{"_id":%q,"_rev":"3-bb",%s}`, id, leaves[0]), fmt.Sprintf(`{"_id":%q,"_rev":"5-aa",%s}`, id, leaves[1]))
	}
	db.Put("plain", `"k":1`)
	for name, cfg := range map[string]couch.Config{
		"selector": {Selector: json.RawMessage(`{"k":1}`), PageSize: 2},
		"ids only": {Selector: json.RawMessage(`{"k":1}`), IDsOnly: true},
		"function": {Filter: "d/f"},
		"view":     {Filter: "_view", FilterParams: map[string]string{"view": "d/v"}},
	} {
		t.Run(name, func(t *testing.T) {
			cfg.URL = db.URL
			source, sink, err := readOnce(t, cfg, withOccurrences())
			require.NoError(t, err)
			require.Len(t, sink.Changes(), 3)
			for _, c := range sink.Changes() {
				require.Equal(t, c.ID == "plain", c.Occurrence == "", c.ID)
				requireSameOccurrence(t, source, c)
			}
		})
	}
}

func testOccurrencesUnderAFilter(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	db.Replicate(`{"_id":"a","_rev":"2-cc"}`, `{"_id":"a","_rev":"3-bb","k":1}`, `{"_id":"a","_rev":"5-aa","_deleted":true}`)
	cluster.AwaitCopies(t, db)
	source, sink, err := readOnce(t, couch.Config{URL: db.URL, Selector: json.RawMessage(`{"k":1}`)}, withOccurrences())
	require.NoError(t, err)
	require.NotEmpty(t, sink.Last("a").Occurrence)
	requireSameOccurrence(t, source, sink.Last("a"))
}

func TestLeavesFromACopyThatIsBehindAreReadAgain(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	older := db.Put("a", `"k":1`)
	db.Put("a", `"k":1,"n":2`)
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/_revs_diff") {
			_, _ = fmt.Fprintf(w, `{"a":{"possible_ancestors":[%q]}}`, older)
			return
		}
		server.ServeHTTP(w, r)
	})
	_, sink, err := readOnce(t, couch.Config{URL: address, Selector: json.RawMessage(`{"k":1}`)}, withOccurrences())
	require.NoError(t, err)
	require.Len(t, sink.Changes(), 1)
	require.Empty(t, sink.Last("a").Occurrence)
}

func TestAFilteredFeedNeedsNoPost(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Must(http.MethodPut, "/_design/d", `{"filters": {"f": "function(doc) { return true }"}}`)
	db.Fill("doc", 10)
	var posts atomic.Int32
	cfg := couch.Config{Filter: "d/f", PageSize: 2}
	cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method == http.MethodGet {
			server.ServeHTTP(w, r)
			return
		}
		if strings.HasSuffix(r.URL.Path, "/_revs_diff") {
			posts.Add(1)
		}
		http.Error(w, "only GET is allowed", http.StatusForbidden)
	})
	_, _, err := readOnce(t, cfg)
	require.NoError(t, err)
	require.Zero(t, posts.Load(), "the sink did not ask for occurrences")

	_, sink, err := readOnce(t, cfg, withOccurrences())
	require.NoError(t, err)
	require.Len(t, sink.Changes(), 10)
	require.Zero(t, posts.Load(), "the unfiltered feed lists the leaves")

	// A first load reads only the filtered feed.
	logs := &testenv.Buffer{}
	f := follow(t, cfg)
	f.catchUp(withOccurrences(), removeUnmatched, logTo(logs))
	require.Len(t, f.Changes(), 10)
	require.Equal(t, 1, strings.Count(logs.String(), "the leaves of documents cannot be read"))
}

func BenchmarkFilteredLoad(b *testing.B) {
	db := testenv.RealCouch(b)
	db.Fill("doc", 5000)
	source, err := couch.New(couch.Config{URL: db.URL, Selector: json.RawMessage(`{"absent":{"$exists":false}}`)})
	require.NoError(b, err)
	discard := couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil })
	for name, limits := range map[string]couchflow.Option{"plain": couchflow.WithLimits(couchflow.Limits{}), "occurrences": withOccurrences()} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(discard), limits)
				require.NoError(b, err)
				require.NoError(b, p.CatchUp(b.Context()))
			}
		})
	}
}
