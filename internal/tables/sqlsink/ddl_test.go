package sqlsink_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func (d *database) isMySQL() bool { return strings.HasPrefix(d.address, "mysql") }

func (d *database) isPostgres() bool { return strings.HasPrefix(d.address, "postgres") }

// startFails requires the start of a sink that may create its tables to fail for good.
func (d *database) startFails(mappingText, message string) {
	d.t.Helper()
	err := d.mapped(mappingText, true).Start(d.t.Context(), couchflow.Env{})
	require.ErrorContains(d.t, err, message)
	require.Equal(d.t, couchflow.ClassFatal, couchflow.ClassOf(err), err)
}

func TestConstraintsAndIndexesGetValidNames(t *testing.T) {
	long := strings.Repeat("a", 62)
	children := []string{"cafe", "café", "mas", "maß", long[:57], long + "1", long + "2", "shop_pkey", "cafe_id_seq", "cafe_pkey", "sqlite"}
	tables := []string{`{"name": "shop", "primary_key": "doc_id", "columns": {"doc_id": "$._id"}}`}
	for _, name := range children {
		tables = append(tables, fmt.Sprintf(`{"name": %q, "parent": "shop", "source_array": "$.list", "primary_key": "id",
			"foreign_key": {"column": "doc_id", "references": "doc_id"}, "columns": {"doc_id": "$._id", "n": "$"}}`, name))
	}
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(`{"tables": [`+strings.Join(tables, ",")+`]}`, true))
		d.write(sink, `{"_id":"a","list":["x"]}`)
		for _, name := range children {
			d.holds("SELECT doc_id, n FROM "+name, "a|x")
		}
		pending, err := sink.PendingDDL(t.Context())
		require.NoError(t, err)
		require.Empty(t, pending)
	})
}

func TestTablesThatWereSetAsideDoNotBlockNewOnes(t *testing.T) {
	const text = `{"tables": [{"name": "shop", "primary_key": "doc_id", "columns": {"doc_id": "$._id"}},
		{"name": "items", "parent": "shop", "source_array": "$.items", "primary_key": ["doc_id", "n"],
			"foreign_key": {"column": "doc_id", "references": "doc_id"}, "columns": {"doc_id": "$._id", "n": "$"}}]}`
	eachEngine(t, func(_ *testing.T, d *database) {
		d.started(d.mapped(text, true))
		d.exec("ALTER TABLE items RENAME TO old_items")
		d.write(d.started(d.mapped(text, true)), `{"_id":"a","items":["x"]}`)
		d.holds("SELECT n FROM items", "x")
	})
}

func TestRefusedDDLIsFatalAndNamesTheField(t *testing.T) {
	table := func(name, columns string) string {
		return `{"tables": [{"name": "` + name + `", "source_array": "$.list", "columns": {"id": "$._id", ` + columns + `}}]}`
	}
	eachEngine(t, func(_ *testing.T, d *database) {
		d.startFails(table("wide", strings.Join(numbered(2001, `"c%d": {"path": "$.n", "type": "integer"}`), ",")), "table wide ($.list): ")

		const tooPrecise = `"price": {"path": "$.cost.net", "type": "decimal(2000,2)"}`
		if d.isMySQL() || d.isPostgres() {
			d.startFails(table("new", tooPrecise), "table new ($.list): column price ($.cost.net): ")
			d.startFails(table("own", `"xmin": "$.a", "db_row_id": "$.a"`), " ($.a): ")
		}
		if d.name != "SQLite" {
			d.exec("CREATE TABLE present (id {key})")
			d.startFails(table("present", tooPrecise), "table present ($.list): column price ($.cost.net): ")
		}

		d.exec("CREATE TABLE quotes (doc_id {key}, total INTEGER)", "INSERT INTO quotes VALUES ('a', 1)", "INSERT INTO quotes VALUES ('a', 2)")
		d.startFails(`{"tables": [{"name": "quotes", "primary_key": "doc_id", "columns": {"doc_id": "$._id"}}]}`, "table quotes: column doc_id ($._id): ")

		if d.isMySQL() {
			d.exec("CREATE TABLE mine (id {key} PRIMARY KEY)",
				"CREATE TABLE theirs (id {key}, CONSTRAINT items_ibfk_1 FOREIGN KEY (id) REFERENCES mine (id))")
			d.drop("quotes")
			d.startFails(shop, "table items ($.items): ")
			_, err := d.open(d.address, sqlsink.Options{Mapping: testsql.Mapping(d.t, table("faces", `"😀": "$.a"`))})
			require.ErrorContains(d.t, err, `table faces: the name "😀" holds a character beyond U+FFFF`)
		}
	})
}

func TestLockTimeoutDuringDDLIsTransient(t *testing.T) {
	const text = `{"tables": [{"name": "busy", "primary_key": "id", "columns": {"id": "$._id", "note": "$.note"}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		impatient := *d
		switch {
		case d.isMySQL():
			impatient.address += "?lock_wait_timeout=1"
		case d.name == "PostgreSQL":
			impatient.address += "&lock_timeout=50"
		default:
			t.Skip("the address cannot set a lock timeout")
		}
		d.exec("CREATE TABLE busy (id {key} PRIMARY KEY)")
		tx, err := d.db.BeginTx(context.WithoutCancel(t.Context()), nil)
		require.NoError(t, err)
		defer func() { _ = tx.Rollback() }()
		_, err = tx.ExecContext(t.Context(), "INSERT INTO busy VALUES ('a')")
		require.NoError(t, err)

		err = impatient.mapped(text, true).Start(t.Context(), couchflow.Env{})
		require.ErrorContains(t, err, "in: ALTER TABLE")
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), err)
		require.NoError(t, tx.Commit())
		d.started(impatient.mapped(text, true))
	})
}
