package postgres_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

func TestAnAccountThatCannotRecordOwnersGoesOnWithAWarning(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	testsql.Exec(t, admin, "CREATE TABLE t (id text PRIMARY KEY)", "GRANT ALL ON t TO pg_monitor")
	set := testsql.Mapping(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id"}}]}`)
	sink := newSink(t, postgres.Config{URL: address + "&role=pg_monitor", Mapping: set})
	// use starts the sink, writes and erases with it, and returns its warnings.
	use := func() string {
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{Origin: "db"}))
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
		foreign := testsql.Batch("a")
		foreign.Changes[0].Origin = "other"
		require.ErrorContains(t, sink.Write(t.Context(), foreign), "would overwrite each other")
		erasure, err := sink.Erase(t.Context(), testsql.Batch("a").Changes)
		require.NoError(t, err)
		require.Equal(t, 1, erasure.Rows)
		return strings.Join(sink.Warnings(), "\n")
	}

	_, create, found := strings.Cut(use(), ", in: ")
	require.True(t, found)
	testsql.Exec(t, admin, create)
	require.Contains(t, use(), "permission denied")
	testsql.Exec(t, admin, "GRANT SELECT ON couchflow_owners TO pg_monitor")
	require.Contains(t, use(), "permission denied")
	testsql.Exec(t, admin, "GRANT INSERT, UPDATE ON couchflow_owners TO pg_monitor")
	require.Empty(t, use())
}
