package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
)

// BenchmarkIdleJobs has 200 webhook jobs follow CouchDB through 20 polls and scrapes, and
// fails if the worker ever has 170 MiB resident. Run it on Linux, without -race.
func BenchmarkIdleJobs(b *testing.B) {
	const count = 200
	db, peak := testenv.RealCouch(b), 0.0
	db.Fill("doc", 1)
	hook := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer hook.Close()
	program := testenv.Build(b, ".") // The test binary is larger, since it also has the tests' packages.
	for b.Loop() {
		dir, pipelines := b.TempDir(), make([]string, count)
		for i := range pipelines {
			pipelines[i] = fmt.Sprintf(`{"name":"job%d"}`, i)
		}
		testworker.WriteConfig(b, dir, fmt.Sprintf(`{"gateway":{"url":%q},"changes_feed":{"heartbeat_ms":1000},"output":{"target_url":%q},"pipelines":[%s]}`, db.URL, hook.URL, strings.Join(pipelines, ",")))
		cmd := exec.CommandContext(b.Context(), program, "run", "--config", "config.json", "--listen", "127.0.0.1:0")
		p := testworker.Start(b, dir, cmd)
		api := p.API()
		for i := range count {
			api.Await(fmt.Sprint("job", i), "counts.written", "1")
		}
		for seen, polls := "", 0; polls < 20; polls++ {
			testenv.Eventually(b, "it has polled again", func() bool {
				last := seen
				seen = api.OK("GET /api/jobs/job0/state").Get("last_progress").Str
				return seen != last
			})
			api.OK("GET /_metrics")
		}
		peak = max(peak, testenv.PeakMiB(b, cmd.Process.Pid))
		p.Signal(syscall.SIGTERM)
		require.Zero(b, p.Wait())
	}
	b.ReportMetric(peak, "peak-MiB")
	require.Less(b, peak, 170.0)
}
