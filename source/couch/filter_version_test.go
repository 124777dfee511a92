package couch_test

import (
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func TestFilterVersionCoversOnlyWhatTheFunctionUses(t *testing.T) {
	t.Parallel()
	const design = `"filters": {
		"plain": "function(doc) { /* Keep this one. */ return doc.n == 'PLAIN' }",
		"with.modules": "function(doc) { return require('lib/a')(doc) || this.settings.all }",
		"computed": "function(doc) { return require('lib/' + doc.type)(doc) }",
		"indexed": "function(doc) { return this[doc.type] }"
	},
	"lib": {"a": "require('./b'); 'DIRECT'", "b": "require(\"../lib/a\"); 'INDIRECT'", "c": "'UNUSED'"},
	"settings": {"all": "MEMBER"},
	"views": {"v": {"map": "function(doc) { require('views/lib/k'); 'MAP' }", "reduce": "'REDUCE'"}, "lib": {"k": "'KEY'"}}`
	all := []string{"PLAIN", "DIRECT", "INDIRECT", "UNUSED", "MEMBER", "MAP", "REDUCE", "KEY"}
	for filter, want := range map[string][]string{
		"d/plain":        {"PLAIN"},
		"d/with.modules": {"DIRECT", "INDIRECT", "MEMBER"},
		"d/computed":     all,
		"d/indexed":      all,
		"_view":          {"MAP", "KEY"},
	} {
		db := testenv.FakeCouch(t)
		cfg := couch.Config{URL: db.URL, Filter: filter, FilterParams: map[string]string{"view": "d/v"}}
		versionOf := func(members string) string {
			db.Put("_design/d", members)
			return identify(t, cfg).FilterVersion
		}
		require.Empty(t, versionOf(`"filters":{}`))
		first := versionOf(design)
		require.Equal(t, first, versionOf(`"language":"javascript",`+design), filter)
		require.NotEqual(t, first, versionOf(`"language":"erlang",`+design), filter)
		var noticed []string
		for _, word := range all {
			if versionOf(regexp.MustCompile(`\b`+word).ReplaceAllString(design, "edited")) != first {
				noticed = append(noticed, word)
			}
		}
		require.Equal(t, want, noticed, filter)
	}
}

// Checkpoints store the version, so another hash would start a backfill on an upgrade.
func TestFilterVersionIsStable(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Put("_design/d", `"filters":{"f":"function(doc) { return require('lib')(this.n) }"},"lib":"module.exports = Boolean","n":1`)
	require.Equal(t, "d32c340174524cdc", identify(t, couch.Config{URL: db.URL, Filter: "d/f"}).FilterVersion)
}

// eachEditableFilter runs a test with a function and with a view, on real CouchDB with the
// documents a, b and c. The test's design function makes the filter select one of them.
func eachEditableFilter(t *testing.T, test func(t *testing.T, db *testenv.Couch, m *mirror, design func(selected, unrelated string))) {
	testenv.FullOnly(t)
	t.Parallel()
	for format, cfg := range map[string]couch.Config{
		`"filters":{"f":"function(doc) { return doc._id == '%s' }","other":"function() { return '%s' }"}`: {Filter: "d/f"},
		`"views":{"v":{"map":"function(doc) { if (doc._id == '%s') emit(1) }"},"other":{"map":"function() { emit('%s') }"}}`: {
			Filter: "_view", FilterParams: map[string]string{"view": "d/v"}, Feed: couch.FeedContinuous,
		},
	} {
		t.Run(cfg.Filter, func(t *testing.T) {
			t.Parallel()
			db := testenv.RealCouch(t)
			db.Bulk(`{"_id":"a"}`, `{"_id":"b"}`, `{"_id":"c"}`)
			cfg.URL = db.AddMember()
			test(t, db, newMirror(t, cfg), func(selected, unrelated string) { db.Put("_design/d", fmt.Sprintf(format, selected, unrelated)) })
		})
	}
}

func (m *mirror) storedIDs() []string { return slices.Sorted(maps.Keys(testenv.Rows(m.t, m.table))) }

func TestFilterThatIsEditedWhileTheJobIsStoppedIsBackfilled(t *testing.T) {
	eachEditableFilter(t, func(t *testing.T, _ *testenv.Couch, m *mirror, design func(selected, unrelated string)) {
		design("a", "first")
		m.catchUp()
		require.Equal(t, []string{"a"}, m.storedIDs())
		design("b", "first")
		m.catchUp()
		require.Equal(t, []string{"b"}, m.storedIDs())

		// A backfill would bring the row of b back. So would the repair of an empty table.
		m.exec(`UPDATE documents SET id = 'marker'`)
		design("b", "second")
		m.catchUp()
		require.Equal(t, []string{"marker"}, m.storedIDs(), "after an edit of another function")

		saved, err := m.store.Load(t.Context(), "test")
		require.NoError(t, err)
		require.Contains(t, saved.Notes, "filter_version")
		saved.Notes = ""
		require.NoError(t, m.store.Save(t.Context(), saved))
		m.catchUp()
		require.Equal(t, []string{"marker"}, m.storedIDs(), "after an upgrade")
		design("c", "second")
		m.catchUp()
		require.Equal(t, []string{"c", "marker"}, m.storedIDs())
	})
}

func TestFilterThatIsEditedWhileTheJobRunsIsBackfilled(t *testing.T) {
	eachEditableFilter(t, func(t *testing.T, _ *testenv.Couch, m *mirror, design func(selected, unrelated string)) {
		design("a", "first")
		p := m.pipeline()
		testenv.Run(t, p)
		for _, selected := range []string{"a", "b", "c"} {
			design(selected, "first")
			testenv.Eventually(t, "the copy has only "+selected, func() bool { return slices.Equal([]string{selected}, m.storedIDs()) })
		}
		require.NoError(t, p.Status().LastError)
	})
}

func TestFilterThatIsEditedDuringTheFirstLoadIsBackfilled(t *testing.T) {
	eachEditableFilter(t, func(t *testing.T, _ *testenv.Couch, m *mirror, design func(selected, unrelated string)) {
		design("a", "first")
		edit := sync.OnceFunc(func() { design("b", "first") })
		m.cfg.URL = testenv.Proxy(t, m.cfg.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			answer := testenv.Answer(server, r)
			if r.URL.Query().Has("include_docs") {
				edit()
			}
			_, _ = w.Write(answer)
		})
		m.catchUp()
		require.Equal(t, []string{"b"}, m.storedIDs())
	})
}

func TestEventSinkIsToldOnlyOfAnEditOfItsOwnFilter(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	server.DB(db.Name).SetFilter("d/f", func([]byte) bool { return true })
	db.Put("_design/d", `"filters":{"f":"first"}`)
	f := follow(t, couch.Config{URL: db.URL, Filter: "d/f"})
	p, running := f.live()
	db.Put("_design/d", `"filters":{"f":"first","other":"new"}`)
	for _, id := range []string{"a", "b"} { // The second comes after the check that follows the first one's page.
		f.await(id, db.Put(id, `"n":1`))
	}
	require.Empty(t, p.Status().Copy.NeedsBackfill)
	db.Put("_design/d", `"filters":{"f":"second"}`)
	testenv.Eventually(t, "it needs a backfill", func() bool { return p.Status().Copy.NeedsBackfill == "the source's filter changed" })
	require.NoError(t, running.Stop())

	db.Put("_design/d", `"filters":{"f":"third"}`)
	_, err := f.pipeline().Backfill(t.Context(), couchflow.BackfillOptions{})
	require.NoError(t, err)
	p = f.pipeline()
	require.NoError(t, p.CatchUp(t.Context()))
	require.Empty(t, p.Status().Copy.NeedsBackfill, "the backfill has used the third")
}

func TestJobGoesOnWithAWarningIfItsDesignDocumentIsRefused(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	server.DB(db.Name).SetFilter("d/f", func([]byte) bool { return true })
	db.Put("_design/d", `"filters":{"f":"first"}`)
	url := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.Contains(r.URL.Path, "/_design/") {
			http.Error(w, "forbidden", http.StatusForbidden)
			return
		}
		server.ServeHTTP(w, r)
	})
	f := follow(t, couch.Config{URL: url, Filter: "d/f"})
	for _, id := range []string{"a", "b"} { // The second run does not see the design document's row.
		rev := db.Put(id, `"n":1`)
		p, running := f.live()
		f.await(id, rev)
		require.Contains(t, fmt.Sprint(p.Status().Warnings), "an edit of the filter would go unnoticed")
		require.NoError(t, running.Stop())
	}
}
