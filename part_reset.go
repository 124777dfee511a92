package couchflow

import (
	"context"
	"errors"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A job with parts is reset once the own checkpoint of any part has no position. A part other than 0
// passes that on to part 0's checkpoint, which all the parts watch. When they have stopped, a
// [changeover] deletes the checkpoints of the origins.

// errJobReset ends the run of a part. Another run follows.
var errJobReset = errs.WithMessage(ErrFenced, "the job's checkpoint was reset or deleted")

// checkPartExists keeps the save of a part from bringing back a checkpoint that was deleted.
func (s layoutStore) checkPartExists(ctx context.Context) error {
	if s.cfg.part.total() == 1 {
		return nil
	}
	own, err := s.loadPart(ctx, s.cfg.part.index)
	if err == nil && own.Position == "" {
		return errJobReset
	}
	return err
}

// watchForReset restarts the run once the job is reset. It returns then, or when ctx ends.
func (k *partKeeper) watchForReset(ctx context.Context) {
	check := func(ctx context.Context) error {
		first, err := layoutsOf(k.cfg).loadPart(ctx, 0)
		switch {
		case err != nil:
			return err
		case !first.admits(k.cfg.part.total()):
			return errJobReset
		case k.cfg.part.index == 0:
			return nil
		}
		return layoutsOf(k.cfg).checkPartExists(ctx)
	}
	// Any other failure can wait for the next round, since a reset takes effect only under this run's lease.
	for flow.Sleep(ctx, k.cfg.leaseDuration/4, nil) {
		if errors.Is(k.own.policy().attempt(ctx, check), errJobReset) {
			k.cfg.env.Logger.WarnContext(ctx, "the job was reset, so this part begins again")
			k.restart()
			return
		}
	}
}

// resetThroughPart replaces the checkpoint of a part other than 0 with one that is reset, and resets the job.
func (s layoutStore) resetThroughPart(ctx context.Context, old, next Checkpoint) error {
	if err := s.checkIsPart(ctx, old, s.cfg.part.index); err != nil {
		return err
	}
	if err := s.cfg.checkpoints.Save(ctx, next); err != nil {
		return err
	}
	return s.resetFirstPart(ctx)
}

// resetFirstPart resets part 0's checkpoint for another part, whose own has been reset. That part lacks
// the lease of part 0, so a run of part 0 that is just starting may undo this. If so, the part's
// own checkpoint still asks for the reset when the part next starts.
func (s layoutStore) resetFirstPart(ctx context.Context) error {
	first, err := s.loadPart(ctx, 0)
	if err != nil || first.Position == "" {
		return err
	}
	err = s.cfg.checkpoints.Save(ctx, first.ResetTo(""))
	if errors.Is(err, ErrFenced) {
		return Transient(errors.New("another run of part 0 has begun during the reset"))
	}
	return err
}
