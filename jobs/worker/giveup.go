package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/jobs"
)

// runUnless calls runJobs, and ends it as soon as giveUp returns an error for the jobs' statuses.
func (w *Worker) runUnless(ctx context.Context, runJobs func(context.Context) error, giveUp func([]jobs.Status) error) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error)
	go func() { ended <- runJobs(ctx) }()

	tick := time.Tick(250 * time.Millisecond)
	for {
		select {
		case err := <-ended:
			return err
		case <-tick:
		}
		if reason := giveUp(w.manager.Statuses()); reason != nil && ctx.Err() == nil {
			stop()
			// The run's own error would only repeat the reason, or tell of this stop, so it stays out of the message.
			return errs.WithMessage(errors.Join(reason, <-ended), reason.Error())
		}
	}
}

// isHalted reports whether a job has a failure that no retry can cure.
func isHalted(s jobs.Status) bool { return s.State == jobs.StateError && s.RestartAt.IsZero() }

func isAtWork(s jobs.Status) bool { return s.Enabled && s.State != jobs.StateStopped && !isHalted(s) }

// allHalted returns nil if any job can still make progress. Otherwise it returns an
// error, which includes the errors of the failed jobs.
func allHalted(statuses []jobs.Status) error {
	var failures error
	for _, s := range statuses {
		if isAtWork(s) {
			return nil
		}
		if isHalted(s) {
			failures = errors.Join(failures, s.Err)
		}
	}
	if failures == nil {
		return errors.New("every job is stopped or not enabled, and no API is served to change that")
	}
	return failures
}

// A startWatch notices jobs that fail from their start on.
type startWatch struct {
	timeout      time.Duration
	failingSince map[string]time.Time // by job ID
}

// allStuck returns the jobs' failures once every job that is still at work has been failing to start for the timeout.
func (w *startWatch) allStuck(statuses []jobs.Status) error {
	var failures []error
	atWork, stuck := 0, 0
	for _, s := range statuses {
		if isHalted(s) {
			failures = append(failures, s.Err)
		}
		if !isAtWork(s) {
			continue
		}
		atWork++
		cause := startFailure(s)
		if cause == nil {
			continue
		}
		if w.failingSince[s.ID].IsZero() {
			w.failingSince[s.ID] = time.Now()
		}
		if time.Since(w.failingSince[s.ID]) >= w.timeout {
			stuck++
			failures = append(failures, fmt.Errorf("gave up after retrying for %v: %w", w.timeout, errs.WithRemedies(cause, errs.NetworkRemedy)))
		}
	}
	if stuck == 0 || stuck < atWork {
		return nil
	}
	return errors.Join(failures...)
}

// startFailure returns the error that a job is retrying, if the job has not read anything yet.
func startFailure(s jobs.Status) error {
	p := s.Pipeline
	hasRead := p.CaughtUp || p.Counts.Read+p.Counts.Replayed+p.Counts.Backfilled > 0
	isRetrying := s.State == jobs.StateError || p.State == couchflow.StateRetrying
	if hasRead || !isRetrying {
		return nil
	}
	return cmp.Or(s.Err, p.LastError)
}
