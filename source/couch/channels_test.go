package couch_test

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func TestChannelFilterLeaksNothingOnAFirstLoadOrAReplay(t *testing.T) {
	parallelUnlessRealGateway(t)
	// Each document is written with each list of channels in turn. The filter is a and c.
	histories := map[string][][]string{
		"left":           {{"a"}, {"b"}},
		"left both":      {{"a", "c"}, {"b"}},
		"left in turn":   {{"a", "c"}, {"c", "b"}, {"b"}},
		"left, deleted":  {{"a"}, {"b"}, nil},
		"stays":          {{"a", "c"}, {"c"}},
		"stays, updated": {{"a", "c"}, {"c"}, {"c", "d"}},
		"moved inside":   {{"a"}, {"c"}},
	}
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		for id, history := range histories {
			for _, channels := range history {
				if channels == nil {
					db.Delete(id)
				} else {
					db.Put(id, inChannels(channels...))
				}
			}
		}
		check := func(cfg couch.Config) {
			cfg.Channels, cfg.PageSize = []string{"a", "c"}, 1
			f := follow(t, cfg)
			f.catchUp(everyChange, removeUnmatched)
			require.Equal(t, []string{"moved inside", "stays", "stays, updated"}, f.ids())
			for _, c := range f.Changes() {
				require.NotContains(t, string(c.Doc), `"b"`, "%s leaked", c.ID)
				require.True(t, c.Op == couchflow.Upsert || strings.HasPrefix(c.ID, "left"), "%s was removed for a moment", c.ID)
			}
			for _, id := range []string{"left", "left both", "left in turn"} {
				require.Equal(t, couchflow.Remove, reread(t, cfg, db, id), id)
			}
			for _, id := range f.ids() {
				require.Equal(t, couchflow.Upsert, reread(t, cfg, db, id), id)
			}
		}
		check(couch.Config{URL: db.URL})
		check(couch.Config{URL: db.URL, IDsOnly: true})
		check(couch.Config{URL: db.AdminURL})

		// Channels that are granted after the writes come as backfills, out of sequence.
		for _, channels := range [][]string{{}, {"a", "b"}, {"a", "b", "c"}} {
			db.Grant(channels...)
		}
		check(couch.Config{URL: db.URL})
	})
}

func TestEmptyAnswerRemovesNoDocumentThatIsStillInAChannel(t *testing.T) {
	parallelUnlessRealGateway(t)
	var failedLoads atomic.Int32
	for name, isEmpty := range map[string]func(url.Values) bool{
		"a failure to load it":   func(query url.Values) bool { return query.Get("filter") == "_doc_ids" && failedLoads.Add(1)%2 == 1 },
		"a cache that is behind": func(query url.Values) bool { return query.Get("limit") == "2" },
	} {
		t.Run(name, func(t *testing.T) {
			testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
				db.Put("doc", inChannels("a", "c"))
				db.Put("doc", inChannels("c"))
				address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
					if isEmpty(r.URL.Query()) {
						_, _ = io.WriteString(w, `{"results":[],"last_seq":"0"}`)
						return
					}
					server.ServeHTTP(w, r)
				})
				f := follow(t, couch.Config{URL: address, Channels: []string{"a", "c"}})
				f.catchUp(removeUnmatched)
				require.Equal(t, "upsert", f.ops("doc"))
			})
		})
	}
}

func TestRemovalIsLiveWithoutAChannelFilter(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Grant("a", "b")
		db.Put("doc", inChannels("a"))
		rev := db.Put("doc", inChannels("b"))
		for _, channels := range [][]string{nil, {"*"}} {
			f := follow(t, couch.Config{URL: db.URL, Channels: channels})
			f.catchUp()
			require.Equal(t, []any{couchflow.Upsert, rev}, []any{f.Last("doc").Op, f.Last("doc").Rev})
		}
	})
}

// writeBeforeEachPage returns a proxy for which the feed is never empty.
func writeBeforeEachPage(t *testing.T, db *testenv.Couch, writes int) string {
	var pages atomic.Int32
	return testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Has("include_docs") {
			db.Fill(fmt.Sprint("busy", pages.Add(1), "-"), writes)
		}
		server.ServeHTTP(w, r)
	})
}

func TestBusyGatewayCatchesUp(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 20)
		want := db.Docs()
		f := follow(t, couch.Config{URL: writeBeforeEachPage(t, db, 6), PageSize: 5})
		f.catchUp()
		for id, doc := range want {
			require.Equal(t, doc.Rev, f.Last(id).Rev)
		}
	})
}

func TestWritesToOtherChannelsHoldNothingUp(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch) {
		db.Grant("a")
		db.Put("first", inChannels("a"))
		keepWriting(t, db, inChannels("other"))
		for _, channels := range [][]string{nil, {"a"}} {
			f := follow(t, couch.Config{URL: db.URL, Channels: channels, Heartbeat: time.Second})
			require.NoError(t, f.pipeline().Check(t.Context()))
			f.catchUp()
			require.Contains(t, f.ids(), "first")

			p, running := f.live()
			idleFrom := time.Now()
			testenv.Eventually(t, "a wait has ended empty", func() bool { return p.Status().LastProgress.Sub(idleFrom) > time.Second })
			f.await("live", db.Put("live", inChannels("a")))
			require.NoError(t, running.Stop())
			require.NoError(t, p.Status().LastError)
		}
	}
	t.Run("couchtest", func(t *testing.T) {
		db, server := testenv.FakeCouchOf(t, couchtest.Config{Kind: couchtest.SyncGateway})
		server.Inject(couchtest.BusyChannel)
		test(t, db)
	})
	t.Run("Sync Gateway", func(t *testing.T) { test(t, testenv.RealGateway(t).NewDatabase(t, "")) })
}

func TestDocumentThatKeepsChangingOutsideTheFilterHoldsNothingUp(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("hot", inChannels("a"))
		db.Put("hot", inChannels("b"))
		db.Put("other", inChannels("a"))
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.Method == http.MethodPost {
				db.Put("hot", inChannels("b"))
			}
			server.ServeHTTP(w, r)
		})
		f := follow(t, couch.Config{URL: address, Channels: []string{"a", "c"}})
		f.catchUp(removeUnmatched)
		require.Equal(t, "remove upsert", f.ops("hot", "other"))
	})
}

func TestActiveOnlyHoldsNoDeleteBackOnABusyGateway(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		rev := db.Put("doc", `"n":1`)
		f := follow(t, couch.Config{URL: writeBeforeEachPage(t, db, 1), ActiveOnly: true})
		testenv.Run(t, f.pipeline())
		f.await("doc", rev)
		require.Equal(t, couchflow.Delete, f.await("doc", db.Delete("doc")).Op)
	})
}

func TestChannelThatIsMistypedOrNotGrantedIsNamed(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		for _, channel := range []string{"north", "south"} {
			db.Put(channel, inChannels(channel))
		}
		check := func(address string, channels ...string) error {
			return newSource(t, couch.Config{URL: address, Channels: channels}).Check(t.Context())
		}
		for _, seesAll := range []string{db.URL, db.AdminURL} {
			require.NoError(t, check(seesAll, "north", "*"))
			require.ErrorContains(t, check(seesAll, "north", "suoth"), `"suoth"`)
		}
		db.Grant("north", "empty")
		require.NoError(t, check(db.URL, "north", "empty"))
		err := check(db.URL, "north", "south")
		require.ErrorContains(t, err, `"south"`)
		require.NotContains(t, err.Error(), "north")

		var logs testenv.Buffer
		f := follow(t, couch.Config{URL: db.URL, Channels: []string{"north", "south"}, Heartbeat: 500 * time.Millisecond})
		p, _ := f.live(logTo(&logs))
		require.Len(t, p.Status().Warnings, 1)
		require.Contains(t, p.Status().Warnings[0], `"south"`)
		require.Regexp(t, `level=WARN.*south`, logs.String())

		db.Grant("north", "south")
		testenv.Eventually(t, "the warning goes", func() bool { return len(p.Status().Warnings) == 0 })
		db.Grant("south")
		testenv.Eventually(t, "a lost channel is named", func() bool { return strings.Contains(fmt.Sprint(p.Status().Warnings), `"north"`) })
	})
}

func TestWaitThatTimesOutInsideASlowQueryIsFollowedByANormalRequest(t *testing.T) {
	parallelUnlessRealGateway(t)
	t.Run("couchtest", func(t *testing.T) {
		db, server := testenv.FakeCouchOf(t, couchtest.Config{Kind: couchtest.SyncGateway})
		server.Inject(couchtest.SlowQuery)
		pipelines := liveInEachMode(t, db, couch.Config{URL: db.URL, Heartbeat: 300 * time.Millisecond})
		rev := db.Put("a", `"n":1`)
		for f := range pipelines {
			f.await("a", rev)
		}
	})
	// Finding the one revoked document among thousands takes longer than the millisecond
	// that the proxy leaves each longpoll.
	t.Run("Sync Gateway", func(t *testing.T) {
		db := testenv.RealGateway(t).NewDatabase(t, "")
		db.Grant("kept", "lost")
		docs := make([]string, 2000)
		for i := range docs {
			docs[i] = fmt.Sprintf(`{"_id":"doc%d",%s}`, i, inChannels("kept", "lost"))
		}
		db.Bulk(docs...)
		db.Put("revoked", inChannels("lost"))
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.URL.Query().Has("feed") {
				r.URL.RawQuery = "timeout=1&" + r.URL.RawQuery
			}
			server.ServeHTTP(w, r)
		})
		f := follow(t, couch.Config{URL: address, Revocations: true})
		f.live()
		db.Grant("kept")
		testenv.Eventually(t, "the revocation arrives", func() bool { return f.ops("revoked") == "remove" })
	})
}
