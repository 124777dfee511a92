package sqlsink_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/source"
	"github.com/couchflow/couchflow/source/couch"
)

// orderLog is the least that a history needs.
const orderLog = `{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
	{"name": "order_log", "history": true, "columns": {"city": {"path": "$.city", "type": "text(20)"}}}]}`

const selectOrderLog = "SELECT doc_id, change_number, doc_rev, op, city FROM order_log"

// ordersWithLogs has history beside current state: as a parent with a child, and as a child.
const ordersWithLogs = `{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
	{"name": "orders", "primary_key": "id", "columns": {"id": "$._id", "rev": "$._rev", "city": "$.city"}},
	{"name": "tag_log", "history": true, "parent": "orders", "source_array": "$.tags", "foreign_key": {"column": "order_id"}, "columns": {"tag": "$"}},
	{"name": "order_log", "history": true, "columns": {"city": "$.city"}},
	{"name": "item_log", "parent": "order_log", "source_array": "$.items", "columns": {"sku": "$"}}]}`

// orderAt returns a revision of an order. members is more JSON, which starts with a comma.
func orderAt(id, rev, city string, members ...string) couchflow.Change {
	body := fmt.Sprintf(`{"type":"order","city":%q%s}`, city, strings.Join(members, ""))
	return couchflow.Change{ID: id, Rev: rev, Origin: "db", Doc: []byte(body)}
}

func memoAt(id, rev string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: rev, Origin: "db", Doc: []byte(`{"type":"memo"}`)}
}

func tombstoneAt(op couchflow.Op, id, rev string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: rev, Op: op, Origin: "db", Doc: []byte(`{}`)}
}

func unmatchedAt(id, rev string) couchflow.Change {
	c := tombstoneAt(couchflow.Remove, id, rev)
	c.Unmatched = true
	return c
}

func occurring(c couchflow.Change, occurrence string) couchflow.Change {
	c.Occurrence = occurrence
	return c
}

// deliver writes the changes as one batch, of which the sink may skip some.
func (d *database) deliver(sink sqlSink, changes ...couchflow.Change) {
	d.t.Helper()
	d.deliverIn(couchflow.Env{}, sink, changes...)
}

func (d *database) deliverIn(env couchflow.Env, sink sqlSink, changes ...couchflow.Change) {
	d.t.Helper()
	err := sink.Write(couchflow.ContextWithEnv(d.t.Context(), env), couchflow.Batch{Changes: changes})
	partial, isPartial := errors.AsType[*couchflow.BatchError](err)
	if !isPartial {
		require.NoError(d.t, err)
		return
	}
	for _, cause := range partial.Failed {
		require.ErrorIs(d.t, cause, couchflow.ErrSkip)
	}
}

// advanceClock makes every later stamp differ from the earlier ones, even in a column that keeps milliseconds.
func (d *database) advanceClock() {
	d.exec("UPDATE couchflow_stamps SET last_stamp = last_stamp + 3600000000")
}

func TestHistoryHasOneRowForEachChange(t *testing.T) {
	withBody := tombstoneAt(couchflow.Delete, "full", "2-x")
	withBody.Doc = []byte(`{"type":"order","city":"Secret"}`)
	changes := []couchflow.Change{
		orderAt("again", "1-a", "Oslo"), tombstoneAt(couchflow.Delete, "again", "2-a"), orderAt("again", "3-a", "Rome"),
		orderAt("rival", "2-a", "Oslo"), occurring(orderAt("rival", "2-b", "Rome"), "2-a"), occurring(orderAt("rival", "2-a", "Oslo"), "3-b"),
		occurring(orderAt("lost", "1-a", "Oslo"), "5"), occurring(tombstoneAt(couchflow.Remove, "lost", "1-a"), "7:5"), occurring(orderAt("lost", "1-a", "Oslo"), "9:5"),
		occurring(memoAt("draft", "1-a"), "1"), orderAt("draft", "2-a", "Oslo"), memoAt("draft", "3-a"), unmatchedAt("draft", "4-a"), orderAt("draft", "5-a", "Rome"),
		tombstoneAt(couchflow.Delete, "late", "2-a"), orderAt("late", "3-a", "Oslo"),
		memoAt("memo", "1-a"), tombstoneAt(couchflow.Delete, "memo", "2-a"), unmatchedAt("hidden", "1-a"), withBody,
	}
	want := []string{
		"again|1|1-a|upsert|Oslo", "again|2|2-a|delete|~", "again|3|3-a|upsert|Rome",
		"rival|1|2-a|upsert|Oslo", "rival|2|2-b|upsert|Rome", "rival|3|2-a|upsert|Oslo",
		"lost|1|1-a|upsert|Oslo", "lost|2|1-a|remove|~", "lost|3|1-a|upsert|Oslo",
		"draft|1|2-a|upsert|Oslo", "draft|2|3-a|remove|~", "draft|3|5-a|upsert|Rome",
		"late|1|3-a|upsert|Oslo", "full|1|2-x|delete|~",
	}
	eachEngine(t, func(_ *testing.T, d *database) {
		for _, batchSize := range []int{len(changes), 1} {
			d.drop("order_log")
			sink := d.started(d.mapped(orderLog, true))
			for batch := range slices.Chunk(changes, batchSize) {
				d.deliver(sink, batch...)
			}
			d.holds(selectOrderLog, want...)
			stored := d.rows("SELECT * FROM order_log")

			// A batch whose outcome was unknown comes again whole. A shared source repeats from any point.
			d.advanceClock()
			d.deliver(sink, changes...)
			random := rand.New(rand.NewPCG(1, uint64(batchSize)))
			for _, size := range []int{1, 2, 5} {
				for batch := range slices.Chunk(changes[random.IntN(3):], size) {
					d.deliverIn(couchflow.Env{Shared: true}, sink, batch...)
				}
			}
			d.holds("SELECT * FROM order_log", stored...)
		}
	})
}

// With another digest, a repeat after an upgrade would add a row.
func TestChangeIDKeepsItsValue(t *testing.T) {
	d := engines()[0].at(t, t.TempDir()+"/a.db")
	d.deliver(d.started(d.mapped(orderLog, true)), occurring(orderAt("a", "1-a", "Oslo"), "5"))
	d.holds("SELECT change_id FROM order_log", "cf54f41cce5f70e62f2ae29304d77114")
}

func TestHistoryFollowsAFilterThatChanges(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(orderLog, true))
		var want []string
		for n := 1; n < 5; n += 2 {
			for range 2 {
				d.deliver(sink, orderAt("a", "1-a", "Oslo"))
			}
			d.deliverIn(couchflow.Env{Unmatched: couchflow.KeepUnmatched}, sink, memoAt("a", "1-a"))
			d.lists(sink, "a|1-a")
			for range 2 {
				d.deliver(sink, unmatchedAt("a", "1-a"))
			}
			d.lists(sink)
			want = append(want, fmt.Sprintf("a|%d|1-a|upsert|Oslo", n), fmt.Sprintf("a|%d|1-a|remove|~", n+1))
		}
		d.holds(selectOrderLog, want...)
	})
}

func TestADeleteWithoutHistoryIsRecordedOnlyWhereItSurelyBelongs(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(`[
			{"source": {"match": {"id_prefix": "a:"}}, "tables": [{"name": "a_log", "history": true}]},
			{"source": {"match": {"field": "type", "value": "order"}}, "tables": [{"name": "order_log", "history": true}]},
			{"tables": [{"name": "other_log", "history": true}]}]`, true))
		memo := memoAt("memo", "2-a")
		memo.Op = couchflow.Delete
		d.deliver(sink, tombstoneAt(couchflow.Delete, "a:1", "2-a"), tombstoneAt(couchflow.Remove, "a:2", "2-a"), tombstoneAt(couchflow.Delete, "unknown", "2-a"), memo)
		d.holds("SELECT doc_id, op FROM a_log", "a:1|delete")
		d.holds("SELECT doc_id, op FROM order_log")
		d.holds("SELECT doc_id, op FROM other_log", "memo|delete")
	})
}

func TestHistoryAsParentAndAsChildBesideCurrentState(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.mapped(ordersWithLogs, false)
		ddl, err := sink.PendingDDL(t.Context())
		require.NoError(t, err)
		testsql.Exec(t, d.db, strings.Split(strings.TrimSuffix(ddl, ";\n"), ";\n")...)
		d.started(sink)
		ddl, err = sink.PendingDDL(t.Context())
		require.NoError(t, err)
		require.Empty(t, ddl)
		require.True(t, sink.Limits().EveryChange && sink.Limits().Occurrences)
		require.False(t, sink.(couchflow.StateHolder).HoldsState())

		const latest = `{"_id":"b","type":"order","city":"Rome","items":["z"],"tags":["t","u"]}`
		changes := []couchflow.Change{
			orderAt("a", "1-a", "Oslo", `,"items":["x","y"],"tags":["t","t"]`), orderAt("a", "2-a", "Rome"), tombstoneAt(couchflow.Delete, "a", "3-a"),
			orderAt("b", "1-0", "Oslo", `,"items":["x"]`), testsql.Batch(latest).Changes[0],
		}
		for range 2 {
			d.deliver(sink, changes...)
			d.holds("SELECT id, rev FROM orders", "b|1-a")
			d.holds(selectOrderLog, "a|1|1-a|upsert|Oslo", "a|2|2-a|upsert|Rome", "a|3|3-a|delete|~", "b|1|1-0|upsert|Oslo", "b|2|1-a|upsert|Rome")
			d.holds("SELECT * FROM item_log", "x|a|1|1", "y|a|1|2", "x|b|1|1", "z|b|2|1")
			d.holds("SELECT order_id, change_number, change_row, op, tag FROM tag_log",
				"a|1|1|upsert|t", "a|1|2|upsert|t", "a|2|1|upsert|~", "a|3|1|delete|~", "b|1|1|upsert|~", "b|2|1|upsert|t", "b|2|2|upsert|u")
		}

		d.lists(sink, "b|1-a")
		d.finds(sink, "a", same, same)
		d.finds(sink, "b", stale, stale)
		d.finds(sink, latest, same, same)
		d.finds(sink, strings.Replace(latest, `"z"`, `"x"`, 1), same, stale)
		d.finds(sink, `{"_id":"a","type":"order"}`, missing, missing)
		d.exec("DELETE FROM tag_log WHERE order_id = 'b' AND change_number = 2")
		d.finds(sink, latest, stale, stale)
		d.write(sink, latest)
		d.finds(sink, latest, same, same)

		erasure, err := sink.Erase(t.Context(), []couchflow.Change{tombstoneAt(couchflow.Remove, "a", "")})
		require.NoError(t, err)
		require.Equal(t, 9, erasure.Rows)
		d.holds("SELECT doc_id FROM order_log UNION SELECT doc_id FROM item_log UNION SELECT order_id FROM tag_log", "b")
	})
}

func TestHistoryKeepsOriginsApartAndIDsHashed(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(`{"tables": [
			{"name": "order_log", "history": true, "columns": {"who": {"path": "$._id", "transform": "sha256()"}, "db": "$._origin"}},
			{"name": "item_log", "parent": "order_log", "source_array": "$.items", "columns": {"sku": "$"}}]}`, true))
		first := orderAt("jane", "1-a", "Oslo", `,"items":["x"]`)
		other := first
		other.Origin = "other"
		for range 2 {
			d.deliver(sink, first, other, orderAt("jane", "2-a", "Rome"))
		}
		d.holds("SELECT db, l.change_number, sku FROM order_log l LEFT JOIN item_log i ON doc_id = who AND origin = db AND i.change_number = l.change_number",
			"db|1|x", "db|2|~", "other|1|x")
		require.NotContains(t, fmt.Sprint(d.rows("SELECT * FROM order_log"), d.rows("SELECT * FROM item_log")), "jane")
	})
}

func TestAHistoryTableThatCannotHoldADeleteIsRefused(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		d.exec("CREATE TABLE order_log (doc_id {key}, change_number INTEGER, change_id VARCHAR(8), doc_rev {key}, op INTEGER, written_at {time}, city {key} NOT NULL)")
		d.refused(d.mapped(orderLog, false), "no unique key on exactly (doc_id, change_number)", "change_id, of type", "op, of type", "city is NULL in the row of a delete")
	})
}

func TestTwoWritersRecordAChangeOnce(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sinks := []sqlSink{d.started(d.mapped(orderLog, true)), d.started(d.mapped(orderLog, true))}
		const revisions = 20
		for n := range revisions {
			var writers errgroup.Group
			for _, sink := range sinks {
				b := couchflow.Batch{Changes: []couchflow.Change{orderAt("a", fmt.Sprint(n+1, "-a"), "Oslo")}}
				writers.Go(func() error { return sink.Write(t.Context(), b) })
			}
			require.NoError(t, writers.Wait())
		}
		d.holds("SELECT count(*), count(DISTINCT doc_rev), max(change_number) FROM order_log", fmt.Sprintf("%d|%[1]d|%[1]d", revisions))
	})
}

func TestALongHistoryIsListedByItsLatestChange(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(orderLog, true))
		var want []string
		for _, rev := range []string{"1-a", "2-a", "3-a"} {
			var changes []couchflow.Change
			want = nil
			for i, id := range numbered(400, "o%d") { // A page ends within a document.
				if rev == "3-a" && i%2 == 0 {
					changes = append(changes, tombstoneAt(couchflow.Delete, id, rev))
					continue
				}
				changes = append(changes, orderAt(id, rev, "Oslo"))
				want = append(want, id+"|"+rev)
			}
			d.deliver(sink, changes...)
		}
		d.lists(sink, want...)
	})
}

func TestHistoryThroughRestartsResetsAndRepairs(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.fullOnlyExcept("SQLite")
		db, store := testenv.RealCouch(t), checkpoint.NewMemory()
		restart := func() *couchflow.Pipeline {
			feed, err := couch.New(couch.Config{URL: db.URL})
			require.NoError(t, err)
			p, err := couchflow.New("test", couchflow.WithSource(feed), couchflow.WithSink(d.mapped(ordersWithLogs, true)), couchflow.WithCheckpoints(store))
			require.NoError(t, err)
			require.NoError(t, p.CatchUp(t.Context()))
			return p
		}
		const query = "SELECT doc_id, change_number, op, city FROM order_log"
		db.Put("back", `"type":"order","city":"Oslo","items":["x"]`)
		db.Put("gone", `"type":"order","city":"Oslo"`)
		db.Put("memo", `"type":"memo"`)
		purgedRev := db.Put("purged", `"type":"order","city":"Oslo"`)
		db.Replicate(`{"_id":"rival","_rev":"1-a","type":"order","city":"Oslo"}`)
		restart()
		db.Delete("back")
		db.Delete("gone")
		db.Delete("memo")
		db.Replicate(`{"_id":"rival","_rev":"1-b","type":"order","city":"Rome"}`)
		restart()
		db.Put("back", `"type":"order","city":"Rome"`)
		db.Delete("rival")
		p := restart()
		want := []string{
			"back|1|upsert|Oslo", "back|2|delete|~", "back|3|upsert|Rome", "gone|1|upsert|Oslo", "gone|2|delete|~",
			"purged|1|upsert|Oslo", "rival|1|upsert|Oslo", "rival|2|upsert|Rome", "rival|3|upsert|Oslo",
		}
		d.holds(query, want...)
		stored := d.rows("SELECT * FROM order_log")

		d.advanceClock()
		require.NoError(t, p.Reset(t.Context()))
		p = restart()
		result, err := p.Backfill(t.Context(), couchflow.BackfillOptions{})
		require.NoError(t, err)
		require.EqualValues(t, 3, result.Delivered)
		verify(t, p, fullRepair, differences{})
		d.exec("DELETE FROM orders WHERE id = 'rival'")
		verify(t, p, fullRepair, differences{stale: 1})
		d.holds("SELECT * FROM order_log", stored...)

		purge(db, "purged", purgedRev)
		d.exec("DELETE FROM order_log WHERE doc_id = 'back' AND change_number = 3")
		forced := fullRepair
		forced.Force = true
		verify(t, p, forced, differences{stale: 1, extra: 1})
		d.holds(query, append(want, "purged|2|remove|~")...)
		verify(t, p, couchflow.VerifyOptions{}, differences{})
	})
}

func TestAPipelineDeliversEveryChangeToAHistory(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		var changes []couchflow.Change
		for n := range 30 {
			changes = append(changes, orderAt("a", fmt.Sprint(n+1, "-a"), "Oslo"))
		}
		for range 2 { // There is no checkpoint, so the second run repeats them all.
			p, err := couchflow.New("test", couchflow.WithSource(source.FromSlice(changes)), couchflow.WithSink(d.mapped(ordersWithLogs, true)))
			require.NoError(t, err)
			require.NoError(t, p.CatchUp(t.Context()))
			d.holds("SELECT count(*), max(change_number) FROM order_log", "30|30")
			d.holds("SELECT rev FROM orders", "30-a")
		}
	})
}

func TestHistoryOfAnEarlierMappingIsComparedByRevision(t *testing.T) {
	const changed = `{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
		{"name": "order_log", "history": true, "columns": {"city": {"path": "$.city", "transform": "uppercase()", "type": "text(20)"}, "n": "$.n"}},
		{"name": "item_log", "parent": "order_log", "source_array": "$.items", "columns": {"sku": "$"}}]}`
	order := func(id string) string { return `{"_id":"` + id + `","type":"order","city":"Oslo","n":1,"items":["x"]}` }
	eachEngine(t, func(_ *testing.T, d *database) {
		earlier := d.started(d.mapped(orderLog, true))
		d.write(earlier, order("old"))
		d.deliver(earlier, orderAt("behind", "1-0", "Oslo"))
		sink := d.started(d.mapped(changed, true))
		d.write(sink, order("old"), order("new"))
		d.finds(sink, order("old"), same, same)
		d.finds(sink, order("behind"), stale, stale)
		d.finds(sink, order("new"), same, same)
		d.exec("UPDATE order_log SET city = 'Rome' WHERE doc_id = 'new'")
		d.finds(sink, order("new"), same, stale)
	})
}

func TestHistoryThroughReplays(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.fullOnlyExcept("SQLite")
		db, store, queue := testenv.RealCouch(t), checkpoint.NewMemory(), dlq.NewMemory()
		newPipeline := func(opts ...couchflow.Option) *couchflow.Pipeline {
			feed, err := couch.New(couch.Config{URL: db.URL})
			require.NoError(t, err)
			p, err := couchflow.New("test", append(opts, couchflow.WithSource(feed), couchflow.WithSink(d.mapped(ordersWithLogs, true)),
				couchflow.WithCheckpoints(store), couchflow.WithDLQ(queue))...)
			require.NoError(t, err)
			return p
		}
		db.Put("gone", `"type":"order","city":"Oslo"`)
		require.NoError(t, newPipeline().CatchUp(t.Context()))
		db.Delete("gone")
		db.Put("moved", `"type":"order","city":"Oslo"`)
		db.Replicate(`{"_id":"rival","_rev":"1-a","type":"order","city":"Oslo"}`, `{"_id":"rival","_rev":"1-b","type":"order","city":"Rome"}`)
		rejectAll := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
			return c, couchflow.Reject(errors.New("not yet"))
		})
		require.NoError(t, newPipeline(couchflow.WithTransformers(rejectAll)).CatchUp(t.Context()))
		letters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "test"})
		require.NoError(t, err)
		require.Len(t, letters, 3)
		db.Put("moved", `"type":"order","city":"Rome"`)

		// The second round is a replay that was cut short before it could delete its dead letters.
		for range 2 {
			require.NoError(t, queue.Put(t.Context(), letters))
			p := newPipeline()
			require.NoError(t, p.CatchUp(t.Context()))
			left, err := queue.Count(t.Context(), "test")
			require.NoError(t, err)
			require.Zero(t, left)
			require.NoError(t, p.Reset(t.Context()))
			require.NoError(t, p.CatchUp(t.Context()))
			d.holds("SELECT doc_id, change_number, op, city FROM order_log", "gone|1|upsert|Oslo", "gone|2|delete|~", "moved|1|upsert|Rome", "rival|1|upsert|Rome")
		}
	})
}
