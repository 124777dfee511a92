package jobs

import (
	"context"

	"github.com/couchflow/couchflow"
)

// Backfill delivers the given documents of a job again, or all of them if there are no keys, as
// [couchflow.Pipeline.Backfill] does. It is an operation like [Manager.Verify], and waits for the result.
func (m *Manager) Backfill(ctx context.Context, id string, keys ...couchflow.DocKey) (result couchflow.BackfillResult, err error) {
	r, job, err := m.findToControl(ctx, id)
	if err != nil {
		return result, err
	}
	operationID, err := r.startBackfill(ctx, job, operationRequest{Keys: keys})
	if err == nil {
		err = r.awaitOperation(ctx, operationID, &result)
	}
	return result, err
}

// startBackfill queues a backfill, and returns the operation's ID.
func (r *reconciler) startBackfill(ctx context.Context, job target, request operationRequest) (string, error) {
	if len(request.Keys) > maxDocIDs {
		return "", invalid("a backfill names at most %d documents, not %d", maxDocIDs, len(request.Keys))
	}
	return r.startResumable(ctx, job, kindBackfill, request, func(ctx context.Context, built *pipeline) error {
		_, err := built.Backfill(ctx, couchflow.BackfillOptions{Keys: request.Keys, Origin: request.Origin})
		return err
	})
}

func runBackfill(ctx context.Context, t *task) (any, error) {
	return withPipeline(ctx, t, func(built *pipeline) (couchflow.BackfillResult, error) {
		return t.backfill(ctx, built, couchflow.BackfillOptions{Keys: t.request.Keys, Origin: t.request.Origin, Resume: t.op.Resume})
	})
}

// backfill runs a backfill, and stores its progress with the operation.
func (t *task) backfill(ctx context.Context, built *pipeline, opts couchflow.BackfillOptions) (couchflow.BackfillResult, error) {
	onProgress, stopSaving := t.followProgress(ctx, opts.OnProgress)
	defer stopSaving()
	opts.OnProgress = onProgress
	return built.Backfill(ctx, opts)
}
