package jobs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

const (
	// defaultMaxStall is how long a resumable operation may keep failing without progress.
	defaultMaxStall = 10 * time.Minute
	// longestOperationDelay limits the wait between two attempts, which doubles from [operationRetryDelay].
	longestOperationDelay = 15 * time.Second
)

// isWorthRetrying reports whether an operation that has failed with err may succeed later.
func isWorthRetrying(err error) bool {
	return couchflow.ClassOf(err) == couchflow.ClassTransient && codeOf(err) == "" && !errors.Is(err, errors.ErrUnsupported)
}

// postpone queues a claimed operation again after a transient failure, and waits until its next
// attempt is due. It fails the operation instead if that has stalled for too long.
func (e *executor) postpone(ctx context.Context, op store.Operation, cause error) error {
	stall := e.stalls.addFailure(op)
	shown := failureOf(cause)
	if limit := e.builder.maxStall; time.Since(stall.since) > limit {
		shown.Message = fmt.Sprintf("the operation has made no progress for %s: %s", limit, shown.Message)
		return e.finish(ctx, op, nil, shown.asError(op.JobID))
	}
	op.Error = mustEncode(operationError{failure: shown})
	_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error { return tx.Postpone(ctx, op, e.nextProcess(op)) })
	flow.Sleep(ctx, flow.Backoff(stall.failures, operationRetryDelay, longestOperationDelay), nil)
	return err
}

// postponeForJob counts the failure of a job, which waits to be restarted, as one of its operation.
func (e *executor) postponeForJob(ctx context.Context, op store.Operation, cause error) error {
	op, err := e.claim(ctx, op)
	if err != nil {
		return err
	}
	return e.postpone(ctx, op, cause)
}

// A stall is a series of failures of one operation, with no stored progress between them.
type stall struct {
	resume   string
	since    time.Time
	failures int
}

// A stallTracker has the stalls that this process has seen. Its zero value is ready for use.
type stallTracker struct {
	mu          sync.Mutex
	byOperation map[string]stall
}

// addFailure returns the stall to which an operation's latest failure belongs.
func (t *stallTracker) addFailure(op store.Operation) stall {
	t.mu.Lock()
	defer t.mu.Unlock()
	s, exists := t.byOperation[op.ID]
	if !exists || s.resume != op.Resume {
		s = stall{resume: op.Resume, since: time.Now()}
	}
	s.failures++
	if t.byOperation == nil {
		t.byOperation = map[string]stall{}
	}
	t.byOperation[op.ID] = s
	return s
}

// prune forgets the stalls of operations that have ended, or that wait while their job is offline.
func (t *stallTracker) prune(p *plan) {
	t.mu.Lock()
	defer t.mu.Unlock()
	kept := map[string]stall{}
	for _, op := range p.desired.Operations {
		s, exists := t.byOperation[op.ID]
		if !exists {
			continue
		}
		if job, err := p.find(op.JobID); err == nil && !job.isOffline {
			kept[op.ID] = s
		}
	}
	t.byOperation = kept
}
