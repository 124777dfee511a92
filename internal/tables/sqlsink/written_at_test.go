package sqlsink_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// stamped has $._written_at in each kind of table: a root, one with only a key, a merged child,
// and a replaced child of a replaced child that has none.
const stamped = `{"tables": [
	{"name": "orders", "primary_key": "id", "columns": {"id": "$._id", "seen": "$._written_at", "city": "$.city", "note": "$.note",
		"total": {"path": "$.total", "type": "decimal(9,2)"}, "paid": {"path": "$.paid", "type": "boolean"}, "ratio": {"path": "$.ratio", "type": "float"},
		"due": {"path": "$.due", "type": "timestamp"}, "extra": {"path": "$.extra", "type": "json"}, "n": {"path": "$.n", "type": "integer"}}},
	{"name": "ids", "primary_key": "id", "columns": {"id": "$._id", "seen": "$._written_at"}},
	{"name": "tags", "parent": "orders", "source_array": "$.tags", "replace_strategy": "merge", "primary_key": ["id", "tag"],
		"foreign_key": {"column": "id"}, "columns": {"tag": "$", "seen": "$._written_at"}},
	{"name": "boxes", "parent": "orders", "source_array": "$.boxes", "primary_key": ["id", "box"],
		"foreign_key": {"column": "id"}, "columns": {"box": "$._key", "color": "$.color"}},
	{"name": "items", "parent": "boxes", "source_array": "$.items",
		"foreign_key": {"column": ["id", "box"]}, "columns": {"sku": "$", "seen": "$._written_at"}}]}`

const stampedOrder = `{"_id":"a","city":"Oslo","total":1.5,"paid":true,"ratio":0.1,"due":"2026-03-01T10:00:00+01:00","extra":{"b":1,"a":[2]},"n":"7",` +
	`"tags":["t"],"boxes":[{"color":"red","items":["x","x"]}]}`

func TestWrittenAtMovesOnlyWithItsRow(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(stamped, true))
		doc := stampedOrder
		d.write(sink, doc)
		tables := []string{"orders", "ids", "tags", "items"}
		for _, tt := range []struct{ old, new, moved string }{
			{"Oslo", "Oslo", ""},
			{"Oslo", "Rome", "orders"},
			{`["t"]`, `["t","u"]`, "tags"},
			{`["x","x"]`, `["x"]`, "items"},
			{"red", "blue", "items"}, // Its parent's rows are replaced.
		} {
			before := map[string][]string{}
			for _, table := range tables {
				before[table] = d.rows("SELECT max(seen) FROM " + table)
			}
			d.advanceClock()
			doc = strings.Replace(doc, tt.old, tt.new, 1)
			d.write(sink, doc)
			for _, table := range tables {
				after := d.rows("SELECT max(seen) FROM " + table)
				require.Equal(t, table == tt.moved, after[0] != before[table][0], "%s after %s to %s", table, tt.old, tt.new)
			}
			d.finds(sink, doc, same, same)
		}
		d.holds("SELECT count(DISTINCT seen) FROM tags", "2")
		d.write(sink, "a")
		d.holds("SELECT count(*) FROM items", "0")
	})
}

func TestABackfillFillsANewWrittenAt(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		d.write(d.started(d.mapped(strings.ReplaceAll(stamped, `, "seen": "$._written_at"`, ""), true)), stampedOrder)
		d.write(d.started(d.mapped(stamped, true)), stampedOrder)
		for _, table := range []string{"orders", "ids", "tags", "items"} {
			d.holds("SELECT count(*) - count(seen) FROM "+table, "0")
		}
	})
}

func TestASoftDeleteSetsTheOperationAndTheTime(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(`{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
			{"name": "orders", "primary_key": "id", "on_delete": "soft", "columns": {"id": "$._id", "op": "$._op", "seen": "$._written_at"}}]}`, true))
		d.deliver(sink, orderAt("kept", "1-a", ""), orderAt("deleted", "1-a", ""), orderAt("moved", "1-a", ""))
		d.advanceClock()
		d.deliver(sink, tombstoneAt(couchflow.Delete, "deleted", "2-a"), memoAt("moved", "2-a"))
		d.holds("SELECT id, op FROM orders WHERE seen > (SELECT seen FROM orders WHERE op = 'upsert')", "deleted|delete", "moved|remove")
		d.deliver(sink, orderAt("deleted", "3-a", ""))
		d.holds("SELECT id FROM orders WHERE op = 'upsert'", "kept", "deleted")
	})
}

func TestWrittenAtFollowsCommitOrderInEachTable(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		open := func(d *database) sqlSink {
			return d.mapped(`{"tables": [{"name": "ids", "primary_key": "doc_id", "columns": {"doc_id": "$._id", "written_at": "$._written_at"}},
				{"name": "id_log", "history": true}]}`, true)
		}
		fast := d.started(open(d))
		d.write(fast, `{"_id":"unchanged"}`)
		slow, stalled, resume := d.stallingAt(open, "INSERT INTO `id_log`", `INSERT INTO "id_log"`, `"id_log" AS d`)
		result := make(chan error, 1)
		go func() { result <- slow.Write(t.Context(), testsql.Batch(`{"_id":"overtaken"}`, `{"_id":"unchanged"}`)) }()
		<-stalled
		d.write(fast, `{"_id":"overtaking"}`)
		resume()
		require.NoError(t, <-result)
		for _, table := range []string{"ids", "id_log"} {
			d.holds(fmt.Sprintf("SELECT doc_id FROM %s WHERE written_at > (SELECT written_at FROM %[1]s WHERE doc_id = 'overtaking')", table), "overtaken")
		}
	})
}

func TestWrittenAtInJSONOutputIsNeverStale(t *testing.T) {
	d := engines()[0].at(t, t.TempDir()+"/a.db")
	source := testenv.FakeCouch(t)
	source.Put("a", `"city":"Oslo"`)
	reshape := testsql.Mapping(t, `{"mapping": {"city": "$.city", "at": "$._written_at", "day": {"path": "$._written_at", "transform": "to_date()"}}}`)
	p, _ := testsql.MemoryPipeline(t, source.URL, d.sink(sqlsink.Options{}), couchflow.WithTransformers(reshape))
	require.NoError(t, p.CatchUp(t.Context()))
	d.holds("SELECT doc ->> 'day' = date(doc ->> 'at') FROM documents", "1")
	require.Empty(t, verify(t, p, couchflow.VerifyOptions{Depth: contents}, differences{}).Unchecked)
}
