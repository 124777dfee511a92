package couch_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// A backUp saves a database's files, and returns the function that puts them back.
type backUp func() (restore func())

func backUpOfFake(db *couchtest.DB) backUp {
	return func() func() {
		backup := db.Backup()
		return func() { db.Restore(backup) }
	}
}

func eachRestorableCouch(t *testing.T, test func(*testing.T, *testenv.Couch, backUp)) {
	t.Run("couchtest", func(t *testing.T) {
		db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 8})
		test(t, db, backUpOfFake(server.DB(db.Name)))
	})
	t.Run("CouchDB", func(t *testing.T) {
		testenv.FullOnly(t)
		server := testenv.Private(t, testserver.CouchDB)
		test(t, testenv.NewCouchWith(t, server.URL, "q=8"), func() func() {
			require.NoError(t, server.BackUp())
			return func() {
				server.Crash()
				require.NoError(t, server.Restore())
				require.NoError(t, server.Resume(t.Context()))
			}
		})
	})
}

func TestRestoreThatLaterWritesHideIsAReset(t *testing.T) {
	eachRestorableCouch(t, func(t *testing.T, db *testenv.Couch, backUp backUp) {
		fillHalfEven(db, "kept", 100)
		restore := backUp()
		db.Fill("lost", 200) // The selector matches none of these.
		followers := []*follower{
			follow(t, couch.Config{URL: db.URL}),
			follow(t, couch.Config{URL: db.URL, IDsOnly: true, PageSize: 30, FetchSize: 7}),
			follow(t, couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`)}),
			follow(t, couch.Config{URL: db.URL, Since: "now"}),
		}
		for _, f := range followers {
			f.catchUp()
		}
		restore()
		newIDs := fillHalfEven(db, "new", 600)

		for _, f := range followers {
			delivered := len(f.Changes())
			require.ErrorIs(t, f.pipeline().Check(t.Context()), couchflow.ErrSourceReset)
			require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceReset)
			require.Len(t, f.Changes(), delivered, "nothing is read from the restored database")
			f.catchUp(couchflow.WithStartOver())
			require.Subset(t, f.ids(), newIDs)
			f.catchUp()
		}
	})
}

func TestRestoreThatLosesOneLiveWriteIsAReset(t *testing.T) {
	eachRestorableCouch(t, func(t *testing.T, db *testenv.Couch, backUp backUp) {
		db.Fill("kept", 100)
		f := follow(t, couch.Config{URL: db.URL})
		_, running := f.live()
		restore := backUp()
		f.await("hot", db.Put("hot", `"n":"lost"`))
		require.NoError(t, running.Stop())
		restore()
		for n := range 3 { // No document is left at the sequence of the lost write.
			db.Put("hot", fmt.Sprint(`"n":`, n))
		}
		require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceReset)
	})
}

func TestRestoreBetweenTwoPollsIsAReset(t *testing.T) {
	eachRestorableCouch(t, func(t *testing.T, db *testenv.Couch, backUp backUp) {
		restore := backUp()
		db.Fill("lost", 50)
		source := newSource(t, couch.Config{URL: db.URL, Feed: couch.FeedNormal, PollInterval: 1500 * time.Millisecond})
		feed, err := source.Open(t.Context(), couchflow.OpenRequest{})
		require.NoError(t, err)
		defer func() { require.NoError(t, feed.Close()) }()
		for page := (couchflow.Page{}); !page.CaughtUp; {
			page, err = feed.Next(t.Context())
			require.NoError(t, err)
		}
		restore()
		db.Fill("new", 200)
		_, err = feed.Next(t.Context())
		require.ErrorIs(t, err, couchflow.ErrSourceReset)
	})
}

func TestRestoreOfSyncGatewayThatLaterWritesHideIsAReset(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Kind: couchtest.SyncGateway})
	restore := backUpOfFake(server.DB(db.Name))()
	db.Fill("lost", 20)
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	restore()
	db.Fill("new", 30)
	require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceReset)
}

// The built-in buckets cannot be restored, so another database of the same name stands in.
func TestReusedSequencesOfRealSyncGatewayAreAReset(t *testing.T) {
	parallelUnlessRealGateway(t)
	gateway := testenv.RealGateway(t)
	before, after := gateway.NewDatabase(t, ""), gateway.NewDatabase(t, "")
	before.Fill("lost", 20)
	after.Fill("new", 30)
	f := follow(t, couch.Config{URL: before.URL})
	f.catchUp()
	saved, err := f.store.Load(t.Context(), "test")
	require.NoError(t, err)
	saved.Feed = after.Name
	require.NoError(t, f.store.Save(t.Context(), saved))

	f.cfg.URL = after.URL
	require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceReset)
}

func purgeAll(db *testenv.Couch) {
	for id, doc := range db.Docs() {
		rev := doc.Rev
		if db.Kind == couchtest.SyncGateway {
			rev = "*"
		}
		db.Must(http.MethodPost, "/_purge", fmt.Sprintf(`{%q:[%q]}`, id, rev))
	}
}

func TestPurgesAndUpdatesAreNoRestore(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch) {
		fullOnlyOnRealCouch(t)
		f := follow(t, couch.Config{URL: db.URL})
		for round, change := range []func(){
			func() { purgeAll(db) },
			func() { purgeAll(db); db.Fill("doc", 30) },
			func() {
				for id := range db.Docs() {
					db.Put(id, `"n":"updated"`)
					db.Delete(id)
				}
			},
		} {
			db.Fill(fmt.Sprint("round", round), 30)
			f.catchUp()
			change()
			f.catchUp()
			f.catchUp()
		}
		rev := db.Put("last", `"n":1`)
		f.catchUp()
		require.Equal(t, rev, f.Last("last").Rev)
	}
	testenv.EachShardedCouch(t, test)
	testenv.EachGateway(t, test)
}

func TestPurgeOfARowOnItsWayIsNoRestore(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("purged", `"n":1`)
		address := corruptFeed(t, db, 1, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			answer := testenv.Answer(server, r)
			purgeAll(db)
			<-time.After(400 * time.Millisecond) // The answer takes over a heartbeat, so a check is due.
			_, _ = w.Write(answer)
		})
		f := follow(t, couch.Config{URL: address, Heartbeat: 300 * time.Millisecond})
		f.catchUp()
		f.catchUp()
		require.Equal(t, []string{"purged"}, f.ids())
	})
}

func TestProxyThatPassesOnlyGetCostsTheCheckAndSaysSo(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	db := testenv.RealCouch(t)
	f := follow(t, couch.Config{URL: testenv.Nginx(t, "limit_except GET { deny all; } proxy_pass http://backend;", db.URL)})
	db.Put("a", `"n":1`)
	f.catchUp()
	rev := db.Put("a", `"n":2`) // Its landmark moves, and a POST is needed to learn why.
	p := f.pipeline()
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, rev, f.Last("a").Rev)
	require.Contains(t, fmt.Sprint(p.Status().Warnings), "a restore of the database may go unnoticed")
}

func TestProxysRefusalOfTheCheckHidesNoRestore(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		nodes int
		// refuses is given the number of checks so far.
		refuses func(r *http.Request, checks int32) bool
	}{
		"once":              {1, func(_ *http.Request, checks int32) bool { return checks == 1 }},
		"of every POST":     {1, func(r *http.Request, _ int32) bool { return r.Method == http.MethodPost }},
		"of the shard list": {3, func(r *http.Request, _ int32) bool { return strings.HasSuffix(r.URL.Path, "/_shards") }},
	} {
		db, server := testenv.FakeCouchOf(t, couchtest.Config{Nodes: tt.nodes})
		restore := backUpOfFake(server.DB(db.Name))()
		db.Fill("lost", 50)
		f := follow(t, couch.Config{URL: db.URL})
		f.catchUp()
		restore()
		db.Fill("new", 200)

		var requests atomic.Int32
		f.cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			isCheck := strings.Contains(r.URL.Path, "/_") && !isFeedRequest(r)
			if isCheck && tt.refuses(r, requests.Add(1)) {
				http.Error(w, "<html>Forbidden</html>", http.StatusForbidden)
				return
			}
			server.ServeHTTP(w, r)
		})
		require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceReset, name)
	}
}

// Landmarks are placed by the hash of their ids, and a wrong place would look like a restore.
func TestNoKindOfIDIsTakenForARestore(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	for _, options := range []string{"q=8", "q=3", "q=8&partitioned=true"} {
		db := testenv.NewCouchWith(t, testenv.Shared(t, testserver.CouchDB), options)
		f := follow(t, couch.Config{URL: db.URL})
		for round := range 8 {
			db.Fill(fmt.Sprintf("é%d😀:a:", round), 60)
			db.Bulk(fmt.Sprintf(`{"_id":"_design/app:%d"}`, round))
			f.cfg.IncludeDesignDocs = round >= 4
			if round == 4 {
				f = follow(t, f.cfg)
			}
			f.catchUp(couchflow.WithMemoryBudget(32 << 10)) // Responses are read in parts.
			f.catchUp()
		}
		require.Len(t, f.ids(), 8*61)
	}
}

func TestRevisionThatRevsLimitDroppedIsNoRestore(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Must(http.MethodPut, "/_revs_limit", "1")
	db.Put("hot", `"n":0`)
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	db.Put("hot", `"n":1`)
	rev := db.Put("hot", `"n":2`)
	f.catchUp()
	require.Equal(t, rev, f.Last("hot").Rev)
}

func TestPositionSetByHandIsNotHeldToTheOldFingerprint(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	restore := backUpOfFake(server.DB(db.Name))()
	db.Fill("lost", 5)
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	restore()
	db.Fill("new", 10)

	saved, err := f.store.Load(t.Context(), "test")
	require.NoError(t, err)
	require.NotEmpty(t, saved.Fingerprint)
	saved.Position = "0"
	require.NoError(t, f.store.Save(t.Context(), saved))
	f.catchUp()
	require.Len(t, f.ids(), 15)
}

func TestStartOverOutlastsADatabaseThatIsDeletedAndCreatedAgain(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("old", 50)
		followers := map[*follower]*couchflow.Pipeline{}
		for _, mode := range modesOf(db) {
			f := follow(t, couch.Config{URL: db.URL, Feed: mode, PollInterval: 20 * time.Millisecond})
			followers[f], _ = f.live(couchflow.WithStartOver())
		}
		db.Must(http.MethodDelete, "", "")
		for _, p := range followers {
			testenv.Eventually(t, "it has waited for long", func() bool { return p.Status().Counts.Retries > 10 })
			require.ErrorContains(t, p.Status().LastError, "Database does not exist")
		}
		db.Must(http.MethodPut, "", "")
		rev := db.Put("new", `"n":1`)
		for f := range followers {
			f.await("new", rev)
		}
	})
}

// A new database is open only to admins, and has no filter, until someone sets it up.
func TestStartOverWaitsForTheMembersAndFilterOfANewDatabase(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	memberURL := db.AddMember()
	db.Must(http.MethodPut, "/_design/app", evenDesign)
	fillHalfEven(db, "old", 10)
	f := follow(t, couch.Config{URL: memberURL, Filter: "app/even"})
	p, _ := f.live(couchflow.WithStartOver())
	awaitError := func(text string) {
		testenv.Eventually(t, "it reports "+text, func() bool { return reports(p, text) })
	}

	db.Recreate()
	awaitError("403 Forbidden")
	db.AddMember()
	awaitError("404 Not Found: missing")
	db.Must(http.MethodPut, "/_design/app", evenDesign)
	f.await("new", db.Put("new", `"even":true`))
}
