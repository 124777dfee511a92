package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// BenchmarkIdleJobs has 200 webhook jobs follow CouchDB through 20 polls and scrapes, and
// fails if the worker ever has 150 MiB resident. Run it on Linux, without -race.
func BenchmarkIdleJobs(b *testing.B) {
	const count = 200
	db, peak := testenv.RealCouch(b), 0.0
	db.Fill("doc", 1)
	hook := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer hook.Close()
	program := filepath.Join(b.TempDir(), "worker") // This binary has the tests' packages too.
	require.NoError(b, exec.CommandContext(b.Context(), "go", "build", "-o", program, ".").Run())
	for b.Loop() {
		dir, pipelines := b.TempDir(), make([]string, count)
		for i := range pipelines {
			pipelines[i] = fmt.Sprintf(`{"name":"job%d"}`, i)
		}
		write(b, dir, fmt.Sprintf(`{"gateway":{"url":%q},"changes_feed":{"heartbeat_ms":1000},"output":{"target_url":%q},"pipelines":[%s]}`, db.URL, hook.URL, strings.Join(pipelines, ",")))
		p := startCommand(b, dir, exec.CommandContext(b.Context(), program, "-config", "config.json", "-listen", "127.0.0.1:0"))
		api := p.api()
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
		peak = max(peak, testenv.PeakMiB(b, p.cmd.Process.Pid))
		p.signal(syscall.SIGTERM)
		require.Zero(b, p.wait())
	}
	b.ReportMetric(peak, "peak-MiB")
	require.Less(b, peak, 150.0)
}
