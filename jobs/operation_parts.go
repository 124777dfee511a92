package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// A partCursor says how far an operation has come in a job of several parts. The operation visits
// the parts that it concerns in their order, each in the process that has that part.
type partCursor struct {
	// Index and Count name the part whose turn it is. The operation's Resume belongs to that part.
	Index int `json:"index"`
	Count int `json:"count"`
	// Sum is the result of the earlier parts.
	Sum json.RawMessage `json:"sum,omitempty"`
}

func (c partCursor) part() part { return part{index: c.Index, count: max(c.Count, 1)} }

// requestOf returns the request of an unfinished operation, as far as that can be read.
func requestOf(op store.Operation) (request operationRequest) {
	_ = json.Unmarshal([]byte(op.Request), &request) // The operation fails with that error when it runs.
	return request
}

// currentPart returns the part whose turn it is if the job has count parts. Under a new count, the operation starts over.
func (r operationRequest) currentPart(count int) part {
	if at := r.Cursor.part(); at.count == count {
		return at
	}
	first, _ := r.partAfter(part{index: -1, count: count})
	return first
}

// partAfter returns the next part that the request concerns, if there is one.
func (r operationRequest) partAfter(p part) (next part, exists bool) {
	origins := r.origins()
	for index := p.index + 1; index < p.count; index++ {
		next = part{index: index, count: p.count}
		if len(origins) == 0 || slices.ContainsFunc(origins, next.has) {
			return next, true
		}
	}
	return part{}, false
}

// origins returns the origins that the request names, or none if it is about all of them.
func (r operationRequest) origins() []string {
	if r.Origin != "" {
		return []string{r.Origin}
	}
	var origins []string
	for _, key := range r.Keys {
		origins = append(origins, key.Origin)
	}
	return slices.Compact(origins)
}

func (r operationRequest) keysIn(p part) []couchflow.DocKey {
	return slices.DeleteFunc(slices.Clone(r.Keys), func(key couchflow.DocKey) bool { return !p.has(key.Origin) })
}

// enterPart points the cursor of a claimed operation at a part. If the job's count has changed,
// that drops what the operation has found so far.
func (e *executor) enterPart(ctx context.Context, op store.Operation, p part) (store.Operation, error) {
	request := requestOf(op)
	if request.Cursor.part() == p {
		return op, nil
	}
	request.Cursor = partCursor{Index: p.index, Count: p.count}
	op.Request = mustEncode(request)
	op.Resume = ""
	_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error {
		if err := tx.Rewrite(ctx, op); err != nil {
			return err
		}
		return tx.DeleteDifferences(ctx, op.ID)
	})
	return op, err
}

// leavePart adds a part's result to its operation, and passes that on to the next part or finishes it.
func (e *executor) leavePart(ctx context.Context, op store.Operation, result any) (err error) {
	request := requestOf(op)
	add := operationKinds[op.Kind].add
	if add != nil && request.Cursor.Sum != nil {
		result, err = add(request.Cursor.Sum, result)
	}
	next, hasNext := request.partAfter(request.Cursor.part())
	if err != nil || add == nil || !hasNext {
		return e.finish(ctx, op, result, err)
	}

	request.Cursor = partCursor{Index: next.index, Count: next.count, Sum: json.RawMessage(mustEncode(result))}
	op.Request = mustEncode(request)
	return keepTrying(ctx, func() error { // The alternative is to repeat the part's work.
		_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error {
			if err := tx.Rewrite(ctx, op); err != nil {
				return err
			}
			return tx.Requeue(ctx, op.ID, e.cluster.id, e.nextProcess(op))
		})
		if errors.Is(err, store.ErrNotClaimed) { // It was canceled or taken over, or an earlier attempt did take effect.
			return nil
		}
		return err
	})
}

// adding returns an [operationKind.add] for results of one type.
func adding[Result any](sum func(a, b Result) Result) func(json.RawMessage, any) (any, error) {
	return func(stored json.RawMessage, result any) (any, error) {
		var earlier, latest Result
		err := errors.Join(json.Unmarshal(stored, &earlier), json.Unmarshal([]byte(mustEncode(result)), &latest))
		return sum(earlier, latest), err
	}
}

func sumReplays(sum, other replayResult) replayResult {
	sum.add(other)
	return sum
}

func sumVerifications(sum, other couchflow.Verification) couchflow.Verification {
	sum.Add(other)
	return sum
}

func sumBackfills(sum, other couchflow.BackfillResult) couchflow.BackfillResult {
	sum.Delivered += other.Delivered
	sum.Removed += other.Removed
	sum.Skipped += other.Skipped
	sum.DeadLettered += other.DeadLettered
	sum.NotFound += other.NotFound
	sum.Unfinished = strings.TrimPrefix(strings.TrimSuffix(sum.Unfinished+"; "+other.Unfinished, "; "), "; ")
	return sum
}
