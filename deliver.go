package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// deliver is the work of the sink step.
func (r *run) deliver(ctx context.Context, t *task) {
	items := make([]*item, 0, t.count)
	bytes := 0
	for it := range t.items() {
		// One document's history can outgrow the limit in a transformer.
		if bytes += len(it.change.Doc); bytes > r.limits.MaxBytes && len(items) > 0 {
			break
		}
		items = append(items, it)
	}
	r.write(ctx, items)
}

// write stores items as one batch. If that is rejected as a whole, it stores them
// in pieces, so that the culprits stand alone.
func (r *run) write(ctx context.Context, items []*item) {
	for search := (culpritSearch{size: len(items)}); len(items) > 0; {
		n := min(search.next(), len(items))
		rejected := r.writePiece(ctx, items[:n])
		if search.note(n, rejected); !rejected || n == 1 {
			items = withoutOvertakers(items[n-1], items[n:])
		}
	}
}

// writePiece gives each item its result, unless there are several and they were
// rejected together. Another failure of the whole batch is retried here, holding
// the task's turn, since other batches would meet it too.
func (r *run) writePiece(ctx context.Context, items []*item) (rejected bool) {
	batch := Batch{Changes: make([]Change, len(items)), Epoch: r.epoch, Number: r.batches.Add(1), SourceInstance: r.committer.current().Instance}
	resetID := r.committer.current().ResetID
	for i, it := range items {
		batch.Changes[i] = *it.change
		batch.Changes[i].ResetID = resetID
	}

	policy := r.policies[StageSink]
	var failed map[int]error
	err := r.retry(ctx, policy, func(ctx context.Context) (err error) {
		failed, err = r.writeOnce(ctx, batch)
		return err
	})
	failure, whole := errors.AsType[*Error](err)
	if rejected = whole && ClassOf(err) == ClassRejected; rejected && len(items) > 1 {
		return true
	}
	for i, it := range items {
		it.tried, it.err = true, nil
		if whole {
			it.err = failure.Err
			it.attempts += failure.Attempts - 1 // The scheduler counts the last one.
		} else if cause := failed[i]; cause != nil {
			it.err = policy.classify(cause)
		}
	}
	return rejected
}

func (r *run) writeOnce(ctx context.Context, b Batch) (map[int]error, error) {
	if err := cmp.Or(ctx.Err(), r.checkMayWrite()); err != nil {
		return nil, err
	}
	failed, err := interpret(r.sink.Write(ctx, b), len(b.Changes))
	r.monitor.wrote(ctx, b, failed, err)
	return failed, err
}

// interpret tells the failures of single changes from that of a whole batch.
func interpret(err error, size int) (failed map[int]error, whole error) {
	var partial *BatchError
	switch {
	case errors.As(sole(err, isBatchError), &partial):
		return partial.Failed, checkFailures(partial, size)
	case isSkip(err):
		failed = map[int]error{}
		for i := range size {
			failed[i] = ErrSkip
		}
		return failed, nil
	}
	return nil, err
}

func isBatchError(err error) bool {
	_, ok := err.(*BatchError) //nolint:errorlint // sole does the unwrapping.
	return ok
}

// checkFailures refuses a BatchError that cannot be trusted to mean that the
// changes it does not name are durable.
func checkFailures(e *BatchError, size int) error {
	if len(e.Failed) == 0 {
		return Fatal(errors.New("the sink returned a BatchError that names no change"))
	}
	for i, cause := range e.Failed {
		if i < 0 || i >= size || cause == nil {
			return Fatal(fmt.Errorf("the sink returned a BatchError for index %d of %d changes, with cause: %w", i, size, cause))
		}
		_ = cause.Error() // As in attempt.
	}
	return nil
}

// withoutOvertakers drops from the front of rest the later changes of last's
// document, if an earlier one is not stored. They are tried in a later task.
func withoutOvertakers(last *item, rest []*item) []*item {
	for _, it := range last.lane.active {
		if it.at == stepSink && it.ordinal <= last.ordinal && (!it.tried || it.err != nil) {
			for len(rest) > 0 && rest[0].lane == last.lane {
				rest = rest[1:]
			}
			break
		}
	}
	return rest
}
