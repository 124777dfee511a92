package dlq_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/dlq/dlqtest"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	targets := map[string]func(*testing.T) dlqtest.Target{
		"Memory": func(*testing.T) dlqtest.Target { return dlqtest.Target{DLQ: dlq.NewMemory()} },
		"File": func(t *testing.T) dlqtest.Target {
			path := filepath.Join(t.TempDir(), "new", "dead.jsonl")
			queue := newFile(t, path)
			return dlqtest.Target{DLQ: queue, Reopen: func() couchflow.DLQ {
				require.NoError(t, queue.Close())
				return newFile(t, path)
			}}
		},
		"PostgreSQL in a schema": func(t *testing.T) dlqtest.Target {
			db := testsql.OpenPostgres(t, testsql.Postgres(t))
			testsql.Exec(t, db, "CREATE SCHEMA sync")
			return dlqtest.Target{DLQ: dlq.NewSQL(db, dlq.InSchema("sync")), Fences: true}
		},
	}
	for name, open := range testsql.LinkedDatabases() {
		targets[name] = func(t *testing.T) dlqtest.Target {
			db, cutOff := open(t)
			reopen := func() couchflow.DLQ { return dlq.NewSQL(db) }
			return dlqtest.Target{DLQ: reopen(), Reopen: reopen, CutOff: cutOff, Fences: true}
		}
	}
	for name, newTarget := range targets {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if name == "PgBouncer" || name == "PostgreSQL in a schema" {
				testenv.FullOnly(t)
			}
			dlqtest.Run(t, newTarget)
		})
	}
}
