package couch_test

import (
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// A feedReader reads a source's feed as a pipeline would, and shows the doubts of its pages.
type feedReader struct {
	testenv.Recorder
	t      *testing.T
	source *couch.Source
	saved  couchflow.OpenRequest
	feed   couchflow.Feed // nil while it is stopped
}

func newFeedReader(t *testing.T, address string) *feedReader {
	r := &feedReader{t: t, source: newSource(t, couch.Config{URL: address, Feed: couch.FeedNormal, PollInterval: time.Millisecond})}
	t.Cleanup(r.stop)
	return r
}

func (r *feedReader) stop() {
	if r.feed != nil {
		require.NoError(r.t, r.feed.Close())
		r.feed = nil
	}
}

// catchUp reads until a page is empty, through transient errors, and returns the doubts on the way.
func (r *feedReader) catchUp() (doubts []couchflow.Doubt) {
	r.t.Helper()
	testenv.Eventually(r.t, "the feed has caught up", func() bool {
		page, err := r.next()
		if err != nil {
			require.Equal(r.t, couchflow.ClassTransient, couchflow.ClassOf(err), err)
			r.stop()
			return false
		}
		require.NoError(r.t, r.Write(r.t.Context(), couchflow.Batch{Changes: page.Changes}))
		r.saved = couchflow.OpenRequest{Position: page.Position, Fingerprint: page.Fingerprint}
		doubts = append(doubts, page.Doubts...)
		return page.CaughtUp && len(page.Changes) == 0
	})
	return doubts
}

func (r *feedReader) next() (page couchflow.Page, err error) {
	if r.feed == nil {
		r.feed, err = r.source.Open(r.t.Context(), r.saved)
		if err != nil {
			return page, err
		}
	}
	return r.feed.Next(r.t.Context())
}

// restart is catchUp with a new feed.
func (r *feedReader) restart() []couchflow.Doubt {
	r.t.Helper()
	r.stop()
	return r.catchUp()
}

func purge(db *testenv.Couch, id string) {
	rev := db.Docs()[id].Rev
	if db.Kind == couchtest.SyncGateway {
		rev = "*"
	}
	db.Must(http.MethodPost, "/_purge", fmt.Sprintf(`{%q:[%q]}`, id, rev))
}

func TestEachPurgeIsDoubtedOnce(t *testing.T) {
	t.Parallel()
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		want := []couchflow.Doubt{couchflow.DoubtPurge}
		db.Fill("doc", 10)
		purge(db, "doc0")
		r := newFeedReader(t, db.URL)
		require.Empty(t, r.catchUp(), "it came before the job")

		purge(db, "doc1")
		require.Equal(t, want, r.catchUp(), "while the feed is idle")
		require.Empty(t, r.restart())

		purge(db, "doc2")
		require.Equal(t, want, r.restart(), "while the job is stopped")
		db.Delete("doc3")
		require.Empty(t, r.restart())

		purge(db, "doc4")
		fingerprint := r.saved.Fingerprint
		earlierForm := regexp.MustCompile(`,"known_purges":\d+`).ReplaceAllString(fingerprint, "")
		require.NotEqual(t, fingerprint, earlierForm)
		for _, r.saved.Fingerprint = range []string{earlierForm, ""} {
			require.Empty(t, r.restart(), "after an upgrade")
		}
		purge(db, "doc5")
		require.Equal(t, want, r.restart())
	})
}

func TestRollbackIsDoubtedOnce(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Nodes: 3})
	fake := server.DB(db.Name)
	empty := fake.Backup()
	hotIDs := func(n int) {
		for range n {
			db.Put("hot", `"n":1`)
		}
	}
	hotIDs(30)
	r := newFeedReader(t, db.URL)
	require.Empty(t, r.catchUp())
	hotIDs(1)
	require.Empty(t, r.restart(), "an update moves the landmark too")

	// The copy gets the hot document's history in a single update, so new documents take its sequences.
	hot := db.Must(http.MethodGet, "/hot?revs=true", "")
	fake.Restore(empty)
	db.Replicate(string(hot))
	db.Fill("new", 10)
	hotIDs(30)
	require.Equal(t, []couchflow.Doubt{couchflow.DoubtRollback}, r.restart())
	testenv.RequireSame(t, db.Docs(), r.Docs(t))
	hotIDs(1)
	require.Empty(t, r.restart())
}

// updateHotDocuments updates the same documents in each round, some in every shard. It needs a
// cluster whose copies are equal.
func updateHotDocuments(db *testenv.Couch, rounds int) {
	docs := make([]string, 24)
	revs := make([]string, len(docs))
	present := db.Docs()
	for i := range revs {
		revs[i] = present[fmt.Sprint("hot", i)].Rev
	}
	for range rounds {
		for i, rev := range revs {
			docs[i] = fmt.Sprintf(`{"_id":"hot%d","_rev":%q}`, i, rev)
		}
		revs = db.Bulk(docs...)
	}
}

// nodeOfFirstShard returns the index of a node that a position reads from.
func nodeOfFirstShard(t *testing.T, position string) int {
	shards, ok := couchseq.Parse(position)
	require.True(t, ok)
	return int(shards[0].Node[len("node")] - '1')
}

// rollBackUnnoticeably puts back a node's backup, and writes 100 documents. Updates then take the
// node's copies past where they were, and leave no landmark in its place.
func rollBackUnnoticeably(t *testing.T, cluster *testenv.Cluster, db *testenv.Couch, node int) {
	cluster.Nodes[node].Crash()
	require.NoError(t, cluster.Nodes[node].Restore())
	cluster.Resume(t, node)
	cluster.AwaitCopies(t, db)
	db.Fill("new", 100)
	cluster.AwaitCopies(t, db)
	updateHotDocuments(db, 16)
	cluster.AwaitCopies(t, db)
}

// busyDatabase returns a database whose few documents were updated often since each node's backup.
func busyDatabase(t *testing.T, cluster *testenv.Cluster) *testenv.Couch {
	db := backedUpDatabase(t, cluster)
	db.Fill("hot", 24)
	cluster.AwaitCopies(t, db)
	updateHotDocuments(db, 16)
	cluster.AwaitCopies(t, db)
	return db
}

func testRollbackThatUpdatesHide(t *testing.T, cluster *testenv.Cluster) {
	db := busyDatabase(t, cluster)
	stopped := newMirror(t, couch.Config{URL: db.URL})
	stopped.catchUp()
	saved, err := stopped.store.Load(t.Context(), "test")
	require.NoError(t, err)
	stopped.exec(`DELETE FROM documents WHERE id LIKE 'first%'`) // The feed reads only some of their shards again.
	running := newFeedReader(t, db.URL)
	running.saved = couchflow.OpenRequest{Position: saved.Position, Fingerprint: saved.Fingerprint}
	require.Empty(t, running.catchUp())
	rollBackUnnoticeably(t, cluster, db, nodeOfFirstShard(t, saved.Position))

	doubts := running.catchUp()
	delivered := running.Docs(t)
	maps.DeleteFunc(delivered, func(id string, _ testenv.Doc) bool { return !strings.HasPrefix(id, "new") })
	require.Equal(t, 100, len(delivered), "the feed skips no new document")
	require.Equal(t, []couchflow.Doubt{couchflow.DoubtRollback}, doubts)
	require.Empty(t, running.restart())

	p := stopped.pipeline()
	testenv.Run(t, p)
	require.True(t, awaitVerification(t, p, couchflow.DoubtRollback).IsClean())
	testenv.RequireSame(t, db.Docs(), testenv.Rows(t, stopped.table))
}

func testFailoversRaiseNoDoubt(t *testing.T, cluster *testenv.Cluster) {
	db := busyDatabase(t, cluster)
	purge(db, "first0")
	cluster.AwaitCopies(t, db)
	r := newFeedReader(t, db.URL)
	require.Empty(t, r.catchUp())
	for _, readsMeanwhile := range []bool{true, false} {
		node := nodeOfFirstShard(t, r.saved.Position)
		cluster.Nodes[node].Crash()
		survivor := cluster.At(db, (node+1)%3)
		survivor.Fill(fmt.Sprint("away", readsMeanwhile), 50)
		updateHotDocuments(survivor, 3)
		if readsMeanwhile {
			require.Empty(t, r.catchUp())
		}
		cluster.Resume(t, node)
		cluster.AwaitCopies(t, db)
		updateHotDocuments(db, 3)
		require.Empty(t, r.restart())
	}
	purge(db, "first1")
	cluster.AwaitCopies(t, db)
	require.Equal(t, []couchflow.Doubt{couchflow.DoubtPurge}, r.restart())
}
