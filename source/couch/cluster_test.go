package couch_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func reports(p *couchflow.Pipeline, text string) bool {
	err := p.Status().LastError
	return err != nil && strings.Contains(err.Error(), text)
}

func logTo(logs *testenv.Buffer) couchflow.Option {
	return couchflow.WithLogger(slog.New(slog.NewTextHandler(logs, nil)))
}

// awaitSame waits until the follower has what the database has, and fails at once if its job halts.
func (f *follower) awaitSame(p *couchflow.Pipeline, want map[string]testenv.Doc) {
	f.t.Helper()
	defer func() {
		if f.t.Failed() {
			f.t.Logf("the %s feed has %d of %d documents; its status is %+v", f.cfg.Feed, len(f.ids()), len(want), p.Status())
		}
	}()
	testenv.Eventually(f.t, "the copy is equal", func() bool {
		require.NotEqual(f.t, couchflow.StateHalted, p.Status().State, "%v", p.Status().LastError)
		return maps.Equal(want, f.Docs(f.t))
	})
}

// TestCluster has subtests because a cluster is slow to start.
func TestCluster(t *testing.T) {
	testenv.FullOnly(t)
	cluster := testenv.NewCluster(t)
	for name, test := range map[string]func(*testing.T, *testenv.Cluster){
		"no loss or return of a node halts a job":          testEachNodeLeavesAndReturns,
		"replay waits for a copy that is not behind":       testReplayWhileOnlyAStaleNodeAnswers,
		"a node from an old snapshot hides no write":       testNodeReturnsFromASnapshot,
		"a restored node that is alone undoes nothing":     testOnlyARestoredNodeAnswers,
		"a restore is a reset after a disk was replaced":   testRestoreAfterADiskWasReplaced,
		"a restore of all nodes is a reset":                testAllNodesAreRestored,
		"a purge and a split of a shard are no restore":    testPurgeAndSplit,
		"a filtered feed has the occurrences of a reread":  testOccurrencesUnderAFilter,
		"only unmatched documents leave as a node fails":   testUnmatchedLeaveWhileANodeIsLost,
		"a listing is whole when a node is behind or lost": testListingOfACluster,
		"a rollback that updates hide leads to a repair":   testRollbackThatUpdatesHide,
		"failovers raise no doubt":                         testFailoversRaiseNoDoubt,
		"a job follows many databases":                     testJobOfManyDatabasesOnACluster,
		"marks settle although the copies differ":          testMarksOfACluster,
		"one node cannot say that an origin is deleted":    testDeletionInACluster,
		"a lookup needs two of three nodes":                testLookupOnACluster,
		"a verification is exact":                          testVerifyOnACluster,
		"a write is in the sink after Sync":                testSyncOnACluster,
		"Sync waits for a copy that is behind":             testSyncWhileTheFeedsCopyIsBehind,
		"Sync does not wait for one node that is down":     testSyncWhileOtherNodesAreDown,
	} {
		t.Run(name, func(t *testing.T) {
			for node := range cluster.Nodes { // An earlier subtest may have failed with one down.
				cluster.Resume(t, node)
			}
			cluster.AwaitAllNodes(t)
			test(t, cluster)
		})
	}
}

func testEachNodeLeavesAndReturns(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	memberURL := cluster.AddMember(t, db)
	db.Fill("first", 50)
	var logs testenv.Buffer
	pipelines := map[*follower]*couchflow.Pipeline{}
	patient := couchflow.WithPolicy(couchflow.StageSource, couchflow.Policy{MinBackoff: 20 * time.Millisecond, MaxBackoff: 3 * time.Second})
	for i, mode := range modesOf(db) {
		f := follow(t, couch.Config{URL: memberURL, Feed: mode, PollInterval: 200 * time.Millisecond, Heartbeat: time.Second, Session: i%2 == 0})
		pipelines[f], _ = f.live(logTo(&logs), patient)
	}
	written := 50
	write := func(node int, prefix string) {
		survivor := cluster.At(db, (node+1)%3)
		survivor.Fill(fmt.Sprint(prefix, node, "-"), 50)
		written += 50
		var want map[string]testenv.Doc
		testenv.Eventually(t, "a copy lists every write", func() bool { // The one that answers may be behind.
			want = survivor.Docs()
			return len(want) == written
		})
		for f, p := range pipelines {
			f.awaitSame(p, want)
		}
	}
	for node, server := range cluster.Nodes {
		[]func(){server.Stop, server.Crash, server.Stop}[node]()
		write(node, "away")
		cluster.Resume(t, node)
		cluster.AwaitCopies(t, db)
		write(node, "back")
	}
	cluster.Configure(t, 0, "couchdb/maintenance_mode", "true")
	write(0, "maintenance")
	cluster.Configure(t, 0, "couchdb/maintenance_mode", "false")
	require.NotRegexp(t, `\breset|was_reset=true|restored|ahead|rolled back`, logs.String())
}

// deadLetterAll runs a job whose sink rejects everything.
func (f *follower) deadLetterAll() *dlq.Memory {
	deadLetters := dlq.NewMemory()
	reject := couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return couchflow.Reject(errors.New("not yet")) })
	require.NoError(f.t, f.pipelineTo(reject, couchflow.WithDLQ(deadLetters)).CatchUp(f.t.Context()))
	return deadLetters
}

// replayThroughLag replays the dead letters of 20 updated and 20 new documents. At first only
// a copy that lacks those writes can be reached, until endLag is called.
func replayThroughLag(t *testing.T, db *testenv.Couch, cfg couch.Config, leaveOneCopyBehind, reachOnlyThatCopy, endLag func()) {
	leaveOneCopyBehind()
	for i := range 20 {
		db.Put(fmt.Sprint("old", i), `"even":true`)
		db.Put(fmt.Sprint("new", i), `"even":true`)
	}
	f, want := follow(t, cfg), db.Docs()
	deadLetters := f.deadLetterAll()
	reachOnlyThatCopy()

	source := newSource(t, cfg)
	stored, err := deadLetters.List(t.Context(), couchflow.DLQQuery{Job: "test"})
	require.NoError(t, err)
	require.Len(t, stored, 40)
	for _, deadLetter := range stored {
		_, err := source.Reread(t.Context(), deadLetter.Change)
		require.Error(t, err, "the answer for %s is older than its dead letter", deadLetter.Change.ID)
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), err)
	}

	endLag()
	p := f.pipeline(couchflow.WithDLQ(deadLetters))
	require.NoError(t, p.CatchUp(t.Context()))
	testenv.RequireSame(t, want, f.Docs(t))
	require.Zero(t, p.Status().DeadLetters)
	for _, c := range f.Changes() {
		require.Equal(t, couchflow.Upsert, c.Op, "%s was taken for gone", c.ID)
	}
}

func testReplayWhileOnlyAStaleNodeAnswers(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	db.Fill("old", 20)
	cluster.AwaitCopies(t, db)
	replayThroughLag(t, cluster.At(db, 0), couch.Config{URL: db.URL, Selector: []byte(`{"even":true}`)},
		cluster.Nodes[2].Crash,
		func() {
			cluster.Nodes[0].Crash()
			cluster.Nodes[1].Crash()
			cluster.Resume(t, 2)
		},
		func() { // The replay begins while the third node is still catching up.
			cluster.Resume(t, 0)
			cluster.Resume(t, 1)
		})
}

func TestReplayWaitsForALaggingFakeServer(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Shards: 8, Nodes: 3})
	db.Fill("old", 20)
	fake := server.DB(db.Name)
	var backup *couchtest.Backup
	var catchUp func()
	replayThroughLag(t, db, couch.Config{URL: db.URL},
		func() { backup = fake.Backup() },
		func() { catchUp = fake.Lag(backup) },
		func() { catchUp() })

	purged := couchflow.Change{ID: "purged", Origin: db.Name, Rev: "1-old"}
	change, err := newSource(t, couch.Config{URL: db.URL}).Reread(t.Context(), purged)
	require.NoError(t, err)
	require.Equal(t, couchflow.Remove, change.Op, "once every copy answers, an absent document is gone")
}

func TestNodesThatReturnDuringTheCheckCauseNoReset(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Nodes: 3})
	fake := server.DB(db.Name)
	backup := fake.Backup()
	db.Fill("doc", 50)
	f := follow(t, couch.Config{URL: db.URL})
	endLag := fake.Lag(fake.Backup()) // The position is in the copy that will be rolled back.
	f.catchUp()
	endLag()

	endLag = fake.Lag(backup)
	f.cfg.URL = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/_shards") {
			endLag()
		}
		server.ServeHTTP(w, r)
	})
	var logs testenv.Buffer
	f.catchUp(logTo(&logs))
	require.Contains(t, logs.String(), "rolled back")
}

// rewriteOften uses many sequences for a few documents. A copy that is refilled needs fewer.
func rewriteOften(db *testenv.Couch) {
	docs := make([]string, 40)
	revs := make([]string, len(docs))
	for range 10 {
		for i, rev := range revs {
			docs[i] = fmt.Sprintf(`{"_id":"hot%d","_rev":%q}`, i, rev)
			if rev == "" {
				docs[i] = fmt.Sprintf(`{"_id":"hot%d"}`, i)
			}
		}
		revs = db.Bulk(docs...)
	}
}

// busiestNode returns the index of the node from which the follower reads most shards.
func (f *follower) busiestNode() (busiest int) {
	saved, err := f.store.Load(f.t.Context(), "test")
	require.NoError(f.t, err)
	position, ok := couchseq.Parse(saved.Position)
	require.True(f.t, ok)
	var shards [3]int
	for _, shard := range position {
		node := int(shard.Node[len("node")] - '1')
		shards[node]++
		if shards[node] > shards[busiest] {
			busiest = node
		}
	}
	return busiest
}

func testNodeReturnsFromASnapshot(t *testing.T, cluster *testenv.Cluster) {
	for _, newWrites := range []int{40, 1000} { // With the second, the copy grows past the position.
		db := backedUpDatabase(t, cluster)
		rewriteOften(db)
		cluster.AwaitCopies(t, db)
		f := follow(t, couch.Config{URL: db.URL})
		f.catchUp()

		node := f.busiestNode()
		cluster.Nodes[node].Crash()
		require.NoError(t, cluster.Nodes[node].Restore())
		cluster.Resume(t, node)
		cluster.AwaitCopies(t, db)
		db.Fill("new", newWrites)
		cluster.AwaitCopies(t, db)

		var logs testenv.Buffer
		f.catchUp(logTo(&logs))
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
		require.Contains(t, logs.String(), "rolled back")
	}
}

// backedUpDatabase returns a database of 40 documents, of which each node has a backup.
func backedUpDatabase(t *testing.T, cluster *testenv.Cluster) *testenv.Couch {
	db := cluster.NewDatabase(t)
	db.Fill("first", 40)
	cluster.AwaitCopies(t, db)
	for _, node := range cluster.Nodes {
		require.NoError(t, node.BackUp())
	}
	return db
}

func testOnlyARestoredNodeAnswers(t *testing.T, cluster *testenv.Cluster) {
	db := backedUpDatabase(t, cluster)
	for id, doc := range db.Docs() {
		db.Must(http.MethodDelete, "/"+id+"?rev="+doc.Rev, "")
	}
	db.Fill("kept", 40)
	cluster.AwaitCopies(t, db)
	want := db.Docs()
	cluster.Nodes[1].Crash()
	cluster.Nodes[2].Crash()
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()

	cluster.Nodes[0].Crash()
	require.NoError(t, cluster.Nodes[0].Restore())
	cluster.Resume(t, 0)
	p := f.pipeline()
	testenv.Run(t, p)
	testenv.Eventually(t, "it waits for the other nodes", func() bool { return reports(p, "a node does not answer") })
	testenv.RequireSame(t, want, f.Docs(t))

	cluster.Resume(t, 1)
	cluster.Resume(t, 2)
	cluster.AwaitCopies(t, db)
	f.await("last", db.Put("last", `"n":1`))
	cluster.AwaitCopies(t, db)
	f.awaitSame(p, db.Docs())
}

func testRestoreAfterADiskWasReplaced(t *testing.T, cluster *testenv.Cluster) {
	db := backedUpDatabase(t, cluster)
	cluster.Nodes[0].Crash()
	require.NoError(t, cluster.Nodes[0].EraseShards())
	cluster.Resume(t, 0)
	cluster.AwaitAllNodes(t)
	db.Fill("lost", 200)
	cluster.AwaitCopies(t, db)
	cluster.Nodes[1].Crash()
	cluster.Nodes[2].Crash()
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp() // Its position is in files that no backup has.
	requireResetAfterRestore(t, cluster, db, f)
}

func testAllNodesAreRestored(t *testing.T, cluster *testenv.Cluster) {
	db := backedUpDatabase(t, cluster)
	db.Fill("lost", 200)
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	requireResetAfterRestore(t, cluster, db, f)
}

func requireResetAfterRestore(t *testing.T, cluster *testenv.Cluster, db *testenv.Couch, f *follower) {
	for _, node := range cluster.Nodes {
		node.Crash()
		require.NoError(t, node.Restore())
	}
	for node := range cluster.Nodes {
		cluster.Resume(t, node)
	}
	cluster.AwaitAllNodes(t)
	db.Fill("new", 300)
	require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceReset)
}

func testPurgeAndSplit(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	db.Fill("purged", 40)
	cluster.AwaitCopies(t, db)
	var logs testenv.Buffer
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	purgeAll(db)
	db.Fill("kept", 40)
	cluster.AwaitCopies(t, db)
	f.catchUp(logTo(&logs))

	root := cluster.Root(t, 0)
	root.Must(http.MethodPost, "/_reshard/jobs", fmt.Sprintf(`{"type":"split","db":%q,"range":"00000000-1fffffff"}`, db.Name))
	testenv.Eventually(t, "the shard is split", func() bool {
		return gjson.GetBytes(root.Must(http.MethodGet, "/_reshard", ""), "completed").Int() == 3
	})
	db.Fill("later", 100)
	cluster.AwaitCopies(t, db)
	f.catchUp(logTo(&logs))
	f.catchUp(logTo(&logs))
	require.Len(t, f.ids(), 180)
	require.NotRegexp(t, "reset|restored|rolled back", logs.String())
}
