package sqlsink_test

// These tests verify, repair and backfill whole pipelines from a real CouchDB.

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/source/couch"
)

var fullRepair = couchflow.VerifyOptions{Depth: contents, Repair: true, RemoveExtra: true}

// differences are the counts of a verification that say what is wrong.
type differences struct{ missing, stale, extra int64 }

func verify(t *testing.T, p *couchflow.Pipeline, opts couchflow.VerifyOptions, want differences) couchflow.Verification {
	t.Helper()
	v, err := p.Verify(t.Context(), opts)
	require.NoError(t, err)
	require.Equal(t, want, differences{v.Missing, v.Stale, v.Extra}, "%+v", v)
	require.Equal(t, opts.Repair || want == differences{}, v.IsClean(), "%+v", v)
	return v
}

// fullOnlyExcept skips the test under -short, except on one engine. A verification waits
// for the feed before it reports a difference, so these tests take seconds.
func (d *database) fullOnlyExcept(engine string) {
	if d.name != engine {
		testenv.FullOnly(d.t)
	}
}

func purge(db *testenv.Couch, id, rev string) {
	db.Must(http.MethodPost, "/_purge", fmt.Sprintf(`{%q:[%q]}`, id, rev))
}

// holdsStore requires the tables of the mapping store to hold exactly the source's documents.
// It works out their rows without the mapping.
func (d *database) holdsStore(source *testenv.Couch) {
	d.t.Helper()
	var orders, items, quotes []string
	for id, doc := range source.Docs() {
		switch body := gjson.Parse(doc.Body); body.Get("type").Str {
		case "order":
			orders = append(orders, id+"|"+doc.Rev+"|"+body.Get("address.city").Str)
			for _, item := range body.Get("items").Array() {
				items = append(items, id+"|"+item.Get("sku").Str+"|"+item.Get("price").Raw)
			}
		case "quote":
			quotes = append(quotes, id)
		}
	}
	d.holds("SELECT id, rev, city FROM orders", orders...)
	d.holds("SELECT id, sku, price FROM items", items...)
	d.holds("SELECT id FROM quotes", quotes...)
}

func fillWithOrders(source *testenv.Couch, n int) (revs []string) {
	var docs []string
	for _, id := range numbered(n, "o%02d") {
		docs = append(docs, order(id, "x", "y"))
	}
	return source.Bulk(docs...)
}

func TestVerificationOfMappedTablesGivesExactAnswers(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.fullOnlyExcept("PostgreSQL")
		source := testenv.RealCouch(t)
		revs := fillWithOrders(source, 60)
		source.Bulk(`{"_id":"quote","type":"quote"}`, `{"_id":"memo","type":"memo"}`)
		p, _ := testsql.MemoryPipeline(t, source.URL, d.mapped(store, true))
		require.NoError(t, p.CatchUp(t.Context()))
		require.EqualValues(t, 1, verify(t, p, couchflow.VerifyOptions{}, differences{}).Intended.Unmapped)

		d.exec("DELETE FROM orders WHERE id < 'o07'", "DELETE FROM items WHERE id < 'o04'", "UPDATE orders SET rev = '1-old' WHERE id IN ('o10', 'o11')",
			"UPDATE orders SET city = 'Bergen' WHERE id = 'o30'", "DELETE FROM items WHERE id = 'o31'")
		for i := 20; i < 23; i++ {
			purge(source, fmt.Sprint("o", i), revs[i])
		}
		require.EqualValues(t, 62, verify(t, p, couchflow.VerifyOptions{}, differences{7, 2, 3}).Checked)
		require.EqualValues(t, 14, verify(t, p, fullRepair, differences{7, 4, 3}).Repaired)
		d.holdsStore(source)
		verify(t, p, couchflow.VerifyOptions{Depth: contents}, differences{})
	})
}

func TestVerificationOfTheDocumentTableGivesExactAnswers(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.fullOnlyExcept("MySQL")
		source := testenv.RealCouch(t)
		revs := fillWithOrders(source, 60)
		p, _ := testsql.MemoryPipeline(t, source.URL, d.sink(sqlsink.Options{SoftDelete: true}))
		source.Delete("o59")
		require.NoError(t, p.CatchUp(t.Context()))

		d.exec("DELETE FROM documents WHERE id < 'o07'", "UPDATE documents SET deleted_at = {long ago} WHERE id = 'o10'",
			"UPDATE documents SET rev = '1-old' WHERE id = 'o11'", "UPDATE documents SET doc = '{}' WHERE id IN ('o30', 'o31')")
		for i := 20; i < 23; i++ {
			purge(source, fmt.Sprint("o", i), revs[i])
		}
		require.EqualValues(t, 1, verify(t, p, couchflow.VerifyOptions{}, differences{7, 2, 3}).Intended.SoftDeleted)
		verify(t, p, fullRepair, differences{7, 4, 3})
		require.EqualValues(t, 4, verify(t, p, couchflow.VerifyOptions{Depth: contents}, differences{}).Intended.SoftDeleted)

		stored := map[string]testenv.Doc{}
		for _, row := range d.rows("SELECT id, rev, doc FROM documents WHERE deleted_at IS NULL") {
			values := strings.SplitN(row, "|", 3)
			stored[values[0]] = testenv.Doc{Rev: values[1], Body: testenv.Canonical(t, []byte(values[2]))}
		}
		testenv.RequireSame(t, source.Docs(), stored)
	})
}

// randomMembers returns the members of an order, a quote, or a document that no mapping of store matches.
func randomMembers(random *rand.Rand) string {
	items := numbered(random.IntN(4), `{"sku":"s%d","price":`+fmt.Sprint(random.IntN(9))+`.25}`)
	kind := []string{"order", "order", "order", "quote", "memo"}[random.IntN(5)]
	return fmt.Sprintf(`"type":%q,"address":{"city":"c%d"},"items":[%s]`, kind, random.IntN(100), strings.Join(items, ","))
}

// changeAtRandom writes or deletes a few of 80 documents. revs has the revisions of those that exist.
func changeAtRandom(source *testenv.Couch, random *rand.Rand, revs map[string]string) error {
	var docs []string
	for _, n := range random.Perm(80)[:10] {
		id, members := fmt.Sprintf("o%02d", n), randomMembers(random)
		if revs[id] != "" {
			members += fmt.Sprintf(`,"_rev":%q,"_deleted":%t`, revs[id], random.IntN(5) == 0)
		}
		docs = append(docs, fmt.Sprintf(`{"_id":%q,%s}`, id, members))
	}
	status, reply, err := source.Do(http.MethodPost, "/_bulk_docs", `{"docs":[`+strings.Join(docs, ",")+`]}`)
	if err != nil || status != http.StatusCreated || strings.Contains(string(reply), `"error"`) {
		return fmt.Errorf("write to the source: %d %s: %w", status, reply, err)
	}
	for i, result := range gjson.ParseBytes(reply).Array() {
		revs[result.Get("id").Str] = result.Get("rev").Str
		if gjson.Get(docs[i], "_deleted").Bool() {
			delete(revs, result.Get("id").Str)
		}
	}
	return nil
}

func TestConstantWritesCauseNoFalseReport(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.fullOnlyExcept("PostgreSQL")
		source := testenv.RealCouch(t)
		p, _ := testsql.MemoryPipeline(t, source.URL, d.mapped(store, true))
		testenv.Run(t, p)
		writing, stop := context.WithCancel(t.Context())
		var writer errgroup.Group
		writer.Go(func() (err error) {
			random, revs := rand.New(rand.NewPCG(1, 1)), map[string]string{}
			for err == nil && writing.Err() == nil {
				err = changeAtRandom(source, random, revs)
			}
			return err
		})
		defer func() {
			stop()
			require.NoError(t, writer.Wait())
		}()

		for _, depth := range []couchflow.Depth{revisions, contents} {
			before := p.Status().Counts.Written
			testenv.Eventually(t, "more is written", func() bool { return p.Status().Counts.Written > before+20 })
			require.Positive(t, verify(t, p, couchflow.VerifyOptions{Depth: depth}, differences{}).Checked)
		}
	})
}

func TestMappingThatChangesWhileStoppedIsBackfilled(t *testing.T) {
	// This mapping has no cities and no items, and takes quotes and memos for orders.
	const before = `{"tables": [{"name": "orders", "primary_key": "id", "columns": {"id": "$._id", "rev": {"path": "$._rev", "type": "text(80)"}}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		source, checkpoints := testenv.RealCouch(t), checkpoint.NewMemory()
		pipelineWith := func(mapping string) *couchflow.Pipeline {
			from, err := couch.New(couch.Config{URL: source.URL})
			require.NoError(t, err)
			p, err := couchflow.New("test", couchflow.WithSource(from), couchflow.WithSink(d.mapped(mapping, true)), couchflow.WithCheckpoints(checkpoints))
			require.NoError(t, err)
			return p
		}
		fillWithOrders(source, 30)
		source.Bulk(`{"_id":"quote","type":"quote"}`, `{"_id":"memo","type":"memo"}`)
		require.NoError(t, pipelineWith(before).CatchUp(t.Context()))

		reformatted := pipelineWith("// The same mapping.\n" + before)
		require.NoError(t, reformatted.CatchUp(t.Context()))
		require.Zero(t, reformatted.Status().Counts.Written)

		changed := pipelineWith(store)
		running := testenv.Run(t, changed)
		testenv.Eventually(t, "the old documents have their new rows", func() bool {
			rows, err := sqlsink.Handle{DB: d.db}.Query(t.Context(), "SELECT 1 FROM orders WHERE city IS NULL")
			return err == nil && len(rows) == 0
		})
		require.NoError(t, running.Stop())
		d.holdsStore(source)
		verify(t, changed, couchflow.VerifyOptions{Depth: contents}, differences{})
	})
}

// damages each act on the document with the id {id}, whatever rows it has.
var damages = []string{
	"DELETE FROM orders WHERE id = {id}",
	"DELETE FROM items WHERE id = {id}",
	"DELETE FROM items WHERE id = {id} AND sku = 's0'",
	"DELETE FROM quotes WHERE id = {id}",
	"UPDATE orders SET rev = '9-z' WHERE id = {id}",
	"UPDATE orders SET city = upper(city) WHERE id = {id}",
	"UPDATE items SET price = price + 0.01 WHERE id = {id}",
	"INSERT INTO items VALUES ({id}, 's0', 1.25)",
	"DELETE FROM quotes WHERE id = {id}; INSERT INTO quotes VALUES ({id})",
	"DELETE FROM orders WHERE id = {id}; INSERT INTO orders (id, rev) VALUES ({id}, '1-z')",
}

func TestRandomDamageIsRepairedToEquality(t *testing.T) {
	seeds := 4
	if testing.Short() {
		seeds = 2
	}
	eachEngine(t, func(t *testing.T, d *database) {
		d.fullOnlyExcept("SQLite")
		source, revs := testenv.RealCouch(t), map[string]string{}
		p, _ := testsql.MemoryPipeline(t, source.URL, d.mapped(store, true))
		rowsByID := func() map[string]string {
			byID := map[string]string{}
			for _, table := range []string{"orders", "items", "quotes"} {
				for _, row := range d.rows("SELECT * FROM " + table) {
					id, _, _ := strings.Cut(row, "|")
					byID[id] += table + " " + row + "\n"
				}
			}
			return byID
		}
		for seed := range uint64(seeds) {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 4 {
				require.NoError(t, changeAtRandom(source, random, revs))
			}
			require.NoError(t, p.CatchUp(t.Context()))

			intact := rowsByID()
			for range 20 {
				id := fmt.Sprintf("'o%02d'", random.IntN(80))
				d.exec(strings.Split(strings.ReplaceAll(damages[random.IntN(len(damages))], "{id}", id), "; ")...)
			}
			damaged, want := rowsByID(), map[string]bool{}
			for _, id := range numbered(80, "o%02d") {
				if intact[id] != damaged[id] {
					want[id] = true
				}
			}

			reported := map[string]bool{}
			opts := fullRepair
			opts.Force = true // The sink is so small that the extra documents can be over a tenth of it.
			opts.OnDifferences = func(_ context.Context, page []couchflow.Difference) error {
				for _, difference := range page {
					reported[difference.Key.ID] = true
				}
				return nil
			}
			v, err := p.Verify(t.Context(), opts)
			require.NoError(t, err)
			require.NotEmpty(t, want)
			require.Equal(t, slices.Sorted(maps.Keys(want)), slices.Sorted(maps.Keys(reported)), "seed %d", seed)
			require.EqualValues(t, len(want), v.Repaired, "seed %d: %+v", seed, v)
			require.True(t, v.IsClean(), "seed %d: %+v", seed, v)
			d.holdsStore(source)
		}
	})
}
