package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// firstRunGrace is how long Sync waits for the goroutine that is to make the first call of Run.
const firstRunGrace = 5 * time.Second

// Sync returns once everything that the source had at the time of the call is in the sink,
// dead-lettered, or skipped on purpose, while [Pipeline.Run] goes on. So a service can write to the
// source, call Sync, and read its write from the sink. Sync asks the source anew, which takes about
// two requests with package couch. Calls that come meanwhile share the next such round.
//
// On a CouchDB cluster, Sync covers the writes that most copies have acknowledged. It compares the
// copy that the feed reads with the latest 256 updates of other copies, and with earlier updates if
// the feed's copy lacks one of those. It waits while fewer than half of a shard's copies answer.
// On Sync Gateway it covers the writes to every node that reach the feed within 5 seconds.
//
// Sync waits through failures that are being retried, and for a backfill that the pipeline has
// begun by itself, so ctx should have a deadline. A driver or hook of the same pipeline must not call it.
//
// With a [MultiSource], a round sweeps over all the origins. Failing origins are tried once more. If any
// still fail, Sync waits for the others, and returns an error that names them.
//
// Sync returns [ErrNotRunning] if Run has ended, or is not called for the first time within 5 seconds.
// It returns [ErrLeaseHeld] on a standby. For a [SharedSource] its error wraps [errors.ErrUnsupported].
func (p *Pipeline) Sync(ctx context.Context) error {
	if p.cfg.shared != nil {
		return p.cfg.jobError(Fatal(fmt.Errorf("%w: Sync cannot wait for the other processes that share the source", errors.ErrUnsupported)))
	}
	graceEnded := time.After(firstRunGrace)
	for {
		slot := p.slot.watch()
		if slot.current != nil && slot.current.mode.readsFeed() {
			_, err := slot.current.host(ctx, awaitDelivery)
			if !errors.Is(err, errRunStopped) && (err == nil || ctx.Err() == nil) {
				return err
			}
		}
		var gaveUp <-chan time.Time
		switch {
		case slot.isReserved:
		case slot.hasRunEnded:
			return p.notRunningError()
		default:
			gaveUp = graceEnded
		}
		select {
		case <-slot.changed:
		case <-gaveUp:
			return p.notRunningError()
		case <-ctx.Done():
			return p.gaveUpError(context.Cause(ctx))
		}
	}
}

// awaitDelivery is the operation of [Pipeline.Sync].
func awaitDelivery(ctx context.Context, r *run) error {
	if err := r.reader.barrier.await(ctx); err != nil {
		return err
	}
	var originsFailure error
	if r.origins != nil {
		var err error
		if originsFailure, err = r.awaitOrigins(ctx); err != nil {
			return err
		}
	}
	if err := r.intake.await(ctx, &wait{untilDelivered: true}); err != nil {
		return err
	}
	for {
		edited := r.notebook.nextEdit()
		if !r.upkeep.nextChore(choreBackfill).isDue() {
			break
		}
		if err := flow.Await(ctx, edited); err != nil {
			return err
		}
	}
	if err := cmp.Or(r.origins.failure(), originsFailure); err != nil {
		return r.cfg.jobError(fmt.Errorf("all else is delivered, but %w", causeOf(err)))
	}
	return nil
}

// gaveUpError also names the failure that is being retried. It does not wrap that, since an [*Error] stands for a halt.
func (p *Pipeline) gaveUpError(cause error) error {
	err := fmt.Errorf("stopped waiting for the sink to catch up: %w", cause)
	if status := p.Status(); status.State == StateRetrying && status.LastError != nil {
		err = fmt.Errorf("%w; the latest failure: %s", err, status.LastError.Error())
	}
	return p.cfg.jobError(err)
}

// notRunningError also gives the cause, if the pipeline has halted.
func (p *Pipeline) notRunningError() error {
	if status := p.Status(); status.State == StateHalted {
		return fmt.Errorf("%w: %w", p.cfg.jobError(ErrNotRunning), status.LastError)
	}
	return p.cfg.jobError(ErrNotRunning)
}
