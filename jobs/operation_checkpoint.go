package jobs

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/couchflow/couchflow"
)

// A checkpointView is a checkpoint as the API shows it.
type checkpointView struct {
	JobID         string  `json:"job_id"`
	Position      string  `json:"position"`
	FromBeginning bool    `json:"from_beginning"`
	Feed          string  `json:"feed"`
	SavedAt       *string `json:"saved_at"`
}

func viewCheckpoint(c couchflow.Checkpoint) checkpointView {
	return checkpointView{JobID: c.Job, Position: c.Position, FromBeginning: c.FromBeginning, Feed: c.Feed, SavedAt: viewTime(c.SavedAt)}
}

// loadCheckpoint returns a job's checkpoint, which is empty if the job has not saved one.
func (b *builder) loadCheckpoint(ctx context.Context, def *definition) (couchflow.Checkpoint, error) {
	checkpoints := b.checkpointsOf(def)
	if checkpoints == nil {
		reason := cmp.Or(def.err, errors.New("the job keeps no checkpoint, or leaves that to its source"))
		return couchflow.Checkpoint{}, &refusal{codeNoCheckpoints, reason}
	}
	saved, err := checkpoints.Load(def.withKeys(ctx), def.id)
	if errors.Is(err, couchflow.ErrNoCheckpoint) {
		return couchflow.Checkpoint{Job: def.id}, nil
	}
	saved.Job = def.id
	return saved, err
}

// moveCheckpoint sets the position of a job that is not running. With an empty position
// the job reads from the beginning, whatever its since says.
func (r *reconciler) moveCheckpoint(ctx context.Context, job target, position string) (checkpointView, error) {
	if r.overview(job).isActive() {
		return checkpointView{}, refuse(codeRunning, "stop the job first")
	}
	results, err := operate[checkpointView](ctx, r, job, kindCheckpoint, operationRequest{Position: position})
	if err != nil {
		return checkpointView{}, err
	}
	return results[0], nil
}

// runCheckpointMove ties the new checkpoint to no source, so that it also cures a checkpoint that was made for another.
func runCheckpointMove(ctx context.Context, t *task) (any, error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	release, err := t.builder.takeLease(ctx, t.def, writeTimeout)
	if errors.Is(err, couchflow.ErrLeaseHeld) {
		return nil, refuse(codeRunning, "a process holds the job's lease; stop the job there, or wait for the lease of a dead process to end")
	}
	if err != nil {
		return nil, err
	}
	defer release()

	old, err := t.builder.loadCheckpoint(ctx, t.def)
	if err != nil {
		return nil, err
	}
	// With a new feed generation, a replay does not take a document that another source lacks for deleted.
	now := time.Now()
	feedGeneration := max(now.UnixMicro(), old.Lineage+1)
	moved := couchflow.Checkpoint{
		Job: t.def.id, Position: t.request.Position, FromBeginning: t.request.Position == "",
		Lineage: feedGeneration, ResetID: feedGeneration, Notes: old.Notes, Epoch: old.Epoch + 1, SavedAt: now,
	}
	if err := t.builder.checkpointsOf(t.def).Save(ctx, moved); err != nil {
		return nil, err
	}
	t.builder.logger(t.def).WarnContext(ctx, "the checkpoint was moved through the API", "from", old.Position, "to", moved.Position)
	return viewCheckpoint(moved), nil
}

// takeLease keeps a job from running anywhere for a time, or returns [couchflow.ErrLeaseHeld].
func (b *builder) takeLease(ctx context.Context, def *definition, duration time.Duration) (release func(), err error) {
	if b.state.IsSQLite() {
		return b.state.LockCheckpoint(def.checkpointName())
	}
	epoch, err := b.leaser.Acquire(ctx, couchflow.Lease{Job: def.id, Duration: duration})
	if err != nil {
		return nil, err
	}
	return func() {
		_ = b.leaser.Renew(ctx, couchflow.Lease{Job: def.id, Epoch: epoch}) // Otherwise the lease ends by itself.
	}, nil
}
