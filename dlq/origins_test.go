package dlq_test

import (
	"database/sql"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/state/statedb"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

var ofOneOrigin = couchflow.DLQQuery{Job: "users", Origin: "user-7", Limit: 100}

// requireSelectsOrigin starts the queue, gives it two dead letters for each of many origins, and lists those of one.
func requireSelectsOrigin(t *testing.T, queue couchflow.DLQ, env couchflow.Env) {
	if starter, ok := queue.(couchflow.Starter); ok {
		require.NoError(t, starter.Start(t.Context(), env))
	}
	var deadLetters []couchflow.DeadLetter
	for i := range 600 {
		deadLetters = append(deadLetters, couchflow.DeadLetter{Job: "users", Change: couchflow.Change{ID: fmt.Sprint(i), Origin: fmt.Sprint("user-", i/2)}})
	}
	require.NoError(t, queue.Put(t.Context(), deadLetters))
	listed, err := queue.List(t.Context(), ofOneOrigin)
	require.NoError(t, err)
	require.ElementsMatch(t, deadLetters[14:16], listed)
}

func planOfOneOrigin(t *testing.T, db *sql.DB) string {
	query, args, err := dlq.NewSQL(db).ListQuery(ofOneOrigin)
	require.NoError(t, err)
	for i, arg := range args {
		query = strings.ReplaceAll(query, fmt.Sprint("$", i+1), fmt.Sprintf("'%v'", arg))
	}
	explain := "EXPLAIN "
	if statedb.IsSQLite(db) {
		explain += "QUERY PLAN "
	}
	testsql.Exec(t, db, "ANALYZE couchflow_dead_letters")
	return strings.Join(testsql.Table(t, db, explain+query), "\n")
}

func TestQueuesWithoutADatabaseSelectOneOrigin(t *testing.T) {
	t.Parallel()
	file := newFile(t, filepath.Join(t.TempDir(), "dead.jsonl"))
	requireSelectsOrigin(t, file, couchflow.Env{})
	requireSelectsOrigin(t, dlq.NewMemory(), couchflow.Env{})
}

func TestOnlyAJobOfManyOriginsIndexesThem(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := open(t)
			requireSelectsOrigin(t, dlq.NewSQL(db), couchflow.Env{})
			require.NotContains(t, planOfOneOrigin(t, db), dlq.OriginIndex)

			requireSelectsOrigin(t, dlq.NewSQL(db), couchflow.Env{ManyOrigins: true})
			require.Contains(t, planOfOneOrigin(t, db), dlq.OriginIndex)
			require.Equal(t, 1, testsql.Value[int](t, db, "SELECT max(version_id) FROM couchflow_dlq_migrations"))
		})
	}
}

func TestAnAccountThatMayNotIndexStillSelectsOneOrigin(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	script, err := dlq.NewSQL(nil).DDL()
	require.NoError(t, err)
	testsql.Exec(t, testsql.OpenPostgres(t, address), script, "GRANT SELECT, INSERT, UPDATE ON couchflow_dead_letters TO pg_monitor")
	db := testsql.OpenPostgres(t, address+"&role=pg_monitor")
	requireSelectsOrigin(t, dlq.NewSQL(db), couchflow.Env{ManyOrigins: true})
	require.NotContains(t, planOfOneOrigin(t, db), dlq.OriginIndex)
}
