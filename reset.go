package couchflow

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// Reset makes the job read its whole feed again, from the very beginning, even if the source is
// configured to start later. It returns once that is saved in the checkpoint. A running pipeline
// first delivers what it has read, and then starts again without Run returning.
//
// Reset needs only the checkpoint store, and so also cures [ErrSourceReset], [ErrSourceChanged] and
// [ErrDestinationReset]. It empties neither the sink nor the DLQ. The changes get a new [Change.ResetID].
// To deliver only the present documents again, [Pipeline.Backfill] is enough.
//
// With [WithPart] it resets the whole job, whose other parts stop and begin again by themselves.
//
// While another process holds the job's lease, Reset returns [ErrLeaseHeld]. For a [SharedSource] its
// error wraps [errors.ErrUnsupported].
func (p *Pipeline) Reset(ctx context.Context) error {
	switch {
	case p.cfg.env.DryRun:
		return p.cfg.jobError(Fatal(errors.New("a dry run cannot reset the checkpoint")))
	case p.cfg.shared != nil:
		return p.cfg.jobError(Fatal(fmt.Errorf("%w: the source keeps its own positions, so move them there", errors.ErrUnsupported)))
	}
	for ctx.Err() == nil {
		if err := p.resetInOneRun(ctx); !errors.Is(err, errRunStopped) {
			return err
		}
	}
	return p.cfg.jobError(fmt.Errorf("stopped waiting for the reset: %w", context.Cause(ctx)))
}

// ResetTo returns the checkpoint that replaces c to make a job read on from a position, or from the
// very beginning if that is empty. It is tied to no source or destination, has a new Lineage and
// ResetID, and keeps the Notes. Its Epoch fences off the run that saved c.
//
// Save it only while nothing runs the job. [Pipeline.Reset] does all that for the beginning.
func (c Checkpoint) ResetTo(position string) Checkpoint {
	next := Checkpoint{
		Job: c.Job, Position: position, FromBeginning: position == "",
		Lineage: c.Lineage, Notes: c.Notes, Epoch: c.Epoch + 1, SavedAt: time.Now(),
	}
	next.beginGeneration()
	return next
}

// resetInOneRun returns errRunStopped if the reset is not over, and should be tried in another run.
func (p *Pipeline) resetInOneRun(ctx context.Context) error {
	result := make(chan error, 1)
	own, ownCtx := newRun(ctx, p, modeReset)
	defer own.stop()
	current, changed := p.slot.offer(own)
	reset := func(r *run) { result <- r.resetCheckpoint(ctx) }

	switch {
	case current == own:
		own.lastWork.Store(&reset)
		_, err := own.execute(ownCtx)
		p.slot.withdraw(own)
		if err != nil {
			return err
		}
	case current == nil || !current.mode.readsFeed():
		_ = flow.Await(ctx, changed) // The caller checks ctx.
	default:
		if err := current.awaitLease(ctx); errors.Is(err, ErrLeaseHeld) {
			return err
		}
		if ctx.Err() == nil && current.lastWork.CompareAndSwap(nil, &reset) {
			current.restart()
		}
		_ = flow.Await(ctx, changed) // The caller checks ctx.
	}
	select {
	case err := <-result:
		return err
	default:
		return errRunStopped
	}
}

// resetCheckpoint replaces the stored checkpoint. The run must have saved its own for the last time.
func (r *run) resetCheckpoint(ctx context.Context) error {
	cfg := r.cfg
	ctx = ContextWithEnv(ctx, r.env)
	err := cfg.policies[StageCheckpoint].attempt(ctx, func(ctx context.Context) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := as[Starter](cfg.checkpoints).Start(ctx, r.env); err != nil {
			return err
		}
		old, err := cfg.loadCheckpoint(ctx)
		if err != nil {
			return err
		}
		if err := r.checkMayWrite(); err != nil {
			return err
		}
		next := old.ResetTo("")
		next.Job = cfg.checkpointName()
		if r.lease == nil {
			next.Epoch = max(r.committer.epochs.next(), next.Epoch)
		} else {
			next.Epoch = r.env.Lease.Epoch
		}
		if cfg.part.index > 0 {
			return layoutsOf(cfg).resetThroughPart(ctx, old, next)
		}
		return cfg.checkpoints.Save(ctx, next)
	})
	if err != nil {
		return cfg.stageError(StageCheckpoint, err)
	}
	r.monitor.noteCheckpointLoaded("", 0)
	cfg.env.Logger.WarnContext(ctx, "the checkpoint was reset, so the job will read its feed from the beginning")
	return nil
}
