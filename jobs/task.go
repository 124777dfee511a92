package jobs

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// progressInterval is the time between two saves of an operation's progress.
const progressInterval = time.Second

// A task is an operation that this process is running.
type task struct {
	builder *builder
	// op has the latest progress.
	op      store.Operation
	def     *definition
	part    part
	request operationRequest
	// pipeline is the job's running pipeline, or nil if the job is not running.
	pipeline  *pipeline
	isInGuest bool
}

// lockJob takes the lease of the task's job on a SQLite state.
func (t *task) lockJob() (unlock func(), err error) {
	unlockJob, err := t.builder.state.LockCheckpoint(t.def.checkpointName())
	if err != nil {
		return nil, err
	}
	return func() {
		if t.isInGuest { // The process that is waiting for the job would halt on a file that is still locked.
			_ = t.builder.stores.Close() // Each write has been flushed.
		}
		unlockJob()
	}, nil
}

// An operationProgress is a [couchflow.Progress] in the form that is stored and shown.
type operationProgress struct {
	Phase  string `json:"phase,omitempty"`
	Done   int64  `json:"done"`
	Total  int64  `json:"total"`
	Reason string `json:"reason,omitempty"`
	Resume string `json:"-"`
}

// keepSavingProgress saves what read returns, whenever that has changed, until stop saves it a last time.
func (t *task) keepSavingProgress(ctx context.Context, read func() (progress operationProgress, isKnown bool)) (stop func()) {
	var saved *operationProgress
	save := func(ctx context.Context) {
		progress, isKnown := read()
		if !isKnown || saved != nil && *saved == progress {
			return
		}
		t.op.Progress = mustEncode(progress)
		t.op.Resume = progress.Resume
		if t.builder.state.SaveProgress(ctx, t.op) == nil { // After a failure, the next turn tries again.
			saved = &progress
		}
	}
	stopSaving := every(ctx, progressInterval, save)
	return func() {
		stopSaving()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
		defer cancel()
		save(ctx)
	}
}

// followProgress returns a callback for the pipeline that saves its progress, and that also calls next if it is set.
func (t *task) followProgress(ctx context.Context, next func(couchflow.Progress)) (onProgress func(couchflow.Progress), stop func()) {
	var latest atomic.Pointer[couchflow.Progress]
	stop = t.keepSavingProgress(ctx, func() (operationProgress, bool) {
		if progress := latest.Load(); progress != nil {
			return operationProgress(*progress), true
		}
		return operationProgress{}, false
	})
	return func(progress couchflow.Progress) {
		latest.Store(&progress)
		if next != nil {
			next(progress)
		}
	}, stop
}

// keepSavingRetries stores the failure that a pipeline is retrying as the operation's error, if a
// guest has asked for the operation. The guest sees no log, and would otherwise wait in silence.
func (t *task) keepSavingRetries(ctx context.Context, built *pipeline) (stop func()) {
	if t.request.Guest == "" {
		return func() {}
	}
	op := store.Operation{ID: t.op.ID, Process: t.op.Process}
	return every(ctx, progressInterval, func(ctx context.Context) {
		latest := ""
		if status := built.Status(); isRetrying(status) {
			latest = mustEncode(operationError{failure: failureOf(status.LastError)})
		}
		if latest != "" || op.Error != "" {
			op.Error = latest
			_ = t.builder.state.SaveError(ctx, op) // The operation's outcome replaces it.
		}
	})
}

// isRetrying reports whether a pipeline is retrying its last error. A pipeline that only carries
// out an operation keeps the state that it had, so the times must tell.
func isRetrying(status couchflow.Status) bool {
	if status.LastError == nil {
		return false
	}
	isHeldUp := couchflow.ClassOf(status.LastError) == couchflow.ClassTransient && status.LastErrorAt.After(status.LastProgress)
	readsFeed := status.State == couchflow.StateCatchingUp || status.State == couchflow.StateFollowing
	return status.State == couchflow.StateRetrying || isHeldUp && !readsFeed
}

// withPipeline calls work with the job's running pipeline, or else with one that it builds for
// that call. The latter may have to wait for the lease of a process that has died.
func withPipeline[Result any](ctx context.Context, t *task, work func(*pipeline) (Result, error)) (result Result, err error) {
	if t.pipeline != nil {
		defer t.keepSavingRetries(ctx, t.pipeline)()
		return work(t.pipeline)
	}
	if _, err := t.builder.checkLocations(ctx, t.def); err != nil {
		return result, err
	}
	built, err := t.builder.buildPart(t.def, t.part)
	if err != nil {
		return result, couchflow.Fatal(err)
	}
	defer func() { err = errors.Join(err, built.components.Close()) }()
	defer t.keepSavingRetries(ctx, built)()

	workLocked := func() (result Result, err error) {
		if t.builder.state.IsSQLite() { // On PostgreSQL, the pipeline takes the lease itself.
			unlock, err := t.lockJob()
			if err != nil {
				return result, err
			}
			defer unlock()
		}
		return work(built)
	}
	result, err = awaitingLease(ctx, t.builder.lease, workLocked)
	return result, t.def.addHints(err)
}
