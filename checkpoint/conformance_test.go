package checkpoint_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/checkpoint/checkpointtest"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	targets := map[string]func(*testing.T) checkpointtest.Target{
		"Memory": func(*testing.T) checkpointtest.Target { return checkpointtest.Target{Store: checkpoint.NewMemory()} },
		"File": func(t *testing.T) checkpointtest.Target {
			path := filepath.Join(t.TempDir(), "new", "state.json")
			store := newFile(t, path)
			return checkpointtest.Target{Store: store, Reopen: func() couchflow.CheckpointStore {
				require.NoError(t, store.Close())
				return newFile(t, path)
			}}
		},
		"PostgreSQL in a schema": func(t *testing.T) checkpointtest.Target {
			db := testsql.OpenPostgres(t, testsql.Postgres(t))
			testsql.Exec(t, db, "CREATE SCHEMA sync")
			return checkpointtest.Target{Store: checkpoint.NewSQL(db, checkpoint.InSchema("sync"))}
		},
	}
	for name, open := range testsql.LinkedDatabases() {
		targets[name] = func(t *testing.T) checkpointtest.Target {
			db, cutOff := open(t)
			reopen := func() couchflow.CheckpointStore { return checkpoint.NewSQL(db) }
			return checkpointtest.Target{Store: reopen(), Reopen: reopen, CutOff: cutOff}
		}
	}
	for name, create := range testenv.Servers() {
		if name == testenv.FakeEdgeName { // It has no _local documents.
			continue
		}
		targets["Local on "+name] = func(t *testing.T) checkpointtest.Target {
			db := create(t)
			var link *testenv.Link
			link, db.URL = testenv.Through(t, db.URL)
			reopen := func() couchflow.CheckpointStore { return newLocal(t, db) }
			return checkpointtest.Target{Store: reopen(), Reopen: reopen, CutOff: link.CutOff}
		}
	}
	for name, newTarget := range targets {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if name == "PgBouncer" || name == "PostgreSQL in a schema" {
				testenv.FullOnly(t)
			}
			checkpointtest.Run(t, newTarget)
		})
	}
}
