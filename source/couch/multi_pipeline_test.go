package couch_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

// requireManyAreFollowed checks that a job of the origins resumes, follows, and has each write after Sync.
func requireManyAreFollowed(t *testing.T, cfg couch.MultiConfig, origins ...*testenv.Couch) {
	var sink testenv.Recorder
	store := checkpoint.NewMemory()
	pipeline := func() *couchflow.Pipeline {
		p, err := couchflow.New("test", couchflow.WithSource(newMulti(t, cfg)), couchflow.WithSink(&sink), couchflow.WithCheckpoints(store), quickRetries)
		require.NoError(t, err)
		return p
	}
	for _, db := range origins {
		db.Put("first", `"n":1`)
	}
	require.NoError(t, pipeline().CatchUp(t.Context()))
	require.NoError(t, pipeline().CatchUp(t.Context()))
	require.Len(t, sink.Changes(), len(origins))

	p := pipeline()
	running := testenv.Run(t, p)
	for _, db := range origins {
		db.Put("live", `"n":1`)
		testenv.Eventually(t, "the write arrives", func() bool { return sink.Last("live").Origin == db.Name })
		db.Put("synced", `"n":1`)
		requireSync(t, p)
		require.Equal(t, db.Name, sink.Last("synced").Origin)
	}
	require.NoError(t, running.Stop())
}

func TestJobOfManyDatabases(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		requireManyAreFollowed(t, manyOf(db.URL, db.Name+"*"), db, sibling(t, db, "/a+b"))
	})
}

func TestJobOfManyCollections(t *testing.T) {
	eachGateway(t, func(t *testing.T, gateway testenv.Gateway) {
		db := gateway.NewDatabase(t, `,"scopes":{"s":{"collections":{"c1":{},"c2":{}}}}`)
		requireManyAreFollowed(t, collectionsOf(db.AdminURL, "s.*"), db.In("s.c1"), db.In("s.c2"))
	})
}

func testJobOfManyDatabasesOnACluster(t *testing.T, cluster *testenv.Cluster) {
	first, second := cluster.NewDatabase(t), cluster.NewDatabase(t)
	requireManyAreFollowed(t, manyOf(first.URL, first.Name+"*", second.Name), first, second)
}
