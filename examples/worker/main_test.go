package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
)

func TestExitCodes(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Fill("doc", 2)
	job := func(name, source string) string {
		return fmt.Sprintf(`{"name":%q,"gateway":{"url":%q},"output":{"mode":"stdout"}}`, name, source)
	}
	good, bad := job("good", db.URL), job("bad", db.URL+"_missing")
	for name, tt := range map[string]struct {
		config, flag string
		code, lines  int
		says         string
	}{
		"it catches up":         {good, "-once", 0, 2, "pipeline stopped"},
		"one of two fails":      {`{"pipelines":[` + good + "," + bad + `]}`, "-once", 1, 2, `job "bad": source`},
		"a check passes":        {good, "-test", 0, 0, "Every source and destination of the enabled jobs answers"},
		"a check fails":         {bad, "-test", 1, 0, "Database does not exist"},
		"no job can go on":      {bad, "-once=false", 1, 0, "Database does not exist"},
		"no job is enabled":     {`{"enabled":false,"pipelines":[` + good + `]}`, "-once=false", 1, 0, "every job is stopped or not enabled"},
		"the config is invalid": {`{"gatway":{}}`, "-once", 1, 0, "config.json:1: gatway: the key is unknown; the nearest is gateway"},
		"it has no job":         {`{}`, "-once", 1, 0, "has no job"},
		"the version":           {``, "-version", 0, 1, ""},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			testworker.WriteConfig(t, dir, tt.config)
			p := start(t, dir, "-config", "config.json", tt.flag)
			require.Equal(t, tt.code, p.Wait())
			require.Equal(t, tt.lines, strings.Count(p.Stdout.String(), "\n"))
			require.Contains(t, p.Logs.String(), tt.says)
			require.NotContains(t, p.Logs.String(), "secret")
			if tt.flag == "-test" {
				entries, _ := os.ReadDir(dir)
				require.Len(t, entries, 1, "a check writes nothing")
			}
		})
	}
}

func TestListenNeedsNoConfig(t *testing.T) {
	t.Parallel()
	p := start(t, t.TempDir(), "-listen", "127.0.0.1:0")
	require.Equal(t, "[]", p.API().OK("GET /api/jobs").Get("jobs").Raw)
	p.Signal(syscall.SIGTERM)
	require.Zero(t, p.Wait())

	p = start(t, t.TempDir(), "-once")
	require.Equal(t, 1, p.Wait())
	require.Contains(t, p.Logs.String(), "give -config FILE, -listen ADDRESS or both")
}

func TestSIGHUPReloadsAndSIGTERMDrains(t *testing.T) {
	t.Parallel()
	db, dir := testenv.FakeCouch(t), t.TempDir()
	entered, release := make(chan struct{}, 1), make(chan struct{})
	slow := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { entered <- struct{}{}; <-release }))
	defer slow.Close()
	configure := func(second string) {
		testworker.WriteConfig(t, dir, fmt.Sprintf(`{"gateway":{"url":%q},"logging":{"console":{"format":"json"}},"pipelines":[{"name":"same","output":{"mode":"stdout"}},%s]}`, db.URL, second))
	}
	configure(`{"name":"other","output":{"mode":"stdout"}}`)
	p := start(t, dir, "-config", "config.json")
	p.AwaitLog(`feed opened","job_id":"other"`)

	configure(`{"name":"other","output":{"mode":"nope"}}`)
	p.Signal(syscall.SIGHUP)
	p.AwaitLog(`the old one stays.*output.mode`)
	configure(fmt.Sprintf(`{"name":"other","output":{"target_url":%q}}`, slow.URL))
	p.Signal(syscall.SIGHUP)
	p.AwaitLog(`the config was reloaded`)
	db.Fill("doc", 1)
	<-entered
	p.Signal(syscall.SIGTERM)
	p.AwaitLog(`pipeline stopped","job_id":"same"`)
	close(release)
	require.Zero(t, p.Wait())

	logs := p.Logs.String()
	require.Equal(t, []int{1, 2}, []int{strings.Count(logs, `starting","job_id":"same"`), strings.Count(logs, `starting","job_id":"other"`)})
	require.Contains(t, logs, `pipeline stopped","job_id":"other","pipeline":"other","written":1`)
	for line := range strings.Lines(logs) {
		require.True(t, json.Valid([]byte(line)), line)
	}
}
