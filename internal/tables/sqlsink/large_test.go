package sqlsink_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
)

// surveys repeats a field of the root in every child row.
const surveys = `{"tables": [
	{"name": "surveys", "primary_key": "id", "columns": {"id": "$._id"}},
	{"name": "answers", "parent": "surveys", "source_array": "$.answers", "foreign_key": {"column": "survey_id", "references": "id"},
	 "columns": {"n": "$._key", "preamble": "$._root.preamble"}}]}`

func survey(id string, answers, preambleBytes int) string {
	return fmt.Sprintf(`{"_id":%q,"preamble":%q,"answers":[%s0]}`, id, strings.Repeat("x", preambleBytes), strings.Repeat("0,", answers-1))
}

// withBudget returns the context of a pipeline with a memory budget of that many bytes.
func withBudget(t *testing.T, bytes int) context.Context {
	return couchflow.ContextWithEnv(t.Context(), couchflow.Env{MemoryBudget: bytes})
}

func failuresOf(t *testing.T, err error) map[int]error {
	partial, ok := errors.AsType[*couchflow.BatchError](err)
	require.True(t, ok, "not a BatchError: %v", err)
	return partial.Failed
}

func TestBatchWithWideRowsIsStoredWhole(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(surveys, true))
		d.write(sink, survey("deleted", 1, 1))
		// A transaction then takes 100 KB of rows: one of the medium documents, but not the large one.
		err := sink.Write(withBudget(t, 400_000), testsql.Batch(
			survey("small", 1, 1), survey("medium1", 60, 1000), survey("medium2", 60, 1000),
			`{"_id":"bad","answers":7}`, survey("large", 300, 1000), "deleted", survey("medium1", 61, 1000),
		))
		failed := failuresOf(t, err)
		require.Len(t, failed, 1)
		require.ErrorContains(t, failed[3], `document "bad"`)
		d.holds("SELECT survey_id, count(*) FROM answers GROUP BY survey_id", "small|1", "medium1|61", "medium2|60", "large|300")
	})
}

func TestDocumentThatWouldMakeGigabytesIsRejected(t *testing.T) {
	testenv.FullOnly(t)
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(surveys, true))
		failed := failuresOf(t, sink.Write(t.Context(), testsql.Batch(survey("a", 1, 1), survey("huge", 100_000, 100_000), survey("b", 2, 1))))
		require.Len(t, failed, 1)
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed[1]))
		require.ErrorContains(t, failed[1], "table answers: the document's rows pass the limit of 64 MiB")
		d.holds("SELECT survey_id, count(*) FROM answers GROUP BY survey_id", "a|1", "b|2")

		failed = failuresOf(t, sink.Write(withBudget(t, 100<<20), testsql.Batch(survey("huge", 100_000, 100_000))))
		require.ErrorContains(t, failed[0], "the limit of 200 MiB")
	})
}

// withLookup returns a SQLite sink whose mapping calls lookup for the id of each survey.
func withLookup(t *testing.T, lookup func(id string) error) (*database, sqlSink) {
	text := strings.Replace(surveys, `{"id": "$._id"}`, `{"id": "$._id", "place": {"path": "$._id", "transform": "lookup()"}}`, 1)
	set, err := mapping.Parse("test.json", []byte(text), mapping.WithFunc("lookup", func(id any, _ ...any) (any, error) {
		return "here", lookup(id.(string))
	}))
	require.NoError(t, err)
	d := engines()[0].at(t, t.TempDir()+"/test.db")
	return d, d.started(d.sink(sqlsink.Options{Mapping: set, CreateTables: true}))
}

func TestBatchThatIsCutShortKeepsWhatWasCommitted(t *testing.T) {
	ctx, cancel := context.WithCancel(withBudget(t, 400_000))
	defer cancel()
	d, sink := withLookup(t, func(id string) error {
		if id == "c" {
			cancel()
		}
		return nil
	})
	failed := failuresOf(t, sink.Write(ctx, testsql.Batch(survey("a", 60, 1000), survey("b", 60, 1000), survey("c", 60, 1000))))
	require.Len(t, failed, 2)
	require.ErrorIs(t, failed[1], context.Canceled)
	require.ErrorIs(t, failed[2], context.Canceled)
	d.holds("SELECT id FROM surveys", "a")
}

func TestOutageInAMappingsLookupRejectsNothing(t *testing.T) {
	_, sink := withLookup(t, func(id string) error {
		if id == "unknown" {
			return errors.New("no such place")
		}
		return &net.OpError{Op: "dial", Net: "tcp", Err: errors.New("connection refused")}
	})
	failed := failuresOf(t, sink.Write(t.Context(), testsql.Batch(survey("unknown", 1, 1), survey("known", 1, 1))))
	require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed[0]))
	require.ErrorContains(t, failed[1], "connection refused")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(failed[1]))
}
