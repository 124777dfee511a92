package jobs

import (
	"cmp"
	"context"
	"errors"

	"github.com/couchflow/couchflow"
)

// A checkpointView is a checkpoint as the API shows it.
type checkpointView struct {
	JobID         string  `json:"job_id"`
	Origin        string  `json:"origin,omitempty"`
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
		return couchflow.Checkpoint{}, noCheckpointsError(def)
	}
	saved, err := checkpoints.Load(def.withKeys(ctx), def.id)
	if errors.Is(err, couchflow.ErrNoCheckpoint) {
		return couchflow.Checkpoint{Job: def.id}, nil
	}
	saved.Job = def.id
	return saved, err
}

func noCheckpointsError(def *definition) error {
	return &refusal{codeNoCheckpoints, cmp.Or(def.err, errors.New("the job keeps no checkpoint, or leaves that to its source"))}
}

// moveCheckpoint sets the position of a job. With an empty position the job reads from the beginning,
// whatever its since says. Only a guest may ask while the job runs; the job then waits for the operation.
func (r *reconciler) moveCheckpoint(ctx context.Context, job target, position string) (checkpointView, error) {
	if position != "" && job.def.hasManyOrigins {
		return checkpointView{}, invalid("the job reads many databases, and each has a position of its own; reset one of them, or the whole job")
	}
	if !r.cluster.isGuest() && r.overview(job).isActive() {
		return checkpointView{}, refuse(codeRunning, "stop the job first")
	}
	if r.supervisor.builder.checkpointsOf(job.def) == nil {
		return checkpointView{}, noCheckpointsError(job.def)
	}
	if r.cluster.isGuest() && position != "" {
		if err := r.supervisor.builder.tryPosition(ctx, job.def, position); err != nil {
			return checkpointView{}, invalid("the checkpoint was not moved, since the source has not accepted that position: %w", err)
		}
	}
	results, err := operate[checkpointView](ctx, r, job, kindCheckpoint, operationRequest{Position: position})
	if err != nil {
		return checkpointView{}, err
	}
	return results[0], nil
}

// tryPosition asks a job's source for the changes after a position, if the source can be asked without a run.
func (b *builder) tryPosition(ctx context.Context, def *definition, position string) error {
	components, err := openComponents(def, nil)
	if err != nil {
		return err
	}
	defer func() { _ = components.Close() }() // Nothing was written.
	counter, canCount := components.Source.(couchflow.BacklogCounter)
	if !canCount {
		return nil
	}
	ctx, cancel := context.WithTimeout(b.dryRunContext(def.withKeys(ctx)), writeTimeout)
	defer cancel()
	_, err = counter.CountBacklog(ctx, couchflow.OpenRequest{Position: position})
	if errors.Is(err, errors.ErrUnsupported) { // The source has taken the position, and only gives no count.
		return nil
	}
	return err
}

func runCheckpointMove(ctx context.Context, t *task) (any, error) {
	view, err := withLease(ctx, t, func(ctx context.Context) (checkpointView, error) { return saveMovedCheckpoint(ctx, t) })
	if errors.Is(err, couchflow.ErrLeaseHeld) {
		return nil, refuse(codeRunning, "a process holds the job's lease; stop the job there, or wait for the lease of a dead process to end")
	}
	return view, err
}

func saveMovedCheckpoint(ctx context.Context, t *task) (checkpointView, error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	if t.request.Guest != "" { // A guest's config file may have another job with the same ID.
		if _, err := t.builder.checkLocations(ctx, t.def); codeOf(err) == codeNameTaken {
			return checkpointView{}, err
		}
	}
	old, err := t.builder.loadCheckpoint(ctx, t.def)
	if err != nil {
		return checkpointView{}, err
	}
	moved := old.ResetTo(t.request.Position)
	if err := t.builder.checkpointsOf(t.def).Save(ctx, moved); err != nil {
		return checkpointView{}, err
	}
	t.builder.logger(t.def).WarnContext(ctx, "the checkpoint was moved through the API", "from", old.Position, "to", moved.Position)
	return viewCheckpoint(moved), nil
}
