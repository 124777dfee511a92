package sqlsink_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sinktest"
	"github.com/couchflow/couchflow/source/couch"
)

const (
	revisions = couchflow.DepthRevisions
	contents  = couchflow.DepthContents
)

// listed returns a line for each listed document of an origin: its id, and then its revision or "deleted".
func listed(ctx context.Context, t testing.TB, sink sqlSink, origin string) (lines []string) {
	t.Helper()
	env := couchflow.EnvFrom(ctx)
	env.Origin = origin
	for doc, err := range sink.List(couchflow.ContextWithEnv(ctx, env), revisions) {
		if err != nil {
			t.Fatal(err)
		}
		if doc.IsSoftDeleted {
			doc.Rev = "deleted"
		}
		lines = append(lines, doc.Key.ID+"|"+doc.Rev)
	}
	slices.Sort(lines)
	return lines
}

func (d *database) lists(sink sqlSink, want ...string) {
	d.t.Helper()
	slices.Sort(want)
	require.Equal(d.t, want, listed(d.t.Context(), d.t, sink, "db"))
}

// finds requires a verdict at each depth, for a document as testsql.Batch takes it.
func (d *database) finds(sink sqlSink, doc string, atRevisions, atContents couchflow.Verdict) {
	d.t.Helper()
	require.Equal(d.t, atRevisions, testsql.Verdict(d.t, sink, revisions, doc), "the revisions of %.100s", doc)
	require.Equal(d.t, atContents, testsql.Verdict(d.t, sink, contents, doc), "the contents of %.100s", doc)
}

const (
	same        = couchflow.VerdictSame
	stale       = couchflow.VerdictStale
	missing     = couchflow.VerdictMissing
	softDeleted = couchflow.VerdictSoftDeleted
)

// store has revisions in only one of its mappings, and no foreign key that would prevent orphans.
const store = `[
{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
  {"name": "orders", "primary_key": "id", "columns": {"id": "$._id", "rev": {"path": "$._rev", "type": "text(80)"}, "city": "$.address.city"}},
  {"name": "items", "parent": "orders", "source_array": "$.items", "columns": {"id": "$._id", "sku": "$.sku", "price": {"path": "$.price", "type": "decimal(20,2)"}}}]},
{"source": {"match": {"field": "type", "value": "quote"}}, "tables": [
  {"name": "quotes", "primary_key": "id", "columns": {"id": "$._id"}}]}]`

func TestVerifierContractOfTypedColumns(t *testing.T) {
	const text = `{"tables": [
		{"name": "records", "primary_key": "id", "on_delete": "ignore", "columns": {"id": "$._id", "n": {"path": "$.n", "type": "integer"}}},
		{"name": "texts", "parent": "records", "foreign_key": {"column": "id"}, "columns": {"text": {"path": "$.text", "transform": "sha256()"}}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		sinktest.RunVerifier(t, func(t *testing.T) sinktest.Target {
			d.drop("texts", "records")
			return sinktest.Target{Sink: d.in(t).mapped(text, true)}
		})
	})
}

func TestDamageIsFoundAndTheSameRevisionRepairsIt(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink, doc := d.started(d.mapped(store, true)), order("a", "x", "x", "y")
		d.write(sink, doc, order("b", "x"))
		for _, tt := range []struct {
			damage, listedRev       string
			atRevisions, atContents couchflow.Verdict
		}{
			{"UPDATE orders SET city = 'oslo' WHERE id = 'a'", "1-a", same, stale},
			{"UPDATE orders SET city = NULL WHERE id = 'a'", "1-a", same, stale},
			{"UPDATE orders SET rev = '1-A' WHERE id = 'a'", "1-A", stale, stale},
			{"UPDATE orders SET rev = NULL WHERE id = 'a'", "inconsistent", stale, stale},
			{"UPDATE items SET price = 1.51 WHERE id = 'a'", "1-a", same, stale},
			{"UPDATE items SET sku = 'x' WHERE id = 'a'", "1-a", same, stale},
			{"DELETE FROM items WHERE id = 'a'", "1-a", same, stale},
			{"INSERT INTO items VALUES ('a', 'y', 1.5)", "1-a", same, stale},
			{"DELETE FROM orders WHERE id = 'a'", "inconsistent", missing, missing},
			{"INSERT INTO quotes VALUES ('a')", "inconsistent", stale, stale},
		} {
			t.Log(tt.damage)
			d.exec(tt.damage)
			d.lists(sink, "a|"+tt.listedRev, "b|1-a")
			d.finds(sink, doc, tt.atRevisions, tt.atContents)
			d.write(sink, doc)
			d.finds(sink, doc, same, same)
		}
		d.holds("SELECT id, rev, city FROM orders", "a|1-a|Oslo", "b|1-a|Oslo")
		d.holds("SELECT * FROM items", "a|x|1.5", "a|x|1.5", "a|y|1.5", "b|x|1.5")
	})
}

func TestTheSameRevisionRepairsTheDocumentTable(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		const doc = `{"_id":"a","n":9007199254740993}`
		sink := d.started(d.sink(sqlsink.Options{SoftDelete: true}))
		d.write(sink, doc)
		for assignment, verdicts := range map[string][2]couchflow.Verdict{
			`doc = '[9007199254740992]'`: {same, stale}, "rev = '1-A'": {stale, stale}, "deleted_at = {long ago}": {softDeleted, softDeleted},
		} {
			d.exec("UPDATE documents SET " + assignment)
			d.finds(sink, doc, verdicts[0], verdicts[1])
			d.write(sink, doc)
			d.finds(sink, doc, same, same)
		}
		d.finds(sink, `{"_id":"a","n":9007199254740992}`, same, stale)
		d.finds(sink, `{"n":9007199254740993.0, "_id":"\u0061"}`, same, same)
	})
}

func TestRowsOfAnotherMappingAreStale(t *testing.T) {
	eachEngine(t, func(_ *testing.T, d *database) {
		const quote, memo = `{"_id":"a","type":"quote"}`, `{"_id":"a","type":"memo"}`
		sink := d.started(d.mapped(store, true))
		d.write(sink, order("a", "x"))
		d.finds(sink, quote, stale, stale)
		d.finds(sink, memo, stale, stale)

		d.write(sink, quote)
		d.lists(sink, "a|")
		d.exec("INSERT INTO items VALUES ('a', 'x', 1)", "INSERT INTO items VALUES ('orphan', 'x', 1)")
		d.lists(sink, "a|inconsistent", "orphan|inconsistent")
		d.finds(sink, quote, stale, stale)
		d.finds(sink, "orphan", stale, stale)

		d.write(sink, memo, "orphan")
		d.lists(sink)
		d.finds(sink, memo, couchflow.VerdictUnmapped, couchflow.VerdictUnmapped)
		d.finds(sink, "orphan", same, same)
	})
}

func TestRowsThatStayOnPurposeAreNotStale(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(keeping, true))
		d.write(sink, order("a", "x"), order("b", "x"))
		d.write(sink, "a")
		d.lists(sink, "a|deleted", "b|")
		d.finds(sink, "a", softDeleted, softDeleted)
		d.finds(sink, "b", stale, stale)

		verdicts, err := sink.Compare(t.Context(), removals(true, "a").Changes, revisions)
		require.NoError(t, err)
		require.Equal(t, []couchflow.Verdict{stale}, verdicts, "a table that ignores deletes does not keep what is unmatched")

		d.exec("DELETE FROM parts", "DELETE FROM soft")
		d.finds(sink, "a", couchflow.VerdictKept, couchflow.VerdictKept)
	})
}

func TestRowsOfOtherWritersAreNeverStale(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		verdictFor := func(j job, b couchflow.Batch) couchflow.Verdict {
			verdicts, err := j.sink.Compare(j.ctx, from(j.origin, b).Changes, contents)
			require.NoError(t, err)
			return verdicts[0]
		}
		owner := d.job("owner", "east", "", sqlsink.Options{})
		require.NoError(t, owner.send(testsql.Batch(`{"_id":"a"}`)))
		require.Equal(t, stale, verdictFor(owner, removals(false, "a")))

		stranger := d.job("stranger", "west", "", sqlsink.Options{})
		require.Empty(t, listed(stranger.ctx, t, stranger.sink, "west"))
		require.Equal(t, couchflow.VerdictUnknown, verdictFor(stranger, testsql.Batch(`{"_id":"a"}`)))

		unrecorded := owner
		unrecorded.ctx = flow.WithSharingCheck(owner.ctx, func() bool { return true })
		require.Equal(t, couchflow.VerdictUnknown, verdictFor(unrecorded, removals(false, "a")))

		sibling := d.job("sibling", "east", "", sqlsink.Options{})
		require.NoError(t, sibling.send(testsql.Batch(`{"_id":"b"}`)))
		require.Equal(t, couchflow.VerdictKept, verdictFor(owner, removals(true, "b")))
		require.Equal(t, couchflow.VerdictUnknown, verdictFor(owner, removals(false, "b")))
		require.Equal(t, stale, verdictFor(owner, testsql.Batch("b")), "a deleted document is gone for every job")
		alone := owner
		alone.ctx = couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "owner", Unmatched: couchflow.RemoveUnmatched})
		require.Equal(t, stale, verdictFor(alone, removals(false, "b")), "the other job is only a former id")

		mixer := d.job("mixer", "west", "", sqlsink.Options{AllowMixedOrigins: true})
		require.NoError(t, mixer.send(testsql.Batch(`{"_id":"c"}`)))
		require.Equal(t, couchflow.VerdictUnknown, verdictFor(mixer, removals(false, "a")))
		require.Equal(t, couchflow.VerdictUnknown, verdictFor(owner, removals(false, "c")))
		require.Equal(t, same, verdictFor(mixer, testsql.Batch(`{"_id":"c"}`)))
	})
}

func TestListingReadsIDsBackOverSeveralPages(t *testing.T) {
	const text = `{"source": {"match": {"id_prefix": "n:"}}, "tables": [
		{"name": "numbers", "primary_key": ["origin", "id"], "columns": {"origin": "$._origin", "id": {"path": "$._id", "transform": "substring(,2)", "type": "integer"}}},
		{"name": "tags", "parent": "numbers", "source_array": "$.tags",
		 "columns": {"origin": "$._origin", "id": {"path": "$._id", "transform": "concat(,\"!\")"}, "rev": {"path": "$._rev", "type": "text(80)"}}}]}`
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		d.write(sink, numbered(2100, `{"_id":"n:%d","tags":[1,2,3]}`)...)
		require.NoError(t, sink.Write(t.Context(), from("other", testsql.Batch(`{"_id":"n:5000","tags":[1]}`))))
		d.exec("DELETE FROM numbers WHERE id >= 1500 AND origin = 'db'")
		d.lists(sink, slices.Concat(numbered(1500, "n:%d|1-a"), numbered(2100, "n:%d|inconsistent")[1500:])...)
	})
}

func TestRowsThatDoNotShowTheirDocumentAreListedWithoutAnID(t *testing.T) {
	const text = `{"source": {"match": {"id_prefix": %q}}, "tables": [{"name": %q, "primary_key": "id", "columns": {"id": {"path": "$._id", "transform": %q}}}]}`
	eachEngine(t, func(_ *testing.T, d *database) {
		hashed := d.started(d.mapped(fmt.Sprintf(text, "", "hashed", "sha256()"), true))
		d.write(hashed, `{"_id":"a"}`, `{"_id":"b"}`)
		d.lists(hashed, "|", "|")
		d.finds(hashed, `{"_id":"a"}`, same, same)
		d.finds(hashed, `{"_id":"c"}`, missing, missing)

		d.write(d.started(d.mapped(fmt.Sprintf(text, "", "narrowed", ""), true)), `{"_id":"a"}`, `{"_id":"b"}`)
		d.lists(d.mapped(fmt.Sprintf(text, "a", "narrowed", ""), true), "a|", "|")
	})
}

func TestMissingTablesAndColumnsAreEmptyAndStayMissing(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		d.exec("CREATE TABLE orders (id {key} PRIMARY KEY, rev {key})", "INSERT INTO orders VALUES ('a', '1-a')")
		sink := d.mapped(store, true)
		pending, err := sink.PendingDDL(t.Context())
		require.NoError(t, err)

		d.lists(sink, "a|1-a")
		d.finds(sink, `{"_id":"a","type":"order"}`, same, same)
		d.finds(sink, order("a"), same, stale)
		d.finds(sink, `{"_id":"a","type":"order","items":[{}]}`, same, stale)
		d.finds(sink, `{"_id":"q","type":"quote"}`, missing, missing)
		after, err := sink.PendingDDL(t.Context())
		require.NoError(t, err)
		require.Equal(t, pending, after)
	})
}

func TestEachDeclaredTypeIsComparedExactly(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		for typeName, cases := range map[string][][]string{ // Each has a value, and then values that differ from it.
			"text":          {{`"é "`, `"é"`, `"e "`, `"É "`}, {"1.10", "1.1"}, {`"a\u0000"`, `"a"`}},
			"integer":       {{"9007199254740993", "9007199254740992"}, {`"1e2"`, "10", `"text"`}},
			"decimal":       {{"12345678901234567.89", "12345678901234567.88"}, {"0.10000000000000001", "0.1000000000000001"}, {"1e21", "1e20"}, {"-0.50", "0.5"}},
			"decimal(12,4)": {{"1.5", "1.5001"}, {"0", "0.0001"}},
			"float":         {{"0.30000000000000004", "0.3"}, {"0.10000000000000001", "0.1000000000000001"}, {"1e300", "1e299"}, {"-0.0", "1"}},
			"boolean":       {{"true", "false"}, {`"0"`, "1"}},
			"date":          {{`"2026-03-01T00:00:00Z"`, `"2026-01-03"`}},
			"timestamp":     {{`"2026-03-01T10:15:00.120+02:00"`, `"2026-03-01T10:15:00.12Z"`, `"2026-03-01T08:15:00.120001Z"`}, {`"1800-01-01"`, `"1800-01-02"`}},
			"json":          {{`{"b":1e2,"a":[1.10,"\u00e9"],"b":7}`, `{"a":["é",1.1],"b":7}`}, {`"1"`, "1"}, {"[123456789012345678901234567890]", "[123456789012345678901234567891]"}},
		} {
			d.drop("typed")
			sink := d.started(d.mapped(`{"tables": [{"name": "typed", "primary_key": "id", "columns": {"id": "$._id", "v": {"path": "$.v", "type": "`+typeName+`"}}}]}`, true))
			for _, values := range cases {
				testsql.RequireTellsApart(t, sink, values[0], values[1:]...)
			}
		}
	})
}

func TestAnyValueSurvivesTransformsAndColumnTypes(t *testing.T) {
	const text = `{"tables": [
		{"name": "docs", "primary_key": "id", "columns": {"id": "$._id", "as_text": "$.files", "as_json": {"path": "$.files", "type": "json"}}},
		{"name": "files", "parent": "docs", "source_array": "$.files", "replace_strategy": "merge", "primary_key": ["id", "url"], "foreign_key": {"column": "id"},
		 "columns": {"url": "$.url", "bytes": {"path": "$.size", "type": "integer"}, "expires": {"path": "$.expires", "type": "timestamp"},
		  "link": {"path": "$.size", "transform": "concat(,$.url).left(,4)"}, "expiry_day": {"path": "$.expires", "transform": "to_date()"}}}]}`
	const doc = `{"_id":"a","files":[{"url":"URL1","expires":"EXPIRES","size":1},{"url":"URL2","expires":"EXPIRES","size":2}]}`
	unknown := strings.NewReplacer("URL1", couchflow.AnyValue, "URL2", couchflow.AnyValue, "EXPIRES", couchflow.AnyValue).Replace(doc)
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(text, true))
		for _, damage := range []string{"UPDATE files SET bytes = 1", "UPDATE docs SET as_text = '[]'", "UPDATE docs SET as_json = NULL"} {
			d.write(sink, strings.ReplaceAll(doc, "EXPIRES", "2026-03-01T10:15:00Z"))
			d.finds(sink, unknown, same, same)
			d.exec(damage)
			d.finds(sink, unknown, same, stale)
		}
		require.Contains(t, testsql.Rejection(t, sink, unknown), "to_date", "to a write, AnyValue is ordinary text")
	})
}

func TestComparisonOfWideRowsGoesInParts(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		sink := d.started(d.mapped(surveys, true))
		d.write(sink, survey("medium1", 60, 1000), survey("medium2", 60, 1000), survey("large", 300, 1000), survey("bad", 1, 1))
		b := testsql.Batch(survey("medium1", 60, 1000), survey("medium2", 59, 1000), survey("large", 300, 1000),
			`{"_id":"bad","answers":7}`, survey("absent", 300, 1000), "medium1")
		verdicts, err := sink.Compare(withBudget(t, 400_000), b.Changes, contents)
		require.NoError(t, err)
		require.Equal(t, []couchflow.Verdict{same, stale, same, stale, missing, stale}, verdicts)
	})
}

// Two jobs read one Sync Gateway database with different rights, into one table.
func TestRemoveExtraLeavesTheRowsOfAJobWithOtherRights(t *testing.T) {
	db := testenv.FakeGateway(t).NewEmptyDatabase(t, "")
	address := testsql.Postgres(t)
	for i := range 30 {
		db.Put(fmt.Sprint("a", i), `"channels":["a"]`)
	}
	db.Put("b", `"channels":["b"]`)
	job := func(name string) *couchflow.Pipeline {
		src, err := couch.New(couch.Config{URL: db.URL})
		require.NoError(t, err)
		sink, err := postgres.New(postgres.Config{URL: address, CreateTables: true})
		require.NoError(t, err)
		t.Cleanup(func() { _ = sink.Close() })
		p, err := couchflow.New(name, couchflow.WithSource(src), couchflow.WithSink(sink), couchflow.WithCheckpoints(checkpoint.NewMemory()))
		require.NoError(t, err)
		return p
	}
	a, b := job("a"), job("b")
	db.Grant("a")
	require.NoError(t, a.CatchUp(t.Context()))
	db.Grant("b")
	require.NoError(t, b.CatchUp(t.Context()))
	db.Grant("a")
	rows := testsql.OpenPostgres(t, address)
	require.Equal(t, 31, testsql.Value[int](t, rows, "SELECT count(*) FROM documents"))
	v, err := a.Verify(t.Context(), couchflow.VerifyOptions{Repair: true, RemoveExtra: true})
	require.NoError(t, err)
	require.Equal(t, 31, testsql.Value[int](t, rows, "SELECT count(*) FROM documents"), "%+v", v)
	require.Len(t, v.Unchecked, 1)
}
