package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A sinkWriter does the work of the sink step.
type sinkWriter struct {
	*runControl
	committer   *committer
	notebook    *notebook
	failed      flow.Signal // raised when a whole write has failed
	batchNumber atomic.Int64
}

// writeTask stores the task's items as one batch. If the sink rejects that as a whole, it
// stores them in smaller batches, until each change at fault has been rejected alone.
func (w *sinkWriter) writeTask(ctx context.Context, t *task) {
	items := make([]*item, 0, t.changes)
	bytes := 0
	for it := range t.items() {
		bytes += len(it.change.Doc)
		if bytes > w.cfg.limits.MaxBytes && len(items) > 0 {
			break // One document's history has outgrown the limit in a transformer.
		}
		items = append(items, it)
	}

	search := bisection{size: len(items)}
	for len(items) > 0 {
		n := min(search.nextSize(), len(items))
		isRejected := w.writeBatch(ctx, items[:n])
		search.record(n, isRejected)
		if !isRejected || n == 1 {
			items = withoutBlockedChanges(items[n-1], items[n:])
		}
	}
}

// writeBatch gives each item its result, unless there are several and they were rejected
// together. Any other failure of the whole batch is retried here, in the task's slot, since
// other batches would meet that failure too.
func (w *sinkWriter) writeBatch(ctx context.Context, items []*item) (isRejected bool) {
	checkpoint := w.committer.current()
	batch := Batch{
		Changes: make([]Change, len(items)), Epoch: checkpoint.Epoch,
		Number: w.batchNumber.Add(1), SourceInstance: checkpoint.Instance,
	}
	rereads := map[flow.Revision]bool{}
	instances := map[string]string{}
	for i, it := range items {
		c := &batch.Changes[i]
		*c = *it.change
		c.ResetID = checkpoint.ResetID
		if o := it.page.origin; o != nil {
			ofOrigin := o.committer.current()
			c.ResetID = ofOrigin.ResetID
			if ofOrigin.Instance != deletedInstance {
				instances[c.Origin] = ofOrigin.Instance
			}
		}
		if it.isRequest() {
			c.ResetID = cmp.Or(it.page.request.resetID, c.ResetID)
			rereads[revisionOf(c)] = true
		}
	}
	ctx = flow.WithRereads(ctx, rereads)
	ctx = flow.WithInstances(ctx, instances)

	policy := w.cfg.policies[StageSink]
	var failed map[int]error
	var drift *batchDrift // of the last attempt
	err := w.retry(ctx, policy, func(ctx context.Context) (err error) {
		drift = &batchDrift{changes: batch.Changes}
		failed, err = w.writeOnce(as[DriftReporter](w.cfg.sink).WatchDrift(ctx, drift.add), batch)
		return err
	})
	failure, hasFailedWhole := errors.AsType[*Error](err)
	isRejected = hasFailedWhole && ClassOf(err) == ClassRejected
	if isRejected && len(items) > 1 {
		return true
	}
	for i, it := range items {
		switch {
		case hasFailedWhole:
			it.setResult(failure.Err)
			it.attempts += failure.Attempts - 1 // The scheduler counts the last attempt.
		case failed[i] != nil:
			it.setResult(policy.classify(failed[i]))
		default:
			it.setResult(nil)
		}
	}
	if !hasFailedWhole {
		w.notebook.noteDrift(ctx, drift, items)
	}
	return isRejected
}

func (w *sinkWriter) writeOnce(ctx context.Context, b Batch) (map[int]error, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := w.checkMayWrite(); err != nil {
		return nil, err
	}
	failed, err := splitBatchError(w.cfg.sink.Write(ctx, b), len(b.Changes))
	w.monitor.noteWrite(ctx, b, failed, err)
	if err != nil {
		w.failed.Raise()
	}
	return failed, err
}

// splitBatchError tells the failures of single changes from the failure of a whole batch.
func splitBatchError(err error, batchSize int) (failed map[int]error, wholeErr error) {
	if partial, ok := errors.AsType[*BatchError](errs.SoleCause(err, isBatchError)); ok {
		return partial.Failed, validateBatchError(partial, batchSize)
	}
	if !isSkip(err) {
		return nil, err
	}
	failed = map[int]error{}
	for i := range batchSize {
		failed[i] = err
	}
	return failed, nil
}

func isBatchError(err error) bool {
	_, ok := err.(*BatchError) //nolint:errorlint // SoleCause does the unwrapping.
	return ok
}

// validateBatchError refuses a BatchError that cannot be trusted to mean that the
// changes it does not name are durable.
func validateBatchError(e *BatchError, batchSize int) error {
	if len(e.Failed) == 0 {
		return Fatal(errors.New("the call returned a BatchError that names no change"))
	}
	for i, cause := range e.Failed {
		if i < 0 || i >= batchSize || cause == nil {
			return Fatal(fmt.Errorf("the call returned a BatchError for index %d of %d changes, with cause: %w", i, batchSize, cause))
		}
		_ = cause.Error() // A nil pointer in an error panics here, and not in the scheduler.
	}
	return nil
}

// withoutBlockedChanges drops from the front of rest the later changes of last's document,
// if an earlier change of that document is not stored. They are tried in a later task.
func withoutBlockedChanges(last *item, rest []*item) []*item {
	isBlocked := slices.ContainsFunc(last.doc.active, func(it *item) bool {
		return it.step == stepSink && it.ordinal <= last.ordinal && (!it.wasTried || it.err != nil)
	})
	for isBlocked && len(rest) > 0 && rest[0].doc == last.doc {
		rest = rest[1:]
	}
	return rest
}

// A bisection chooses the sizes of the batches that find the bad changes in a rejected batch.
// One bad change in n costs about log n further writes, and a batch of nothing but bad
// changes about n, half of what plain halving would cost.
type bisection struct {
	size     int  // of the next batch, unless there are suspects
	suspects int  // the number of leading changes that are known to include a bad one
	good     int  // the number of changes written since the last bad one
	foundBad bool // a bad change has been found
}

func (b *bisection) nextSize() int {
	if b.suspects > 0 {
		return max(b.suspects/2, 1)
	}
	return b.size
}

// record takes the result of writing the n leading changes.
func (b *bisection) record(n int, isRejected bool) {
	switch {
	case !isRejected:
		b.good += n
		b.size = b.good
		b.suspects = max(b.suspects-n, 0)
	case n > 1:
		b.suspects = n
	case b.foundBad: // The next bad change is likely to be as far away as this one was.
		*b = bisection{size: max(b.good, 1), foundBad: true}
	default: // The first bad change is often the only one.
		*b = bisection{size: math.MaxInt, foundBad: true}
	}
}
