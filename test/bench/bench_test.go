package testbench_test

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	testbench "github.com/couchflow/couchflow/test/bench"
)

var (
	orderCount = flag.Int("orders", 100_000, "the size of the workload; the files and the live writes scale with it")
	rounds     = flag.Int("rounds", 3, "how often each contender runs")
	profiles   = flag.String("profiles", "", "write each contender's CPU and heap profile into this `directory`")

	realDatabases = flag.Int("databases", 2000, "the databases on real CouchDB")
	fakeDatabases = flag.Int("fake-databases", 50_000, "the databases on couchtest")
	idleWindow    = flag.Duration("idle", 30*time.Second, "how long to count the requests of an idle job of many databases")
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func BenchmarkWorkloads(b *testing.B) {
	s := newSuite(b, *orderCount, *rounds)
	s.databases = databaseSizes{forConnections: min(300, *realDatabases), real: *realDatabases, fake: *fakeDatabases, idle: *idleWindow}
	require.GreaterOrEqual(b, min(*realDatabases, *fakeDatabases), liveWrites, "too few databases")
	for _, w := range workloads() {
		b.Run(w.name, func(b *testing.B) {
			w.run(s, b)
			b.ReportMetric(0, "ns/op") // Most of that time is set-up and checks.
		})
	}
	_, _ = fmt.Fprintf(os.Stdout, "\n%d orders, medians of %d, %d cores, %s\n\n%s", s.orders, s.rounds, runtime.NumCPU(), runtime.Version(), &s.report)
}

// TestWorkloads keeps every contender and check working. It ignores the measurements.
func TestWorkloads(t *testing.T) {
	testenv.FullOnly(t)
	s := newSuite(t, 200, 1)
	s.databases = databaseSizes{forConnections: 300, real: liveWrites, fake: 200, idle: time.Second}
	for _, w := range workloads() {
		t.Run(w.name, func(t *testing.T) {
			before := len(s.report.goals)
			w.run(s, t)
			require.Greater(t, len(s.report.goals), before)
		})
	}
}

// A suite is one run of the workloads.
type suite struct {
	orders, rounds int
	databases      databaseSizes
	program        string
	peer           peer
	report         report
}

func newSuite(t testing.TB, orders, rounds int) *suite {
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux, to read CPU time and memory")
	}
	require.True(t, orders >= 100 && rounds >= 1, "there must be at least 100 orders and one round")
	return &suite{orders: orders, rounds: rounds, program: testenv.Build(t, "./contender"), peer: peer{*peerCommand, *peerRows}}
}

// A contender does its work once on a new destination, and checks the outcome.
type contender struct {
	name string
	docs int
	run  func(testing.TB) testbench.Result
}

// compare runs the contenders in turns, so that changes in the machine's load affect
// them all, and returns the medians of each.
func (s *suite) compare(t testing.TB, workload string, contenders ...contender) []figures {
	results := make([][]testbench.Result, len(contenders))
	for round := range s.rounds {
		for turn := range contenders {
			i := (turn + round) % len(contenders)
			attempt := &scope{TB: t, contender: contenders[i].name}
			func() {
				defer attempt.end()
				results[i] = append(results[i], contenders[i].run(attempt))
			}()
		}
	}
	medians := make([]figures, len(contenders))
	for i, c := range contenders {
		medians[i] = figuresOf(results[i], c.docs)
		s.report.addRun(workload, c.name, medians[i])
	}
	return medians
}

// A scope cleans up after one run. Left until the end, its tables would keep the
// server busy during the others.
type scope struct {
	testing.TB
	contender string
	cleanups  []func()
}

func (s *scope) Name() string { return s.TB.Name() + "/" + s.contender }

func (s *scope) Cleanup(cleanup func()) { s.cleanups = append(s.cleanups, cleanup) }

func (s *scope) end() {
	for _, cleanup := range s.cleanups {
		defer cleanup()
	}
}

// start runs a contender. wait returns its result, and stop ends a contender that follows the feed.
func (s *suite) start(t testing.TB, task testbench.Task) (wait func() testbench.Result, stop func() error) {
	task.State = t.TempDir()
	if *profiles != "" {
		task.Profile = filepath.Join(*profiles, strings.NewReplacer("/", "-", " ", "-", "`", "").Replace(t.Name()))
	}
	argument, err := json.Marshal(task)
	require.NoError(t, err)
	var stdout bytes.Buffer
	cmd := exec.CommandContext(t.Context(), s.program, string(argument))
	cmd.Stdout, cmd.Stderr = &stdout, os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	runtime.GC() // Otherwise the garbage of the last check is collected on the contender's time.
	require.NoError(t, cmd.Start())
	return func() (result testbench.Result) {
		require.NoError(t, cmd.Wait(), task.Contender)
		require.NoError(t, json.Unmarshal(stdout.Bytes(), &result))
		return result
	}, stdin.Close
}

func (s *suite) do(t testing.TB, task testbench.Task) testbench.Result {
	wait, _ := s.start(t, task)
	return wait()
}
