package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
)

func newDLQReplayCommand(app *app) *cobra.Command {
	return dlqCommand{app}.withDeadLetters(&cobra.Command{
		Use:   "replay [ID...]",
		Short: "Deliver dead letters again",
		Long: `Read the documents of dead letters from the source again, and deliver them. Those
that succeed leave the queue. The others stay, with their new cause, and make the
exit code 1.

A job also replays its dead letters whenever it starts. One that is not enabled
is skipped, unless --job names it.

If a job's output is stdout, the result goes to stderr, apart from the documents.`,
		Example: `  couchflow dlq replay
  couchflow dlq replay order:17
  couchflow dlq replay --job orders --cause 'too long'`,
	}, app.withAPI, dlqCommand{app}.replayDeadLetters)
}

// replayCounts is the outcome of a replay, as the API shows it.
type replayCounts struct {
	Resolved int `json:"resolved"`
	Failed   int `json:"failed"`
}

// A replay delivers a selection of dead letters again, a batch at a time.
type replay struct {
	selection *deadLetterSelection
	bar       *terminal.Bar
	progress  terminal.Progress
	retries   retryNotice
	counts    replayCounts
}

func (c dlqCommand) replayDeadLetters(ctx context.Context, selection *deadLetterSelection) error {
	selection.jobs = c.skipDisabled(selection.api, selection.jobs)
	c.yieldStdout(selection.api, selection.jobs...)
	r := &replay{selection: selection, bar: c.terminal.Bar(), progress: terminal.Progress{Label: "Replaying"}, retries: retryNotice{out: c.stderr}}
	err := selection.eachPage(ctx, func(page []deadLetter) error {
		r.progress.Total += int64(len(page))
		return nil
	})
	if err != nil {
		return err
	}
	if r.progress.Total > 0 {
		c.stderr.Printf("Replaying %s.\n", countOf(r.progress.Total, "dead letter"))
	}
	var failures []error
	for _, job := range selection.jobs {
		failures = append(failures, r.replayJob(ctx, job))
	}
	r.bar.Clear()
	failure := errors.Join(failures...)
	if failure != nil && ctx.Err() != nil {
		failure = fmt.Errorf("interrupted after %s of %s; the others stay in the queue, though a running job finishes the batch that it has begun",
			terminal.Count(r.progress.Done), countOf(r.progress.Total, "dead letter"))
	}

	switch {
	case c.json:
		if err := c.printJSON(r.counts); err != nil {
			return err
		}
	case r.progress.Total == 0:
		c.stdout.Printf("%s\n", selection.none())
	case r.progress.Done > 0 || failure == nil:
		c.stdout.Printf("Resolved %s; %s failed again.\n", countOf(r.counts.Resolved, "dead letter"), terminal.Count(r.counts.Failed))
		if r.counts.Failed > 0 {
			c.stdout.Printf("To see why:\n  %s\n%s\n", c.commandLine("dlq list", c.job), waysOutOfRejection)
		}
	}
	if failure == nil && r.counts.Failed > 0 {
		return errReported
	}
	return failure
}

func (r *replay) replayJob(ctx context.Context, job jobRef) error {
	defer r.retries.watch(ctx, r.selection.api, job)()
	path := "/api/dlq/replay?job_id=" + url.QueryEscape(job.ID)
	for page, err := range r.selection.pagesOf(ctx, job) {
		if err != nil {
			return err
		}
		var ids []string
		for _, letter := range page {
			ids = append(ids, letter.ID)
		}
		for batch := range inBatches(ids) {
			var counts replayCounts
			err := showWhile(r.bar, r.progress, func() error {
				return r.selection.api.call(ctx, http.MethodPost, path, map[string]any{"ids": batch}, &counts)
			})
			if err != nil {
				return fmt.Errorf("replay the dead letters of %s: %w", terminal.Line(job.Name), err)
			}
			r.counts.Resolved += counts.Resolved
			r.counts.Failed += counts.Failed
			r.progress.Done += int64(len(batch))
		}
	}
	return nil
}
