package couch_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// requireConflictsAreFollowed adds and resolves conflicts of the document "a" under a running pipeline.
func requireConflictsAreFollowed(t *testing.T, db *testenv.Couch, cfg couch.Config, opts ...couchflow.Option) {
	const file = `"_attachments":{"a.bin":{"content_type":"image/png","data":"aGVsbG8="}}`
	db.Replicate(`{"_id":"a","_rev":"5-aa","k":1,"nested":{"_conflicts":["1-no"]},`+file+`}`, `{"_id":"a","_rev":"3-bb","k":2}`,
		`{"_id":"a","_rev":"9-dd","_deleted":true}`, `{"_id":"plain","_rev":"1-aa","k":1}`)
	plainBody := gjson.GetBytes(db.Must(http.MethodPost, "/_changes?filter=_doc_ids&include_docs=true", `{"doc_ids":["a"]}`), "results.0.doc").Raw
	cfg.URL = db.URL
	f := follow(t, cfg)
	source := newSource(t, cfg)
	f.live(opts...)
	requireConflicts := func(want ...string) {
		t.Helper()
		testenv.Eventually(t, fmt.Sprint("the conflicts are ", want), func() bool {
			return f.Last("a").Rev == "5-aa" && fmt.Sprint(f.Last("a").Conflicts) == fmt.Sprint(want)
		})
		reread, err := source.Reread(t.Context(), f.Last("a"))
		require.NoError(t, err)
		for _, c := range []couchflow.Change{f.Last("a"), reread, rereadAll(t, source, byID(db, "plain", "a"))[1]} {
			require.Equal(t, want, c.Conflicts)
			if cfg.AllLeaves && db.Kind == couchtest.CouchDB && want != nil {
				require.Equal(t, `["`+strings.Join(want, `","`)+`"]`, gjson.GetBytes(c.Doc, "_conflicts").Raw)
			} else {
				require.Equal(t, plainBody, string(c.Doc))
			}
		}
	}
	resolve := func(rev string) { db.Bulk(fmt.Sprintf(`{"_id":"a","_rev":%q,"_deleted":true}`, rev)) }

	requireConflicts("3-bb")
	require.Empty(t, f.await("plain", "1-aa").Conflicts)
	db.Replicate(`{"_id":"a","_rev":"4-cc","k":2}`)
	requireConflicts("4-cc", "3-bb")
	resolve("4-cc")
	requireConflicts("3-bb")
	resolve("3-bb")
	requireConflicts()
}

func TestChangeListsItsConflicts(t *testing.T) {
	t.Parallel()
	selector := []byte(`{"k":1}`)
	for name, tt := range map[string]struct {
		cfg       couch.Config
		unmatched couchflow.UnmatchedAction
	}{
		"longpoll":                     {},
		"normal":                       {cfg: couch.Config{Feed: couch.FeedNormal, PollInterval: 20 * time.Millisecond}},
		"continuous":                   {cfg: couch.Config{Feed: couch.FeedContinuous}},
		"eventsource":                  {cfg: couch.Config{Feed: couch.FeedEventSource}},
		"ids only":                     {cfg: couch.Config{IDsOnly: true}},
		"all leaves":                   {cfg: couch.Config{AllLeaves: true}},
		"all leaves, ids only":         {cfg: couch.Config{AllLeaves: true, IDsOnly: true}},
		"a list of ids":                {cfg: couch.Config{DocIDs: []string{"a", "plain"}}},
		"a selector":                   {cfg: couch.Config{Selector: selector}},
		"a selector, ids only":         {cfg: couch.Config{Selector: selector, IDsOnly: true}},
		"a mirror's selector":          {couch.Config{Selector: selector}, couchflow.RemoveUnmatched},
		"a mirror's selector, no docs": {couch.Config{Selector: selector, IDsOnly: true}, couchflow.RemoveUnmatched},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
				fullOnlyOnRealCouch(t)
				requireConflictsAreFollowed(t, db, tt.cfg, couchflow.WithUnmatched(tt.unmatched))
			})
		})
	}
	t.Run("a function", func(t *testing.T) {
		t.Parallel()
		db := testenv.RealCouch(t)
		db.Must(http.MethodPut, "/_design/d", `{"filters":{"f":"function(doc) { return doc.k == 1 }"}}`)
		requireConflictsAreFollowed(t, db, couch.Config{Filter: "d/f"})
	})
	// Sync Gateway 4 refuses to make a conflict.
	for _, mode := range []couch.FeedMode{couch.FeedLongpoll, couch.FeedWebSocket} {
		t.Run("Sync Gateway's "+string(mode), func(t *testing.T) {
			t.Parallel()
			requireConflictsAreFollowed(t, testenv.FakeGateway(t).NewDatabase(t, ""), couch.Config{AllLeaves: true, Feed: mode})
		})
	}
}

func TestRevisionThatIsReplacedBeforeItsBodyIsFetchedKeepsItsConflicts(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Replicate(`{"_id":"a","_rev":"5-aa","k":1}`, `{"_id":"a","_rev":"3-bb"}`)
	replace := sync.OnceFunc(func() { db.Put("a", `"k":1`) })
	url := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/_bulk_get") {
			replace()
		}
		server.ServeHTTP(w, r)
	})
	feed, err := newSource(t, couch.Config{URL: url, Selector: []byte(`{"k":1}`), IDsOnly: true}).Open(t.Context(), couchflow.OpenRequest{})
	require.NoError(t, err)
	defer func() { require.NoError(t, feed.Close()) }()
	page, err := feed.Next(t.Context())
	require.NoError(t, err)
	require.Len(t, page.Changes, 1)
	require.JSONEq(t, `{"_id":"a","_rev":"5-aa","k":1}`, string(page.Changes[0].Doc))
	require.Equal(t, []string{"3-bb"}, page.Changes[0].Conflicts)
}

func TestGatewayDocumentKeepsAMemberNamedConflicts(t *testing.T) {
	db := testenv.RealGateway(t).NewDatabase(t, "")
	db.Put("a", `"_conflicts":["mine"]`)
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	require.Contains(t, string(f.Last("a").Doc), `"_conflicts":["mine"]`)
	require.Empty(t, f.Last("a").Conflicts)
}

func TestDeadLetterKeepsTheConflicts(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Replicate(`{"_id":"a","_rev":"5-aa"}`, `{"_id":"a","_rev":"3-bb"}`)
	queue := dlq.NewFile(filepath.Join(t.TempDir(), "letters"))
	defer func() { require.NoError(t, queue.Close()) }()
	refuse := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) { return c, errors.New("refused") })
	follow(t, couch.Config{URL: db.URL}).catchUp(couchflow.WithTransformers(refuse), couchflow.WithDLQ(queue))
	letters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "test"})
	require.NoError(t, err)
	require.Len(t, letters, 1)
	require.Equal(t, []string{"3-bb"}, letters[0].Change.Conflicts)
}

func TestGetRevisionReadsALosingRevision(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Replicate(`{"_id":"a/b","_rev":"5-aa","n":1}`, `{"_id":"a/b","_rev":"3-bb","n":9007199254740993}`)
		body, err := newSource(t, couch.Config{URL: db.URL, Selector: []byte(`{"n":1}`)}).GetRevision(t.Context(), "a/b", "3-bb")
		require.NoError(t, err)
		require.Equal(t, `{"_id":"a/b","_rev":"3-bb","n":9007199254740993}`, string(body)) //nolint:testifylint // JSONEq would round the number.
	})
}

func TestGetRevisionSaysWhenARevisionIsNotThere(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		live := db.Put("a", `"n":1`)
		db.Put("gone", `"n":1`)
		tombstone := db.Delete("gone")
		source := newSource(t, couch.Config{URL: db.URL})
		body, err := source.GetRevision(t.Context(), "a", live)
		require.NoError(t, err)
		require.EqualValues(t, 1, gjson.GetBytes(body, "n").Int())
		body, err = source.GetRevision(t.Context(), "gone", tombstone)
		require.NoError(t, err)
		require.True(t, gjson.GetBytes(body, "_deleted").Bool())

		for _, wanted := range [][2]string{
			{"a", "1-" + strings.Repeat("0", 32)}, {"a", "1-" + strings.Repeat("z", 32)}, {"a", "7-a@b"}, {"a", ""}, {"a", "latest"}, {"a", "+" + live},
			{"unknown", live}, {"", live}, {"_changes", live},
		} {
			_, err := source.GetRevision(t.Context(), wanted[0], wanted[1])
			require.ErrorIs(t, err, couch.ErrRevisionNotFound, wanted)
			require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err))
		}
	})
}

func TestGetRevisionTakesNoOutageForAMissingRevision(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Nodes: 3})
	fake := server.DB(db.Name)
	backup := fake.Backup()
	rev := db.Put("a", `"n":1`)
	defer fake.Lag(backup)()
	_, err := newSource(t, couch.Config{URL: db.URL}).GetRevision(t.Context(), "a", rev)
	require.ErrorContains(t, err, "a node does not answer")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
}
