package sqlsink_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/source/couch"
)

// from gives all the changes of a batch an origin.
func from(origin string, b couchflow.Batch) couchflow.Batch {
	for i := range b.Changes {
		b.Changes[i].Origin = origin
	}
	return b
}

// A job is a started sink that is called as a pipeline would call it.
type job struct {
	sink             sqlSink
	ctx              context.Context
	origin, instance string
}

func (d *database) job(id, origin, instance string, o sqlsink.Options) job {
	d.t.Helper()
	env := couchflow.Env{Job: id}
	j := job{sink: d.sink(o), ctx: couchflow.ContextWithEnv(d.t.Context(), env), origin: origin, instance: instance}
	require.NoError(d.t, j.sink.Start(j.ctx, env))
	return j
}

func (j job) send(b couchflow.Batch) error {
	b.SourceInstance = j.instance
	return j.sink.Write(j.ctx, from(j.origin, b))
}

func (j job) put(id string) error { return j.send(testsql.Batch(order(id, "x"))) }

func requireFatal(t *testing.T, err error, parts ...string) {
	t.Helper()
	require.Error(t, err)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), err)
	for _, part := range parts {
		require.ErrorContains(t, err, part)
	}
}

func TestTableBelongsToTheFirstOriginThatWrites(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		north := d.job("n", "north", "", sqlsink.Options{})
		south := d.job("s", "it's south", "", sqlsink.Options{})
		d.exec("INSERT INTO documents VALUES ('old', '1-a', '{}', {long ago})")
		require.NoError(t, north.put("a"))

		requireFatal(t, south.send(testsql.Batch("a")), `"north"`, `"it's south"`, "KeyByOrigin", "AllowMixedOrigins", "DELETE FROM")
		d.holds("SELECT id FROM documents", "old", "a")
		env := couchflow.Env{Job: "s", Origin: south.origin}
		requireFatal(t, south.sink.Check(couchflow.ContextWithEnv(t.Context(), env)), `"north"`)
		requireFatal(t, south.sink.Start(t.Context(), env), `"north"`)
		require.NoError(t, d.job("m", "mixed", "", sqlsink.Options{AllowMixedOrigins: true}).put("b"))

		d.exec("DELETE FROM couchflow_owners WHERE table_name = 'documents'")
		require.NoError(t, south.put("c"), "the table was handed over")
		requireFatal(t, north.put("d"), `"it's south"`)

		d.exec("DROP TABLE couchflow_owners")
		require.NoError(t, south.put("e"))
		requireFatal(t, north.put("d"), `"it's south"`)
	})
}

func TestOfTwoOriginsThatStartAtOnceOneGetsTheTable(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		jobs := []job{d.job("n", "north", "", sqlsink.Options{}), d.job("s", "south", "", sqlsink.Options{})}
		for round := range 15 { // After the first, the empty table has a former owner.
			errs := make([]error, len(jobs))
			var writers sync.WaitGroup
			for i, j := range jobs {
				writers.Go(func() { errs[i] = j.put(fmt.Sprint(j.origin, round)) })
			}
			writers.Wait()
			requireFatal(t, errors.Join(errs...), "would overwrite each other")
			require.Len(t, d.rows("SELECT id FROM documents"), 1)
			d.exec("DELETE FROM documents")
		}
	})
}

func TestTablesThatWereCreatedAgainHaveNoOwner(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		opts := sqlsink.Options{Mapping: testsql.Mapping(t, shop), CreateTables: true}
		north := d.job("n", "north", "", opts)
		require.NoError(t, north.put("a"))
		d.drop("notes", "items", "orders", "quotes")
		require.NoError(t, d.job("s", "south", "", opts).put("b"))
		requireFatal(t, north.put("b"), `"south"`, "map $._origin")
	})
}

func TestDatabasesOfOneNameAreToldApartByTheirInstance(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		for _, opts := range []sqlsink.Options{{}, {Table: "keyed", KeyByOrigin: true}} {
			require.NoError(t, d.job("first", "db", "1", opts).put("a"))
			requireFatal(t, d.job("abroad", "db", "2", opts).put("a"), `"first"`, `"abroad"`, "another database")
			abroad := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "abroad", SourceInstance: "2"})
			erasure, err := d.sink(opts).(couchflow.Eraser).Erase(abroad, []couchflow.Change{{ID: "a", Origin: "db", Op: couchflow.Remove}})
			require.NoError(t, err)
			require.Zero(t, erasure.Rows, "the row is another database's")
			require.NoError(t, d.job("renamed", "db", "1", opts).put("a"))
			require.NoError(t, d.job("renamed", "db", "3", opts).put("a"), "the database was created again")
			require.NoError(t, d.job("first", "db", "3", opts).put("a"))
			require.NoError(t, d.job("no instance", "db", "", opts).put("a"))
			opts.AllowMixedOrigins = true
			require.NoError(t, d.job("abroad", "db", "2", opts).put("a"))
		}
	})
}

func TestJobsWithDifferentFiltersLeaveEachOthersRows(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		for _, opts := range []sqlsink.Options{{Table: "plain"}, {Table: "keyed", KeyByOrigin: true}} {
			orders, quotes := d.job("orders", "db", "1", opts), d.job("quotes", "db", "1", opts)
			require.NoError(t, orders.put("order"))
			err := quotes.send(removals(true, "order"))
			partial, ok := errors.AsType[*couchflow.BatchError](err)
			require.True(t, ok, err)
			require.ErrorIs(t, partial.Failed[0], couchflow.ErrSkip)
			d.holds("SELECT id FROM "+opts.Table, "order")

			env := couchflow.Env{Job: "quotes", Origin: "db"}
			require.NoError(t, quotes.sink.Start(t.Context(), env))
			warner := quotes.sink.(couchflow.Warner)
			require.Regexp(t, `stay in the tables.*"orders".*DELETE FROM`, warner.Warnings())

			env.Unmatched = couchflow.RemoveUnmatched
			require.NoError(t, quotes.sink.Start(t.Context(), env))
			require.Empty(t, warner.Warnings())
			insisting := quotes
			insisting.ctx = couchflow.ContextWithEnv(t.Context(), env)
			require.NoError(t, insisting.send(removals(true, "order")))
			d.holds("SELECT id FROM " + opts.Table)

			require.NoError(t, orders.put("order"))
			require.NoError(t, quotes.send(testsql.Batch("order")))
			d.holds("SELECT id FROM " + opts.Table)

			next := d.job("next", "db", "1", opts)
			require.NoError(t, next.put("order"))
			require.NoError(t, next.send(removals(true, "order")), "the other jobs had left no rows")
			d.holds("SELECT id FROM " + opts.Table)
		}
	})
}

// mappedJob is a job whose mappings each send one type of document to one table.
func (d *database) mappedJob(ctx context.Context, env couchflow.Env, typesAndTables ...string) func(docs ...string) {
	var mappings []string
	for pair := range slices.Chunk(typesAndTables, 2) {
		mappings = append(mappings, fmt.Sprintf(`{"source":{"match":{"field":"type","value":%q}},
			"tables":[{"name":%q,"primary_key":"id","columns":{"id":"$._id"}}]}`, pair[0], pair[1]))
	}
	j := job{sink: d.mapped("["+strings.Join(mappings, ",")+"]", true), ctx: couchflow.ContextWithEnv(ctx, env), origin: "db"}
	require.NoError(d.t, j.sink.Start(j.ctx, env))
	return func(docs ...string) {
		if err := j.send(testsql.Batch(docs...)); err != nil {
			for _, cause := range failuresOf(d.t, err) {
				require.ErrorIs(d.t, cause, couchflow.ErrSkip)
			}
		}
	}
}

func typed(id, kind string) string { return fmt.Sprintf(`{"_id":%q,"type":%q}`, id, kind) }

func TestJobsWithDifferentMappingsLeaveEachOthersRows(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		orders := d.mappedJob(t.Context(), couchflow.Env{Job: "orders"}, "order", "sales", "note", "notes")
		refunds := d.mappedJob(t.Context(), couchflow.Env{Job: "refunds"}, "refund", "sales")
		docs := []string{typed("o", "order"), typed("r", "refund"), typed("n", "note")}
		orders(docs...)
		refunds(docs...)
		orders(docs...)
		d.holds("SELECT id FROM sales ORDER BY id", "o", "r")

		refunds(typed("n", "refund"))
		orders(typed("n", "refund"))
		d.holds("SELECT id FROM sales ORDER BY id", "n", "o", "r")
		d.holds("SELECT id FROM notes")

		insisting := d.mappedJob(t.Context(), couchflow.Env{Job: "orders", Unmatched: couchflow.RemoveUnmatched}, "order", "sales")
		insisting(typed("o", "other"))
		d.holds("SELECT id FROM sales ORDER BY id", "n", "r")
	})
}

func TestDocumentsThatNoMappingMatchesCanBeKept(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		shared := flow.WithSharingCheck(t.Context(), func() bool { return true })
		for _, write := range []func(...string){
			d.mappedJob(t.Context(), couchflow.Env{Job: "job", Unmatched: couchflow.KeepUnmatched}, "order", "sales", "note", "notes"),
			d.mappedJob(shared, couchflow.Env{Job: "job"}, "order", "sales", "note", "notes"),
		} {
			write(typed("kept", "order"), typed("moved", "order"))
			write(typed("kept", "other"), typed("moved", "note"))
			d.holds("SELECT id FROM sales", "kept")
			d.holds("SELECT id FROM notes", "moved")
		}
	})
}

// A namedSource has an origin and instance of the test's choice.
type namedSource struct {
	couchflow.Source
	origin, instance string
}

func (s namedSource) Origin() (string, couchflow.Keyspace) { return s.origin, couchflow.Keyspace{} }

func (s namedSource) Identify(context.Context) (couchflow.Identity, error) {
	return couchflow.Identity{Instance: s.instance}, nil
}

func TestPipelineTellsTheSinkWhichDatabaseItReads(t *testing.T) {
	d := engines()[0].at(t, filepath.Join(t.TempDir(), "copy.db"))
	server := testenv.FakeCouch(t)
	server.Fill("doc", 1)
	pipeline := func(job, origin, instance string) *couchflow.Pipeline {
		source, err := couch.New(couch.Config{URL: server.URL, Origin: origin})
		require.NoError(t, err)
		sinks, err := couchflow.FanOut(d.sink(sqlsink.Options{}), d.sink(sqlsink.Options{Table: job}))
		require.NoError(t, err)
		p, err := couchflow.New(job, couchflow.WithSource(namedSource{source, origin, instance}), couchflow.WithSink(sinks))
		require.NoError(t, err)
		return p
	}
	require.NoError(t, pipeline("home", "db", "1").CatchUp(t.Context()))
	requireFatal(t, pipeline("abroad", "db", "2").CatchUp(t.Context()), "another database of that name")
	requireFatal(t, pipeline("other", "other", "1").Check(t.Context()), `holds the documents of "db"`)
}
