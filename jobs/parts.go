package jobs

import (
	"context"
	"errors"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/layout"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// A part is a share of a job's origins. It has a runner, a lease and a checkpoint of its own.
type part struct{ index, count int }

// wholeJob is the only part of a job that is not split.
var wholeJob = part{index: 0, count: 1}

const partsIgnoredWarning = "the job runs as one part, since a state in SQLite has no replicas to spread parts over"

func (p part) has(origin string) bool { return couchflow.PartOf(origin, p.count) == p.index }

// canBeSplit reports whether the job would have a lease for each of its parts.
func (d *definition) canBeSplit(state *store.Store) bool {
	return !state.IsSQLite() && !d.runsEverywhere()
}

// name returns the name under which the target's part is placed, leased and reported.
func (t target) name() string { return couchflow.PartName(t.def.id, t.part.index) }

// partAt returns the target of one of the job's parts. A part beyond the job's count is removed.
func (t target) partAt(index int) target {
	t.part.index = index
	t.isRemoved = t.isRemoved || index >= t.part.count
	if index < len(t.runners) {
		t.runner = t.runners[index]
	} else {
		t.runner = newRunner() // Only a peer has had this part.
	}
	return t
}

// parts returns the targets of the job's parts, including those that may still have to drain here.
func (t target) parts() []target {
	parts := make([]target, len(t.runners))
	for index := range parts {
		parts[index] = t.partAt(index)
	}
	return parts
}

func (t target) hasHaltedHere() bool {
	return slices.ContainsFunc(t.runners, func(r *runner) bool { return r.snapshot().state == StateError })
}

// loadPartCheckpoints returns the checkpoint of each part in which a job has last run. There is at least one.
func (b *builder) loadPartCheckpoints(ctx context.Context, def *definition) ([]couchflow.Checkpoint, error) {
	first, err := b.loadCheckpoint(ctx, def)
	if err != nil {
		return nil, err
	}
	all := []couchflow.Checkpoint{first}
	count, _ := layout.Count(first.Position)       // Any other position is that of a whole job.
	if def.hasManyOrigins && first.FromBeginning { // A reset has erased the count, which the other parts still record.
		second, err := b.loadPartCheckpoint(ctx, def, 1)
		if err != nil {
			return nil, err
		}
		count, _ = layout.Count(second.Position)
	}
	for index := 1; index < count; index++ {
		saved, err := b.loadPartCheckpoint(ctx, def, index)
		if err != nil {
			return nil, err
		}
		all = append(all, saved)
	}
	return all, nil
}

// loadPartCheckpoint returns the checkpoint of one part, which is zero if the part has not saved one.
func (b *builder) loadPartCheckpoint(ctx context.Context, def *definition, index int) (couchflow.Checkpoint, error) {
	saved, err := b.checkpointsOf(def).Load(def.withKeys(ctx), couchflow.PartName(def.id, index))
	if errors.Is(err, couchflow.ErrNoCheckpoint) {
		return couchflow.Checkpoint{}, nil
	}
	return saved, err
}
