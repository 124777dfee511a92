package main

import (
	"fmt"
	"net/url"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
)

func TestWorkerTakesOverFromCouch2pg(t *testing.T) {
	t.Parallel()
	first, second := testenv.RealCouch(t), testenv.RealCouch(t)
	address := testsql.Postgres(t)
	db := testsql.OpenPostgres(t, address)
	server, err := url.Parse(first.URL)
	require.NoError(t, err)
	once := func(layout, feed string) (exitCode int, logs string) {
		dir := t.TempDir() // No state outlasts a run, so each takes over from the one before.
		testworker.WriteConfig(t, dir, fmt.Sprintf(`{
			"changes_feed": {%s},
			"output": {"mode": "postgres", "postgres": {"url": %q, "layout": %q, "schema": "cht", "table": "docs"}},
			"pipelines": [{"name": "first", "gateway": {"url": %q}}, {"name": "second", "gateway": {"url": %q}}]}`,
			feed, address, layout, first.URL, second.URL))
		p := startRun(t, dir, "--once")
		return p.Wait(), p.Logs.String()
	}
	first.Bulk(`{"_id":"_design/app"}`, `{"_id":"a"}`)
	second.Bulk(`{"_id":"b"}`)

	exitCode, logs := once("couch2pg", `"include_design_docs": false`)
	require.NotZero(t, exitCode)
	require.Contains(t, logs, "changes_feed.include_design_docs: must be true")
	exitCode, logs = once("Couch2PG", "")
	require.Zero(t, exitCode, logs)
	firstSource, secondSource := server.Hostname()+"/"+first.Name, server.Hostname()+"/"+second.Name
	require.Equal(t, []string{"_design/app|" + firstSource, "a|" + firstSource, "b|" + secondSource}, testsql.Table(t, db, "SELECT _id, source FROM cht.docs"))

	// As if couch2pg had reached the server under another name.
	const rename = "SET source = 'couchdb/' || split_part(source, '/', 2)"
	testsql.Exec(t, db, "UPDATE cht.docs "+rename, "UPDATE cht.couchdb_progress "+rename, "DELETE FROM cht.docs WHERE _id = '_design/app'")
	exitCode, logs = once("couch2pg", "")
	require.NotZero(t, exitCode)
	require.Contains(t, logs, "set output.postgres.source_name to")

	dir := t.TempDir()
	testworker.WriteConfig(t, dir, fmt.Sprintf(`{"name": "first", "gateway": {"url": %q},
		"output": {"mode": "postgres", "postgres": {"url": %q, "layout": "couch2pg", "schema": "cht", "table": "docs", "source_name": "couchdb/%s"}}}`,
		first.URL, address, first.Name))
	first.Delete("a")
	first.Bulk(`{"_id":"nul\u0000id"}`) // It is dead-lettered.
	p := startRun(t, dir)
	testenv.Eventually(t, "the progress has the delete", func() bool {
		return testsql.Value[bool](t, db, "SELECT seq LIKE '4-%' AND pending = 0 FROM cht.couchdb_progress WHERE source = $1", "couchdb/"+first.Name)
	})
	require.Equal(t, []string{"a|true", "b|false"}, testsql.Table(t, db, "SELECT _id, _deleted::text FROM cht.docs"), "it did not read from the beginning")
	p.Signal(syscall.SIGTERM)
	require.Zero(t, p.Wait())
}
