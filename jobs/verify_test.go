package jobs_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

// begin posts a verification or a backfill of the job named "job", and returns the operation's route.
func (r *rig) begin(kind string, body ...string) string {
	r.t.Helper()
	return " /api/operations/" + r.api.Call(http.StatusAccepted, "POST /api/jobs/job/"+kind, body...).Get("operation_id").Str
}

// complete is begin, but waits for the result.
func (r *rig) complete(kind string, body ...string) gjson.Result {
	r.t.Helper()
	return r.awaitOperation(r.begin(kind, body...), "succeeded").Get("result")
}

// awaitUnasked waits for an operation that the job has begun by itself, and returns its route.
func (r *rig) awaitUnasked(kind, state string) string {
	r.t.Helper()
	var id string
	testenv.Eventually(r.t, "an unasked "+kind+" is "+state, func() bool {
		query := fmt.Sprintf(`operations.#(kind==%q)#|#(state==%q)#|#(progress.reason%%"?*").operation_id`, kind, state)
		id = r.api.OK("GET /api/operations").Get(query).Str
		return id != ""
	})
	return " /api/operations/" + id
}

// differences returns all the differences of an operation, sorted, from pages of two.
func (r *rig) differences(route string) (lines []string) {
	for after := ""; ; {
		page := r.api.OK("GET" + route + "/differences?limit=2&after=" + after)
		for _, d := range page.Get("differences").Array() {
			lines = append(lines, fmt.Sprint(d.Get("doc_id"), " ", d.Get("kind"), " ", d.Get("repaired")))
		}
		after = page.Get("next").Str
		if after == "" {
			require.EqualValues(r.t, len(lines), page.Get("total").Int())
			return slices.Sorted(slices.Values(lines))
		}
	}
}

func postgresOutput(address string) string {
	return fmt.Sprintf(`{"mode":"postgres","url":%q,"create_tables":true}`, address)
}

// startCopy starts a job named "job" that copies 30 documents of a real CouchDB, and returns its destination.
func (r *rig) startCopy(more ...string) *sql.DB {
	address := testsql.Postgres(r.t)
	r.db = testenv.RealCouch(r.t)
	r.db.Fill("doc", 30)
	r.create("job", postgresOutput(address), more...)
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await("job", "counts.written", "30")
	r.api.Await("job", "checkpoint_age_seconds", "0")
	return testsql.OpenPostgres(r.t, address)
}

func TestAVerificationListsAndRepairsDifferences(t *testing.T) {
	for _, status := range []string{"running", "stopped"} {
		t.Run(status, func(t *testing.T) {
			eachState(t, func(t *testing.T, state string) {
				r := newReplica(t, state)
				rows := r.startCopy()
				if status == "stopped" {
					r.api.OK("POST /api/jobs/job/stop")
				}
				testsql.Exec(t, rows, "DELETE FROM documents WHERE id = 'doc1'", "UPDATE documents SET rev = '9-a' WHERE id = 'doc2'",
					"UPDATE documents SET id = 'only here' WHERE id = 'doc3'")

				route := r.begin("verify")
				const counts = "[checked,missing,stale,extra,repaired,unrepaired]"
				require.Equal(t, "[31,2,1,1,0,4]", r.awaitOperation(route, "succeeded").Get("result."+counts).Raw)
				require.Equal(t, []string{"doc1 missing false", "doc2 stale false", "doc3 missing false", "only here extra false"}, r.differences(route))
				peer := newReplica(t, state, r)
				require.Equal(t, status, peer.api.Await("job", "last_verification."+counts, "[31,2,1,1,0,4]").Get("status").Str)

				route = peer.begin("verify", `{"repair":true,"remove_extra":true}`)
				require.Equal(t, "[31,2,1,1,4,0]", r.awaitOperation(route, "succeeded").Get("result."+counts).Raw)
				require.Equal(t, []string{"doc1 missing true", "doc2 stale true", "doc3 missing true", "only here extra true"}, r.differences(route))
				testenv.RequireSame(t, r.db.Docs(), testenv.Rows(t, rows))

				r.api.OK("DELETE /api/jobs/job")
				require.Zero(t, testsql.Value[int](t, r.cfg.DB, "SELECT count(*) FROM couchflow_differences"))
			})
		})
	}
}

func TestVerifyAndBackfillFromGo(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	rows := r.startCopy()
	id := r.Statuses()[0].ID
	testsql.Exec(t, rows, `UPDATE documents SET doc = '{}' WHERE id IN ('doc1', 'doc2')`)

	delivered, err := r.Backfill(t.Context(), id, couchflow.DocKey{ID: "doc1"}, couchflow.DocKey{ID: "absent"})
	require.NoError(t, err)
	require.Equal(t, couchflow.BackfillResult{Delivered: 1, NotFound: 1}, delivered)
	verified, err := r.Verify(t.Context(), id, jobs.VerifyOptions{Depth: couchflow.DepthContents})
	require.NoError(t, err)
	require.EqualValues(t, 1, verified.Stale)

	require.NoError(t, r.Stop(t.Context(), id))
	r.api.OK("PUT /api/jobs/job/checkpoint", r.api.OK("GET /api/jobs/job/checkpoint").Raw)
	status, err := r.CopyStatus(t.Context(), id)
	require.NoError(t, err)
	require.EqualValues(t, 1, status.LastVerification.Stale, "setting the position keeps what is known of the copy")

	_, err = r.Verify(t.Context(), id, jobs.VerifyOptions{Depth: "deep"})
	require.ErrorContains(t, err, "deep")
	r.add("events", discard)
	_, err = r.Verify(t.Context(), "events", jobs.VerifyOptions{})
	require.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestWhatCannotWorkIsRefusedAtOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.create("job", `{"mode":"stdout"}`)
	r.create("dry", `{"mode":"stdout"}`, `,"system":{"processing":{"dry_run":true}}`)
	for _, tt := range []struct {
		route, body string
		status      int
		cause       string
	}{
		{"job/verify", `{"depth":"deep"}`, 400, "must be one of revisions, contents"},
		{"job/verify", `{"repare":true}`, 400, "the nearest is repair"},
		{"job/verify", `{"repair":1}`, 400, "must be true or false"},
		{"job/verify", `{"remove_extra":true}`, 400, "remove_extra: it needs repair"},
		{"job/verify", `{"force":true}`, 400, "force: it needs repair"},
		{"job/verify", `[]`, 400, "must be a JSON object"},
		{"job/verify", ``, 409, "sink"},
		{"job/backfill", `{"doc_ids":[]}`, 400, "a list of 1 to 1000"},
		{"job/backfill", `{"doc_ids":null}`, 400, "a list of 1 to 1000"},
		{"job/backfill", `{"doc_ids":[7]}`, 400, "doc_ids[0] must be text"},
		{"job/backfill", `{"ids":["a"]}`, 400, `"ids" is unknown`},
		{"job/backfill", `{"doc_ids":["a"],"origin":"other"}`, 400, `"other"`},
		{"dry/backfill", ``, 409, "dry run"},
		{"nobody/verify", ``, 404, "no such job"},
	} {
		require.Contains(t, r.api.Call(tt.status, "POST /api/jobs/"+tt.route, tt.body).Get("error").Str, tt.cause, tt.body)
	}
	require.Empty(t, r.api.OK("GET /api/operations").Get("operations").Array())

	differences := "GET" + r.begin("backfill") + "/differences"
	r.api.Call(http.StatusBadRequest, differences+"?limit=0")
	r.api.Call(http.StatusBadRequest, differences+"?after=%00")
	require.Contains(t, r.api.Call(http.StatusNotFound, differences).Get("error").Str, "only a verification")
	r.api.OK("POST /api/_offline")
	require.Equal(t, "offline", r.api.Call(http.StatusConflict, "POST /api/jobs/job/backfill").Get("status").Str)
}

func TestAnEditWhileTheJobIsStoppedLeadsToABackfill(t *testing.T) {
	const mapping = `"mapping":{"tables":[{"name":"things","primary_key":"id","columns":{"id":"$._id"%s}}]}`
	eachState(t, func(t *testing.T, state string) {
		r := newReplica(t, state)
		rows := r.startCopy(",", fmt.Sprintf(mapping, ""))
		edit := func(members, query string, want int) {
			t.Helper()
			before := r.api.OK("GET /api/operations").Get("operations.#").Int()
			r.api.OK("POST /api/jobs/job/stop")
			require.Empty(t, r.api.OK("PUT /api/jobs/job", "{"+r.fill(members)+"}").Get("warnings").Array())
			r.api.OK("POST /api/jobs/job/start")
			testenv.Eventually(t, "one more backfill has succeeded", func() bool {
				return r.api.OK("GET /api/operations").Get("operations.[#,0.kind,0.state]").Raw == fmt.Sprintf(`[%d,"backfill","succeeded"]`, before+1)
			})
			require.Equal(t, want, testsql.Value[int](t, rows, query))
		}
		edit(fmt.Sprintf(mapping, `,"n":"$.n"`), "SELECT count(n) FROM things", 30)
		edit(`"inputs":[{"url":"SOURCE","changes_feed":{"selector":{"n":{"$lt":10}}}}]`, "SELECT count(*) FROM things", 10)
		moved := testsql.Postgres(t)
		rows = testsql.OpenPostgres(t, moved)
		edit(`"outputs":[`+postgresOutput(moved)+`]`, "SELECT count(*) FROM things", 10)
	})
}

func TestNewAttachmentSettingsReachEarlierDocumentsInAStore(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.db.Put("doc", oneAttachment)
	const job = `{"name":"job",` + gateway + `"output":{"mode":"filesystem","base_path":"out"}`
	require.NoError(t, r.catchUp(job+`}`))
	r.apply(job + `,"attachments":{"enabled":true}}`)
	r.run().awaitUnasked("backfill", "succeeded")
	require.Equal(t, "[1,0,[]]", r.complete("verify", `{"depth":"contents"}`).Get("[checked,unrepaired,unchecked]").Raw)
	require.EqualValues(t, 1, r.api.OK("GET /api/jobs/job/state").Get("attachments.stored.files").Int())
}

func TestAnOutputOfEventsWaitsToBeAskedForABackfill(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.db.Fill("doc", 2)
	r.create("job", `{"mode":"stdout"}`)
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await("job", "counts.written", "2")
	r.api.OK("PUT /api/jobs/job", `{"mapping":{"output_format":"json","mapping":{"renamed":"$.n"}}}`)
	r.api.Await("job", "phase", "following")
	reason := r.api.Await("job", "warnings.#", "1").Get("needs_backfill").Str
	require.NotEmpty(t, reason)
	r.api.OK("POST /api/jobs/job/stop")
	r.restart()
	require.Equal(t, reason, r.api.OK("GET /api/jobs/job/state").Get("needs_backfill").Str)
	require.NotContains(t, r.stdout.String(), "renamed")

	require.EqualValues(t, 2, r.complete("backfill").Get("delivered").Int())
	require.Equal(t, 2, strings.Count(r.stdout.String(), "renamed"))
	require.Equal(t, "null", r.api.OK("GET /api/jobs/job/state").Get("needs_backfill").Raw)
}

func TestTheScheduleVerifiesAsTheKeysSay(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	rows := r.startCopy(`,"system":{"verify":{"every_hours":0.0003,"depth":"contents","repair":true}}`)
	testsql.Exec(t, rows, `UPDATE documents SET doc = '{}' WHERE id = 'doc1'`)
	var op gjson.Result
	testenv.Eventually(t, "a verification has repaired the row", func() bool {
		op = r.api.OK("GET /api/operations").Get("operations.#(result.repaired==1)")
		return op.Exists()
	})
	require.NotEmpty(t, op.Get("result.reason").Str)
	require.Equal(t, []string{"doc1 stale true"}, r.differences(" /api/operations/"+op.Get("operation_id").Str))
}

func TestAnAbsenceBeyondTheTombstoneLifetimeIsADoubt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.db.Put("doc", `"n":1`)
	doubtsWith := func(hours string) []couchflow.Doubt {
		require.NoError(t, r.catchUp(`{"name":"job",`+gateway+`"output":{"mode":"stdout"},"changes_feed":{"tombstone_lifetime_hours":`+hours+`}}`))
		status, err := r.CopyStatus(t.Context(), "job")
		require.NoError(t, err)
		return status.Doubts
	}
	require.Empty(t, doubtsWith("1"))
	require.Empty(t, doubtsWith("0.1"))
	require.Equal(t, []couchflow.Doubt{couchflow.DoubtLongAbsence}, doubtsWith("1e-9"))
}

// The first release stored a checkpoint without notes, and the job's document as a record.
func TestAnUpgradeStartsNoBackfill(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, address := newProcess(t, state), testsql.Postgres(t)
		r.db = testenv.RealCouch(t)
		r.db.Fill("old", 3)
		loadReleasedState(r)
		const id = "d9877ece-6d36-4aac-9a6f-419ec627c76b"
		info := gjson.ParseBytes(r.db.Must(http.MethodGet, "", ""))
		document := r.fill(`{"type":"job","id":"` + id + `","name":"job","inputs":[{"url":"SOURCE"}],"outputs":[` + postgresOutput(address) + `]}`)
		checkpoint := fmt.Sprintf(`{"version":1,"job_id":%q,"position":%s,"feed":%q,"instance":%s,"lineage":1,"epoch":1,"saved_at":%q}`,
			id, info.Get("update_seq").Raw, r.db.Name, info.Get("instance_start_time").Raw, time.Now().Format(time.RFC3339))
		testsql.Exec(t, r.cfg.DB, "DELETE FROM couchflow_records WHERE kind <> 'places'", "DELETE FROM couchflow_dead_letters",
			`INSERT INTO couchflow_records VALUES ('job', '`+id+`', '{"version":1,"body":`+document+`}')`,
			`UPDATE couchflow_checkpoints SET checkpoint = '`+checkpoint+`' WHERE job_id = '`+id+`'`)

		r.run()
		for _, doc := range []string{"first", "second"} {
			r.db.Put(doc, `"n":1`)
			r.api.Await("job", "counts.written", "1")
			require.Equal(t, "[null,0]", r.api.Await("job", "checkpoint_age_seconds", "0").Get("[needs_backfill,counts.backfilled]").Raw)
			r.restart()
		}
		require.Empty(t, r.api.OK("GET /api/operations").Get(`operations.#(kind=="backfill")#`).Array())
		require.Equal(t, []string{"first", "second"}, testsql.Table(t, testsql.OpenPostgres(t, address), "SELECT id FROM documents ORDER BY id"))
	})
}

// gatedDocs spans several pages of a listing, and gateOpening is more than one page.
const gatedDocs, gateOpening = 100, 50

// A gatedJob is a job in code whose transformer can be made to hang after some documents.
type gatedJob struct {
	address string
	rows    *sql.DB
	version string
	// left is the number of documents that may still pass, and passed counts those that have.
	left, passed atomic.Int64
}

// startGatedJob runs a process that has copied a real CouchDB, and whose gate is then about to close.
func startGatedJob(t *testing.T, state string) (*rig, *gatedJob) {
	r, g := newProcess(t, state), &gatedJob{address: testsql.Postgres(t), version: "1"}
	g.rows = testsql.OpenPostgres(t, g.address)
	r.db = testenv.RealCouch(t)
	r.db.Fill("doc", gatedDocs)
	g.left.Store(gatedDocs)
	g.run(r).api.Await("job", "counts.written", fmt.Sprint(gatedDocs))
	r.api.Await("job", "checkpoint_age_seconds", "0")
	g.left.Store(gateOpening)
	return r, g
}

func (g *gatedJob) Transform(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	for g.left.Add(-1) < 0 {
		select {
		case <-ctx.Done():
			return c, ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
	g.passed.Add(1)
	return c, nil
}

func (g *gatedJob) open() {
	g.passed.Store(0)
	g.left.Store(1 << 40)
}

// run adds the job to a process, and runs that.
func (g *gatedJob) run(r *rig) *rig {
	source, err := couch.New(couch.Config{URL: r.db.URL, PageSize: 20})
	require.NoError(r.t, err)
	sink, err := postgres.New(postgres.Config{URL: g.address})
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, sink.Close()) })
	require.NoError(r.t, r.Add(jobs.Job{ID: "job", Options: []couchflow.Option{
		couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithTransformers(g),
		couchflow.WithVersion(g.version), couchflow.WithDrainTimeout(100 * time.Millisecond),
	}}))
	return r.run()
}

func (g *gatedJob) restart(r *rig) {
	require.NoError(r.t, r.stop())
	g.run(r.open())
}

// awaitGate waits until an operation hangs at the gate, and has stored its progress.
func (g *gatedJob) awaitGate(r *rig, route string) {
	r.t.Helper()
	testenv.Eventually(r.t, "the operation is part of the way", func() bool {
		op := r.api.OK("GET" + route)
		require.Contains(r.t, []string{"queued", "running"}, op.Get("state").Str, op.Raw)
		return g.left.Load() < 0 && op.Get("progress.phase").Str != "listing" && op.Get("progress.done").Int() > 0
	})
}

func TestLongOperationsResume(t *testing.T) {
	interruptions := map[string]func(*rig, *gatedJob) *rig{
		"a restart": func(r *rig, g *gatedJob) *rig {
			g.restart(r)
			return r
		},
		"a failover": func(r *rig, g *gatedJob) *rig {
			other := g.run(newProcess(r.t, r.state, r))
			require.NoError(r.t, r.stop())
			return other
		},
		"a stop and a start": func(r *rig, _ *gatedJob) *rig {
			r.api.OK("POST /api/jobs/job/stop")
			testenv.Eventually(r.t, "the work goes on without the job", func() bool {
				return r.api.OK("GET /api/jobs/job/state").Get("[verifying.done,backfilling.done].0").Int() > 0
			})
			r.api.OK("POST /api/jobs/job/start")
			r.api.Await("job", "phase", "following")
			return r
		},
	}
	for name, interrupt := range interruptions {
		t.Run(name, func(t *testing.T) {
			if name != "a restart" {
				testenv.FullOnly(t)
			}
			eachState(t, func(t *testing.T, state string) {
				r, g := startGatedJob(t, state)
				testsql.Exec(t, g.rows, `UPDATE documents SET doc = '{}' WHERE id LIKE 'doc9_'`)
				for _, tt := range []struct{ kind, body, member, counts, want string }{
					{"verify", `{"depth":"contents"}`, "verifying", "[checked,stale]", "[100,10]"},
					{"backfill", ``, "backfilling", "delivered", "100"},
				} {
					g.left.Store(gateOpening)
					route := r.begin(tt.kind, tt.body)
					g.awaitGate(r, route)
					r.api.Await("job", tt.member+".total", fmt.Sprint(gatedDocs))
					r = interrupt(r, g)
					g.open()
					require.Equal(t, tt.want, r.awaitOperation(route, "succeeded").Get("result."+tt.counts).Raw)
					require.Less(t, g.passed.Load(), int64(gatedDocs), "the %s did not begin again", tt.kind)
				}
				require.Equal(t, 10, testsql.Value[int](t, r.cfg.DB, "SELECT count(*) FROM couchflow_differences"))
				testenv.RequireSame(t, r.db.Docs(), testenv.Rows(t, g.rows))
			})
		})
	}
}

func TestABackfillOfAStoppedJobGivesWayToACheckpointChange(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, g := startGatedJob(t, state)
		r.api.OK("POST /api/jobs/job/stop")
		route := r.begin("backfill")
		g.awaitGate(r, route)
		r.api.OK("PUT /api/jobs/job/checkpoint", r.api.OK("GET /api/jobs/job/checkpoint").Raw)

		r.api.OK("POST /api/_offline")
		r.awaitOperation(route, "queued")
		g.open()
		r.api.OK("POST /api/_online")
		require.EqualValues(t, gatedDocs, r.awaitOperation(route, "succeeded").Get("result.delivered").Int())
		require.Equal(t, jobs.StateStopped, r.status("job"))
	})
}

func TestARemovalIsNotCarriedOverToAnotherSourceOrDestination(t *testing.T) {
	for name, edit := range map[string]func(*testing.T, *rig) string{
		"destination": func(t *testing.T, _ *rig) string { return `{"outputs":[` + postgresOutput(testsql.Postgres(t)) + `]}` },
		"source": func(t *testing.T, r *rig) string { // Another server has an empty database of the same name.
			empty := testenv.RealCouch(t)
			other := testenv.Proxy(t, r.db.URL, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
				req.URL.Path = strings.Replace(req.URL.Path, r.db.Name, empty.Name, 1)
				server.ServeHTTP(w, req)
			})
			return `{"inputs":[{"url":"` + other + `"}]}`
		},
		"filter": func(_ *testing.T, r *rig) string {
			return r.fill(`{"inputs":[{"url":"SOURCE","changes_feed":{"selector":{"n":1}}}]}`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t).run()
			rows := r.startCopy()
			r.api.OK("POST /api/jobs/job/stop")
			lock, err := rows.BeginTx(t.Context(), nil)
			require.NoError(t, err)
			_, err = lock.ExecContext(t.Context(), "LOCK TABLE documents")
			require.NoError(t, err)

			route := r.begin("verify", `{"repair":true,"remove_extra":true,"force":true}`)
			r.awaitOperation(route, "running")
			r.api.OK("PUT /api/jobs/job", edit(t, r))
			require.Contains(t, r.awaitOperation(route, "failed").Get("error.message").Str, "source or destination has changed")
			require.NoError(t, lock.Rollback())
			require.Equal(t, 30, testsql.Value[int](t, rows, "SELECT count(*) FROM documents"))
		})
	}
}

func TestAVerificationThatStartsOverForgetsItsDifferences(t *testing.T) {
	t.Parallel()
	r, g := startGatedJob(t, testsql.Postgres(t))
	route := r.begin("verify", `{"depth":"contents"}`)
	g.awaitGate(r, route)
	plant := `INSERT INTO couchflow_differences (operation_id, difference_key, document, kind, is_repaired)
		VALUES ('` + path.Base(route) + `', '00', '["db","earlier"]', 'stale', FALSE)`
	testsql.Exec(t, r.cfg.DB, plant)

	require.NoError(t, r.stop())
	g.left.Store(20)
	g.run(r.open())
	testenv.Eventually(t, "the verification has resumed", func() bool { return g.left.Load() < 0 })
	require.Equal(t, []string{"earlier stale false"}, r.differences(route))

	require.NoError(t, r.stop())
	g.version = "2"
	g.open()
	g.run(r.open()).awaitOperation(route, "succeeded")
	require.Empty(t, r.differences(route))
}

func TestAVerificationOutlastsAFailureToStoreItsDifferences(t *testing.T) {
	t.Parallel()
	r := newReplica(t, testsql.Postgres(t))
	testsql.Exec(t, r.startCopy(), "DELETE FROM documents WHERE id = 'doc1'")
	// A sequence is not rolled back, so only the first insert fails.
	testsql.Exec(t, r.cfg.DB, "CREATE SEQUENCE inserts", "ALTER TABLE couchflow_differences ADD CHECK (nextval('inserts') > 1)")
	route := r.begin("verify")
	r.awaitOperation(route, "succeeded")
	require.Equal(t, []string{"doc1 missing false"}, r.differences(route))
	require.Equal(t, 2, testsql.Value[int](t, r.cfg.DB, "SELECT last_value FROM inserts"))
}

func TestANewWebhookQueryNeedsABackfillButANewSecretDoesNot(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	r := newRig(t)
	r.db.Put("doc", `"n":1`)
	reasonWith := func(query string) string {
		require.NoError(t, r.catchUp(`{"name":"job",`+gateway+`"output":{"mode":"http","target_url":"`+server.URL+`/ingest?`+query+`"}}`))
		status, err := r.CopyStatus(t.Context(), "job")
		require.NoError(t, err)
		return status.NeedsBackfill
	}
	require.Empty(t, reasonWith("index=old&secret=a"))
	require.Empty(t, reasonWith("index=old&secret=b"))
	require.NotEmpty(t, reasonWith("index=new&secret=b"))
}

func TestABackfillCanBeCanceledAndTheNextWaitsItsTurn(t *testing.T) {
	t.Parallel()
	r, g := startGatedJob(t, testsql.Postgres(t))
	first := r.begin("backfill")
	g.awaitGate(r, first)
	second := r.begin("backfill", `{"doc_ids":["doc1"]}`)
	require.Equal(t, "queued", r.api.OK("GET"+second).Get("state").Str)

	require.Equal(t, "canceled", r.api.OK("DELETE"+first).Get("state").Str)
	r.awaitOperation(second, "running")
	g.open()
	require.EqualValues(t, 1, r.awaitOperation(second, "succeeded").Get("result.delivered").Int())
	require.Equal(t, "null", r.api.OK("GET /api/jobs/job/state").Get("backfilling").Raw)
	require.Less(t, r.api.OK("GET /api/jobs/job/state").Get("counts.backfilled").Int(), int64(gatedDocs))
	require.Equal(t, []string{"", ""}, testsql.Table(t, r.cfg.DB, "SELECT request || resume FROM couchflow_operations"))
}

func TestAnUnaskedBackfillSurvivesARestartButNotACancel(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, g := startGatedJob(t, state)
		g.version = "2"
		g.restart(r)
		first := r.awaitUnasked("backfill", "running")
		g.awaitGate(r, first)
		require.NoError(t, r.stop())
		require.Equal(t, "canceled", testsql.Value[string](t, r.cfg.DB, "SELECT state FROM couchflow_operations WHERE id = '"+path.Base(first)+"'"))
		// A process that is killed leaves its operation behind.
		testsql.Exec(t, r.cfg.DB, "UPDATE couchflow_operations SET state = 'running', process_id = 'dead' WHERE id = '"+path.Base(first)+"'")

		g.run(r.open())
		require.Contains(t, r.awaitOperation(first, "canceled").Get("error.message").Str, "interrupted")
		r.api.OK("DELETE" + r.awaitUnasked("backfill", "running"))
		testenv.Eventually(t, "the backfill waits to be asked for", func() bool {
			return r.api.OK("GET /api/jobs/job/state").Get("needs_backfill").Str != ""
		})
		g.open()
		require.EqualValues(t, gatedDocs, r.complete("backfill").Get("delivered").Int())
		r.api.Await("job", "needs_backfill", "")
	})
}
