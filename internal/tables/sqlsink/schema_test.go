package sqlsink_test

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestEveryIncompatibilityIsReportedWithItsRemedy(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE orders (doc_id {key}, city {key}, owner_name {key} NOT NULL)",
			"CREATE TABLE items (order_id {loose}, line INTEGER, sku {key}, price INTEGER GENERATED ALWAYS AS (line + 1) "+d.generated()+", PRIMARY KEY (order_id, line))")
		d.refused(d.mapped(shop, false),
			"table orders: it has no column total", "no unique key on exactly (doc_id)", "the column owner_name is NOT NULL, and nothing fills it",
			"set CreateTables, or run: ALTER TABLE", "CREATE UNIQUE INDEX",
			"table items: the column order_id", "could give two documents one row, by its type or collation; make it", "is filled by the database",
			"table quotes: it does not exist; set CreateTables, or run: CREATE TABLE")

		d.refused(d.mapped(shop, true), "owner_name", "two documents one row")
		require.Len(t, d.rows("SELECT count(*) FROM orders"), 1)
		_, err := d.db.ExecContext(t.Context(), "SELECT total FROM orders")
		require.Error(t, err, "a table with a problem is left as it is")
	})
}

func (d *database) generated() string {
	if d.name == "Oracle" {
		return "VIRTUAL"
	}
	return "STORED"
}

func TestCreateTablesAddsAndNeverTakesAway(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE Orders (Doc_ID {key}, mine INTEGER DEFAULT 7 NOT NULL, total SMALLINT)", "INSERT INTO Orders VALUES ('old', 1, 2)")
		sink := d.started(d.mapped(strings.ReplaceAll(shop, `"orders"`, `"Orders"`), true))
		d.write(sink, order("a", "x"))
		d.holds("SELECT * FROM Orders", "old|1|2|~", "a|7|~|Oslo")
		_, err := d.db.ExecContext(t.Context(), "DELETE FROM Orders")
		require.Error(t, err, "the children refer to it")
		pending, err := sink.PendingDDL(t.Context())
		require.NoError(t, err)
		require.Empty(t, pending)
	})
}

func TestPrintedDDLIsAllThatIsNeeded(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.mapped(shop, false)
		script, err := sink.PendingDDL(t.Context())
		require.NoError(t, err)
		require.Equal(t, 6, strings.Count(script, "CREATE TABLE"), "four of the mapping, and those of owners and epochs")
		require.Equal(t, 1, strings.Count(script, "CREATE INDEX"), "only notes has no key to find a document's rows by")
		d.refused(sink, "it does not exist")

		testsql.Exec(t, d.db, strings.Split(strings.TrimSuffix(script, ";\n"), ";\n")...)
		d.write(d.started(sink), order("a", "x"))
		d.holds("SELECT note FROM notes", "on x")
	})
}

func TestMissingIndexIsAWarning(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE tags (id {key}, tag {key})")
		var logs bytes.Buffer
		sink := d.mapped(`{"tables": [{"name": "tags", "source_array": "$.tags", "columns": {"id": "$._id", "tag": "$"}}]}`, false)
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{Logger: slog.New(slog.NewTextHandler(&logs, nil))}))
		require.Regexp(t, `level=WARN .*table=tags remedy="CREATE INDEX`, logs.String())
		d.write(sink, `{"_id":"a","tags":[1]}`, "b")
		d.holds("SELECT * FROM tags", "a|1")
	})
}

func TestKeyThatCannotBeCreatedHalts(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE quotes (doc_id {key}, total INTEGER)", "INSERT INTO quotes VALUES ('a', 1)", "INSERT INTO quotes VALUES ('a', 2)")
		err := d.mapped(shop, true).Start(t.Context(), couchflow.Env{})
		require.ErrorContains(t, err, "in: CREATE UNIQUE INDEX")
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	})
}

func TestManySinksCanCreateTheTablesAtOnce(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE first (n INTEGER)") // SQLite has its file now.
		var starts sync.WaitGroup
		for range 4 {
			sink := d.mapped(shop, true)
			starts.Go(func() {
				if err := sink.Start(t.Context(), couchflow.Env{}); err != nil {
					t.Error(err)
				}
			})
		}
		starts.Wait()
		d.write(d.started(d.mapped(shop, false)), order("a", "x"))
	})
}

func TestColumnThatFindsRowsIsNeverAddedEmpty(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		d.write(d.started(d.sink(sqlsink.Options{})), `{"_id":"a"}`)
		d.refused(d.sink(sqlsink.Options{KeyByOrigin: true, CreateTables: true}), "rows are found by the column origin")
	})
}
