package couch_test

import (
	"context"
	"fmt"
	"maps"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
	"github.com/couchflow/couchflow/source/sourcetest"
)

func newTarget(t *testing.T, db *testenv.Couch, cfg couch.Config) sourcetest.Target {
	var link *testenv.Link
	link, cfg.URL = testenv.Through(t, db.URL)
	cfg.PageSize = 200
	liveRevs := map[string]string{}
	write := func(_ context.Context, changes []couchflow.Change) error {
		docs := make([]string, len(changes))
		for i, c := range changes {
			docs[i] = string(c.Doc)
			if rev, ok := liveRevs[c.ID]; ok {
				docs[i] = fmt.Sprintf(`{"_rev":%q,%s`, rev, c.Doc[1:])
			}
		}
		for i, rev := range db.Bulk(docs...) {
			liveRevs[changes[i].ID] = rev
			if changes[i].Op == couchflow.Delete {
				delete(liveRevs, changes[i].ID)
			}
		}
		return nil
	}
	target := sourcetest.Target{Source: newSource(t, cfg), Write: write, CutOff: link.CutOff}
	if db.Kind == couchtest.CouchDB {
		target.Recreate = func() couchflow.Source {
			db.Recreate()
			return newSource(t, cfg)
		}
	}
	return target
}

func TestConformance(t *testing.T) {
	parallelUnlessRealGateway(t)
	fakeOf := func(cfg couchtest.Config) func(testing.TB) *testenv.Couch {
		return func(t testing.TB) *testenv.Couch {
			db, _ := testenv.FakeCouchOf(t, cfg)
			return db
		}
	}
	servers := map[string]func(testing.TB) *testenv.Couch{
		"couchtest as a cluster":    fakeOf(couchtest.Config{Shards: 4, Nodes: 3}),
		"CouchDB with eight shards": testenv.RealShardedCouch,
	}
	maps.Copy(servers, testenv.Servers())

	for setting, cfg := range map[string]couch.Config{
		"defaults":   {},
		"ids only":   {IDsOnly: true, Origin: "clinic"},
		"continuous": {Feed: couch.FeedContinuous},
	} {
		for name, create := range servers {
			if name == "Sync Gateway" && setting != "defaults" { // It can hang after many databases, and each case needs one.
				continue
			}
			t.Run(setting+" on "+name, func(t *testing.T) {
				if setting != "defaults" && name != "couchtest" || name == "CouchDB with eight shards" {
					testenv.FullOnly(t)
				}
				if name != "Sync Gateway" { // It can hang when two databases are created at once.
					t.Parallel()
				}
				sourcetest.Run(t, func(t *testing.T) sourcetest.Target { return newTarget(t, create(t), cfg) })
			})
		}
	}
}
