package jobs_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

const jobWithTwoChannels = `{"name":"job",` + gateway + `"changes_feed":{"channels":["north","south"],"heartbeat_ms":500},"output":{"mode":"stdout"}}`

// newNorthOnlyGateway returns a database whose user may read the channel north, and no other.
func newNorthOnlyGateway(t *testing.T) *testenv.Couch {
	db := testenv.FakeGateway(t).NewEmptyDatabase(t, "")
	db.Grant("north")
	return db
}

func TestChannelThatIsNotGrantedIsAWarningUntilItIsGranted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.db = newNorthOnlyGateway(t)
	r.apply(jobWithTwoChannels)
	require.ErrorContains(t, r.Check(t.Context()), `the channel "south"`)

	r.run()
	state := r.api.Await("job", "warnings.#", "1")
	require.Contains(t, state.Get("warnings.0").Str, `the channel "south"`)
	require.Equal(t, "running", state.Get("status").Str)
	require.Regexp(t, `source_warnings\{.*\} 1\n`, r.scrape())

	r.api.OK("POST /api/jobs/job/stop")
	require.Equal(t, "[]", r.api.OK("GET /api/jobs/job/state").Get("warnings").Raw)
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await("job", "warnings.#", "1")

	r.db.Grant("north", "south")
	require.Equal(t, "[]", r.api.Await("job", "warnings.#", "0").Get("warnings").Raw)
	require.NoError(t, r.Check(t.Context()))
}

func TestEveryReplicaShowsTheWarningsOfAJob(t *testing.T) {
	t.Parallel()
	state, db := testsql.Postgres(t), newNorthOnlyGateway(t)
	var replicas []*rig
	for range 2 {
		r := newRig(t)
		r.state, r.db = state, db
		r.open().apply(jobWithTwoChannels)
		replicas = append(replicas, r.run())
	}
	for _, r := range replicas {
		require.Contains(t, r.api.Await("job", "warnings.#", "1").Get("warnings.0").Str, `the channel "south"`)
	}
	db.Grant("north", "south")
	for _, r := range replicas {
		require.Equal(t, "[]", r.api.Await("job", "warnings.#", "0").Get("warnings").Raw)
	}
}
