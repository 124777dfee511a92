package couch_test

import (
	"encoding/json"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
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
				id := fmt.Sprint(cfg.Feed, writer, "-", round%5)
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
			requireReadYourWrites(t, db, couch.Config{URL: db.URL, Feed: mode, PollInterval: time.Hour}, 17)
		}
	})
}

func TestSyncGivesReadYourWritesUnderASelector(t *testing.T) {
	t.Parallel()
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		requireReadYourWrites(t, db, couch.Config{URL: db.URL, Selector: json.RawMessage(`{"type":"order"}`)}, 17)
	})
}

func testSyncOnACluster(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	requireReadYourWrites(t, db, couch.Config{URL: db.URL}, 50)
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
