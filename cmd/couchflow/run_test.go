package main

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
	"github.com/couchflow/couchflow/jobs"
)

// startRun starts "couchflow run" on the config.json in dir. The program is this test binary,
// which TestMain has put first on the PATH, so it has the race detector if the tests do.
func startRun(t testing.TB, dir string, flags ...string) *testworker.Process {
	args := append([]string{"run", "--config", "config.json"}, flags...)
	return testworker.Start(t, dir, exec.CommandContext(t.Context(), "couchflow", args...))
}

func TestLoadProgress(t *testing.T) {
	running := func(phase couchflow.State, written, backlog int64) jobs.Status {
		return jobs.Status{State: jobs.StateRunning, Pipeline: couchflow.Status{
			State: phase, Counts: couchflow.Counts{Written: written}, Backlog: backlog, BacklogKnown: true,
		}}
	}
	load := running(couchflow.StateCatchingUp, 20, 70)
	load.Pipeline.Pending = 10
	unknown := running(couchflow.StateCatchingUp, 5, 0)
	unknown.Pipeline.BacklogKnown = false
	backfill := running(couchflow.StateFollowing, 3, 0)
	backfill.Pipeline.Copy.Backfilling = &couchflow.Progress{Done: 3, Total: 9}
	caughtUp := jobs.Status{State: jobs.StateStopped, Pipeline: couchflow.Status{Counts: couchflow.Counts{Written: 50}, DeadLetters: 2}}

	for _, tt := range []struct {
		name      string
		statuses  []jobs.Status
		want      terminal.Progress
		isLoading bool
	}{
		{"pending changes are left to do", []jobs.Status{load}, terminal.Progress{Label: "loading", Done: 20, Total: 100}, true},
		{"a job that has ended still counts", []jobs.Status{load, caughtUp}, terminal.Progress{Label: "loading", Done: 70, Total: 150, Note: "2 dead letters"}, true},
		{"an unknown backlog leaves no total", []jobs.Status{load, unknown}, terminal.Progress{Label: "loading", Done: 25}, true},
		{"a backfill is a load", []jobs.Status{backfill}, terminal.Progress{Label: "loading", Done: 3, Total: 9}, true},
		{"following has no total", []jobs.Status{running(couchflow.StateFollowing, 7, 0), {State: jobs.StateError}}, terminal.Progress{Label: "following", Done: 7, Note: "1 failed"}, false},
		{"a stalled load keeps its total", []jobs.Status{running(couchflow.StateRetrying, 1, 4)}, terminal.Progress{Label: "retrying", Done: 1, Total: 5}, false},
		{"there may be no job", nil, terminal.Progress{Label: "idle"}, false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			got, isLoading := loadProgress(tt.statuses)
			require.Equal(t, tt.want, got)
			require.Equal(t, tt.isLoading, isLoading)
		})
	}
}
