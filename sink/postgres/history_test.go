package postgres_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

func TestHookGetsEachChangeThatAHistoryRecords(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{CreateTables: true, Mapping: testsql.Mapping(t, `{"tables": [
		{"name": "ids", "primary_key": "id", "columns": {"id": "$._id", "seen": "$._written_at"}}, {"name": "log", "history": true}]}`)})
	first, second, deleted := upsert("a", "1-a", `{}`), upsert("a", "2-a", `{}`), gone(couchflow.Delete, "a", "3-a")
	require.Equal(t, "upsert a 1-a, upsert a 2-a", sink.effectsOf(first, second, gone(couchflow.Remove, "b", "1-a")))
	require.Empty(t, sink.effectsOf(first, second))
	require.Equal(t, "delete a 3-a", sink.effectsOf(second, deleted))
	require.Empty(t, sink.effectsOf(second, deleted))
}

// The server rewrites these values, so comparing their text would take a repeat for a change.
func TestWrittenAtOfAReplacedRowWithValuesThatTheServerParses(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	db := testsql.OpenPostgres(t, address)
	testsql.Exec(t, db, "CREATE TABLE visits (id text, codes int[], took interval, seen timestamptz)")
	sink := startSink(t, postgres.Config{URL: address, Mapping: testsql.Mapping(t, `{"tables": [{"name": "visits", "source_array": "$.visits",
		"columns": {"id": "$._id", "codes": "$.codes", "took": "$.took", "seen": "$._written_at"}}]}`)})
	seenAfter := func(visit string) string {
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","visits":[`+visit+`]}`)))
		return testsql.Value[string](t, db, "SELECT seen::text FROM visits")
	}
	first := seenAfter(`{"codes":[1,2],"took":"90 minutes"}`)
	require.Equal(t, first, seenAfter(`{"codes":[1,2],"took":"90 minutes"}`))
	require.NotEqual(t, first, seenAfter(`{"codes":[1,2],"took":"91 minutes"}`))
}
