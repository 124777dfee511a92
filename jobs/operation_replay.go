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

// replay delivers again a job's dead letters with the request's keys or origin, or all of them, and waits for the outcome.
// Only a guest may ask while the job is not running, and not for a shared source, whose workers each replay their share.
func (r *reconciler) replay(ctx context.Context, job target, request operationRequest) (replayResult, error) {
	needsRun := !r.cluster.isGuest() || job.def.isShared
	switch {
	case job.def.isDryRun || needsRun && r.overview(job).State != StateRunning:
		return replayResult{}, errJobNotRunning
	case job.isOffline:
		return replayResult{}, errOffline
	}
	results, err := operate[replayResult](ctx, r, job, kindReplay, request)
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
	isCountable := total > 0 || t.request.Origin == "" && t.part == wholeJob // A queue counts only a whole job's dead letters.
	if total == 0 && isCountable {
		total, _ = t.builder.dlqOf(t.def).Count(ctx, t.def.id) // The replay reports a queue that cannot be read.
	}
	before := built.Status().Counts.Replayed
	stopSaving := t.keepSavingProgress(ctx, func() (operationProgress, bool) {
		done := built.Status().Counts.Replayed - before
		if !isCountable {
			return operationProgress{Done: done}, true
		}
		return operationProgress{Done: min(done, int64(total)), Total: int64(total)}, true
	})
	defer stopSaving()

	result, err := t.request.replayIn(ctx, built)
	return replayResult{Resolved: result.Resolved, Failed: result.Failed}, err
}

func (r operationRequest) replayIn(ctx context.Context, built *pipeline) (couchflow.ReplayResult, error) {
	if r.Origin != "" {
		return built.ReplayOrigin(ctx, r.Origin)
	}
	return built.Replay(ctx, r.Keys...)
}
