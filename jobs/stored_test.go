package jobs_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// The sample is what a release has stored, and may never change.
func TestVersion1OfTheStateOpensWhole(t *testing.T) {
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
	r := newRig(t)
	r.apply(`{"name":"orders",` + gateway + `"checkpoint":{"client_id":"eu"},"output":{"mode":"postgres","retry":{"max_retries":1},
		"host":"127.0.0.1","port":1,"database":"shop","schema":"sales","table":"docs","username":"app","password":"secret","ssl":false,"pool_max":2}}`)
	r.run().api.Await("orders", "status", "error")
	assert.Equal(t, []string{`"orders" state "" "eu" {"version":1,"body":{"file":"config.json","destination":"ceea8fc71c28832eecc6809cc3d68332","letters":""}}`},
		testsql.Table(t, r.cfg.DB, "SELECT id || ' ' || record FROM couchflow_records WHERE kind = 'places'"))
}
