package testbench_test

import (
	"database/sql"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/postgres"
	testbench "github.com/couchflow/couchflow/test/bench"
)

const mappingFile = "../../examples/tables/orders.json"

// newTables returns a database with the tables that a sink makes, so that every
// contender has the same ones.
func newTables(t testing.TB, server testserver.Kind, set *mapping.Set) (address string, db *sql.DB) {
	address = testsql.EmptyDatabase(t, testenv.Shared(t, server))
	var sink interface {
		couchflow.Starter
		DB() *sql.DB
		Close() error
	}
	var err error
	if server.Name == testserver.MySQL.Name {
		sink, err = mysql.New(mysql.Config{URL: address, Mapping: set, CreateTables: true})
		require.Equal(t, 1, testsql.Value[int](t, testsql.OpenMySQL(t, address, nil), "SELECT @@innodb_flush_log_at_trx_commit"), "commits must be durable")
	} else {
		sink, err = postgres.New(postgres.Config{URL: address, Mapping: set, CreateTables: true})
		flushPostgres(t, testsql.OpenPostgres(t, address))
	}
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	return address, sink.DB()
}

// flushPostgres has PostgreSQL write out what earlier runs left.
func flushPostgres(t testing.TB, db *sql.DB) {
	require.Equal(t, "on on", testsql.Value[string](t, db, "SELECT current_setting('fsync') || ' ' || current_setting('synchronous_commit')"), "commits must be durable")
	testsql.Exec(t, db, "CHECKPOINT")
}

func (s *suite) toTable(name, kind string, f feed) contender {
	check := documentCheck(f)
	return contender{name, len(f.docs), func(t testing.TB) testbench.Result {
		address, db := newTables(t, testserver.PostgreSQL, nil)
		result := s.do(t, testbench.Task{Contender: kind, Source: f.url, Destination: address})
		check(t, db, "SELECT id, doc FROM documents WHERE rev = doc->>'_rev'")
		return result
	}}
}

// documentCheck requires a query to give the id and body of each document once.
func documentCheck(f feed) func(t testing.TB, db *sql.DB, query string) {
	seed, want := maphash.MakeSeed(), make(map[string]uint64, len(f.docs))
	for _, doc := range f.docs {
		want[gjson.Get(doc, "_id").Str] = fingerprint(seed, gjson.Parse(doc))
	}
	return func(t testing.TB, db *sql.DB, query string) {
		rows, err := db.QueryContext(t.Context(), query)
		require.NoError(t, err)
		defer func() { _ = rows.Close() }()
		seen := make(map[string]bool, len(want))
		for rows.Next() {
			var id, doc string
			require.NoError(t, rows.Scan(&id, &doc))
			if seen[id] || want[id] != fingerprint(seed, gjson.Parse(doc)) {
				t.Fatalf("%s is there twice, or is not as the source has it: %s", id, doc)
			}
			seen[id] = true
		}
		require.NoError(t, rows.Err())
		require.Equal(t, len(want), len(seen), "documents are missing")
	}
}

// fingerprint is the same for values that differ only in spacing and in the order of members.
func fingerprint(seed maphash.Seed, value gjson.Result) (sum uint64) {
	if value.Type != gjson.JSON {
		return maphash.String(seed, value.Raw)
	}
	for key, member := range value.ForEach {
		sum += maphash.Comparable(seed, [3]any{key.Str, key.Num, fingerprint(seed, member)})
	}
	return sum
}

func TestFingerprintSeesValuesAndNotLayout(t *testing.T) {
	seed := maphash.MakeSeed()
	of := func(doc string) uint64 { return fingerprint(seed, gjson.Parse(doc)) }
	const doc = `{"a":[1,2],"b":9007199254740993}`
	require.Equal(t, of(doc), of(`{"b": 9007199254740993, "a": [1, 2]}`))
	for _, other := range []string{`{"a":[2,1],"b":9007199254740993}`, `{"a":[1,2],"b":9007199254740992}`, `{"b":[1,2],"a":9007199254740993}`, `{"a":[1,2]}`} {
		require.NotEqual(t, of(doc), of(other), other)
	}
}

func (s *suite) toMapped(name, kind string, f feed, server testserver.Kind, file string) contender {
	var want []string
	for _, doc := range f.docs {
		order := gjson.GetMany(doc, "_id", "placed_at", "paid", "customer.email", "customer.address.city", "items")
		for line, item := range order[5].Array() {
			want = append(want, fmt.Sprintf("%s|%s|%s|%s|%s|%d|%s|%s|%s", order[0], strings.NewReplacer("T", " ", "Z", "").Replace(order[1].Str), order[2], order[3], order[4],
				line, item.Get("sku"), item.Get("quantity"), item.Get("price").Raw))
		}
	}
	slices.Sort(want)
	placedAt := "CAST(placed_at AT TIME ZONE 'UTC' AS char(19))"
	if server.Name == testserver.MySQL.Name {
		placedAt = "LEFT(placed_at, 19)"
	}
	return contender{name, len(f.docs), func(t testing.TB) testbench.Result {
		address, db := newTables(t, server, loadMapping(t, file))
		result := s.do(t, testbench.Task{Contender: kind, Source: f.url, Destination: address, Mapping: file})
		requireLines(t, want, testsql.Table(t, db, "SELECT doc_id, "+placedAt+", CASE WHEN paid THEN 'true' ELSE 'false' END, email, city, line, sku, quantity, price "+
			"FROM orders LEFT JOIN order_items ON order_id = doc_id"))
		return result
	}}
}

func loadMapping(t testing.TB, file string) *mapping.Set {
	set, err := mapping.Load(file)
	require.NoError(t, err)
	return set
}

// requireLines shows only the first difference of two sorted lists.
func requireLines(t testing.TB, want, got []string) {
	for i := range min(len(want), len(got)) {
		require.Equal(t, want[i], got[i])
	}
	require.Equal(t, len(want), len(got), "the number of lines")
}
