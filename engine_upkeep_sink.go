package couchflow

import (
	"context"
	"errors"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// sinkServerInterval is how often a sink is asked whether its server has restarted.
const sinkServerInterval = 5 * time.Minute

// checkSinkServer raises a doubt if the sink's server is not the one that the notes know.
func (u *upkeep) checkSinkServer(ctx context.Context) error {
	if !u.cfg.hasUpkeep() {
		return nil
	}
	instance, err := as[ServerIdentifier](u.cfg.sink).ServerInstance(ctx)
	if err != nil {
		return err
	}
	if instance != "" {
		instance = shortHash(instance)
	}
	known := u.notebook.read().SinkServer
	if instance == known {
		return nil
	}
	if known != "" {
		u.notebook.noteDoubts(ctx, DoubtServerRestart)
	}
	u.notebook.edit(func(n *notes) { n.SinkServer = instance })
	return nil
}

// watchSinkServer calls checkSinkServer now and then, and soon after a failed write, until ctx ends.
func (u *upkeep) watchSinkServer(ctx context.Context) {
	if _, ok := optional.As[ServerIdentifier](u.cfg.sink); !ok {
		return
	}
	for failures := 0; ; {
		if failures == 0 {
			flow.Sleep(ctx, sinkServerInterval, u.writeFailed)
		}
		if !flow.Sleep(ctx, flow.Backoff(failures+1, time.Second, 30*time.Second), nil) {
			return
		}
		failures++
		if u.cfg.policies[StageSink].attempt(ctx, u.checkSinkServer) == nil { // Writes report an outage.
			failures = 0
		}
	}
}

// watchesForEmptySink reports whether the job can tell that its sink was emptied, and can verify it then.
func (c *config) watchesForEmptySink() bool {
	_, canTell := optional.As[EmptyChecker](c.sink)
	return canTell && c.hasUpkeep() && c.checkVerifiable() == nil
}

// checkSinkEmptied raises a doubt if the sink has lost all its documents while the job was stopped,
// as when someone has deleted its file or dropped its tables. The job must be resuming from a position.
func (u *upkeep) checkSinkEmptied(ctx context.Context) error {
	if !u.cfg.watchesForEmptySink() {
		return nil
	}
	isEmpty, err := as[EmptyChecker](u.cfg.sink).IsEmpty(ctx)
	if errors.Is(err, errors.ErrUnsupported) || ClassOf(err) == ClassFatal {
		return nil // An account that may only write needs no answer.
	}
	if err != nil {
		return err
	}
	if n := u.notebook.read(); isEmpty && n.HasWritten && n.Backfill == nil { // A new destination gets a backfill.
		u.notebook.noteDoubts(ctx, DoubtEmptied)
	}
	u.notebook.edit(func(n *notes) { n.HasWritten = !isEmpty })
	return nil
}

// beginsAfresh reports whether a job without a position has nothing in its sink from an earlier
// reading of the feed. A job that stores no checkpoint can never tell, and is taken to begin afresh.
func (u *upkeep) beginsAfresh(ctx context.Context) bool {
	if !u.cfg.hasUpkeep() || u.cfg.checkVerifiable() != nil {
		return false
	}
	if !u.cfg.hasCheckpointStore() {
		return true
	}
	if u.cfg.multi != nil { // A listing has only one origin's documents.
		return u.isSinkEmpty(ctx)
	}
	isEmpty := true
	err := u.cfg.policies[StageSink].attempt(ctx, func(ctx context.Context) error {
		for _, t := range u.cfg.targets {
			for _, err := range t.verifier.List(ctx, DepthRevisions) {
				isEmpty = false
				return err
			}
		}
		return nil
	})
	return err == nil && isEmpty
}

// isSinkEmpty returns false if the sink cannot tell.
func (u *upkeep) isSinkEmpty(ctx context.Context) (isEmpty bool) {
	err := u.cfg.policies[StageSink].attempt(ctx, func(ctx context.Context) (err error) {
		isEmpty, err = as[EmptyChecker](u.cfg.sink).IsEmpty(ctx)
		return err
	})
	return err == nil && isEmpty
}
