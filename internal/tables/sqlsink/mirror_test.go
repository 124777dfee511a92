package sqlsink_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// removals returns a Remove for each id.
func removals(unmatched bool, ids ...string) couchflow.Batch {
	b := testsql.Batch(ids...)
	for i := range b.Changes {
		b.Changes[i].Op = couchflow.Remove
		b.Changes[i].Unmatched = unmatched
	}
	return b
}

// keeping has a table for each value of on_delete, and a child that stays with its parent.
const keeping = `{"tables": [
	{"name": "plain", "primary_key": "id", "columns": {"id": "$._id"}},
	{"name": "ignoring", "primary_key": "id", "on_delete": "ignore", "columns": {"id": "$._id", "body": {"path": "$", "type": "json"}}},
	{"name": "soft", "primary_key": "id", "on_delete": "soft", "columns": {"id": "$._id"}},
	{"name": "parts", "parent": "soft", "source_array": "$.items", "foreign_key": {"column": "id"}, "columns": {"sku": "$.sku"}}]}`

func TestRemoveMarksOnlyARowThatIsStored(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.sink(sqlsink.Options{SoftDelete: true}))
		for _, unmatched := range []bool{false, true} {
			d.write(sink, `{"_id":"a"}`)
			d.exec("UPDATE documents SET updated_at = {long ago}")
			stored := d.rows("SELECT id, rev, doc FROM documents")

			require.NoError(t, sink.Write(t.Context(), removals(unmatched, "a", "never")))
			d.holds("SELECT id, rev, doc FROM documents", stored...)
			d.holds("SELECT id FROM documents WHERE deleted_at IS NOT NULL AND updated_at > {long ago}", "a")

			times := d.rows("SELECT updated_at, deleted_at FROM documents")
			require.NoError(t, sink.Write(t.Context(), removals(unmatched, "a")))
			d.holds("SELECT updated_at, deleted_at FROM documents", times...)
		}
	})
}

func TestUnmatchedDocumentLeavesATableThatIgnoresDeletes(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(keeping, true))
		d.write(sink, order("hidden", "x"), order("unmatched", "y"))
		require.NoError(t, sink.Write(t.Context(), removals(false, "hidden")))
		require.NoError(t, sink.Write(t.Context(), removals(true, "unmatched", "never")))
		d.holds("SELECT id FROM plain")
		d.holds("SELECT id FROM ignoring", "hidden")
		d.holds("SELECT id FROM soft WHERE deleted_at IS NOT NULL", "hidden", "unmatched")
	})
}

func TestSinkIsEmptyUntilAnyTableHasARow(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(shop, true))
		require.Implements(t, (*couchflow.EmptyChecker)(nil), sink)
		require.True(t, sink.Mirrors())
		isEmpty := func() bool {
			empty, err := sink.IsEmpty(t.Context())
			require.NoError(t, err)
			return empty
		}
		require.True(t, isEmpty())
		d.write(sink, `{"_id":"q","type":"quote"}`)
		require.False(t, isEmpty())
	})
}
