package sqlsink_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// holdsJSON requires that a query selects one value, which is the same JSON as want.
func (d *database) holdsJSON(query, want string) {
	d.t.Helper()
	rows := d.rows(query)
	require.Len(d.t, rows, 1, query)
	require.True(d.t, couchflow.SameJSON([]byte(want), []byte(rows[0])), "want %s, got %s", want, rows[0])
}

func TestTheRealColumnDecidesWhatOverflows(t *testing.T) {
	const text = `{"tables": [{"name": "typed", "primary_key": "id", "columns": {"id": "$._id", "needed": "$.needed",
		"n": "$.n", "amount": {"path": "$.amount", "type": "decimal"}, "code": "$.code", "born": {"path": "$.born", "type": "date"},
		"extra": {"path": "$", "overflow": true}}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE typed (id {key} PRIMARY KEY, needed INTEGER NOT NULL, n INTEGER, amount DECIMAL(5,2), code VARCHAR(3), born DATE, extra {key})")
		sink := d.started(d.mapped(text, false))
		d.write(sink, `{"_id":"a","needed":"1","n":7,"amount":999.99,"code":"abc","born":"2000-02-01"}`)
		d.holds("SELECT needed, n, amount, code, extra FROM typed WHERE born IS NOT NULL", "1|7|999.99|abc|~")

		for _, member := range []string{`"n":1e40`, `"n":"007"`, `"n":""`, `"amount":1.005`, `"code":"abcd"`, `"code":12`, `"code":[1]`, `"born":"0000-00-00"`} {
			doc := `{"_id":"a","needed":1,` + member + `}`
			d.write(sink, doc)
			d.holds("SELECT n, amount, code, born, extra FROM typed", "~|~|~|~|{"+member+"}")
			d.finds(sink, doc, same, same)
			d.finds(sink, `{"_id":"a","needed":1}`, same, stale)
		}
		require.Contains(t, testsql.Rejection(t, sink, `{"_id":"a","needed":"x"}`), "column needed: the value is a string, and not a number")
	})
}

const visits = `{"tables": [
	{"name": "visits", "primary_key": "id", "on_delete": "soft", "columns": {"id": "$._id", "form": "$.form", "extra": {"path": "$", "overflow": true},
	  "seen": {"path": "$.seen", "type": "timestamp"}, "seen_offset": {"path": "$.seen", "transform": "utc_offset()"}}},
	{"name": "items", "parent": "visits", "source_array": "$.items", "primary_key": ["id", "n"], "foreign_key": {"column": "id"},
	 "columns": {"n": {"path": "$._key", "type": "integer"}, "url": {"path": "$.url", "type": "text(5)"}, "extra": {"path": "$", "overflow": true}}},
	{"name": "births", "parent": "visits", "match": {"field": "form", "value": "birth"}, "primary_key": "id", "foreign_key": {"column": "id"},
	 "columns": {"place": "$.fields.place", "extra": {"path": "$.fields", "overflow": true}}},
	{"name": "visit_history", "history": true, "columns": {"form": "$.form", "extra": {"path": "$", "overflow": true}}}]}`

func TestACreatedOverflowHoldsAnyJSON(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(visits, true))
		deep := strings.Repeat("[", 200) + strings.Repeat("]", 200)
		for _, value := range []string{`123456789012345678901234567890.000000000000000000001`, `1e400`, `"007"`, `"é😀"`, `false`, deep} {
			doc := `{"_id":"a","new":` + value + `,"items":[` + value + `]}`
			d.write(sink, doc)
			d.holdsJSON("SELECT extra FROM visits", `{"new":`+value+`}`)
			d.holdsJSON("SELECT extra FROM items", value)
			d.finds(sink, `{"_id":"a","new":0,"items":[`+value+`]}`, same, stale)
		}
	})
}

func TestWhatJSONBRefusesRejectsNoDocument(t *testing.T) {
	const text = `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "s": "$.s",
		"j": {"path": "$.j", "type": "json"}, "extra": {"path": "$", "overflow": true}}}]}`
	deep := strings.Repeat("[", 255) + strings.Repeat("]", 255)
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		for members, inJSONB := range map[string]string{
			`"s":"cut \ud83d"`:                            `"s":"cut \\ud83d"`,
			`"j":["\uDE00", 1]`:                           `"j":["\\uDE00", 1]`,
			`"\ud83d\ud83d\ude00":"\\ud800 1e999999"`:     `"\\ud83d😀":"\\ud800 1e999999"`,
			`"s":1e999999`:                                `"s":"1e999999"`,
			`"j":[-1E+131072,1e-16384,1e99999999999,1e9]`: `"j":["-1E+131072","1e-16384","1e99999999999",1e9]`,
			`"s":` + deep:                                 `"s":` + deep,
		} {
			doc := `{"_id":"a",` + members + `}`
			d.write(sink, doc)
			d.finds(sink, doc, same, same)
			if strings.HasPrefix(d.address, "postgres") {
				d.holdsJSON("SELECT extra FROM t", "{"+inJSONB+"}")
			}
		}
		require.Contains(t, testsql.Rejection(t, sink, `{"_id":"a","s":[`+deep+`]}`), "nested deeper than the limit of 256 levels")
	})
}

func TestTheJSONOfAValueInATextColumnIsDrift(t *testing.T) {
	const text = `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "plain": "$.plain", "every": "$.every[*]",
		"declared": {"path": "$.declared", "type": "json"}, "stringified": {"transform": "json_stringify($.stringified)"}}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		var drift []couchflow.DriftPath
		ctx := sink.(couchflow.DriftReporter).WatchDrift(t.Context(), func(_ *couchflow.Change, p couchflow.DriftPath) { drift = append(drift, p) })
		require.NoError(t, sink.Write(ctx, testsql.Batch(`{"_id":"a","plain":[1],"every":[[2]],"declared":[3],"stringified":[4]}`)))
		d.holds("SELECT plain, every, stringified FROM t", "[1]|[[2]]|[4]")
		require.Equal(t, []couchflow.DriftPath{{Table: "t", Path: "$.plain", Type: "array", IsMisfit: true}}, drift)
	})
}

func TestOverflowsFollowADocument(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(visits, true))
		const birth = `{"_id":"a","_rev":"1-a","form":"birth","seen":"2026-03-01T22:30:00-05:00","fields":{"place":"home","twins":true}}`
		d.write(sink, birth)
		d.holds("SELECT seen_offset, extra FROM visits WHERE seen IS NOT NULL", "-05:00|~")
		d.holdsJSON("SELECT extra FROM births WHERE place IS NOT NULL", `{"twins":true}`)
		d.finds(sink, birth, same, same)

		other := testsql.Batch(`{"_id":"a","form":"new","fields":{"place":"clinic"},"items":{"url":"x"}}`)
		other.Changes[0].Rev = "2-a"
		require.NoError(t, sink.Write(t.Context(), other))
		d.holds("SELECT id FROM births UNION ALL SELECT id FROM items")
		verdicts, err := sink.Compare(t.Context(), other.Changes, contents)
		require.NoError(t, err)
		require.Equal(t, []couchflow.Verdict{same}, verdicts)

		d.write(sink, "a")
		d.holdsJSON("SELECT extra FROM visits WHERE deleted_at IS NOT NULL", `{"fields":{"place":"clinic"},"items":{"url":"x"}}`)
		d.holdsJSON("SELECT extra FROM visit_history WHERE change_number = 1", `{"seen":"2026-03-01T22:30:00-05:00","fields":{"place":"home","twins":true}}`)
		d.holds("SELECT op FROM visit_history WHERE extra IS NULL", "delete")
	})
}

func TestAnyValueMayBeInAColumnOrInTheOverflow(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(visits, true))
		d.write(sink, `{"_id":"a","items":[{"url":"short"},{"url":"too long"},{"url":"short","n":1},{"url":"too long","n":1}]}`)
		unknown := strings.ReplaceAll(`{"_id":"a","items":[{"url":"?"},{"url":"?"},{"url":"?","n":1},{"url":"?","n":1}]}`, "?", couchflow.AnyValue)
		d.finds(sink, unknown, same, same)
		d.exec("UPDATE items SET extra = NULL WHERE n = 2")
		d.finds(sink, unknown, same, stale)
	})
}
