package sqlsink_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func (d *database) erase(ctx context.Context, sink sqlSink, origin string, ids ...string) couchflow.Erasure {
	d.t.Helper()
	require.Implements(d.t, (*couchflow.Eraser)(nil), sink)
	erasure, err := sink.Erase(ctx, from(origin, removals(false, ids...)).Changes)
	require.NoError(d.t, err)
	return erasure
}

func TestEraseDeletesEveryRowOfADocument(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		require.Zero(t, d.erase(t.Context(), d.mapped(keeping, true), "db", "a").Rows, "there are no tables yet")

		sink := d.started(d.mapped(keeping, true))
		d.write(sink, order("a", "x", "y"), order("deleted", "x"), order("other", "z"))
		d.write(sink, "deleted")
		d.exec("DROP TABLE plain")

		unstarted := d.mapped(keeping, true)
		require.Equal(t, 7, d.erase(t.Context(), unstarted, "db", "a", "deleted", "never").Rows)
		for _, table := range []string{"ignoring", "soft", "parts"} {
			d.holds("SELECT id FROM "+table, "other")
		}
		require.Zero(t, d.erase(t.Context(), unstarted, "db", "a").Rows)
	})
}

func TestEraseIsAllOrNothing(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(keeping, true))
		d.write(sink, order("a", "x"))
		d.exec("CREATE TABLE theirs (id {key}, FOREIGN KEY (id) REFERENCES plain (id))", "INSERT INTO theirs VALUES ('a')")
		require.Implements(t, (*couchflow.Eraser)(nil), sink)
		erasure, err := sink.Erase(t.Context(), removals(false, "a").Changes)
		require.ErrorContains(t, err, "table plain")
		require.Zero(t, erasure.Rows)
		d.holds("SELECT id FROM parts", "a")
	})
}

func TestEraseWorksUnderTheLeaseOfAnotherProcess(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		opts := sqlsink.Options{SoftDelete: true}
		old, err := d.holder("job", 1, time.Minute, opts)
		require.NoError(t, err)
		current, err := d.holder("job", 2, time.Minute, opts)
		require.NoError(t, err)
		require.NoError(t, current.Write(current.ctx, testsql.Batch("tombstone")))
		require.Equal(t, 1, d.erase(old.ctx, old.sqlSink, "db", "tombstone").Rows)
		d.holds("SELECT id FROM documents")
	})
}

func TestEraseLeavesTheRowsOfOtherOrigins(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		keyed := d.started(d.sink(sqlsink.Options{Table: "keyed", KeyByOrigin: true}))
		d.write(keyed, `{"_id":"a"}`)
		require.NoError(t, keyed.Write(t.Context(), from("other", testsql.Batch(`{"_id":"a"}`))))
		require.Equal(t, 1, d.erase(t.Context(), keyed, "other", "a").Rows)
		d.holds("SELECT origin FROM keyed", "db")

		d.write(d.started(d.sink(sqlsink.Options{})), `{"_id":"a"}`)
		erasure := d.erase(t.Context(), d.sink(sqlsink.Options{}), "other", "a")
		require.Zero(t, erasure.Rows)
		require.Contains(t, erasure.Unreachable[0], `table documents belongs to another database, "db"`)
		d.holds("SELECT id FROM documents", "a")
	})
}
