package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/worker"
)

// showLoad keeps a progress bar on a terminal until ctx ends. Elsewhere it logs the progress of a load.
func (c runCommand) showLoad(ctx context.Context, w *worker.Worker) {
	interval := 10 * time.Second
	show := func(p terminal.Progress, isLoading bool) {
		if isLoading {
			w.Logger().InfoContext(ctx, "progress", "phase", p.Label, "done", p.Done, "total", p.Total)
		}
	}
	if c.stderr.IsTerminal() {
		bar := c.terminal.Bar()
		defer bar.Clear()
		interval = 200 * time.Millisecond
		show = func(p terminal.Progress, _ bool) { bar.Update(p) }
	}
	for tick := time.Tick(interval); ; {
		select {
		case <-tick:
			show(loadProgress(w.Manager().Statuses()))
		case <-ctx.Done():
			return
		}
	}
}

// loadProgress sums up the jobs' progress, and reports whether any job is starting or has a backlog to load.
func loadProgress(statuses []jobs.Status) (p terminal.Progress, isLoading bool) {
	var left int64
	var deadLetters, failingOrigins int
	isLeftKnown := true
	jobsThatAre := map[string]int{}
	for _, s := range statuses {
		activity := activityOf(s)
		jobsThatAre[activity]++
		deadLetters += s.Pipeline.DeadLetters
		if origins := s.Pipeline.Origins; origins != nil {
			failingOrigins += origins.Failing
		}
		counts := s.Pipeline.Counts
		done := counts.Written + counts.Skipped + counts.Superseded + counts.DeadLettered
		p.Done += done
		if s.State != jobs.StateRunning {
			continue
		}
		left += s.Pipeline.Backlog + int64(s.Pipeline.Pending)
		if backfill := s.Pipeline.Copy.Backfilling; backfill != nil {
			left += max(backfill.Total-backfill.Done, 0)
		}
		if activity == loading && !s.Pipeline.BacklogKnown {
			isLeftKnown = false
		}
	}

	var notes []string
	for _, activity := range []string{loading, retrying, connecting, following, waiting, failed} {
		switch count := jobsThatAre[activity]; {
		case count == 0:
		case p.Label == "":
			p.Label = activity
		default:
			notes = append(notes, fmt.Sprintf("%d %s", count, activity))
		}
	}
	if failingOrigins > 0 {
		notes = append(notes, countOf(failingOrigins, "failing origin"))
	}
	if deadLetters > 0 {
		notes = append(notes, countOf(deadLetters, "dead letter"))
	}
	p.Note = strings.Join(notes, ", ")
	if p.Label == "" {
		p.Label = "idle"
	}
	if isLeftKnown && (p.Label == loading || p.Label == retrying && left > 0) {
		p.Total = p.Done + left
	}
	return p, p.Label == loading || p.Label == connecting
}

// What a job can be doing, in the words of the progress bar.
const (
	loading    = "loading"
	retrying   = "retrying"
	connecting = "connecting"
	following  = "following"
	waiting    = "waiting for another process"
	failed     = "failed"
)

// activityOf returns "" for a job that is stopped or has not been started.
func activityOf(s jobs.Status) string {
	phase := s.Pipeline.State
	switch {
	case s.State == jobs.StateError && s.RestartAt.IsZero():
		return failed
	case s.State == jobs.StateError:
		return retrying
	case s.State != jobs.StateRunning:
		return ""
	case phase == couchflow.StateRetrying:
		return retrying
	case phase == couchflow.StateStandby:
		return waiting
	case phase == couchflow.StateIdle || phase == couchflow.StateStarting:
		return connecting
	case phase == couchflow.StateCatchingUp || s.Pipeline.Copy.Backfilling != nil:
		return loading
	}
	return following
}
