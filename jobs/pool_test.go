package jobs_test

import (
	"database/sql"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// jobsWithATableEach returns a config of jobs with the given keys of an output, in which job N writes the table tN.
func jobsWithATableEach(count int, source, output string) string {
	pipelines := make([]string, count)
	for i := range pipelines {
		pipelines[i] = fmt.Sprintf(`{"name":"job%d","output":{%s,"table":"t%[1]d"}}`, i, output)
	}
	return fmt.Sprintf(`{"gateway":{"url":%q},"pipelines":[%s]}`, source, strings.Join(pipelines, ","))
}

func TestManyJobsCatchUpThroughOnePool(t *testing.T) {
	t.Parallel()
	for _, tt := range []struct {
		mode   string
		server testserver.Kind
		jobs   int
	}{{"postgres", testserver.PostgreSQL, 25}, {"mysql", testserver.MySQL, 25}, {"postgres", testserver.PostgreSQL, 300}} {
		t.Run(fmt.Sprint(tt.mode, tt.jobs), func(t *testing.T) {
			if tt.jobs > 25 {
				testenv.FullOnly(t)
			}
			address := testsql.EmptyDatabase(t, testenv.Shared(t, tt.server))
			link, linked := testenv.Through(t, address)
			r := newRig(t)
			r.db.Fill("order", 10)
			require.NoError(t, r.catchUp(jobsWithATableEach(tt.jobs, "SOURCE", fmt.Sprintf(`"mode":%q,"url":%q`, tt.mode, linked))))

			require.LessOrEqual(t, link.Peak(), 20)
			require.NotContains(t, r.logs.String(), "level=ERROR")
			testenv.Eventually(t, "the pool is closed", func() bool { return link.Connections() == 0 })
			open := testsql.OpenPostgres
			if tt.mode == "mysql" {
				open = func(t testing.TB, address string) *sql.DB { return testsql.OpenMySQL(t, address, nil) }
			}
			db := open(t, address)
			for i := range tt.jobs {
				require.Equal(t, 10, testsql.Value[int](t, db, fmt.Sprintf("SELECT count(*) FROM t%d", i)))
			}
		})
	}
}

func TestJobsOnOnePoolDoNotDisturbEachOther(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	db := testsql.OpenPostgres(t, address)
	r := newRig(t)
	output := fmt.Sprintf(`"mode":"postgres","url":%q,"pool_max":4`, address)
	r.apply(`{"processing":{"batch_size":1},` + jobsWithATableEach(2, "SOURCE", output)[1:])
	r.run()
	awaitRows := func(table string, want int) {
		testenv.Eventually(t, "the rows arrive in "+table, func() bool {
			var got int
			return db.QueryRowContext(t.Context(), "SELECT count(*) FROM "+table).Scan(&got) == nil && got == want
		})
	}
	r.db.Fill("first", 1)
	awaitRows("t0", 1)
	awaitRows("t1", 1)

	lock, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = lock.ExecContext(t.Context(), "LOCK TABLE t0")
	require.NoError(t, err)
	r.db.Fill("second", 10)
	testenv.Eventually(t, "the first job holds all the connections that it may", func() bool {
		return testsql.Value[int](t, db, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'") == 3
	})
	r.db.Fill("third", 10)
	awaitRows("t1", 21)
	require.NoError(t, lock.Rollback())
	awaitRows("t0", 21)

	r.api.Call(200, "POST /api/jobs/job0/stop", "")
	r.db.Fill("fourth", 1)
	awaitRows("t1", 22)
	require.NotContains(t, r.logs.String(), "level=ERROR")
}

func TestJobFromTheAPIDoesNotGetThePoolOfAnotherLogin(t *testing.T) {
	t.Parallel()
	address := testsql.EmptyDatabase(t, testenv.Shared(t, testserver.MySQL))
	r := newRig(t)
	r.apply(jobsWithATableEach(1, "SOURCE", fmt.Sprintf(`"mode":"mysql","url":%q`, address)))
	r.run()
	testenv.Eventually(t, "the job from the config runs", func() bool { return r.status("job0") == "running" })

	wrong, err := url.Parse(address)
	require.NoError(t, err)
	wrong.User = url.UserPassword(wrong.User.Username(), "wrong")
	id := r.create("other", fmt.Sprintf(`{"mode":"mysql","url":%q}`, wrong))
	r.serve(t.Context(), "POST /api/jobs/"+id+"/start", "")
	testenv.Eventually(t, "the server refuses the login", func() bool { return strings.Contains(r.logs.String(), "Access denied") })
}

func TestJobsShareTheConnectionsToTheirSourceAndWebhook(t *testing.T) {
	t.Parallel()
	const jobCount = 6
	r, hook := newRig(t).run(), newHook(t)
	sourceLink, source := testenv.Through(t, r.db.URL)
	hookLink, target := testenv.Through(t, hook.URL)
	r.db.Put("a", `"n":1`)
	for i := range jobCount { // The jobs start in turn, and then poll too seldom to need a connection each.
		const job = `{"name":"job%d","inputs":[{"url":%q,"changes_feed":{"feed_type":"normal","poll_interval_seconds":600}}],` +
			`"outputs":[{"mode":"http","target_url":"%s/%[1]d"}]}`
		r.api.Call(201, "POST /api/jobs", fmt.Sprintf(job, i, source, target))
		r.api.Call(200, fmt.Sprintf("POST /api/jobs/job%d/start", i), "")
		testenv.Eventually(t, "the document arrives", func() bool { return len(hook.seen()) > i })
	}
	require.Less(t, sourceLink.Peak(), jobCount)
	require.Less(t, hookLink.Peak(), jobCount)
	require.NoError(t, r.stop())
	testenv.Eventually(t, "the connections are closed", func() bool { return sourceLink.Connections()+hookLink.Connections() == 0 })
}
