package sqlsink_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// A manyJob is a started sink that is called as a pipeline with many origins would call it.
type manyJob struct {
	sink sqlSink
	ctx  context.Context
	// instance is that of each of its databases.
	instance string
}

func (d *database) manyJob(id, instance string, o sqlsink.Options) manyJob {
	d.t.Helper()
	env := couchflow.Env{Job: id, ManyOrigins: true}
	j := manyJob{sink: d.sink(o), ctx: couchflow.ContextWithEnv(d.t.Context(), env), instance: instance}
	require.NoError(d.t, j.sink.CheckManyOrigins(j.ctx))
	require.NoError(d.t, j.sink.Start(j.ctx, env))
	return j
}

// send writes one batch, which has the change for each origin.
func (j manyJob) send(c couchflow.Change, origins ...string) error {
	var b couchflow.Batch
	instances := map[string]string{}
	for _, c.Origin = range origins {
		b.Changes = append(b.Changes, c)
		instances[c.Origin] = j.instance
	}
	return j.sink.Write(flow.WithInstances(j.ctx, instances), b)
}

func upsertOf(id string) couchflow.Change { return testsql.Batch(order(id, "x")).Changes[0] }

func unmatchedOf(id string) couchflow.Change {
	c := testsql.Batch(id).Changes[0]
	c.Op = couchflow.Remove
	c.Unmatched = true
	return c
}

func tablesOf(tables ...string) string { return `{"tables": [` + strings.Join(tables, ",") + `]}` }

const idThenOrigin = `{"name": "orders", "primary_key": ["id", "db"], "columns": {"id": "$._id", "db": "$._origin"}}`

func TestTablesThatWouldMixOriginsAreRefused(t *testing.T) {
	ctx := errs.WithSettingKeys(t.Context(), map[string]string{"KeyByOrigin": "output.key_by_origin"})
	check := func(cfg sqlite.Config) error {
		cfg.Path = "unused.db"
		sink, err := sqlite.New(cfg)
		require.NoError(t, err)
		defer func() { require.NoError(t, sink.Close()) }()
		return sink.CheckManyOrigins(ctx)
	}
	requireFatal(t, check(sqlite.Config{}), "documents", "output.key_by_origin", "AllowMixedOrigins")
	require.NoError(t, check(sqlite.Config{KeyByOrigin: true}))
	require.NoError(t, check(sqlite.Config{AllowMixedOrigins: true}))

	for table, isRefused := range map[string]bool{
		`"primary_key": "id", "columns": {"id": "$._id"}`:                                                                               true,
		`"primary_key": "id", "columns": {"id": "$._id", "db": "$._origin"}`:                                                            true,
		`"history": true, "columns": {"n": "$.n"}`:                                                                                      true,
		`"history": true, "columns": {"db": "$._origin"}`:                                                                               false,
		`"primary_key": "n", "columns": {"n": "$.n", "id": "$._id", "db": "$._origin"}`:                                                 false,
		`"parent": "orders", "columns": {"id": "$._id", "db": "$._origin"}`:                                                             false,
		`"primary_key": ["u", "id"], "columns": {"id": "$._id", "db": "$._origin", "u": {"path": "$._origin", "transform": "upper()"}}`: false,
	} {
		err := check(sqlite.Config{Mapping: testsql.Mapping(t, tablesOf(idThenOrigin, `{"name": "second", `+table+`}`))})
		if isRefused {
			requireFatal(t, err, "these tables: second;", "$._origin")
		} else {
			require.NoError(t, err, table)
		}
	}

	couch2pg, err := postgres.New(postgres.Config{URL: "postgres://127.0.0.1/unused", Layout: postgres.LayoutCouch2pg})
	require.NoError(t, err)
	requireFatal(t, couch2pg.CheckManyOrigins(ctx), "couch2pg", "Layout")
	require.NoError(t, couch2pg.Close())
}

func TestAMappingMatchesAndTransformsTheOrigin(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		set := testsql.Mapping(t, `{"source": {"match": {"expression": "startsWith($._origin,\"userdb-\")", "value": true}}, "tables": [
			{"name": "notes", "primary_key": ["db", "id"], "columns": {"id": "$._id", "db": "$._origin",
				"username": {"path": "$._origin", "transform": "substring(,7).from_hex()"}}}]}`)
		j := d.manyJob("j", "", sqlsink.Options{Mapping: set, CreateTables: true})
		err := j.send(upsertOf("a"), "userdb-616e6e", "userdb-c3a9", "a+b$(c)", "userdb-zz")
		var failed *couchflow.BatchError
		require.ErrorAs(t, err, &failed)
		require.ErrorIs(t, failed.Failed[2], couchflow.ErrSkip)
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(failed.Failed[3]))
		d.holds("SELECT username FROM notes", "ann", "é")

		require.NoError(t, j.send(testsql.Batch("a").Changes[0], "userdb-616e6e"))
		d.holds("SELECT username FROM notes", "é")
	})
}

func TestPartsWriteBatchesOfManyNewOriginsAtOnce(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		o := sqlsink.Options{KeyByOrigin: true}
		origins := numbered(1300, "a+b$(c)/%d")
		var writers sync.WaitGroup
		for part := range 3 {
			j := d.manyJob("j", "i", o)
			env := couchflow.EnvFrom(j.ctx)
			env.Lease = couchflow.Lease{Job: couchflow.PartName("j", part), Epoch: int64(10 - part), Duration: sqlsink.IdleTimeout * 4}
			j.ctx = couchflow.ContextWithEnv(j.ctx, env)
			require.NoError(t, j.sink.Start(j.ctx, env))
			// The batches overlap in origins, as those of one part do.
			writers.Go(func() { assert.NoError(t, j.send(upsertOf(fmt.Sprint("doc", part)), origins[part*100:][:1100]...)) })
		}
		writers.Wait()
		d.holds("SELECT COUNT(*) FROM documents", "3300")
		d.holds("SELECT COUNT(*) FROM couchflow_owners", "1300")

		j := d.manyJob("j", "i", o)
		require.Len(t, listed(j.ctx, t, j.sink, origins[0]), 1)
		require.Len(t, listed(j.ctx, t, j.sink, origins[500]), 3)
		require.Equal(t, 1, d.erase(j.ctx, j.sink, origins[500], "doc1").Rows)
		d.holds("SELECT COUNT(*) FROM documents", "3299")
	})
}

func TestAJobWithManyOriginsSharesATableAsOthersDo(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		o := sqlsink.Options{KeyByOrigin: true}
		require.NoError(t, d.job("all", "north", "server 1", o).put("a"))
		require.NoError(t, d.job("single", "south", "server 1", o).put("a"))

		all := d.manyJob("all", "server 1", o)
		require.NoError(t, all.send(upsertOf("a"), "north", "south", "east", "west"))
		require.NoError(t, d.manyJob("filtered", "server 1", o).send(upsertOf("b"), "east", "far"))
		_ = all.send(unmatchedOf("a"), "north", "south", "east", "west") // It skips the documents that stay.
		d.holds("SELECT origin FROM documents WHERE id = 'a'", "south", "east")

		second := d.manyJob("second", "server 2", o)
		require.NoError(t, second.send(upsertOf("a"), "elsewhere"))
		requireFatal(t, second.send(upsertOf("c"), "new", "east"), `"east"`, "each server its own tables")
		requireFatal(t, d.job("other", "far", "server 2", o).put("c"), "another database of that name")
		d.holds("SELECT origin FROM documents WHERE id = 'c'")
	})
}

func TestOneOriginIsListedThroughAnIndex(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		set := testsql.Mapping(t, tablesOf(idThenOrigin))
		single := d.job("j", "north", "", sqlsink.Options{Mapping: set, CreateTables: true})
		require.Empty(t, single.sink.Warnings())

		j := d.manyJob("j", "", sqlsink.Options{Mapping: set})
		require.Len(t, j.sink.Warnings(), 1, "a job with one database creates no such index")
		ddl, err := j.sink.PendingDDL(j.ctx)
		require.NoError(t, err)
		require.Regexp(t, `(?i)^CREATE INDEX .*\(.db., .id.\);\n$`, ddl)
		require.Contains(t, j.sink.Warnings()[0], strings.TrimSuffix(ddl, ";\n"))

		require.Empty(t, d.manyJob("j", "", sqlsink.Options{Mapping: set, CreateTables: true}).sink.Warnings())
		require.Empty(t, d.manyJob("j", "", sqlsink.Options{Mapping: set}).sink.Warnings(), "the index was created")

		d.drop("orders")
		ddl, err = j.sink.PendingDDL(j.ctx)
		require.NoError(t, err)
		d.exec(strings.Split(strings.TrimSuffix(ddl, ";\n"), ";\n")...)
		require.Empty(t, d.manyJob("j", "", sqlsink.Options{Mapping: set}).sink.Warnings(), "the script has the index")
	})
}

func TestMixedRowsAreNotListedAsOneOrigins(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		j := d.manyJob("j", "", sqlsink.Options{AllowMixedOrigins: true})
		require.NoError(t, j.send(upsertOf("a"), "north"))
		require.NoError(t, j.send(upsertOf("b"), "south"))
		ctx := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "j", Origin: "north", ManyOrigins: true})
		var keys []couchflow.DocKey
		for doc, err := range j.sink.List(ctx, couchflow.DepthRevisions) {
			require.NoError(t, err)
			keys = append(keys, doc.Key)
		}
		require.Equal(t, []couchflow.DocKey{{Origin: "north"}}, keys)

		verdicts, err := j.sink.Compare(ctx, from("north", testsql.Batch(order("a", "x"), order("c", "x"))).Changes, couchflow.DepthContents)
		require.NoError(t, err)
		require.Equal(t, []couchflow.Verdict{couchflow.VerdictSame, couchflow.VerdictMissing}, verdicts)
	})
}
