package testbench_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	testbench "github.com/couchflow/couchflow/test/bench"
)

// figures are medians. CPU time, in microseconds, and allocations are for one document.
type figures struct {
	seconds, fastest, slowest, rate       float64
	cpu, machineCPU, allocations, peakMiB float64
}

func figuresOf(results []testbench.Result, docs int) figures {
	var seconds, cpu, machineCPU, allocations, peak []float64
	perDoc := func(d time.Duration) float64 { return float64(d.Microseconds()) / float64(docs) }
	for _, r := range results {
		seconds = append(seconds, r.Elapsed.Seconds())
		cpu = append(cpu, perDoc(r.CPU))
		machineCPU = append(machineCPU, perDoc(r.MachineCPU))
		allocations = append(allocations, float64(r.Allocations)/float64(docs))
		peak = append(peak, r.PeakMiB)
	}
	return figures{
		median(seconds), slices.Min(seconds), slices.Max(seconds), float64(docs) / median(seconds),
		median(cpu), median(machineCPU), median(allocations), median(peak),
	}
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// A report is tables in Markdown. A goal that is missed fails nothing.
type report struct{ runs, goals, databases []string }

func (r *report) addRun(workload, contender string, f figures) {
	r.runs = append(r.runs, fmt.Sprintf("| %s | %s | %.2f (%.2f to %.2f) | %.0f | %.1f | %.1f | %.0f |\n",
		workload, contender, f.seconds, f.fastest, f.slowest, f.rate, f.cpu, f.machineCPU, f.peakMiB))
}

func (r *report) atLeast(what string, got, goal float64) {
	r.addGoal(what, got, fmt.Sprint(goal, " or more"), got >= goal)
}

func (r *report) atMost(what string, got, goal float64) {
	r.addGoal(what, got, fmt.Sprint(goal, " or less"), got <= goal)
}

func (r *report) addGoal(what string, got float64, goal string, reached bool) {
	r.goals = append(r.goals, fmt.Sprintf("| %s | %.2f | %s | %s |\n", what, got, goal, map[bool]string{true: "yes", false: "no"}[reached]))
}

func (r *report) String() string {
	databases := ""
	if len(r.databases) > 0 {
		databases = "\n| Databases | First load | Seconds for a write: median, worst | For a new database | Idle requests a second | " +
			"Checkpoint of 10, ms | Restart, seconds | Connections: source, sink | Peak MiB |\n|---|---|---|---|---|---|---|---|---|\n" + strings.Join(r.databases, "")
	}
	return "| Workload | Contender | Seconds | Documents a second | CPU µs a document | With the servers | Peak MiB |\n|---|---|---|---|---|---|---|\n" + strings.Join(r.runs, "") +
		"\n| Measure | Result | Goal | Reached |\n|---|---|---|---|\n" + strings.Join(r.goals, "") + databases
}

func TestReportGivesMediansAndMarksGoals(t *testing.T) {
	var r report
	r.addRun("w", "c", figuresOf([]testbench.Result{
		{Elapsed: 9 * time.Second, CPU: time.Second, MachineCPU: 2 * time.Second, PeakMiB: 30},
		{Elapsed: 2 * time.Second, CPU: 3 * time.Second, MachineCPU: 4 * time.Second, PeakMiB: 10},
		{Elapsed: time.Second, CPU: 2 * time.Second, MachineCPU: 6 * time.Second, PeakMiB: 20},
	}, 1000))
	r.atLeast("speed", 0.8, 0.85)
	r.atMost("memory", 90, 96)
	require.Contains(t, r.String(), "| w | c | 2.00 (1.00 to 9.00) | 500 | 2000.0 | 4000.0 | 20 |")
	require.Contains(t, r.String(), "| speed | 0.80 | 0.85 or more | no |\n| memory | 90.00 | 96 or less | yes |")
}
