package jobs

import (
	"context"
	"errors"
	"math"

	"github.com/google/uuid"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// errInterrupted is no failure: its operation ends as canceled, with this as the reason.
var errInterrupted = errors.New("the work was interrupted, since the job has halted, stopped or moved; after a halt, the job's error names the cause; " +
	"when the job runs again, it goes on with the work in another operation, if that is still needed")

// A maintainer shows the work that a pipeline begins unasked as operations. The pipeline itself
// remembers that work, so an operation that is interrupted ends, and the next call makes a new one.
type maintainer struct {
	executor *executor
	def      *definition
	part     part
	pipeline *pipeline
}

func (m *maintainer) Verify(ctx context.Context, opts couchflow.VerifyOptions) (couchflow.Verification, error) {
	return runUnasked(ctx, m, kindVerify, opts.Reason, func(ctx context.Context, t *task) (couchflow.Verification, error) {
		return t.verify(ctx, m.pipeline, opts)
	})
}

func (m *maintainer) Backfill(ctx context.Context, opts couchflow.BackfillOptions) (couchflow.BackfillResult, error) {
	return runUnasked(ctx, m, kindBackfill, opts.Reason, func(ctx context.Context, t *task) (couchflow.BackfillResult, error) {
		return t.backfill(ctx, m.pipeline, opts)
	})
}

// runUnasked runs work as a new operation. It returns [context.Canceled] if someone cancels that operation.
func runUnasked[Result any](
	ctx context.Context, m *maintainer, kind, reason string, work func(context.Context, *task) (Result, error),
) (result Result, err error) {
	e := m.executor
	workCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	op := store.Operation{ID: uuid.NewString(), JobID: m.def.id, Kind: kind, Progress: mustEncode(operationProgress{Reason: reason})}

	// The executor must know the operation before it reads it, or it would take it for that of a dead process.
	e.track(op.ID, &attempt{cancel: cancel, generation: math.MaxInt64})
	defer e.forget(op.ID)
	generation, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) (err error) {
		if err := tx.Enqueue(ctx, op); err != nil {
			return err
		}
		op, err = tx.Claim(ctx, op, e.cluster.id)
		return err
	})
	if err != nil {
		return result, err
	}
	e.track(op.ID, &attempt{cancel: cancel, generation: generation})

	t := &task{builder: e.builder, op: op, def: m.def, part: m.part, pipeline: m.pipeline}
	result, err = work(workCtx, t)
	outcome := err
	if err != nil && workCtx.Err() != nil || errors.Is(err, couchflow.ErrNotRunning) {
		outcome = errInterrupted
	}
	_ = e.finish(workCtx, t.op, result, outcome) // If this fails, the executor ends the operation later.
	switch {
	case err == nil || workCtx.Err() == nil || ctx.Err() != nil:
		return result, err
	case m.isCanceled(ctx, op.ID):
		return result, context.Canceled
	}
	return result, errInterrupted // A peer took this process for dead, which is no reason to drop the work.
}

// isCanceled reports whether someone has canceled an operation. One that was interrupted has an error.
func (m *maintainer) isCanceled(ctx context.Context, operationID string) bool {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	op, _, err := m.executor.cluster.store.Operation(ctx, operationID)
	return err == nil && op.State == store.Canceled && op.Error == ""
}
