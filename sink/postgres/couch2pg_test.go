package postgres_test

import (
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

// A takeover is a database of CouchDB, and a database of PostgreSQL for the couch2pg layout.
type takeover struct {
	t           *testing.T
	couch       *testenv.Couch
	db          *sql.DB
	sourceCfg   couch.Config
	sinkCfg     postgres.Config
	checkpoints couchflow.CheckpointStore
	// source is the default value of the column source.
	source string
}

func newTakeover(t *testing.T) *takeover { return takeoverInto(t, testsql.Postgres(t)) }

func takeoverInto(t *testing.T, address string) *takeover {
	t.Helper()
	c := testenv.RealCouch(t)
	k := &takeover{
		t: t, couch: c, db: testsql.OpenPostgres(t, address), checkpoints: checkpoint.NewMemory(),
		sourceCfg: couch.Config{URL: c.URL, IncludeDesignDocs: true},
		sinkCfg:   postgres.Config{URL: address, Layout: postgres.LayoutCouch2pg},
	}
	k.source = k.newSource().Address()
	return k
}

func (k *takeover) newSource() *couch.Source {
	source, err := couch.New(k.sourceCfg)
	require.NoError(k.t, err)
	return source
}

func (k *takeover) pipeline(opts ...couchflow.Option) *couchflow.Pipeline {
	return k.pipelineTo(newSink(k.t, k.sinkCfg), opts...)
}

func (k *takeover) pipelineTo(sink couchflow.Sink, opts ...couchflow.Option) *couchflow.Pipeline {
	opts = append(opts, couchflow.WithSource(k.newSource()), couchflow.WithSink(sink), couchflow.WithCheckpoints(k.checkpoints))
	p, err := couchflow.New(k.couch.Name, opts...)
	require.NoError(k.t, err)
	return p
}

// catchUp returns how many changes the run has read.
func (k *takeover) catchUp(opts ...couchflow.Option) int {
	k.t.Helper()
	p := k.pipeline(opts...)
	require.NoError(k.t, p.CatchUp(k.t.Context()))
	return int(p.Status().Counts.Read)
}

func (k *takeover) verify(opts couchflow.VerifyOptions) couchflow.Verification {
	k.t.Helper()
	result, err := k.pipeline().Verify(k.t.Context(), opts)
	require.NoError(k.t, err)
	return result
}

func (k *takeover) endOfFeed() string {
	return gjson.GetBytes(k.couch.Must(http.MethodGet, "/_changes", ""), "last_seq").Str
}

// leaveAsCouch2pg makes the tables that couch2pg would have left a minute ago, with the database's documents.
func (k *takeover) leaveAsCouch2pg(source string) {
	testsql.Exec(k.t, k.db, "CREATE SCHEMA v1",
		"CREATE TABLE v1.couchdb (saved_timestamp timestamp, _id varchar PRIMARY KEY, _deleted boolean, source varchar, doc jsonb)",
		"CREATE TABLE v1.couchdb_progress (seq varchar, pending integer, updated_at timestamptz, source varchar PRIMARY KEY)")
	_, err := k.db.Exec(`INSERT INTO v1.couchdb SELECT '2020-01-01', r ->> 'id', false, $1, r -> 'doc'
		FROM jsonb_array_elements($2::text::jsonb -> 'rows') AS r`, source, string(k.couch.Must(http.MethodGet, "/_all_docs?include_docs=true", "")))
	require.NoError(k.t, err)
	_, err = k.db.Exec("INSERT INTO v1.couchdb_progress VALUES ($1, 0, now() - interval '1 minute', $2)", k.endOfFeed(), source)
	require.NoError(k.t, err)
}

func (k *takeover) text(query string, args ...any) string {
	k.t.Helper()
	return testsql.Value[sql.NullString](k.t, k.db, query, args...).String
}

func (k *takeover) ids(condition string, args ...any) string {
	k.t.Helper()
	return k.text(`SELECT string_agg(_id, ' ' ORDER BY _id COLLATE "C") FROM v1.couchdb WHERE `+condition, args...)
}

// progress returns the number of the recorded sequence and the pending changes, as monitoring reads them.
func (k *takeover) progress() string {
	return k.text("SELECT max(concat(split_part(seq, '-', 1), ' ', pending)) FROM v1.couchdb_progress WHERE source = $1", k.source)
}

// The files *.rows hold what couch2pg 2.0.2 stored after each file of documents.
func TestCouch2pgRowsAreThoseOfCouch2pg(t *testing.T) {
	t.Parallel()
	for name, idsOnly := range map[string]bool{"bodies in the feed": false, "bodies fetched apart": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newTakeover(t)
			k.sourceCfg.IDsOnly = idsOnly
			for _, step := range []string{"first", "second"} {
				docs, err := os.ReadFile("testdata/couch2pg/" + step + ".jsonl")
				require.NoError(t, err)
				want, err := os.ReadFile("testdata/couch2pg/" + step + ".rows")
				require.NoError(t, err)
				k.couch.Replicate(strings.Split(strings.TrimSpace(string(docs)), "\n")...)
				k.catchUp()
				require.Equal(t, string(want),
					k.text(`SELECT string_agg(concat_ws(' | ', _id, _deleted::text, doc) || E'\n', '' ORDER BY _id COLLATE "C") FROM v1.couchdb`))
			}
			require.Empty(t, k.ids("source IS DISTINCT FROM $1", k.source))
			for _, depth := range []couchflow.Depth{couchflow.DepthRevisions, couchflow.DepthContents} {
				result := k.verify(couchflow.VerifyOptions{Depth: depth})
				require.EqualValues(t, 29, result.Checked)
				require.Zero(t, result.Unrepaired+result.WithoutRevision)
				require.Empty(t, result.Unchecked)
			}
		})
	}
}

func TestCouch2pgKeepsLongIntegersAndSetsAsideWhatCannotBeStored(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.couch.Bulk(`{"_id":"long","n":[9007199254740993,-12345678901234567890]}`, `{"_id":"nul\u0000id"}`, `{"_id":"surrogate"}`)
	queue := dlq.NewMemory()
	k.catchUp(couchflow.WithDLQ(queue), couchflow.WithTransformers(couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		if c.ID == "surrogate" { // CouchDB refuses such a body.
			c.Doc = []byte(`{"text":"\ud800"}`)
		}
		return c, nil
	})))
	require.Equal(t, "[9007199254740993, -12345678901234567890]", k.text("SELECT string_agg(doc ->> 'n', '') FROM v1.couchdb"))
	require.Equal(t, "long", k.ids("true"))
	letters, err := queue.Count(t.Context(), k.couch.Name)
	require.NoError(t, err)
	require.Equal(t, 2, letters)
}

func TestCouch2pgAccountsKeepTheirRowsAndLeakNoHash(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	users := *k.couch
	users.URL += "%2F_users"
	users.AdminURL += "%2F_users"
	users.Must(http.MethodPut, "", "")
	t.Cleanup(func() { users.Must(http.MethodDelete, "", "") })
	const account = `"type":"user","roles":[],"password_scheme":"pbkdf2","pbkdf2_prf":"sha256","iterations":10,"derived_key":"5ec4e7","salt":"5ec4e7"`
	users.Replicate(`{"_id":"org.couchdb.user:ada","_rev":"1-a","name":"ada",`+account+`}`, `{"_id":"org.couchdb.user:bad","_rev":"1-a","name":"bad",`+account+`}`)
	k.sourceCfg.URL = users.URL
	k.sourceCfg.IncludeHashSettings = true
	startSink(t, postgres.Config{URL: k.sinkCfg.URL, Layout: postgres.LayoutCouch2pg, SourceName: "host/other"})
	testsql.Exec(t, k.db, "ALTER TABLE v1.couchdb ADD CHECK (_id NOT LIKE '%:bad')")

	queue := dlq.NewMemory()
	k.catchUp(couchflow.WithDLQ(queue))
	require.Equal(t, `{"_id": "org.couchdb.user:ada", "_rev": "1-a", "name": "ada", "type": "user", "roles": [], "iterations": 10, "pbkdf2_prf": "sha256"}`,
		k.text("SELECT doc::text FROM v1.couchdb WHERE _id LIKE 'org%'"))
	letters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: k.couch.Name})
	require.NoError(t, err)
	require.Len(t, letters, 1)
	require.Contains(t, string(letters[0].Change.Doc), `"name":"bad"`)
	require.NotContains(t, string(letters[0].Change.Doc)+letters[0].Cause, "5ec4e7")
}

func TestCouch2pgUnderARoleThatOwnsOnlyItsSchema(t *testing.T) {
	t.Parallel()
	for name, takesOver := range map[string]bool{"an empty schema": false, "couch2pg's tables": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newTakeover(t)
			var role string
			role, k.sinkCfg.URL = newRole(t, k.sinkCfg.URL)
			k.couch.Fill("old", 3)
			if takesOver {
				k.leaveAsCouch2pg(k.source)
				testsql.Exec(t, k.db, "ALTER SCHEMA v1 OWNER TO "+role, "ALTER TABLE v1.couchdb OWNER TO "+role, "ALTER TABLE v1.couchdb_progress OWNER TO "+role)
			} else {
				testsql.Exec(t, k.db, "CREATE SCHEMA v1 AUTHORIZATION "+role)
			}
			k.couch.Put("new", `"n":1`)
			store := checkpoint.NewSQL(newSink(t, k.sinkCfg).DB(), checkpoint.InSchema("v1"))
			k.checkpoints = store
			require.NoError(t, k.pipeline().Check(t.Context()))
			k.catchUp(couchflow.WithLease(store, time.Minute))
			require.Equal(t, "new old0 old1 old2", k.ids("true"))
			require.Equal(t, "4 0", k.progress())
			require.Equal(t, "4", k.text("SELECT count(*)::text FROM pg_indexes WHERE tablename = 'couchdb'"))
			require.Zero(t, k.verify(couchflow.VerifyOptions{Depth: couchflow.DepthContents}).Unrepaired)
		})
	}
}

func TestCouch2pgTablesAreCreatedAsTheDDLSays(t *testing.T) {
	t.Parallel()
	const shape = `SELECT indexdef FROM pg_indexes WHERE tablename LIKE 'docs' OR tablename = 'couchdb_progress' UNION ALL
		SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable) FROM information_schema.columns
		WHERE table_schema = 'cht' AND table_name NOT LIKE 'couchflow%'`
	want := []string{
		"CREATE INDEX _deleted ON cht.docs USING btree (_deleted)",
		"CREATE INDEX saved_timestamp ON cht.docs USING btree (saved_timestamp)",
		"CREATE INDEX source ON cht.docs USING btree (source)",
		"CREATE UNIQUE INDEX couchdb_progress_pkey ON cht.couchdb_progress USING btree (source)",
		"CREATE UNIQUE INDEX docs_pkey ON cht.docs USING btree (_id)",
		"couchdb_progress 1 seq character varying YES", "couchdb_progress 2 pending integer YES",
		"couchdb_progress 3 updated_at timestamp with time zone YES", "couchdb_progress 4 source character varying NO",
		"docs 1 saved_timestamp timestamp without time zone YES", "docs 2 _id character varying NO", "docs 3 _deleted boolean YES",
		"docs 4 source character varying YES", "docs 5 doc jsonb YES",
	}
	cfg := postgres.Config{URL: testsql.Postgres(t), Layout: postgres.LayoutCouch2pg, Schema: "CHT", Table: "Docs", SourceName: "couchdb/medic"}
	script, err := postgres.DDL(cfg)
	require.NoError(t, err)
	pending, err := newSink(t, cfg).PendingDDL(t.Context())
	require.NoError(t, err)
	bookkeeping, err := postgres.BookkeepingDDL(cfg)
	require.NoError(t, err)
	require.Equal(t, script, strings.Replace(pending, bookkeeping, "", 1))

	sink := startSink(t, cfg)
	require.Equal(t, want, testsql.Table(t, sink.DB(), shape))
	testsql.Exec(t, sink.DB(), "DROP INDEX cht.source")
	require.Equal(t, want, testsql.Table(t, startSink(t, cfg).DB(), shape))
	pending, err = sink.PendingDDL(t.Context())
	require.NoError(t, err)
	require.Empty(t, pending)

	migrated := testsql.OpenPostgres(t, testsql.Postgres(t))
	testsql.Exec(t, migrated, strings.Split(strings.TrimSuffix(script, ";\n"), ";\n")...)
	require.Equal(t, want, testsql.Table(t, migrated, shape))
}

func TestCouch2pgJobResumesFromTheProgressAndOwnsTheWholeDatabase(t *testing.T) {
	t.Parallel()
	k := takeoverInto(t, testsql.PgBouncer(t))
	k.couch.Fill("old", 20)
	k.leaveAsCouch2pg(k.source)
	k.couch.Put("old1", `"n":-1`)
	k.couch.Delete("old2")
	k.couch.Put("new", `"n":1`)
	k.sourceCfg.Since = "now" // The progress comes first.
	k.checkpoints = checkpoint.NewSQL(newSink(t, k.sinkCfg).DB())

	require.Equal(t, 3, k.catchUp())
	require.Equal(t, "new old1 old2", k.ids("saved_timestamp > '2020-01-01'"))
	require.Equal(t, "23 0", k.progress())
	sequence := k.text("SELECT seq FROM v1.couchdb_progress")
	require.JSONEq(t, "[]", gjson.GetBytes(k.couch.Must(http.MethodGet, "/_changes?since="+sequence, ""), "results").Raw)
	require.Zero(t, k.catchUp(), "a second run has a checkpoint, and no backfill is due")

	testsql.Exec(t, k.db, "DELETE FROM v1.couchdb WHERE _id = 'old3'", "UPDATE v1.couchdb SET source = NULL WHERE _id = 'old4'",
		`UPDATE v1.couchdb SET doc = doc || '{"_rev":"9-x"}' WHERE _id = 'old5'`, "UPDATE v1.couchdb SET _deleted = true WHERE _id = 'old6'")
	result := k.verify(couchflow.VerifyOptions{Repair: true})
	require.Equal(t, []int64{2, 2, 4}, []int64{result.Missing, result.Stale, result.Repaired})
	require.Empty(t, result.Unchecked)
	require.Zero(t, k.verify(couchflow.VerifyOptions{Depth: couchflow.DepthContents}).Unrepaired)
}

func TestCouch2pgResetReadsEverythingAndStampsOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.couch.Bulk(`{"_id":"a","n":1}`, `{"_id":"b"}`, `{"_id":"c"}`)
	k.leaveAsCouch2pg(k.source)
	testsql.Exec(t, k.db, `UPDATE v1.couchdb SET doc = doc || '{"n":2}' WHERE _id = 'a'`)
	require.NoError(t, k.pipeline().Reset(t.Context()))
	require.Equal(t, 3, k.catchUp())
	require.Equal(t, "a", k.ids("saved_timestamp > '2020-01-01'"))
}

func TestCouch2pgGoingBackAndForthKeepsTheWatermarkRising(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.couch.Put("a", `"n":1`)
	k.catchUp()
	// couch2pg has run meanwhile, on a machine whose clock is ahead.
	k.couch.Put("b", `"n":1`)
	_, err := k.db.Exec("INSERT INTO v1.couchdb VALUES (now() + interval '1 day', 'b', false, $1, $2)", k.source, string(k.couch.Must(http.MethodGet, "/b", "")))
	require.NoError(t, err)
	_, err = k.db.Exec("UPDATE v1.couchdb_progress SET seq = $1, updated_at = now() - interval '1 minute'", k.endOfFeed())
	require.NoError(t, err)
	watermark := k.text("SELECT max(saved_timestamp)::text FROM v1.couchdb")

	k.couch.Put("c", `"n":1`)
	k.catchUp()
	require.Equal(t, "c", k.ids("saved_timestamp > $1::text::timestamp", watermark))
	require.Equal(t, "3 0", k.progress())
}

func TestCouch2pgHookGetsOnlyTheChangesThatAlterARow(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.couch.Fill("old", 3)
	k.leaveAsCouch2pg(k.source)
	k.couch.Delete("old1")
	testsql.Exec(t, k.db, "CREATE TABLE outbox (id text, origin text)", "UPDATE v1.couchdb_progress SET seq = '0'")
	k.sinkCfg.InTx = func(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
		for _, c := range changes {
			if _, err := tx.Exec(ctx, "INSERT INTO outbox VALUES ($1, $2)", c.ID, c.Origin); err != nil {
				return err
			}
		}
		return nil
	}
	require.Equal(t, 3, k.catchUp())
	require.Equal(t, []string{"old1|" + k.couch.Name}, testsql.Table(t, k.db, "SELECT * FROM outbox"))
}

func TestCouch2pgStampIsUTCInAnyTimeZone(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.sinkCfg.URL += "&timezone=Africa/Nairobi"
	k.couch.Put("a", `"n":1`)
	k.catchUp()
	require.Equal(t, "a", k.ids("saved_timestamp AT TIME ZONE 'UTC' BETWEEN now() - interval '10 minutes' AND now()"))
}

func TestCouch2pgIncrementalReaderMissesNothingOfSeveralJobs(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	db := startSink(t, postgres.Config{URL: address, Layout: postgres.LayoutCouch2pg, SourceName: "host/db0"}).DB()
	testsql.Exec(t, db, "CREATE TABLE model (_id text PRIMARY KEY, saved_timestamp timestamp)")
	const increment = `INSERT INTO model SELECT _id, saved_timestamp FROM v1.couchdb
		WHERE saved_timestamp >= (SELECT coalesce(max(saved_timestamp), '1900-01-01') FROM model) ON CONFLICT DO NOTHING`

	var writers sync.WaitGroup
	var running atomic.Int32
	for job := range 2 {
		sink := startSink(t, postgres.Config{URL: address, Layout: postgres.LayoutCouch2pg, SourceName: fmt.Sprint("host/db", job)})
		for writer := range 2 {
			running.Add(1)
			writers.Go(func() {
				defer running.Add(-1)
				for n := range 15 {
					var docs []string
					for i := range 1 + 200*writer { // Small batches overtake large ones.
						docs = append(docs, fmt.Sprint(job, writer, n, i), `{}`)
					}
					assert.NoError(t, sink.Write(t.Context(), batch(docs...)))
				}
			})
		}
	}
	for running.Load() > 0 {
		testsql.Exec(t, db, increment)
	}
	writers.Wait()
	testsql.Exec(t, db, increment)
	require.Equal(t, 2*15*202, testsql.Value[int](t, db, "SELECT count(*) FROM model"))
}

func TestCouch2pgJobsOnOneTableKeepToTheirOwnSource(t *testing.T) {
	t.Parallel()
	first := newTakeover(t)
	second := takeoverInto(t, first.sinkCfg.URL)
	first.couch.Bulk(`{"_id":"a"}`, `{"_id":"both"}`, `{"_id":"old"}`)
	second.couch.Bulk(`{"_id":"b"}`, `{"_id":"both"}`)
	first.catchUp()

	sink := newSink(t, second.sinkCfg)
	isEmpty := func(source string) bool {
		empty, err := sink.IsEmpty(couchflow.ContextWithEnv(t.Context(), couchflow.Env{SourceAddress: source}))
		require.NoError(t, err)
		return empty
	}
	require.True(t, isEmpty(second.source))
	require.False(t, isEmpty(first.source))
	second.catchUp()
	require.Equal(t, "b both", first.ids("source = $1", second.source), "the last writer has the row, as with couch2pg")
	require.Equal(t, []string{"3 0", "2 0"}, []string{first.progress(), second.progress()})

	_, err := first.db.Exec(`INSERT INTO v1.couchdb VALUES ('2020-01-01', 'purged', false, $1, '{"_rev":"1-a","name":"x"}')`, first.source)
	require.NoError(t, err)
	result := first.verify(couchflow.VerifyOptions{Repair: true, RemoveExtra: true, Force: true})
	require.Equal(t, []int64{0, 1, 1}, []int64{result.Missing, result.Extra, result.Repaired})
	require.Len(t, result.Unchecked, 1, "the row of both is the other job's")
	require.Equal(t, `{"_id": "purged", "_rev": "1-a", "_deleted": true}`,
		first.text("SELECT doc::text FROM v1.couchdb WHERE _deleted AND saved_timestamp > '2020-01-01'"))

	testsql.Exec(t, first.db, "UPDATE v1.couchdb SET source = NULL WHERE _id = 'old'")
	erasure, err := first.pipeline().Erase(t.Context(), couchflow.DocKey{ID: "a"}, couchflow.DocKey{ID: "b"}, couchflow.DocKey{ID: "old"}, couchflow.DocKey{ID: "purged"})
	require.NoError(t, err)
	require.Equal(t, 3, erasure.Rows)
	require.Equal(t, "b both", first.ids("NOT _deleted AND source = $1", second.source))
	require.Equal(t, "b both", first.ids("true"))
}

func TestCouch2pgSourceUnderAnotherHostNameMustBeNamed(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.couch.Fill("old", 3)
	oldName := "couchdb/" + k.couch.Name
	k.leaveAsCouch2pg(oldName)
	k.couch.Put("new", `"n":1`)
	remedy := fmt.Sprintf("set SourceName to %q", oldName)
	require.ErrorContains(t, k.pipeline().Check(t.Context()), remedy)
	require.ErrorContains(t, k.pipeline().CatchUp(t.Context()), remedy)
	_, err := k.pipeline().Erase(t.Context(), couchflow.DocKey{ID: "old1"})
	require.ErrorContains(t, err, remedy)

	k.sinkCfg.SourceName = "couchdb/another"
	require.ErrorContains(t, k.pipeline().CatchUp(t.Context()), "ends in its own name")
	k.sinkCfg.SourceName = oldName
	require.Equal(t, 1, k.catchUp())
	require.Equal(t, "new old0 old1 old2", k.ids("source = $1", oldName))
}

func TestCouch2pgProgressIsNotTakenForThatOfAnotherTable(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.couch.Fill("old", 3)
	k.leaveAsCouch2pg(k.source)
	k.couch.Put("new", `"n":1`)
	k.sinkCfg.Table = "other"
	requireRefusal := func() {
		const remedy = "set Table to the table that couch2pg wrote"
		require.ErrorContains(t, k.pipeline().Check(t.Context()), remedy)
		require.ErrorContains(t, k.pipeline().CatchUp(t.Context()), remedy)
		require.Equal(t, "3 0", k.progress())
	}
	requireRefusal()
	testsql.Exec(t, k.db, "CREATE TABLE v1.other (LIKE v1.couchdb, PRIMARY KEY (_id))", "CREATE INDEX source ON v1.couchdb (source)")
	requireRefusal()

	testsql.Exec(t, k.db, "DELETE FROM v1.couchdb_progress")
	require.Equal(t, 4, k.catchUp())
	require.Equal(t, "4", k.text("SELECT count(*)::text FROM pg_indexes WHERE tablename = 'other'"), "although an index's name was taken")

	testsql.Exec(t, k.db, "TRUNCATE v1.other")
	require.Zero(t, k.catchUp(), "the job's own progress is not refused")
	require.Equal(t, "4", k.text("SELECT count(*)::text FROM v1.other"), "the job fills the emptied table again")
	testsql.Exec(t, k.db, "TRUNCATE v1.other")
	k.checkpoints = checkpoint.NewMemory()
	require.Equal(t, 4, k.catchUp(), "a new job fills an empty table")
}

func TestCouch2pgSourceIsKeptToOneDatabase(t *testing.T) {
	t.Parallel()
	sink := startSink(t, postgres.Config{URL: testsql.Postgres(t), Layout: postgres.LayoutCouch2pg, SourceName: "couchdb/medic"})
	write := func(job string) error {
		b := batch("a", `{}`)
		b.SourceInstance = "instance of " + job
		return sink.Write(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: job}), b)
	}
	require.NoError(t, write("north"))
	require.ErrorContains(t, write("south"), "give each database its own SourceName")
}

func TestCouch2pgDryRunAndCheckWriteNothing(t *testing.T) {
	t.Parallel()
	k := newTakeover(t)
	k.couch.Fill("old", 3)
	const everything = `SELECT concat((SELECT count(*) FROM pg_namespace WHERE nspname = 'v1'),
		(SELECT count(*) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname IN ('v1', 'public')))`
	require.NoError(t, k.pipeline().Check(t.Context()))
	require.Equal(t, 3, k.catchUp(couchflow.WithDryRun()))
	require.Equal(t, "00", k.text(everything))

	k.leaveAsCouch2pg(k.source)
	k.couch.Put("new", `"n":1`)
	const state = everything + " || (SELECT p::text FROM v1.couchdb_progress p) || (SELECT count(*) FROM v1.couchdb)"
	before := k.text(state)
	require.NoError(t, k.pipeline().Check(t.Context()))
	require.Equal(t, 1, k.catchUp(couchflow.WithDryRun()))
	require.EqualValues(t, 1, k.verify(couchflow.VerifyOptions{}).Missing)
	require.Equal(t, before, k.text(state))
}

func TestCouch2pgWritesNothingWhileCouch2pgRunsOrAfterALaterRun(t *testing.T) {
	t.Parallel()
	sink := newSink(t, postgres.Config{URL: testsql.Postgres(t), Layout: postgres.LayoutCouch2pg})
	env := couchflow.Env{Job: "j", SourceAddress: "couchdb/medic", Lease: couchflow.Lease{Job: "j", Epoch: 1, Duration: time.Minute}}
	ctx := couchflow.ContextWithEnv(t.Context(), env)
	require.NoError(t, sink.Start(ctx, env))
	require.NoError(t, sink.SaveProgress(ctx, couchflow.FeedProgress{Sequence: "1-a"}))
	require.NoError(t, sink.Write(ctx, batch("a", `{}`)), "its own update does not count")

	testsql.Exec(t, sink.DB(), "UPDATE v1.couchdb_progress SET seq = '2-b', updated_at = now()")
	for _, err := range []error{sink.Write(ctx, batch("b", `{}`)), sink.SaveProgress(ctx, couchflow.FeedProgress{Sequence: "3-c"})} {
		require.ErrorContains(t, err, "stop couch2pg")
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	}

	testsql.Exec(t, sink.DB(), "UPDATE v1.couchdb_progress SET updated_at = now() - interval '9.7 seconds'")
	env.Lease.Epoch = 2
	require.NoError(t, sink.Start(ctx, env), "it waits for the rest of the quiet time")
	require.ErrorIs(t, sink.Write(ctx, batch("b", `{}`)), couchflow.ErrFenced)
	require.ErrorIs(t, sink.SaveProgress(ctx, couchflow.FeedProgress{Sequence: "3-c"}), couchflow.ErrFenced)
	require.Equal(t, []string{"2-b|1"}, testsql.Table(t, sink.DB(), "SELECT seq, (SELECT count(*) FROM v1.couchdb) FROM v1.couchdb_progress"))
}

func TestCouch2pgRefusesWhatWouldGiveOtherRows(t *testing.T) {
	t.Parallel()
	const address = "postgres://127.0.0.1/unused"
	for want, cfg := range map[string]postgres.Config{
		`no layout "couchdb"`: {Layout: "couchdb"},
		"SourceName: is only": {SourceName: "couchdb/medic"},
		"SourceName: must be": {Layout: postgres.LayoutCouch2pg, SourceName: "http://couchdb/medic"},
		"SoftDelete: cannot":  {Layout: postgres.LayoutCouch2pg, SoftDelete: true},
		"KeyByOrigin: cannot": {Layout: postgres.LayoutCouch2pg, KeyByOrigin: true},
		"RejectNUL: cannot":   {Layout: postgres.LayoutCouch2pg, RejectNUL: true},
		"Mapping: cannot": {Layout: postgres.LayoutCouch2pg,
			Mapping: testsql.Mapping(t, `{"tables":[{"name":"t","primary_key":"id","columns":{"id":"$._id"}}]}`)},
	} {
		cfg.URL = address
		_, err := postgres.New(cfg)
		require.ErrorContains(t, err, want)
	}
	sink := newSink(t, postgres.Config{URL: address, Layout: postgres.LayoutCouch2pg})
	for want, cfg := range map[string]couch.Config{
		"IncludeDesignDocs":   {URL: "http://127.0.0.1/medic"},
		"IncludeHashSettings": {URL: "http://127.0.0.1/_users", IncludeDesignDocs: true},
	} {
		source, err := couch.New(cfg)
		require.NoError(t, err)
		_, err = couchflow.New("j", couchflow.WithSource(source), couchflow.WithSink(sink))
		require.ErrorContains(t, err, want)
	}
}
