package testsoak_test

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// config has a job that moves files out of the source, one with mapped tables, and one
// that halts after three attempts and is restarted. Times are short, so that faults outlast them.
const config = `{
	"state": {"url": %[2]q},
	"gateway": {"url": %[1]q},
	"changes_feed": {"heartbeat_ms": 300},
	"checkpoint": {"interval": 0.2},
	"retry": {"max_retries": -1, "backoff_base_seconds": 0.05, "backoff_max_seconds": 0.5},
	"pipelines": [
		{"name": "documents", "output": {"mode": "postgres", "url": %[2]q}, "attachments": {
			"enabled": true,
			"retry": {"max_retries": -1, "backoff_base_seconds": 0.05, "backoff_max_seconds": 0.5},
			"fetch": {"request_timeout_seconds": 1, "always_spool": true, "temp_dir": "spool", "stream_to_disk_threshold_bytes": 20000, "temp_file_ttl_seconds": 2},
			"destination": {"type": "s3", "upload_timeout_seconds": 1.2, "s3": {%[4]s}},
			"post_process": {"action": "delete_attachments"}}},
		{"name": "orders", "output": {"mode": "mysql", "url": %[3]q, "create_tables": true, "mapping_file": %[5]q}},
		{"name": "objects", "retry": {"max_retries": 3}, "output": {"mode": "s3", "s3": {%[4]s, "key_prefix": "documents"}}}
	]
}`

// A worker is a process of "couchflow run".
type worker struct {
	t            *testing.T
	program, dir string
	jobs         int // in its config
	cmd          *exec.Cmd
	logs         *testenv.Buffer
	api          string
	ended        chan error
}

func newWorker(t *testing.T, s *fixture) *worker {
	mapping, err := filepath.Abs("../../examples/tables/orders.json")
	require.NoError(t, err)
	s3 := s3Keys(s.bucket, s.s3.via(s.bucket.Config.Endpoint))
	text := fmt.Appendf(nil, config, s.couch.via(s.source.URL), s.postgres.via(s.documentsURL), s.mysql.via(s.ordersURL), s3, mapping)
	return startWorker(t, text, 3)
}

func s3Keys(bucket *minio.Bucket, endpoint string) string {
	c := bucket.Config
	return fmt.Sprintf(`"bucket": %q, "endpoint_url": %q, "access_key_id": %q, "secret_access_key": %q`, c.Bucket, endpoint, c.AccessKeyID, c.SecretAccessKey)
}

func startWorker(t *testing.T, config []byte, jobs int) *worker {
	return startProgram(t, testenv.Build(t, "../../cmd/couchflow"), config, jobs)
}

func startProgram(t *testing.T, program string, config []byte, jobs int) *worker {
	w := &worker{t: t, program: program, dir: t.TempDir(), jobs: jobs}
	w.writeConfig(config)
	w.start()
	t.Cleanup(func() {
		if t.Failed() {
			logs := w.logs.String()
			t.Logf("the end of the worker's log:\n%s", logs[max(len(logs)-8000, 0):])
		}
	})
	return w
}

func (w *worker) writeConfig(config []byte) {
	require.NoError(w.t, os.WriteFile(filepath.Join(w.dir, "config.json"), config, 0o600))
}

var serving = regexp.MustCompile(`serving the API\W+address\W+([\d.:]+)\n`)

// start returns once the worker has read its state, which may be before its jobs have connected.
func (w *worker) start() {
	w.logs = &testenv.Buffer{}
	w.api = ""
	cmd := exec.CommandContext(w.t.Context(), w.program, "run", "--config", "config.json", "--listen", "127.0.0.1:0")
	cmd.Dir = w.dir
	cmd.Stderr = w.logs
	w.cmd = cmd
	ended := make(chan error, 1)
	w.ended = ended
	require.NoError(w.t, cmd.Start())
	go func() { ended <- cmd.Wait() }()
	testenv.Eventually(w.t, "the worker is up", func() bool {
		require.Empty(w.t, w.ended, "the worker has ended")
		if match := serving.FindStringSubmatch(w.logs.String()); match != nil {
			w.api = "http://" + match[1]
		}
		return w.api != "" && gjson.Get(w.get("/_status"), "online").Bool()
	})
}

func (w *worker) kill() {
	require.NoError(w.t, w.cmd.Process.Kill())
	require.Error(w.t, <-w.ended, "it was killed")
}

func (w *worker) stop() {
	require.NoError(w.t, w.cmd.Process.Signal(syscall.SIGTERM))
	testenv.Eventually(w.t, "the worker has drained", func() bool { return len(w.ended) > 0 })
	require.NoError(w.t, <-w.ended)
}

func (w *worker) get(path string) string { return w.call(http.MethodGet, path, "") }

func (w *worker) call(method, path, jsonBody string) string {
	req, err := http.NewRequestWithContext(w.t.Context(), method, w.api+path, strings.NewReader(jsonBody))
	require.NoError(w.t, err)
	req.Header.Set("Content-Type", "application/json")
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(w.t, err, "the worker does not answer")
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	require.NoError(w.t, err)
	return string(body)
}

// requireNoHalt catches what the next kill would hide: a transient fault that was treated as fatal.
func (w *worker) requireNoHalt(when string) (states []gjson.Result) {
	states = gjson.Get(w.get("/api/jobs"), "jobs.#.state").Array()
	require.Len(w.t, states, w.jobs)
	for _, state := range states {
		require.False(w.t, state.Get("status").Str == "error" && state.Get("restart_at").Str == "", "%s a job has halted for good: %s", when, state)
		require.Zero(w.t, state.Get("dead_letters").Int(), "%s: %s", when, state)
	}
	return states
}

// requireCleanVerifications has each job compare the contents of its sink with the source.
func (w *worker) requireCleanVerifications() {
	for _, job := range gjson.Get(w.get("/api/jobs"), "jobs").Array() {
		operation := w.operate(job.Get("id").Str, "verify", `{"depth": "contents"}`)
		result := operation.Get("result")
		require.Positive(w.t, result.Get("checked").Int(), "%s", operation)
		require.Equal(w.t, `[0,0,[]]`, result.Get("[unrepaired,changing,unchecked]").Raw, "%s", operation)
		w.t.Logf("the job %s has verified %d documents; intended differences: %s", job.Get("name"), result.Get("checked").Int(), result.Get("intended"))
	}
}

// operate starts an operation, and returns it once it has ended.
func (w *worker) operate(job, kind, body string) gjson.Result {
	reply := w.call(http.MethodPost, "/api/jobs/"+url.PathEscape(job)+"/"+kind, body)
	id := gjson.Get(reply, "operation_id").Str
	require.NotEmpty(w.t, id, reply)

	var operation gjson.Result
	deadline := time.Now().Add(10 * time.Minute)
	for tick := time.Tick(200 * time.Millisecond); ; <-tick {
		operation = gjson.Parse(w.get("/api/operations/" + id))
		if state := operation.Get("state").Str; state != "queued" && state != "running" {
			break
		}
		require.True(w.t, time.Now().Before(deadline), "the operation does not end: %s", operation)
	}
	return operation
}

// usage holds the figures that a leak would raise.
type usage struct{ Goroutines, Descriptors, HeapMiB, SpoolFiles int }

func (w *worker) usage() usage {
	metrics := w.get("/_metrics")
	value := func(name string) int {
		_, rest, _ := strings.Cut(metrics, "\n"+name+" ")
		number, err := strconv.ParseFloat(rest[:max(strings.IndexByte(rest, '\n'), 0)], 64)
		require.NoError(w.t, err, name)
		return int(number)
	}
	spooled, err := os.ReadDir(filepath.Join(w.dir, "spool"))
	require.NoError(w.t, err)
	// The collector aims at twice what was live the last time that it ran.
	return usage{value("go_goroutines"), value("process_open_fds"), value("go_memstats_next_gc_bytes") / 2 >> 20, len(spooled)}
}

// awaitIdle waits for an empty spool and, unless before is nil, for the usage to fall back to about that level.
func (w *worker) awaitIdle(s *fixture, writes *writer, before *usage) (now usage) {
	for _, server := range s.servers() { // Pools keep as many idle connections as the last burst needed.
		server.link.Cut()
	}
	deadline := time.Now().Add(3 * time.Minute)
	idleChecks := 0
	for tick := time.Tick(200 * time.Millisecond); ; <-tick {
		require.True(w.t, time.Now().Before(deadline), "the worker uses %+v, and before it used %+v", now, before)
		writes.touch() // Only a change sweeps the spool.
		isFollowing := true
		for _, state := range w.requireNoHalt("when idle") {
			isFollowing = isFollowing && state.Get("status").Str == "running" && state.Get("phase").Str == "following"
		}
		now = w.usage()
		idleChecks++
		if !isFollowing || now.SpoolFiles > 0 {
			idleChecks = 0
		}
		// By then every job has written again, and has its connections back.
		if idleChecks > 5 && (before == nil || now.Goroutines <= before.Goroutines+6 && now.Descriptors <= before.Descriptors+8 && now.HeapMiB <= before.HeapMiB+8) {
			return now
		}
	}
}
