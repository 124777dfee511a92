package jobs

import (
	"context"

	"github.com/couchflow/couchflow"
)

func viewOriginCheckpoint(c couchflow.OriginCheckpoint) checkpointView {
	view := viewCheckpoint(c.Checkpoint)
	view.Origin = c.Origin
	return view
}

// resetOrigin makes a job read one of its origins from the beginning. A running job need not be stopped.
func (r *reconciler) resetOrigin(ctx context.Context, job target, origin string) (checkpointView, error) {
	if job.def.isDryRun {
		return checkpointView{}, refuse(codeReadOnly, "the job is a dry run, which moves no checkpoint")
	}
	if _, err := r.supervisor.builder.loadOrigin(ctx, job.def, origin); err != nil {
		return checkpointView{}, err
	}
	results, err := operate[checkpointView](ctx, r, job, kindResetOrigin, operationRequest{Origin: origin})
	if err != nil {
		return checkpointView{}, err
	}
	return results[0], nil
}

func runOriginReset(ctx context.Context, t *task) (any, error) {
	return withPipeline(ctx, t, func(built *pipeline) (checkpointView, error) {
		if err := built.ResetOrigin(ctx, t.request.Origin); err != nil {
			return checkpointView{}, err
		}
		t.builder.logger(t.def).WarnContext(ctx, "the checkpoint of an origin was reset through the API", "origin", t.request.Origin)
		return checkpointView{JobID: t.def.id, Origin: t.request.Origin, FromBeginning: true}, nil
	})
}
