package sqlsink_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/sinktest"
)

func TestSinkContract(t *testing.T) {
	mapped := testsql.Mapping(t, `{"tables": [{"name": "documents", "primary_key": ["origin", "id"], "on_delete": "soft",
		"columns": {"origin": "$._origin", "id": "$._id", "doc": {"path": "$", "type": "json"}}}]}`)
	eachEngine(t, func(t *testing.T, d *database) {
		for name, opts := range map[string]sqlsink.Options{
			"default": {}, "soft": {SoftDelete: true}, "by origin": {KeyByOrigin: true}, "both": {SoftDelete: true, KeyByOrigin: true},
			"mapped": {Mapping: mapped, CreateTables: true},
		} {
			t.Run(name, func(t *testing.T) {
				if d.name != "SQLite" && name != "default" && name != "mapped" {
					testenv.FullOnly(t)
				}
				sinktest.Run(t, func(t *testing.T) sinktest.Target {
					d.drop("documents", "couchflow_owners")
					byOrigin, soft := opts.KeyByOrigin || opts.Mapping != nil, opts.SoftDelete || opts.Mapping != nil
					target := sinktest.Target{Lookup: d.lookup(byOrigin, soft), SeparatesOrigins: byOrigin}
					linked := d.in(t)
					if d.name != "SQLite" {
						var link *testenv.Link
						link, linked.address = testenv.Through(t, d.address)
						target.CutOff = link.CutOff
					}
					target.Sink = linked.sink(opts)
					return target
				})
			})
		}
	})
}

func (d *database) lookup(byOrigin, soft bool) func(context.Context, couchflow.DocKey) (json.RawMessage, error) {
	return func(ctx context.Context, key couchflow.DocKey) (json.RawMessage, error) {
		query, args := "SELECT doc FROM documents WHERE id = {1}", []any{key.ID}
		if byOrigin {
			query, args = query+" AND origin = {2}", append(args, key.Origin)
		}
		if soft {
			query += " AND deleted_at IS NULL"
		}
		var doc []byte
		if err := d.db.QueryRowContext(ctx, d.expand(query), args...).Scan(&doc); !errors.Is(err, sql.ErrNoRows) {
			return doc, err
		}
		return nil, nil
	}
}

func writeRevision(t *testing.T, sink sqlSink, id, rev string, op couchflow.Op) {
	t.Helper()
	require.NoError(t, sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{{ID: id, Rev: rev, Op: op, Doc: []byte(`{"was": "` + rev + `"}`)}}}))
}

func TestSoftDeleteKeepsTheLastBody(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.sink(sqlsink.Options{SoftDelete: true}))
		writeRevision(t, sink, "a", "1-a", couchflow.Upsert)
		writeRevision(t, sink, "a", "2-a", couchflow.Delete)
		writeRevision(t, sink, "b", "2-b", couchflow.Delete)
		d.holds("SELECT id, rev, doc FROM documents WHERE deleted_at IS NOT NULL", `a|2-a|{"was": "1-a"}`, `b|2-b|{"was": "2-b"}`)
	})
}

func TestRepeatedChangeLeavesItsRowAlone(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.sink(sqlsink.Options{SoftDelete: true}))
		for _, op := range []couchflow.Op{couchflow.Upsert, couchflow.Delete} {
			writeRevision(t, sink, "a", "1-a", op)
			d.exec("UPDATE documents SET updated_at = {long ago}")
			before := d.rows("SELECT updated_at, deleted_at FROM documents")
			writeRevision(t, sink, "a", "1-a", op)
			d.holds("SELECT updated_at, deleted_at FROM documents", before...)
			writeRevision(t, sink, "a", "1-A", op)
			require.NotEqual(t, before, d.rows("SELECT updated_at, deleted_at FROM documents"))
		}
	})
}

func TestDocumentTableThatDoesNotFitIsRefusedAtStart(t *testing.T) {
	const rest = ", rev {key}, doc {key}, updated_at {time}"
	eachEngine(t, func(_ *testing.T, d *database) {
		for columns, reason := range map[string]string{
			"id {key} PRIMARY KEY, rev {key}": "no column doc", "id {key}" + rest: "no unique key", "id {key} PRIMARY KEY, rev {key}, doc {key}, updated_at INTEGER": "is given the time",
			"id {loose} PRIMARY KEY" + rest: "two documents one row", "id {padded} PRIMARY KEY" + rest: "two documents one row", "id INTEGER PRIMARY KEY" + rest: "two documents one row",
		} {
			d.drop("documents")
			d.exec("CREATE TABLE documents (" + columns + ")")
			d.refused(d.sink(sqlsink.Options{}), reason, "these options need a table like: CREATE TABLE")
		}
	})
}

func TestDryRunCreatesNoTableAndAMissingOneIsFatal(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		for _, sink := range []sqlSink{d.sink(sqlsink.Options{}), d.mapped(shop, true)} {
			require.NoError(t, sink.Check(t.Context()))
			require.NoError(t, sink.Start(t.Context(), couchflow.Env{DryRun: true}))
			err := sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`))
			require.ErrorContains(t, err, "it does not exist")
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		}
	})
}

func TestBadBodiesAreIsolated(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		source := testenv.FakeCouch(t)
		source.Fill("doc", 5)
		spoil := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
			if spoiled, ok := map[string]string{"doc1": `{"private`, "doc2": "", "doc3": "{\"private\":\"\xff\"}"}[c.ID]; ok {
				c.Doc = []byte(spoiled)
			}
			return c, nil
		})
		p, queue := testsql.MemoryPipeline(t, source.URL, d.sink(sqlsink.Options{}), couchflow.WithTransformers(spoil))
		require.NoError(t, p.CatchUp(t.Context()))
		d.holds("SELECT id FROM documents", "doc0", "doc4")
		deadLetters := causes(t, queue)
		require.Len(t, deadLetters, 3)
		for _, cause := range deadLetters {
			require.NotContains(t, cause, "private")
		}
	})
}

// causes returns those of the dead deadLetters, by id.
func causes(t *testing.T, queue couchflow.DLQ) map[string]string {
	deadLetters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "test", Limit: 1000})
	require.NoError(t, err)
	byID := map[string]string{}
	for _, l := range deadLetters {
		byID[l.Change.ID] = l.Cause
	}
	return byID
}
