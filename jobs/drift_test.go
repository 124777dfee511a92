package jobs_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/source/couch"
)

const peopleMapping = `{"tables": [{"name": "people", "primary_key": "doc_id", "columns": {
	"doc_id": "$._id", "name": "$.name", "age": {"path": "$.age", "type": "integer"},
	"extra": {"path": "$", "overflow": true, "except": ["$.password"]}}}]}`

// startPeople starts a job named "job" on a real CouchDB, and then writes two documents with a new field.
func (r *rig) startPeople(output string, more ...string) {
	r.db = testenv.RealCouch(r.t)
	r.db.Put("ann", `"name":"Ann","age":31,"password":"hunter2"`)
	r.create("job", output, more...)
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await("job", "counts.written", "1")
	r.awaitDrift(`[]`)
	r.db.Put("bob", `"name":"Bob","age":40,"phone":"555-0101"`)
	r.db.Put("cid", `"name":"Cid","age":52,"phone":"555-0102"`)
	r.awaitDrift(`[["people","$.phone","string",false,2]]`)
}

func (r *rig) awaitDrift(want string) (drift gjson.Result) {
	r.t.Helper()
	defer func() {
		if r.t.Failed() {
			r.t.Log("its drift:", drift.Raw)
		}
	}()
	testenv.Eventually(r.t, "the drift is "+want, func() bool {
		drift = r.api.OK("GET /api/jobs/job/drift")
		return drift.Get("paths.#.[table,path,type,misfit,count]").Raw == want
	})
	return drift
}

func awaitPhones(t *testing.T, db *sql.DB) {
	t.Helper()
	testenv.Eventually(t, "the old rows have their phones in the new column, and not in the overflow", func() bool {
		return testsql.Value[int](t, db, `SELECT count(*) FROM people WHERE phone LIKE '555-010_' AND coalesce(CAST(extra AS text), '') NOT LIKE '%555%'`) == 2
	})
}

func TestAcceptedDriftIsBackfilled(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r, address := newReplica(t, state), testsql.Postgres(t)
		rows := testsql.OpenPostgres(t, address)
		r.startPeople(postgresOutput(address), `,"mapping":`+peopleMapping)
		require.Equal(t, "555-0101", testsql.Value[string](t, rows, `SELECT extra->>'phone' FROM people WHERE doc_id = 'bob'`))
		require.Equal(t, "ok", r.api.OK("GET /_status").Get("status").Str)
		require.Regexp(t, `drift_paths\{.*\} 1\n`, r.scrape())

		peer := newReplica(t, state, r)
		drift := peer.awaitDrift(`[["people","$.phone","string",false,2]]`)
		proposal := peer.api.OK("POST /api/jobs/job/drift/proposal")
		require.JSONEq(t, `["people.phone"]`, proposal.Get("added").Raw)
		require.Regexp(t, `ALTER TABLE .*people.* ADD .*phone`, proposal.Get("ddl").Str)
		require.Empty(t, proposal.Get("remaining").Array())
		require.NotRegexp(t, `555-|hunter2|bob`, drift.Raw+proposal.Raw+r.logs.String()+r.api.OK("GET /api/jobs/job").Raw)
		require.Zero(t, testsql.Value[int](t, rows, `SELECT count(*) FROM information_schema.columns WHERE column_name = 'phone'`))

		peer.api.OK("POST /api/jobs/job/drift/accept", proposal.Raw)
		awaitPhones(t, rows)
		r.awaitUnasked("backfill", "succeeded")
		require.Equal(t, 3, testsql.Value[int](t, rows, `SELECT count(*) FROM people WHERE extra IS NULL`))
		r.awaitDrift(`[]`)
		require.Equal(t, "changed", r.api.Call(http.StatusConflict, "POST /api/jobs/job/drift/accept", proposal.Raw).Get("status").Str)
		require.Empty(t, r.api.OK("POST /api/jobs/job/drift/proposal").Get("added").Array())

		r.db.Put("dee", `"name":"Dee","age":"unknown","dee@example.com":true`)
		const later = `[["people","$.*","boolean",false,1],["people","$.age","string",true,1]]`
		peer.awaitDrift(later)
		r.api.OK("POST /api/jobs/job/stop")
		peer.awaitDrift(later)
	})
}

func TestProposalIsRefusedAfterAnEdit(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.startPeople(postgresOutput(testsql.Postgres(t)), `,"mapping":`+peopleMapping)
	proposal := r.api.OK("POST /api/jobs/job/drift/proposal")
	r.api.Call(http.StatusBadRequest, "POST /api/jobs/job/drift/accept", `{"mapping":`+peopleMapping+`}`)
	r.api.Call(http.StatusBadRequest, "POST /api/jobs/job/drift/accept", `{"job_version":`+proposal.Get("job_version").Raw+`,"mapping":{"tables":1}}`)
	r.api.OK("PUT /api/jobs/job", `{"mapping":`+strings.Replace(peopleMapping, `"$.password"`, `"$.password", "$.phone"`, 1)+`}`)
	require.Equal(t, "changed", r.api.Call(http.StatusConflict, "POST /api/jobs/job/drift/accept", proposal.Raw).Get("status").Str)
	require.Empty(t, r.api.OK("POST /api/jobs/job/drift/proposal").Get("added").Array())
}

func TestJobThatCannotAlterItsTablesStaysAsItWas(t *testing.T) {
	t.Parallel()
	for name, mayCreate := range map[string]bool{"create_tables is off": false, "the account does not own the table": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, address, role := newRig(t).run(), testsql.Postgres(t), testenv.UniqueName()
			rows := testsql.OpenPostgres(t, address)
			testsql.Exec(t, rows, "CREATE TABLE people (doc_id text PRIMARY KEY, name text, age bigint, extra jsonb)",
				"CREATE ROLE "+role+" LOGIN PASSWORD 'secret'", "GRANT ALL ON people TO "+role, "GRANT CREATE ON SCHEMA public TO "+role)
			t.Cleanup(func() {
				require.NoError(t, r.stop())
				_, err := rows.ExecContext(context.Background(), "DROP OWNED BY "+role+" CASCADE; DROP ROLE "+role)
				require.NoError(t, err)
			})
			login, err := url.Parse(address)
			require.NoError(t, err)
			login.User = url.UserPassword(role, "secret")
			r.startPeople(fmt.Sprintf(`{"mode":"postgres","url":%q,"create_tables":%t}`, login, mayCreate), `,"mapping":`+peopleMapping)

			proposal := r.api.OK("POST /api/jobs/job/drift/proposal")
			refusal := r.api.Call(http.StatusConflict, "POST /api/jobs/job/drift/accept", proposal.Raw)
			require.Equal(t, "not_ready", refusal.Get("status").Str)
			require.Contains(t, refusal.Get("error").Str, "phone")
			r.db.Put("dee", `"name":"Dee"`)
			r.api.Await("job", "counts.written", "4")

			testsql.Exec(t, rows, proposal.Get("ddl").Str)
			r.api.OK("POST /api/jobs/job/drift/accept", proposal.Raw)
			awaitPhones(t, rows)
		})
	}
}

func TestAcceptingReplacesAMappingFile(t *testing.T) {
	t.Parallel()
	r, address := newRig(t), testsql.Postgres(t)
	r.cfg.Folder = r.dir
	r.open().run().write("people.json", peopleMapping)
	r.startPeople(fmt.Sprintf(`{"mode":"postgres","postgres":{"url":%q,"create_tables":true,"mapping_file":"people.json"}}`, address))
	stale := r.api.OK("POST /api/jobs/job/drift/proposal")
	r.write("people.json", strings.Replace(peopleMapping, `"$.password"`, `"$.password", "$.pin"`, 1))
	r.api.Call(http.StatusConflict, "POST /api/jobs/job/drift/accept", stale.Raw)

	proposal := r.api.OK("POST /api/jobs/job/drift/proposal")
	require.Contains(t, proposal.Get("notes").Raw, "in place of its mapping_file")
	r.api.OK("POST /api/jobs/job/drift/accept", proposal.Raw)
	awaitPhones(t, testsql.OpenPostgres(t, address))
	require.Contains(t, r.api.OK("GET /api/jobs/job").Get("mapping").Raw, "$.pin")
}

func TestJobWithHistoryWaitsToBeAskedAfterAccepting(t *testing.T) {
	t.Parallel()
	r, address := newRig(t).run(), testsql.Postgres(t)
	withHistory := strings.TrimSuffix(peopleMapping, "]}") + `, {"name": "people_history", "history": true, "columns": {"name": "$.name"}}]}`
	r.startPeople(postgresOutput(address), `,"mapping":`+withHistory)
	proposal := r.api.OK("POST /api/jobs/job/drift/proposal")
	require.Contains(t, proposal.Get("notes").Raw, "waits to be asked")
	r.api.OK("POST /api/jobs/job/drift/accept", proposal.Raw)
	r.api.Await("job", "needs_backfill", "the sink's destination or mapping changed")
	r.complete("backfill")
	rows := testsql.OpenPostgres(t, address)
	awaitPhones(t, rows)
	require.Equal(t, 3, testsql.Value[int](t, rows, "SELECT count(*) FROM people_history"))
}

const peopleConfig = `{"pipelines": [{"name": "job", "gateway": {"url": "SOURCE"}, %s
	"output": {"mode": "sqlite", "path": "people.db", "create_tables": true %s}}]}`

func TestProposalForAConfigFileNeedsNoRun(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.db.Put("bob", `"name":"Bob","phone":"555-0101"`)
	r.db.Put("cid", `"name":"Cid","phone":"555-0102"`)
	require.NoError(t, os.Mkdir(filepath.Join(r.dir, "mappings"), 0o700))
	r.write("mappings/1.json", `{"source": {"match": {"id_prefix": "pet:"}}, "tables": [{"name": "pets", "primary_key": "id", "columns": {"id": "$._id"}}]}`)
	path := r.write("mappings/2.json", "// Kept by the CRM team.\n"+peopleMapping)
	config := fmt.Sprintf(peopleConfig, "", `, "mapping_file": "mappings"`)
	require.NoError(t, r.catchUp(config))

	r.open().apply(config)
	proposal, err := r.ProposeMapping(t.Context(), "job")
	require.NoError(t, err)
	require.EqualValues(t, 2, proposal.Drift.Paths[0].Count)
	require.Contains(t, proposal.DDL, "ALTER TABLE")
	require.Len(t, proposal.Files, 1)
	require.Equal(t, path, proposal.Files[0].Name)
	require.Contains(t, proposal.Files[0].Text, "// Kept by the CRM team.")

	r.write("mappings/2.json", proposal.Files[0].Text)
	require.NoError(t, r.catchUp(config))
	rows, err := sql.Open("sqlite", filepath.Join(r.dir, "people.db"))
	require.NoError(t, err)
	defer func() { require.NoError(t, rows.Close()) }()
	awaitPhones(t, rows)
	status, err := r.CopyStatus(t.Context(), "job")
	require.NoError(t, err)
	require.Empty(t, status.Drift.Paths)
}

func TestProposalWarnsOfATableWithoutOverflow(t *testing.T) {
	t.Parallel()
	const strict = `{"tables": [{"name": "people", "primary_key": "doc_id", "columns": {"doc_id": "$._id"}}]}`
	for text, isWarned := range map[string]bool{strict: true, peopleMapping: false} {
		r := newRig(t)
		r.db.Put("bob", `"floor":3`)
		r.open().apply(fmt.Sprintf(peopleConfig, `"mapping": `+text+",", ""))
		proposal, err := r.ProposeMapping(t.Context(), "job")
		require.NoError(t, err)
		require.Equal(t, isWarned, strings.Contains(fmt.Sprint(proposal.Notes), "The table people has no overflow column"))
	}
}

func TestProposalShowsNoValueOfAVariable(t *testing.T) {
	t.Setenv("COUCHFLOW_TEST_PEPPER", "hunter2")
	r := newRig(t).run()
	r.db.Put("bob", `"name":"Bob","pin":"1234","phone":"555-0101","${HOME}":1`)
	inline := strings.Replace(peopleMapping, `"name": "$.name"`,
		`"name": "$.name", "pin": {"path": "$.pin", "transform": "concat(,'${COUCHFLOW_TEST_PEPPER}').sha256()"}`, 1)
	r.apply(fmt.Sprintf(peopleConfig, `"mapping": `+inline+",", ""))
	r.api.Await("job", "counts.written", "1")
	proposal := r.api.OK("POST /api/jobs/job/drift/proposal")
	require.NotContains(t, proposal.Raw, "hunter2")
	require.Contains(t, proposal.Get("mapping").Raw, "'${COUCHFLOW_TEST_PEPPER}'")
	require.Equal(t, "read_only", r.api.Call(http.StatusConflict, "POST /api/jobs/job/drift/accept", proposal.Raw).Get("status").Str)

	r.apply(fmt.Sprintf(peopleConfig, `"mapping": `+proposal.Get("mapping").Raw+",", ""))
	r.awaitUnasked("backfill", "succeeded")
	r.awaitDrift(`[]`)
}

func TestProposalNeedsAMappingWithTables(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.create("job", newHook(t).output())
	r.awaitDrift(`[]`)
	require.Equal(t, "unsupported", r.api.Call(http.StatusConflict, "POST /api/jobs/job/drift/proposal").Get("status").Str)

	source, err := couch.New(couch.Config{URL: r.db.URL})
	require.NoError(t, err)
	require.NoError(t, r.Add(jobs.Job{ID: "code", Options: []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{})}}))
	_, err = r.ProposeMapping(t.Context(), "code")
	require.ErrorIs(t, err, errors.ErrUnsupported)
}
