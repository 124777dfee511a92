package couchflow

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow/internal/engine/layout"
	"github.com/couchflow/couchflow/internal/errs"
)

// changeoverMark is the Fingerprint of part 0's checkpoint from the first write of a changeover until the last.
const changeoverMark = "changing the number of parts"

// A storedLayout has the own checkpoints of a job's parts, by their index. A missing checkpoint is zero.
// Part 0's checkpoint decides how many parts the job has.
type storedLayout []Checkpoint

// partCount returns the number of parts that a checkpoint records, or 0 if it records none.
func (c Checkpoint) partCount() int {
	count, _ := layout.Count(c.Position)
	return count
}

// admits reports whether count parts may run, given that c is the checkpoint of part 0.
func (c Checkpoint) admits(count int) bool {
	return c.partCount() == count && c.Fingerprint != changeoverMark
}

// isReset reports whether the job must begin again, since one of its parts has no position.
func (l storedLayout) isReset() bool {
	for _, c := range l[:max(l[0].partCount(), 1)] {
		if c.Position == "" {
			return true
		}
	}
	return false
}

func (l storedLayout) lastEpoch() (epoch int64) {
	for _, c := range l {
		epoch = max(epoch, c.Epoch)
	}
	return epoch
}

// A layoutStore reads and resets the checkpoints of all the parts of a job.
type layoutStore struct{ cfg *config }

func layoutsOf(cfg *config) layoutStore { return layoutStore{cfg} }

// loadPart returns the own checkpoint of a part, which is zero if the store has none.
func (s layoutStore) loadPart(ctx context.Context, index int) (Checkpoint, error) {
	saved, err := s.cfg.checkpoints.Load(ctx, PartName(s.cfg.env.Job, index))
	if errors.Is(err, ErrNoCheckpoint) {
		return Checkpoint{}, nil
	}
	return saved, err
}

// loadLayout returns the checkpoints of the pipeline's parts, and of any further parts that may have run.
func (s layoutStore) loadLayout(ctx context.Context) (stored storedLayout, err error) {
	for count := s.cfg.part.total(); len(stored) < maxParts; {
		index := len(stored)
		if index >= count && stored[0].Position != "" {
			break
		}
		saved, err := s.loadPart(ctx, index)
		if err != nil {
			return nil, err
		}
		// A reset has erased the number of parts, so only the checkpoints show where the parts end.
		if index >= count && saved.partCount() == 0 && !saved.FromBeginning {
			break
		}
		if err := s.checkIsPart(ctx, saved, index); err != nil {
			return nil, err
		}
		stored = append(stored, saved)
		count = max(count, saved.partCount())
	}
	return stored, nil
}

// checkIsPart returns an error unless saved is empty, or the own checkpoint of a job of many origins.
func (s layoutStore) checkIsPart(ctx context.Context, saved Checkpoint, index int) error {
	switch count, isLayout := layout.Count(saved.Position); {
	case count > maxParts:
		return fmt.Errorf("%w: the checkpoint %q records %d parts", ErrStateDamaged, saved.Job, count)
	case isLayout || saved.Position == "":
		return nil
	case index == 0:
		return s.cfg.checkKindOfCheckpoint(saved)
	}
	return Fatal(fmt.Errorf("the checkpoint %q belongs to another job, but with %s part %d needs that name; give one of the jobs another id",
		saved.Job, errs.SettingName(ctx, "WithPart"), index))
}

// checkLayout returns an error unless the run may begin from its loaded checkpoint.
func (r *run) checkLayout(ctx context.Context, saved Checkpoint) error {
	switch {
	case r.parts != nil && saved.Position != r.parts.position:
		return errJobReset
	case r.parts != nil || r.cfg.env.DryRun || saved.partCount() == 0 || saved.admits(1):
		return nil
	}
	return Fatal(fmt.Errorf("the job was split into parts, which may still run; to join them, start the job once with %s",
		errs.SettingName(ctx, "WithLease")))
}

// isChangeoverDue reports whether the pipeline was given a part, and the job has last run in another
// number of them. Until the changeover, that part has no checkpoint of its own to read or to record in.
func (p *Pipeline) isChangeoverDue(ctx context.Context) bool {
	cfg := p.cfg
	if cfg.part.count == 0 || cfg.multi == nil || cfg.leaser == nil || cfg.env.DryRun || p.slot.currentRun() != nil {
		return false
	}
	var first Checkpoint
	err := cfg.policies[StageCheckpoint].attempt(ContextWithEnv(ctx, cfg.env), func(ctx context.Context) (err error) {
		first, err = layoutsOf(cfg).loadPart(ctx, 0)
		return err
	})
	return err == nil && first.partCount() != 0 && !first.admits(cfg.part.count) // The caller's run meets a failure too, and reports it.
}
