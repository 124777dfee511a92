package jobs_test

import (
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// The sample is what a release has stored, and may never change.
func TestVersion1OfTheStateOpensWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.state = testsql.Postgres(t)
	db := testsql.OpenPostgres(t, r.state)
	sample, err := os.ReadFile("testdata/v1.sql")
	require.NoError(t, err)
	testsql.Exec(t, db, strings.Split(strings.TrimSpace(strings.ReplaceAll(r.fill(string(sample)), "TABLES", r.state)), "\n")...)
	r.db.Put("a", `"n":1`)
	api := r.open().run().api

	assert.Equal(t, `["shop"]`, api.OK("GET /api/inputs_changes").Get("src.#.id").Raw)
	assert.Equal(t, `["log"]`, api.OK("GET /api/outputs_stdout").Get("src.#.id").Raw)
	assert.Equal(t, "offline", api.OK("GET /_status").Get("status").Str)
	assert.Empty(t, testsql.Table(t, db, "SELECT id FROM couchflow_jobs WHERE mode = 'new'"), "the first replica starts these")
	api.OK("POST /api/_online")
	api.Await("unstarted", "counts.written", "1")
	assert.Equal(t, `["stopped",5]`, api.OK("GET /api/jobs/orders").Get("[state.status,system.retry.max_retries]").Raw)
	api.OK("POST /api/jobs/orders/start")
	api.Await("orders", "counts.written", "1")
	assert.Equal(t, []string{"9000000000000001"}, testsql.Table(t, db, "SELECT epoch FROM couchflow_epochs"))
}

// Under another id or digest, a later release would take a job or its destination for a new one.
func TestVersion1OfThePlacesIsWrittenAlike(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.apply(`{"name":"orders",` + gateway + `"checkpoint":{"client_id":"eu"},"output":{"mode":"postgres","retry":{"max_retries":1},
		"host":"127.0.0.1","port":1,"database":"shop","schema":"sales","table":"docs","username":"app","password":"secret","ssl":false,"pool_max":2}}`)
	r.run().api.Await("orders", "status", "error")
	assert.Equal(t, []string{`"orders" state "" "eu" {"version":1,"body":{"file":"config.json","destination":"ceea8fc71c28832eecc6809cc3d68332","letters":""}}`},
		testsql.Table(t, r.cfg.DB, "SELECT id || ' ' || record FROM couchflow_records WHERE kind = 'places'"))
}

// loadReleasedState fills a state from the dump that the first release wrote, and returns that release's replies by path.
func loadReleasedState(r *rig) map[string]gjson.Result {
	engine := "sqlite"
	if strings.Contains(r.state, "://") {
		engine = "postgres"
	}
	dump, err := os.ReadFile("testdata/release1/state." + engine + ".sql")
	require.NoError(r.t, err)
	testsql.Exec(r.t, r.cfg.DB, string(dump))
	replies, err := os.ReadFile("testdata/release1/replies.json")
	require.NoError(r.t, err)
	return gjson.GetBytes(replies, engine).Map()
}

func TestAStateThatTheFirstReleaseWroteOpensWhole(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		first := newProcess(t, state)
		replies := loadReleasedState(first)
		require.Contains(t, first.storedRecords(), "secret-output-token")

		// Replicas that start together migrate once.
		processes := []*rig{first, newProcess(t, state), newProcess(t, state)}
		var starting sync.WaitGroup
		for _, r := range processes {
			r.cfg.Folder = r.dir
			starting.Go(func() { r.open().run() })
		}
		starting.Wait()

		const stable = "{job_id,name,dead_letters,source,output,dry_run}"
		for path, reply := range replies {
			want := reply.Get("body")
			got := first.api.OK("GET " + path)
			switch {
			case path == "/_status":
				want, got = want.Get("[status,online]"), got.Get("[status,online]")
			case strings.HasSuffix(path, "/state"):
				want, got = want.Get(stable), got.Get(stable)
			case path == "/api/jobs":
				want, got = want.Get("jobs.#.id"), got.Get("jobs.#.id")
			case want.Get("state").Exists():
				const document = "{id,name,enabled,managed_by,inputs,outputs,output_type,mapping,system}"
				want, got = want.Get(document), got.Get(document)
			}
			require.JSONEq(t, want.Raw, got.Raw, path)
		}
		require.Equal(t, []string{"stopped-hooks"}, testsql.Table(t, first.cfg.DB, "SELECT name FROM couchflow_jobs WHERE mode = 'stopped'"))
		require.Len(t, testsql.Table(t, first.cfg.DB, "SELECT id FROM couchflow_records WHERE kind = 'stopped'"), 1, "old replicas still read the flag")
		require.NotContains(t, first.storedText(), "secret-")
	})
}

func (r *rig) storedRecords() string {
	return strings.Join(testsql.Table(r.t, r.cfg.DB, "SELECT record FROM couchflow_records"), "\n")
}

// The job's secrets must open without a key, and again once a key has encrypted them.
func TestSecretsThatTheFirstReleaseStoredStillLogIn(t *testing.T) {
	t.Parallel()
	r, h := newRig(t), newHook(t)
	r.state = testsql.Postgres(t)
	r.lacksKey = true
	r.open()
	document := r.fill(`{"type":"job","id":"j","name":"job","inputs":[{"url":"SOURCE"}],"outputs":[` + h.output(withToken) + `]}`)
	testsql.Exec(t, r.cfg.DB, "CREATE TABLE couchflow_records (kind TEXT NOT NULL, id TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (kind, id))",
		`INSERT INTO couchflow_records VALUES ('job', 'j', '{"version":1,"body":`+document+`}')`)
	r.run().requireDeliveryWithToken(h, "clear")
	require.Contains(t, r.logs.String(), "the state holds secrets in the clear")

	r.lacksKey = false
	r.restart()
	r.requireDeliveryWithToken(h, "encrypted")
	require.NotContains(t, r.storedText(), "hunter2")
}

func TestTheFirstReleaseCannotStoreWhatNothingReads(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		_, err := newReplica(t, state).cfg.DB.ExecContext(t.Context(), `INSERT INTO couchflow_records VALUES ('job', 'j', '{"version":1}')`)
		require.ErrorContains(t, err, "couchflow_was_upgraded")
	})
}

func TestCheckReadsAStateThatIsNotMigratedAndLeavesItSo(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r := newProcess(t, state)
		testsql.Exec(t, r.cfg.DB, "CREATE TABLE couchflow_records (kind TEXT NOT NULL, id TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (kind, id))",
			`INSERT INTO couchflow_records VALUES ('job', 'j', '{"version":1,"body":{"id":"j","name":"lacks-an-output"}}')`)
		require.ErrorContains(t, r.Check(t.Context()), `job "j": inputs`)
		require.Contains(t, r.storedRecords(), "lacks-an-output")
	})
}

func TestTwoStoredJobsOfOneNameBothSurviveTheMigration(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	testsql.Exec(t, r.cfg.DB, "CREATE TABLE couchflow_records (kind TEXT NOT NULL, id TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (kind, id))")
	for _, id := range []string{"a", "b"} {
		document := r.fill(`{"id":"` + id + `","name":"twin","inputs":[{"url":"SOURCE"}],"outputs":[{"mode":"stdout"}]}`)
		testsql.Exec(t, r.cfg.DB, `INSERT INTO couchflow_records VALUES ('job', '`+id+`', '{"version":1,"body":`+document+`}')`)
	}
	r.run().api.Await("a", "phase", "following")
	require.Contains(t, r.api.Await("b", "status", "error").Get("error.message").Str, "rename one of them")
	r.api.OK("PUT /api/jobs/a", `{"system":{"retry":{"max_retries":2}}}`)
	r.api.OK("PUT /api/jobs/b", `{"name":"other"}`)
	r.api.Await("other", "phase", "following")
}

func TestAStateOfALaterReleaseIsRefusedUntouched(t *testing.T) {
	eachState(t, func(t *testing.T, state string) {
		r := newReplica(t, state)
		r.create("job", `{"mode":"stdout"}`)
		require.NoError(t, r.stop())
		testsql.Exec(t, r.cfg.DB, "INSERT INTO couchflow_jobs_migrations (version_id, is_applied) VALUES (99, TRUE)")
		require.ErrorContains(t, r.open().Run(t.Context()), "upgrade couchflow")
		require.ErrorContains(t, r.Check(t.Context()), "upgrade couchflow")
		require.Equal(t, []string{"new"}, testsql.Table(t, r.cfg.DB, "SELECT mode FROM couchflow_jobs"))
	})
}
