package couchflow

import (
	"context"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/engine/layout"
)

// A changeover gives a job its number of parts, when that has changed or the job is new or reset.
// Its run holds the leases of all old and new parts.
//
// Its first write marks part 0's checkpoint, which then admits no part, and its last records the new
// number there. After a crash between the two, the next run of either layout does it all again.
type changeover struct {
	*partKeeper
	upkeep *upkeep
	// fence is the epoch of the checkpoints that it saves.
	fence int64
}

// fenceOf returns the epoch of the checkpoints of a changeover whose leases have the given epoch.
// It is lower, since a run begins only from a checkpoint of an earlier epoch.
func fenceOf(leaseEpoch int64) int64 { return leaseEpoch - 1 }

// changeOverIfDue does the run's changeover, and gives up the leases of the other parts. The drivers must have started.
func (r *run) changeOverIfDue(ctx context.Context) error {
	if r.parts == nil {
		return nil
	}
	defer r.parts.endChangeover()
	if r.parts.stored == nil {
		return nil
	}
	return changeover{partKeeper: r.parts, upkeep: r.upkeep, fence: fenceOf(r.lease.held.Epoch)}.do(ctx)
}

func (c changeover) do(ctx context.Context) error {
	stored, err := c.reload(ctx)
	if err != nil {
		return err
	}
	count, oldCount, isReset := c.cfg.part.total(), stored[0].partCount(), stored.isReset()
	notes, err := redistributeNotes(stored, count)
	if err != nil {
		return c.cfg.stageError(StageCheckpoint, err)
	}
	first, err := c.begin(ctx, stored[0], isReset)
	if err != nil {
		return err
	}

	if err := c.fenceDrivers(ctx); err != nil {
		return err
	}

	next := first.forRun(c.cfg.env.Job, c.fence, first.Destination)
	next.Position, next.Fingerprint, next.FromBeginning = c.cfg.originsPosition(), "", false
	if isReset {
		c.noteBeginning(ctx, notes, next.Lineage)
	}
	for index := 1; index < len(stored); index++ {
		checkpoint := stored[index] // A part that goes keeps its notes until part 0 has them.
		if index < count {
			checkpoint = next
			checkpoint.Notes = toJSON(notes[index])
		}
		if err := c.save(ctx, index, checkpoint); err != nil {
			return err
		}
	}
	if isReset { // No old part can save an origin any more.
		if _, err := c.resetOrigins(ctx, first); err != nil {
			return err
		}
	}
	next.Notes = toJSON(notes[0])
	if err := c.save(ctx, 0, next); err != nil {
		return err
	}
	c.cfg.env.Logger.InfoContext(ctx, "set the job's number of parts", "parts", count, "parts_before", oldCount, "from_beginning", isReset)

	for index := count; index < len(stored); index++ {
		if err := c.save(ctx, index, Checkpoint{Position: layout.Position(0)}); err != nil {
			return err
		}
	}
	return nil
}

// reload returns the checkpoints as the old parts have left them.
func (c changeover) reload(ctx context.Context) (stored storedLayout, err error) {
	err = c.useStore(ctx, func(ctx context.Context) (err error) {
		stored, err = layoutsOf(c.cfg).loadLayout(ctx)
		return err
	})
	if err == nil && (len(stored) != len(c.stored) || c.checkEpoch(c.own.held.Epoch, stored) != nil) {
		err = c.cfg.stageError(StageCheckpoint, ErrFenced) // The next run takes the right leases.
	}
	return stored, err
}

// begin marks part 0's checkpoint and returns it. An empty position is as good as the mark.
func (c changeover) begin(ctx context.Context, first Checkpoint, isReset bool) (Checkpoint, error) {
	switch {
	case !isReset:
		first.Fingerprint = changeoverMark
	case first.Position != "":
		first = first.ResetTo("")
	}
	first.Job, first.Epoch = c.cfg.env.Job, c.fence
	if err := c.save(ctx, 0, first); err != nil {
		return first, err
	}
	// If the run was frozen before the mark, a part may have started without seeing the mark.
	// That part would have taken one of these leases.
	for _, keeper := range append(slices.Clone(c.others), c.own) {
		if err := c.useStore(ctx, func(ctx context.Context) error { return keeper.renew(ctx, keeper.held.Duration) }); err != nil {
			return first, err
		}
	}
	return first, nil
}

// noteBeginning edits the notes of all parts as a run does that finds its checkpoint without a position.
func (c changeover) noteBeginning(ctx context.Context, all []notes, lineage int64) {
	beginsAfresh := c.upkeep.beginsAfresh(ctx)
	for i := range all {
		n := &all[i]
		n.Settings = c.cfg.hashSettings()
		n.coverWholeFeed()
		n.clearDrift()
		if beginsAfresh {
			n.SettledLineage = lineage
		}
	}
}

// fenceDrivers starts the DLQ and the sink under each other lease, after which they refuse that part's earlier runs.
func (c changeover) fenceDrivers(ctx context.Context) error {
	env := EnvFrom(ctx)
	for _, keeper := range c.others {
		env.Lease = keeper.held
		for _, driver := range []component{componentOf(StageDLQ, c.cfg.dlq), componentOf(StageSink, c.cfg.sink)} {
			start := func(ctx context.Context) error { return driver.starter.Start(ContextWithEnv(ctx, env), env) }
			if err := c.retry(ctx, c.cfg.policies[driver.stage], start); err != nil {
				return err
			}
		}
	}
	return nil
}

// save stores the own checkpoint of a part, which fences off that part's earlier runs.
func (c changeover) save(ctx context.Context, index int, checkpoint Checkpoint) error {
	checkpoint.Job = PartName(c.cfg.env.Job, index)
	checkpoint.Epoch = c.fence
	checkpoint.SavedAt = time.Now()
	return c.useStore(ctx, func(ctx context.Context) error { return c.cfg.checkpoints.Save(ctx, checkpoint) })
}

func (c changeover) useStore(ctx context.Context, call func(context.Context) error) error {
	return c.retry(ctx, c.cfg.policies[StageCheckpoint], call)
}
