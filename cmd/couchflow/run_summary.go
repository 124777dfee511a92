package main

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs"
)

// A runSummary is the result of "run --once".
type runSummary struct {
	CaughtUp bool         `json:"caught_up"`
	Seconds  float64      `json:"seconds"`
	Error    *string      `json:"error"`
	Jobs     []jobSummary `json:"jobs"`

	isStdoutTaken bool // by a job's output
}

type jobSummary struct {
	ID     string `json:"job_id"`
	Name   string `json:"name"`
	DryRun bool   `json:"dry_run"`
	Counts struct {
		Written      int64 `json:"written"`
		Skipped      int64 `json:"skipped"`
		DeadLettered int64 `json:"dead_lettered"`
	} `json:"counts"`
	DeadLetters   int               `json:"dead_letters"`
	DriftPaths    int               `json:"drift_paths"`
	NeedsBackfill *string           `json:"needs_backfill"`
	Doubts        []couchflow.Doubt `json:"doubts"`
	Unrepaired    int64             `json:"unrepaired"`
	// Origins is nil unless the job has many.
	Origins *couchflow.OriginSummary `json:"origins,omitempty"`
}

// summarize returns the summary of a run that has ended with runErr.
func summarize(ctx context.Context, manager *jobs.Manager, took time.Duration, runErr error) runSummary {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	summary := runSummary{CaughtUp: runErr == nil, Seconds: took.Round(time.Millisecond).Seconds(), Jobs: []jobSummary{}}
	if runErr != nil {
		summary.Error = new(runErr.Error())
	}
	for _, s := range manager.Statuses() {
		if !s.Enabled {
			continue
		}
		copyStatus, _ := manager.CopyStatus(ctx, s.ID) // Without the checkpoint, it is what the run last knew.
		summary.Jobs = append(summary.Jobs, summarizeJob(s, copyStatus))
		summary.isStdoutTaken = summary.isStdoutTaken || s.Output == "stdout"
	}
	return summary
}

func summarizeJob(s jobs.Status, copyStatus couchflow.CopyStatus) jobSummary {
	job := jobSummary{
		ID: s.ID, Name: s.Name, DryRun: s.Pipeline.DryRun, DeadLetters: s.Pipeline.DeadLetters,
		DriftPaths: len(copyStatus.Drift.Paths), Doubts: append([]couchflow.Doubt{}, copyStatus.Doubts...),
		Unrepaired: copyStatus.Unrepaired(), Origins: s.Pipeline.Origins,
	}
	job.Counts.Written = s.Pipeline.Counts.Written
	job.Counts.Skipped = s.Pipeline.Counts.Skipped
	job.Counts.DeadLettered = s.Pipeline.Counts.DeadLettered
	if copyStatus.NeedsBackfill != "" {
		job.NeedsBackfill = &copyStatus.NeedsBackfill
	}
	return job
}

func (c runCommand) printSummary(summary runSummary) error {
	if c.json && !summary.isStdoutTaken {
		return c.printJSON(summary)
	}
	lines := summary.lines()
	if c.json {
		text, err := json.Marshal(summary)
		if err != nil {
			return err
		}
		lines = []string{string(text)}
	}
	for _, line := range lines {
		if summary.isStdoutTaken {
			c.notify(line)
		} else {
			c.stdout.Printf("%s\n", line)
		}
	}
	return nil
}

func (s runSummary) lines() (lines []string) {
	for _, job := range s.Jobs {
		advice := job.advice(len(s.Jobs) > 1)
		if !s.CaughtUp && job.Counts.Written == 0 && len(advice) == 0 {
			continue // The error says all that there is to say.
		}
		lines = append(lines, job.headline())
		lines = append(lines, advice...)
	}
	if s.CaughtUp {
		lines = append(lines, fmt.Sprintf("Caught up in %.1fs.", s.Seconds))
	}
	return lines
}

func (j jobSummary) headline() string {
	parts := []string{countOf(j.Counts.Written, "change") + " written"}
	if j.Origins != nil {
		parts[0] += " from " + countOf(countOrigins(*j.Origins)-j.Origins.Deleted, "origin")
	}
	if j.Counts.Skipped > 0 {
		parts = append(parts, terminal.Count(j.Counts.Skipped)+" skipped")
	}
	if j.Counts.DeadLettered > 0 {
		parts = append(parts, terminal.Count(j.Counts.DeadLettered)+" dead-lettered")
	}
	line := terminal.Line(j.Name) + ": " + strings.Join(parts, ", ")
	if j.DryRun {
		line += " (a dry run, so nothing was stored)"
	}
	return line
}

// advice returns a line for each thing that a person should look at, with the command for it.
func (j jobSummary) advice(namesJob bool) (lines []string) {
	add := func(finding, command string) {
		if namesJob {
			command += " --job " + j.Name
		}
		lines = append(lines, terminal.Line(fmt.Sprintf("  %s; run: couchflow %s", finding, command)))
	}
	if j.Origins != nil && j.Origins.Failing > 0 {
		add(terminal.Count(j.Origins.Failing)+" of "+countOf(countOrigins(*j.Origins)-j.Origins.Deleted, "origin")+" failed", "status")
	}
	if j.DeadLetters > 0 {
		add("the job has "+countOf(j.DeadLetters, "dead letter"), "dlq list")
	}
	if j.DriftPaths > 0 {
		add("the mapping has no column for "+countOf(j.DriftPaths, "path"), "drift")
	}
	if j.NeedsBackfill != nil {
		add("earlier documents are out of date, since "+*j.NeedsBackfill, "backfill")
	}
	for _, doubt := range j.Doubts {
		add("the copy may differ, since "+string(doubt), "verify")
	}
	if j.Unrepaired > 0 {
		add("the last verification left "+countOf(j.Unrepaired, "difference"), "verify --repair")
	}
	return lines
}
