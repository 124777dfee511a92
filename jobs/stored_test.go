package jobs_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testenv"
)

// The sample is what a release has stored, and may never change.
func TestVersion1OfTheStateOpensWhole(t *testing.T) {
	r := newRig(t)
	r.state = testenv.Postgres(t)
	db := testenv.OpenPostgres(t, r.state)
	sample, err := os.ReadFile("testdata/v1.sql")
	require.NoError(t, err)
	testenv.Exec(t, db, strings.Split(strings.TrimSpace(strings.ReplaceAll(r.fill(string(sample)), "TABLES", r.state)), "\n")...)
	r.db.Put("a", `"n":1`)
	api := r.open().run().api

	assert.Equal(t, `["shop"]`, api.OK("GET /api/inputs_changes").Get("src.#.id").Raw)
	assert.Equal(t, `["log"]`, api.OK("GET /api/outputs_stdout").Get("src.#.id").Raw)
	assert.Equal(t, "offline", api.OK("GET /_status").Get("status").Str)
	api.OK("POST /api/_online")
	assert.Equal(t, `["stopped",5]`, api.OK("GET /api/jobs/orders").Get("[state.status,system.retry.max_retries]").Raw)
	api.OK("POST /api/jobs/orders/start")
	api.Await("orders", "counts.written", "1")
	assert.Equal(t, []string{"9000000000000001"}, testenv.Table(t, db, "SELECT epoch FROM couchflow_epochs"))
}
