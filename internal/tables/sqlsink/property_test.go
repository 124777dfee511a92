package sqlsink_test

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
)

// everything has each way to write a table. Its names start with PREFIX_.
const everything = `[
{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
  {"name": "PREFIX_orders", "primary_key": "id", "columns": {"id": "$._id", "n": {"path": "$.n", "type": "integer"}}},
  {"name": "PREFIX_items", "parent": "PREFIX_orders", "source_array": "$.items", "primary_key": ["id", "sku"], "foreign_key": {"column": "id"}, "columns": {"sku": "$._key"}},
  {"name": "PREFIX_notes", "parent": "PREFIX_items", "source_array": "$", "foreign_key": {"column": ["id", "sku"]}, "columns": {"note": "$", "place": "$._key"}},
  {"name": "PREFIX_shared", "primary_key": "id", "columns": {"id": "$._id", "of_order": "$.n"}}]},
{"source": {"match": {"field": "type", "value": "product"}}, "tables": [
  {"name": "PREFIX_products", "primary_key": "code", "columns": {"id": "$._id", "code": {"path": "$._id", "transform": "sha256().concat(,$.n)"}}},
  {"name": "PREFIX_sizes", "parent": "PREFIX_products", "source_array": "$.items", "replace_strategy": "merge", "primary_key": ["id", "sku"],
   "foreign_key": {"column": "code"}, "columns": {"id": "$._id", "sku": "$._key", "amount": {"path": "$", "transform": "length()"}}},
  {"name": "PREFIX_stock", "parent": "PREFIX_sizes", "source_array": "$", "replace_strategy": "merge", "primary_key": ["id", "sku", "place"],
   "foreign_key": {"column": ["id", "sku"]}, "columns": {"place": {"path": "$._key", "type": "integer"}, "note": "$"}},
  {"name": "PREFIX_shared", "primary_key": "id", "columns": {"id": "$._id", "of_product": "$.n"}}]}]`

func randomChange(random *rand.Rand) (id, doc string) {
	id = []string{"a", "A", "á", "a ", "b", "c"}[random.IntN(6)]
	if random.IntN(5) == 0 {
		return id, id
	}
	items := map[string][]int{}
	for range random.IntN(4) {
		items[[]string{"x", "X", "y", "z"}[random.IntN(4)]] = random.Perm(random.IntN(3))
	}
	body, _ := json.Marshal(map[string]any{"_id": id, "type": []string{"order", "order", "product", "product", "memo"}[random.IntN(5)], "n": random.IntN(2), "items": items})
	return id, string(body)
}

func TestAnySeriesOfChangesEqualsAFreshLoad(t *testing.T) {
	seeds := 40
	if testing.Short() {
		seeds = 6
	}
	eachEngine(t, func(t *testing.T, d *database) {
		live := d.started(d.mapped(strings.ReplaceAll(everything, "PREFIX", "live"), true))
		fresh := d.started(d.mapped(strings.ReplaceAll(everything, "PREFIX", "fresh"), true))
		set, latest, compared := testsql.Mapping(t, everything), map[string]string{}, 0
		for seed := range uint64(seeds) {
			random := rand.New(rand.NewPCG(seed, 0))
			var batches [][]string
			for range 1 + random.IntN(4) {
				var batch []string
				for range 1 + random.IntN(6) {
					id, doc := randomChange(random)
					batch, latest[id] = append(batch, doc), doc
				}
				batches = append(batches, batch)
			}
			// After a crash, everything since the checkpoint comes again.
			for _, batch := range slices.Concat(batches, batches[random.IntN(len(batches)+1):]) {
				d.write(live, batch...)
			}

			for _, table := range slices.Backward(unprefixed(set)) {
				d.exec("DELETE FROM fresh_" + table)
			}
			final := slices.Collect(maps.Values(latest))
			d.write(fresh, final...)
			for _, table := range unprefixed(set) {
				rows := d.rows("SELECT * FROM live_" + table)
				require.Equal(t, d.rows("SELECT * FROM fresh_"+table), rows, "seed %d, table %s", seed, table)
				require.Equal(t, previewed(t, set, "PREFIX_"+table, testsql.Batch(final...)), rows, "seed %d, table %s", seed, table)
				compared += len(rows)
			}
		}
		require.Greater(t, compared, 500*seeds/40)
	})
}

func unprefixed(set *mapping.Set) (names []string) {
	for _, name := range set.Tables() {
		names = append(names, strings.TrimPrefix(name, "PREFIX_"))
	}
	return names
}

// previewed returns a table's rows without the writer, so that a fault which a
// fresh load shares cannot hide.
func previewed(t *testing.T, set *mapping.Set, table string, b couchflow.Batch) (lines []string) {
	for _, c := range b.Changes {
		rows, err := set.Rows(c)
		require.NoError(t, err)
		for _, row := range slices.DeleteFunc(rows, func(r mapping.Row) bool { return r.Table != table }) {
			var values []string
			for _, value := range row.Values {
				values = append(values, strings.NewReplacer(`"`, "", "null", "~").Replace(string(value)))
			}
			lines = append(lines, strings.Join(values, "|"))
		}
	}
	slices.Sort(lines)
	return lines
}
