package jobs

import (
	"context"

	"github.com/couchflow/couchflow"
)

type replayResult struct {
	Resolved int `json:"resolved"`
	Failed   int `json:"failed"`
}

func (r *replayResult) add(other replayResult) {
	r.Resolved += other.Resolved
	r.Failed += other.Failed
}

// replay delivers a job's dead letters with the given keys again, or all of them, and waits for the outcome.
// Only a guest may ask while the job is not running, and not for a shared source, whose workers each replay their share.
func (r *reconciler) replay(ctx context.Context, job target, keys ...couchflow.DocKey) (replayResult, error) {
	needsRun := !r.cluster.isGuest() || job.def.isShared
	switch {
	case job.def.isDryRun || needsRun && r.overview(job).State != StateRunning:
		return replayResult{}, errJobNotRunning
	case job.isOffline:
		return replayResult{}, errOffline
	}
	results, err := operate[replayResult](ctx, r, job, kindReplay, operationRequest{Keys: keys})
	var sum replayResult
	for _, result := range results {
		sum.add(result)
	}
	return sum, err
}

func runReplay(ctx context.Context, t *task) (any, error) {
	if t.pipeline == nil && (t.request.Guest == "" || t.def.isShared) {
		return nil, errJobNotRunning
	}
	return withPipeline(ctx, t, func(built *pipeline) (replayResult, error) { return t.replay(ctx, built) })
}

// replay counts its progress in dead letters that have been queued for delivery.
func (t *task) replay(ctx context.Context, built *pipeline) (replayResult, error) {
	total := len(t.request.Keys)
	if total == 0 {
		total, _ = t.builder.dlqOf(t.def).Count(ctx, t.def.id) // The replay reports a queue that cannot be read.
	}
	before := built.Status().Counts.Replayed
	stopSaving := t.keepSavingProgress(ctx, func() (operationProgress, bool) {
		done := built.Status().Counts.Replayed - before
		return operationProgress{Done: min(done, int64(total)), Total: int64(total)}, true
	})
	defer stopSaving()

	result, err := built.Replay(ctx, t.request.Keys...)
	return replayResult{Resolved: result.Resolved, Failed: result.Failed}, err
}
