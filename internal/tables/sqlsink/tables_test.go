package sqlsink_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// shop has children before their parents, which a mapping may.
const shop = `[
{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
  {"name": "notes", "parent": "items", "source_array": "$.notes", "foreign_key": {"column": ["order_id", "line"]},
   "columns": {"note": "$", "sku": "$._parent.sku", "city": "$._root.address.city"}},
  {"name": "items", "parent": "orders", "source_array": "$.items", "primary_key": ["order_id", "line"],
   "foreign_key": {"column": "order_id", "references": "doc_id"},
   "columns": {"order_id": "$._id", "line": {"path": "$._key", "type": "integer"}, "sku": "$.sku", "price": {"path": "$.price", "type": "decimal(20,2)"}}},
  {"name": "orders", "primary_key": "doc_id", "columns": {"doc_id": "$._id", "city": "$.address.city", "total": {"path": "$.total", "type": "integer"}}}]},
{"source": {"match": {"field": "type", "value": "quote"}}, "tables": [
  {"name": "quotes", "primary_key": "doc_id", "columns": {"doc_id": "$._id", "total": {"path": "$.total", "type": "integer"}}}]}]`

func order(id string, skus ...string) string {
	var items []string
	for _, sku := range skus {
		items = append(items, fmt.Sprintf(`{"sku":%q,"price":1.5,"notes":["on %[1]s"]}`, sku))
	}
	return fmt.Sprintf(`{"_id":%q,"type":"order","address":{"city":"Oslo"},"items":[%s]}`, id, strings.Join(items, ","))
}

func TestNestedArraysBecomeChildAndGrandchildRows(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(shop, true))
		d.write(sink, order("a", "x", "y"), order("b", "z"), `{"_id":"c","type":"order","items":null}`)
		d.holds("SELECT * FROM orders", "a|Oslo|~", "b|Oslo|~", "c|~|~")
		d.holds("SELECT * FROM items", "a|0|x|1.5", "a|1|y|1.5", "b|0|z|1.5")
		d.holds("SELECT * FROM notes", "on x|x|Oslo|a|0", "on y|y|Oslo|a|1", "on z|z|Oslo|b|0")

		d.write(sink, order("a", "1", "2", "3"), "a", order("a", "last"), order("b"))
		d.holds("SELECT order_id, sku FROM items", "a|last")
		d.holds("SELECT note FROM notes", "on last")
	})
}

func TestDocumentLeavesItsTables(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(shop, true))
		d.write(sink, order("deleted", "x"), order("removed", "x"), order("retyped", "x"), order("unmatched", "x"), order("kept", "x"), `{"_id":"quote","type":"quote"}`)
		skipped := d.write(sink, "deleted", "quote", "unknown", `{"_id":"retyped","type":"quote"}`, `{"_id":"unmatched","type":"memo"}`, `{"_id":"new"}`)
		require.ElementsMatch(t, []string{"unmatched", "new"}, skipped)
		removal := testsql.Batch("removed")
		removal.Changes[0].Op = couchflow.Remove
		require.NoError(t, sink.Write(t.Context(), removal))

		for _, query := range []string{"SELECT doc_id FROM orders", "SELECT order_id FROM items", "SELECT order_id FROM notes"} {
			d.holds(query, "kept")
		}
		d.holds("SELECT doc_id FROM quotes", "retyped")
	})
}

func TestOnDelete(t *testing.T) {
	const text = `{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
	  {"name": "soft", "primary_key": "id", "on_delete": "soft", "columns": {"id": "$._id"}},
	  {"name": "soft_items", "parent": "soft", "source_array": "$.items", "foreign_key": {"column": "id"}},
	  {"name": "kept", "primary_key": "id", "on_delete": "ignore", "columns": {"id": "$._id"}},
	  {"name": "kept_items", "parent": "kept", "source_array": "$.items", "foreign_key": {"column": "id"}},
	  {"name": "dropped_items", "parent": "kept", "source_array": "$.items", "on_delete": "delete", "foreign_key": {"column": "id"}}]}`
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		d.write(sink, order("deleted", "x"), order("left", "x"), order("back", "x"))
		d.write(sink, "deleted", `{"_id":"left"}`, "back", "unknown")
		d.write(sink, order("back"))
		d.holds("SELECT id FROM soft WHERE deleted_at IS NOT NULL", "deleted", "left")
		d.holds("SELECT id FROM soft WHERE deleted_at IS NULL", "back")
		d.holds("SELECT id FROM soft_items", "deleted", "left")
		d.holds("SELECT id FROM kept", "deleted", "back")
		d.holds("SELECT id FROM kept_items", "deleted")
		d.holds("SELECT id FROM dropped_items")
	})
}

// byCode has keys that do not follow from the id.
const byCode = `{"source": {"match": {"field": "type", "value": "product"}}, "tables": [
  {"name": "products", "primary_key": "code", "columns": {"code": "$.code", "doc_id": "$._id", "title": "$.title"}},
  {"name": "prices", "parent": "products", "source_array": "$.prices", "replace_strategy": "merge", "primary_key": ["doc_id", "since", "amount"],
   "foreign_key": {"column": "code"},
   "columns": {"doc_id": "$._id", "since": {"path": "$._key", "type": "timestamp"}, "amount": {"path": "$", "type": "decimal(8,2)"}}}]}`

func TestNaturalKeyFollowsItsDocumentAndIsNeverTakenOver(t *testing.T) {
	product := func(id, code string) string {
		return fmt.Sprintf(`{"_id":%q,"type":"product","code":%q,"title":"of %[1]s","prices":{"2026-01-01":1}}`, id, code)
	}
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(byCode, true))
		d.write(sink, product("a", "A1"), product("b", "B1"))
		require.Contains(t, testsql.Rejection(t, sink, product("c", "A1")), "table products")
		testsql.Rejection(t, sink, product("b", "A1"))
		require.Contains(t, testsql.Rejection(t, sink, `{"_id":"c","type":"product"}`), "column code: the value is missing")
		d.holds("SELECT * FROM products", "A1|a|of a", "B1|b|of b")

		d.write(sink, product("a", "B1"), product("b", "A1"))
		d.holds("SELECT * FROM products", "B1|a|of a", "A1|b|of b")
		d.write(sink, product("c", "B1"), "a")
		d.holds("SELECT doc_id, code FROM prices", "b|A1", "c|B1")
	})
}

func TestMergeKeepsTheRowsThatRemain(t *testing.T) {
	product := func(prices string) string { return `{"_id":"a","type":"product","code":"A","prices":{` + prices + `}}` }
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(byCode, true))
		d.write(sink, product(`"2026-01-01T12:00:00.5+02:00":1.50,"2026-02-01":2`))
		d.exec("ALTER TABLE prices ADD mine INTEGER", "UPDATE prices SET mine = 7")
		d.write(sink, product(`"2026-03-01":3,"2026-01-01T10:00:00.500Z":1.5`))
		d.holds("SELECT amount, mine FROM prices", "1.5|7", "3|~")

		reason := testsql.Rejection(t, sink, product(`"2026-03-01":3,"2026-03-01T00:00:00Z":3.0`))
		require.Contains(t, reason, "table prices: its rows 1 and 2 have the same key (doc_id, since, amount)")
		d.write(sink, product(""))
		d.holds("SELECT amount FROM prices")
	})
}

func TestMergeRemovesRowsThatItCouldNotHaveWritten(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		d.exec("CREATE TABLE tags (id {key}, tag {key}, UNIQUE (id, tag))", "INSERT INTO tags VALUES ('a', NULL)", "INSERT INTO tags VALUES ('a', 'x')")
		d.write(d.started(d.mapped(`{"tables": [{"name": "tags", "source_array": "$.tags", "replace_strategy": "merge", "primary_key": ["id", "tag"],
			"columns": {"id": "$._id", "tag": "$"}}]}`, false)), `{"_id":"a","tags":["x","y"]}`)
		d.holds("SELECT * FROM tags", "a|x", "a|y")
	})
}

func TestSecondUniqueIndexNeverOverwritesAnotherDocument(t *testing.T) {
	const text = `{"tables": [{"name": "users", "primary_key": "doc_id", "columns": {"doc_id": "$._id", "email": "$.email", "nick": "$.nick"}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		for _, keys := range []string{"PRIMARY KEY (doc_id), UNIQUE (email)", "PRIMARY KEY (email), UNIQUE (doc_id)"} {
			d.drop("users")
			d.exec("CREATE TABLE users (doc_id {key} NOT NULL, email {key} NOT NULL, nick {key}, " + keys + ")")
			sink := d.started(d.mapped(text, false))
			d.write(sink, `{"_id":"a","email":"private@a","nick":"ann"}`, `{"_id":"b","email":"private@b","nick":"bob"}`)
			for _, id := range []string{"b", "new"} {
				require.NotContains(t, testsql.Rejection(t, sink, `{"_id":"`+id+`","email":"private@a","nick":"thief"}`), "private")
			}
			d.holds("SELECT * FROM users", "a|private@a|ann", "b|private@b|bob")
		}
	})
}

func TestStrippedIDsStayApart(t *testing.T) {
	const text = `[
	{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
	  {"name": "orders", "primary_key": "n", "columns": {"n": {"path": "$._id", "transform": "replace(,'order::','').parseInt()"}}}]},
	{"source": {"match": {"id_prefix": "user::"}}, "tables": [
	  {"name": "users", "primary_key": "n", "columns": {"n": {"path": "$._id", "transform": "split(,'::')[1]"}}}]}]`
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		d.write(sink, order("order::1"), order("order::2"), `{"_id":"user::1"}`, `{"_id":"user::2"}`)
		for _, doc := range []string{order("order::01"), order("1"), `{"_id":"user::1::x"}`} {
			require.Contains(t, testsql.Rejection(t, sink, doc), "another id could give that value too")
		}
		skipped := d.write(sink, "order::2", "user::1", "1", "2", "order::01", "user::2::x")
		require.ElementsMatch(t, []string{"1", "2", "order::01", "user::2::x"}, skipped)
		d.holds("SELECT n FROM orders", "1")
		d.holds("SELECT n FROM users", "2")
	})
}

func TestDatabasesAndMappingsShareTables(t *testing.T) {
	const text = `[
	{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
	  {"name": "things", "primary_key": ["src", "id"], "columns": {"src": "$._origin", "id": "$._id", "city": "$.address.city"}},
	  {"name": "parts", "parent": "things", "source_array": "$.items", "foreign_key": {"column": ["src", "id"]}, "columns": {"sku": "$.sku"}}]},
	{"tables": [{"name": "things", "primary_key": ["src", "id"], "columns": {"id": "$._id", "src": "$._origin", "kind": "$.type"}}]}]`
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		b := testsql.Batch(order("a", "there"), order("b", "there"))
		b.Changes[0].Origin, b.Changes[1].Origin = "other", "other"
		require.NoError(t, sink.Write(t.Context(), b))
		d.write(sink, order("a", "here"), order("b", "here"))
		d.write(sink, "a", `{"_id":"b","type":"memo"}`)
		d.holds("SELECT * FROM things", "other|a|Oslo|~", "other|b|Oslo|~", "db|b|~|memo")
		d.holds("SELECT src, id, sku FROM parts", "other|a|there", "other|b|there")

		apart := d.started(d.mapped(shop, true))
		d.write(apart, order("a"))
		require.ErrorContains(t, apart.Write(t.Context(), b), "map $._origin in every table")
	})
}

func TestDocumentWith20000ItemsIsWrittenWholeOrNotAtAll(t *testing.T) {
	testenv.FullOnly(t)
	eachEngine(t, func(t *testing.T, d *database) {
		sink, skus := d.started(d.mapped(shop, true)), numbered(20_000, "sku%d")
		d.write(sink, order("big", skus...))
		d.drop("notes")
		d.exec("CREATE TABLE notes (note {key}, sku {key} CHECK (sku <> 'bad'), city {key}, order_id {key}, line INTEGER)")
		skus[0], skus[19_999] = "changed", "bad"
		require.Contains(t, testsql.Rejection(t, d.started(d.mapped(shop, true)), order("big", skus...)), "table notes")
		d.holds("SELECT count(*), max(line) FROM items", "20000|19999")
		d.holds("SELECT sku FROM items WHERE line = 0", "sku0")
		d.holds("SELECT count(*) FROM notes", "0")
	})
}

func TestMergedRowsMakeWayForAParentThatIsReplaced(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		d.exec("CREATE TABLE products (code {key} PRIMARY KEY, id {key} UNIQUE)",
			"CREATE TABLE tags (id {key}, tag {key}, PRIMARY KEY (id, tag), FOREIGN KEY (id) REFERENCES products (id))")
		sink := d.started(d.mapped(`{"tables": [{"name": "products", "primary_key": "code", "columns": {"code": "$.code", "id": "$._id"}},
			{"name": "tags", "parent": "products", "source_array": "$.tags", "replace_strategy": "merge", "primary_key": ["id", "tag"],
			 "foreign_key": {"column": "id", "references": "id"}, "columns": {"tag": "$"}}]}`, false))
		d.write(sink, `{"_id":"a","code":"old","tags":["x"]}`)
		d.write(sink, `{"_id":"a","code":"new","tags":["x"]}`)
		d.holds("SELECT code, tag FROM products, tags", "new|x")
	})
}

func TestCreatedForeignKeysNeverStandInTheWay(t *testing.T) {
	const root = `{"name": "roots", "primary_key": "code", "on_delete": "soft", "columns": {"code": "$.code", "id": "$._id"}}`
	const text = `[{"source": {"match": {"field": "type", "value": "a"}}, "tables": [` + root + `,
		{"name": "one", "parent": "roots", "on_delete": "delete", "replace_strategy": "merge", "primary_key": "id", "foreign_key": {"column": "code"}, "columns": {"id": "$._id"}},
		{"name": "two", "parent": "one", "replace_strategy": "merge", "primary_key": "id", "foreign_key": {"column": "id"}},
		{"name": "kept", "parent": "roots", "foreign_key": {"column": "code"}, "columns": {"id": "$._id"}}]},
		{"tables": [` + root + `]}]`
	eachEngine(t, func(_ *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		d.write(sink, `{"_id":"x","type":"a","code":"1"}`, `{"_id":"x","type":"a","code":"2"}`)
		d.holds("SELECT code FROM one, two", "2")
		d.write(sink, `{"_id":"x","code":"3"}`)
		d.holds("SELECT code FROM roots", "3")
	})
}
