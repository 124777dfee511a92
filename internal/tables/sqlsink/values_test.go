package sqlsink_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestValuesConvertByTheRealColumn(t *testing.T) {
	const text = `{"tables": [{"name": "typed", "primary_key": "id",
		"columns": {"id": "$._id", "n": "$.n", "amount": "$.amount", "code": "$.code", "note": "$.note", "born": "$.born", "seen": "$.seen"}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE typed (id {key} PRIMARY KEY, n INTEGER NOT NULL, amount DECIMAL(5,2), code VARCHAR(3), note {key}, born DATE, seen {time})")
		sink := d.started(d.mapped(text, false))
		d.write(sink, `{"_id":"a","n":1.0,"amount":"999.99","code":"abc","note":"2026-03-01T10:15:00+02:00"}`, `{"_id":"b","n":true,"note":{"n":1.10},"amount":"","born":" ","seen":""}`)
		d.holds("SELECT id FROM typed WHERE born IS NULL AND seen IS NULL", "a", "b")
		for members, reason := range map[string]string{
			`"n":1.7`:                   "column n: the number has",
			`"n":1e40`:                  "column n: the number is out of the column's range",
			`"n":"private"`:             "column n: the value is a string, and not a number",
			`"n":""`:                    "column n: the value is missing or blank",
			`"n":null`:                  "column n: the value is missing",
			`"n":1,"amount":1.005`:      "column amount: the number has 3 decimal places",
			`"n":1,"amount":1000`:       "column amount: the number is out of",
			`"n":1,"code":"private"`:    "column code: the text has 7",
			`"n":1,"code":"abc "`:       "column code: the text has 4",
			`"n":1,"note":"\ud800"`:     "column note: the text is not valid Unicode",
			`"n":1,"born":"private"`:    "column born: the text is not a date",
			`"n":1,"seen":1772360100`:   "column seen: the value is a number, and not a date",
			`"n":1,"seen":"2026-02-30"`: "column seen: the text is not a date",
		} {
			got := testsql.Rejection(t, sink, `{"_id":"a",`+members+`}`)
			require.Contains(t, got, `document "a": table typed: `+reason)
			require.NotContains(t, got, "private")
		}
		d.holds("SELECT id, n, amount, code, note FROM typed", "a|1|999.99|abc|2026-03-01T10:15:00+02:00", `b|1|~|~|{"n":1.10}`)
	})
}

func TestCreatedColumnsHoldValuesExactly(t *testing.T) {
	const text = `{"tables": [{"name": "exact", "primary_key": "id", "columns": {"id": "$._id",
		"n": {"path": "$.n", "type": "integer"}, "amount": {"path": "$.amount", "type": "decimal"}, "ratio": {"path": "$.ratio", "type": "float"},
		"paid": {"path": "$.paid", "type": "boolean"}, "born": {"path": "$.seen", "transform": "to_date()"}, "seen": {"path": "$.seen", "type": "timestamp"},
		"extra": {"path": "$.extra", "transform": "json_stringify()", "type": "json"}, "note": "$.note"}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		d.write(sink, `{"_id":"a","n":9007199254740993,"amount":12345678901234567.89,"ratio":0.1,"paid":true,"seen":"2040-03-01T00:15:00.123456+02:00",
			"extra":[123456789012345678901234567890],"note":"é😀 '\"; -- \\u0000dir "}`)
		d.holds("SELECT n, amount, ratio, extra, note FROM exact", `9007199254740993|12345678901234567.89|0.1|[123456789012345678901234567890]|é😀 '"; -- \u0000dir `)
		require.Regexp(t, `^(1|true)\|2040-03-01.*\|2040-02-29.22:15:00.123456`, d.rows("SELECT paid, born, seen FROM exact")[0])

		require.Contains(t, testsql.Rejection(t, sink, `{"_id":"a","paid":7}`), "column paid")

		for _, size := range []int{3_999, 4_001, 32_768, 200_000} {
			note := strings.Repeat("é", size/2) + "."[:size%2]
			d.write(sink, fmt.Sprintf(`{"_id":"a","note":%q}`, note), `{"_id":"short","note":"x"}`)
			d.holds("SELECT note FROM exact", note, "x")
		}
	})
}

func TestNULFollowsItsPolicyAndNeverMergesIDs(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(shop, true))
		d.write(sink, `{"_id":"x","type":"order","address":{"city":"a\u0000b"}}`)
		const odd = `{"_id":"x\u0000","type":"order","address":{"city":"C:\\u0000dir"}}`
		if strings.HasPrefix(d.address, "postgres") {
			require.Contains(t, testsql.Rejection(t, sink, odd), "column doc_id: the value has the character U+0000")
			d.holds("SELECT doc_id, city FROM orders", "x|a\ufffdb")
		} else {
			d.write(sink, odd)
			d.holds("SELECT doc_id, city FROM orders", "x|a\x00b", "x\x00|"+`C:\u0000dir`)
		}
		d.write(sink, "x\x00")
		d.holds("SELECT doc_id FROM orders", "x")
	})
}

func TestSimilarIDsKeepTheirOwnChildren(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(shop, true))
		d.write(sink, order(strings.Repeat("x", 700), "0"), strings.Repeat("x", 700))
		d.write(sink, order("sku-a", "1"), order("SKU-A", "2"), order("sku-á", "3"), order("sku-a ", "4"), order("😀", "5"), order("😁", "6"))
		d.holds("SELECT count(*) FROM orders", "6")
		d.write(sink, "sku-a", "😀")
		d.holds("SELECT order_id, sku FROM items", "SKU-A|2", "sku-á|3", "sku-a |4", "😁|6")
	})
}

func TestIDInANumericColumnMustBeWrittenOneWay(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		for _, typeName := range []string{"integer", "decimal(20,0)"} {
			d.drop("numbers")
			sink := d.started(d.mapped(`{"tables": [{"name": "numbers", "primary_key": "id", "columns": {"id": {"path": "$._id", "type": "`+typeName+`"}}}]}`, true))
			d.write(sink, `{"_id":"1"}`, `{"_id":"9007199254740992"}`, `{"_id":"9007199254740993"}`)
			for _, id := range []string{"01", "1.0", "1e0"} {
				testsql.Rejection(t, sink, `{"_id":"`+id+`"}`)
			}
			d.write(sink, "1.0", "one", "9007199254740992", "5")
			d.holds("SELECT id FROM numbers", "1", "9007199254740993")
		}
	})
}

func TestOddNamesAreQuoted(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		quote, odd := d.expand(`"`), "Odd 'name'; -- ? $1 :1 %s "
		if d.name != "Oracle" { // Its names cannot have a quote.
			odd += quote
		}
		odd += "x"
		sink := d.started(d.mapped(fmt.Sprintf(`{"tables": [{"name": %q, "primary_key": "select", "columns": {"select": "$._id", %[1]q: "$.v"}},
			{"name": "order", "parent": %[1]q, "source_array": "$.list", "primary_key": "id", "foreign_key": {"column": "from"}, "columns": {"_": "$"}}]}`, odd), true))
		d.write(sink, `{"_id":"a","v":"'); DROP TABLE x; --","list":[1]}`, `{"_id":"b"}`)
		d.write(sink, "b")
		require.Equal(t, []string{"a|'); DROP TABLE x; --"}, testsql.Table(t, d.db, "SELECT * FROM "+quote+strings.ReplaceAll(odd, quote, quote+quote)+quote))
	})
}
