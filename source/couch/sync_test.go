package couch_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// requireReadYourWrites has several writers each write, sync and read, again and again.
func requireReadYourWrites(t *testing.T, db *testenv.Couch, cfg couch.Config, rounds int) {
	t.Helper()
	f := follow(t, cfg)
	p, running := f.live()
	var writers sync.WaitGroup
	for writer := range 3 {
		writers.Go(func() {
			for round := range rounds {
				id := fmt.Sprint(cfg.Feed, writer, "-", round%3)
				rev := db.Put(id, fmt.Sprintf(`"type":"order","n":%d`, round))
				assert.NoError(t, p.Sync(t.Context()))
				assert.Equal(t, rev, f.Last(id).Rev, "round %d of %s", round, id)
			}
		})
	}
	writers.Wait()
	require.NoError(t, running.Stop())
	require.NoError(t, p.Status().LastError)
	require.Empty(t, p.Status().Warnings)
}

func TestSyncGivesReadYourWrites(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		for _, mode := range modesOf(db) {
			requireReadYourWrites(t, db, couch.Config{URL: db.URL, Feed: mode, PollInterval: time.Hour}, 4)
		}
	})
}

func TestSyncGivesReadYourWritesUnderASelector(t *testing.T) {
	t.Parallel()
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		requireReadYourWrites(t, db, couch.Config{URL: db.URL, Selector: json.RawMessage(`{"type":"order"}`)}, 8)
	})
}

func testSyncOnACluster(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	requireReadYourWrites(t, db, couch.Config{URL: db.URL}, 17)
}

// requireSync fails unless Sync returns in time.
func requireSync(t *testing.T, p *couchflow.Pipeline) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, p.Sync(ctx), "%+v", p.Status())
}

// followOneNode follows a new database of one shard, and reads only for Sync. It returns the
// node whose copy the feed reads.
func followOneNode(t *testing.T, cluster *testenv.Cluster) (db *testenv.Couch, f *follower, p *couchflow.Pipeline, node int) {
	db = testenv.NewCouchWith(t, cluster.URL, "q=1&n=3")
	db.Fill("doc", 5)
	cluster.AwaitCopies(t, db)
	member, err := url.Parse(cluster.AddMember(t, db))
	require.NoError(t, err)
	var entry atomic.Pointer[url.URL]
	entry.Store(member)
	address := testenv.Proxy(t, member.String(), func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: entry.Load().Host}).ServeHTTP(w, r)
	})
	f = follow(t, couch.Config{URL: address, Feed: couch.FeedNormal, PollInterval: time.Hour})
	p, _ = f.live()
	position, _ := couchseq.Parse(p.Status().Position)
	_, err = fmt.Sscanf(position[0].Node, "node%d@", &node)
	require.NoError(t, err)
	node--
	direct, err := url.Parse(cluster.Nodes[node].URL)
	require.NoError(t, err)
	entry.Store(direct) // The test may then stop the other nodes.
	return db, f, p, node
}

func testSyncWhileTheFeedsCopyIsBehind(t *testing.T, cluster *testenv.Cluster) {
	db, f, p, node := followOneNode(t, cluster)
	other := cluster.At(db, (node+1)%3)
	missWrites := func(write func()) {
		cluster.Configure(t, node, "couchdb/maintenance_mode", "true")
		write()
		cluster.Configure(t, node, "couchdb/maintenance_mode", "false")
	}
	var updated, deleted string
	missWrites(func() {
		updated = other.Put("doc1", `"n":"new"`)
		deleted = other.Delete("doc2")
	})
	requireSync(t, p)
	require.Equal(t, updated, f.Last("doc1").Rev)
	require.Equal(t, deleted, f.Last("doc2").Rev)

	missWrites(func() { other.Fill("many", 300) })
	requireSync(t, p)
	require.Len(t, f.ids(), 304, "more writes were missed than are compared at first")
}

func testSyncWhileOtherNodesAreDown(t *testing.T, cluster *testenv.Cluster) {
	db, f, p, node := followOneNode(t, cluster)
	writeAndSync := func() {
		t.Helper()
		id := testenv.UniqueName()
		rev := cluster.At(db, node).Put(id, `"n":"new"`)
		requireSync(t, p)
		require.Equal(t, rev, f.Last(id).Rev)
	}
	others := []*testserver.Server{cluster.Nodes[(node+1)%3], cluster.Nodes[(node+2)%3]}
	for _, other := range others {
		require.NoError(t, other.Freeze())
		func() {
			defer func() { require.NoError(t, other.Thaw()) }()
			writeAndSync()
		}()
	}
	others[0].Crash()
	writeAndSync()

	others[1].Crash()
	synced := make(chan error, 1)
	go func() { synced <- p.Sync(t.Context()) }()
	testenv.Eventually(t, "it says why Sync waits", func() bool {
		return strings.Contains(fmt.Sprint(p.Status().Warnings), "most copies of a shard do not answer")
	})
	require.Empty(t, synced, "one copy may lack an acknowledged write")
	cluster.Resume(t, (node+1)%3)
	require.NoError(t, <-synced)
	require.Empty(t, p.Status().Warnings)
}

// isWait reports whether a request waits for changes.
func isWait(r *http.Request) bool { return r.URL.Query().Has("timeout") }

func TestSyncCostsTwoRequests(t *testing.T) {
	t.Parallel()
	for _, kind := range []couchtest.Kind{couchtest.CouchDB, couchtest.SyncGateway, couchtest.EdgeServer} {
		db, _ := testenv.FakeCouchOf(t, couchtest.Config{Kind: kind})
		db.Kind = kind
		db.Fill("doc", 3)
		for _, mode := range modesOf(db) {
			var requests atomic.Int32
			address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if isWait(r) { // Only Sync can find the write.
					<-r.Context().Done()
					return
				}
				requests.Add(1)
				server.ServeHTTP(w, r)
			})
			f := follow(t, couch.Config{URL: address, Feed: mode, PollInterval: time.Hour})
			p, running := f.live()
			costs := make([]int32, 9)
			for i := range costs {
				rev := db.Put("doc1", `"n":"new"`)
				requests.Store(0)
				requireSync(t, p)
				costs[i] = requests.Load()
				require.Equal(t, rev, f.Last("doc1").Rev)
			}
			slices.Sort(costs)
			// The median leaves out the check for a restore, which is due at most once a second.
			require.EqualValues(t, 2, costs[len(costs)/2], "the %s feed of %s: %v", mode, kind, costs)
			require.NoError(t, running.Stop())
		}
	}
}

func TestRefreshIsNotSatisfiedByAnEarlierRequest(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	var isHolding atomic.Bool
	answered, release := make(chan struct{}), make(chan struct{})
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		server.ServeHTTP(w, r)
		if strings.HasSuffix(r.URL.Path, "_changes") && isHolding.Swap(false) {
			close(answered)
			<-release // The reply has not ended yet.
		}
	})
	f := follow(t, couch.Config{URL: address, Feed: couch.FeedNormal, PollInterval: time.Hour})
	feed, err := newSource(t, f.cfg).Open(t.Context(), couchflow.OpenRequest{})
	require.NoError(t, err)
	defer func() { require.NoError(t, feed.Close()) }()

	isHolding.Store(true)
	go func() {
		defer close(release)
		<-answered
		db.Put("late", `"n":1`)
		feed.(couchflow.Refresher).Refresh()
	}()
	page, err := feed.Next(t.Context())
	require.NoError(t, err)
	require.Empty(t, page.Changes)
	page, err = feed.Next(t.Context())
	require.NoError(t, err)
	require.Len(t, page.Changes, 1)
	require.True(t, page.CaughtUp)
}

func TestSyncWaitsForADocumentThatChangesWhileItIsFiltered(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Put("doc", `"even":true`)
	var updatesLeft atomic.Int32
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Get("filter") == "_selector" && updatesLeft.Add(-1) >= 0 {
			db.Put("doc", `"even":false`)
		}
		server.ServeHTTP(w, r)
	})
	f := follow(t, couch.Config{URL: address, Selector: []byte(`{"even":true}`), Feed: couch.FeedNormal, PollInterval: time.Hour})
	p, _ := f.live(removeUnmatched)
	db.Put("doc", `"even":false`)
	updatesLeft.Store(4)
	requireSync(t, p)
	require.Equal(t, couchflow.Remove, f.Last("doc").Op)
}

func TestSyncWaitsForTheWritesOfEveryGatewayNode(t *testing.T) {
	t.Parallel()
	db, _ := testenv.FakeCouchOf(t, couchtest.Config{Kind: couchtest.SyncGateway})
	db.Fill("doc", 3)
	var isWriteUncached, mustFail atomic.Bool
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if mustFail.Swap(false) {
			http.Error(w, "busy", http.StatusServiceUnavailable)
			return
		}
		// Another node took the write, so this one shows it neither in update_seq nor in its cache.
		if r.URL.Query().Has("request_plus") && isWriteUncached.Swap(false) {
			db.Put("elsewhere", `"n":1`)
		}
		server.ServeHTTP(w, r)
	})
	f := follow(t, couch.Config{URL: address, Feed: couch.FeedNormal, PollInterval: time.Hour})
	p, _ := f.live()
	for i, reconnects := range []bool{false, true} {
		isWriteUncached.Store(true)
		mustFail.Store(reconnects)
		requireSync(t, p)
		require.Regexp(t, fmt.Sprintf("^%d-", i+1), f.Last("elsewhere").Rev, "reconnects: %v", reconnects)
	}
}

func TestSyncOutlastsAGatewayThatNeverConfirmsItsCache(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Kind: couchtest.SyncGateway})
	db.Fill("doc", 3)
	f := follow(t, couch.Config{URL: db.URL, Feed: couch.FeedNormal, PollInterval: time.Hour})
	p, _ := f.live()
	defer server.Inject(couchtest.BusyChannel)()
	rev := db.Put("doc1", `"n":"new"`)
	requireSync(t, p)
	require.Equal(t, rev, f.Last("doc1").Rev)
	require.NoError(t, p.Status().LastError)
}

func TestSyncWarnsIfAProxyHidesTheCopies(t *testing.T) {
	t.Parallel()
	db, _ := testenv.FakeCouchOf(t, couchtest.Config{Shards: 2, Nodes: 3})
	db.Fill("doc", 3)
	for _, refused := range []string{"/_shards", "_doc_ids"} {
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if strings.Contains(r.RequestURI, refused) {
				http.Error(w, "forbidden", http.StatusForbidden)
				return
			}
			server.ServeHTTP(w, r)
		})
		p, _ := follow(t, couch.Config{URL: address}).live()
		requireSync(t, p)
		require.Contains(t, fmt.Sprint(p.Status().Warnings), "Sync may miss the latest writes", refused)
	}
}

func TestConstantSyncsHideNoRestore(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	backup := server.DB(db.Name).Backup()
	db.Fill("lost", 3)
	var restoring sync.RWMutex
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if isWait(r) { // The connection is dead, so the restore does not end it.
			<-r.Context().Done()
			return
		}
		restoring.RLock()
		defer restoring.RUnlock()
		server.ServeHTTP(w, r)
	})
	p := follow(t, couch.Config{URL: address}).pipeline()
	halted := make(chan error, 1)
	go func() { halted <- p.Run(t.Context()) }()
	requireSync(t, p)

	restoring.Lock()
	server.DB(db.Name).Restore(backup)
	db.Fill("new", 3)
	restoring.Unlock()
	testenv.Eventually(t, "the job halts", func() bool { return p.Sync(t.Context()) != nil })
	require.ErrorIs(t, <-halted, couchflow.ErrSourceReset)
}

func TestResetReadsWhatSinceSkipped(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("before", 3)
		f := follow(t, couch.Config{URL: db.URL, Since: "now"})
		p, _ := f.live()
		require.Empty(t, f.Changes())

		require.NoError(t, p.Reset(t.Context()))
		require.NoError(t, p.Sync(t.Context()))
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
	})
}
