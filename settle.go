package couchflow

import (
	"context"
	"errors"
	"time"

	"github.com/couchflow/couchflow/internal/engine/optional"
)

// The DLQ is counted at most this often when the run changes it, and at least
// this often in case someone else does.
const (
	minCountInterval = time.Second
	maxCountInterval = 30 * time.Second
)

func (r *run) newDeadLetter(it *item, failure *Error) *DeadLetter {
	letter := &DeadLetter{
		Job:      r.env.Job,
		Change:   *it.change,
		Stage:    failure.Stage,
		Class:    ClassOf(failure),
		Cause:    failure.Err.Error(),
		Attempts: failure.Attempts,
		Replays:  it.replays,
		Lineage:  r.committer.current().Lineage,
		FailedAt: time.Now(),
	}
	if it.source == nil { // The replay got no further than the old letter.
		letter.Lineage = it.lineage
	}
	if r.rereader == nil && it.refusal == nil {
		letter.Original = it.source
	}
	if r.dlqOptions.OmitBodies {
		letter.Change.Doc = nil
	}
	isTransformed := it.at > stepTransform
	if !isTransformed && r.canReadAgain(it, failure) {
		letter.Change.Doc = nil
		letter.Change.Attachments = nil
	}
	return letter
}

// canReadAgain reports whether a replay can get the item's document from the source. If
// it cannot, the dead letter may be all that is left of the document.
func (r *run) canReadAgain(it *item, failure *Error) bool {
	if r.rereader == nil || errors.Is(failure, errSourceReplaced) {
		return false
	}
	source, hasOneOrigin := optional.As[SingleOrigin](r.source)
	if !hasOneOrigin || it.source != nil {
		return true
	}
	origin, _ := source.Origin()
	return origin == it.change.Origin
}

// settle is the work of the last step. It makes the DLQ agree with how each
// document's latest change ended. It deletes blindly, also while the queue seems empty:
// another process may have put a letter there, whose replay would bring back an old state.
func (r *run) settle(ctx context.Context, t *task) {
	var dead []DeadLetter
	var resolved []DocKey
	for _, l := range t.lanes {
		if letter := l.active[len(l.active)-1].letter; letter != nil {
			dead = append(dead, *letter)
		} else {
			resolved = append(resolved, l.key)
		}
	}
	err := r.retry(ctx, t.step.policy, func(ctx context.Context) error {
		if err := r.checkMayWrite(); err != nil {
			return err
		}
		if len(dead) > 0 {
			if err := r.dlq.Put(ctx, dead); err != nil {
				return err
			}
		}
		if len(resolved) > 0 {
			return r.dlq.Delete(ctx, r.env.Job, resolved)
		}
		return nil
	})
	r.dlqChanged.raise()
	if err != nil && ctx.Err() == nil {
		r.halt(err)
	}
	for it := range t.items() {
		it.tried, it.err = true, err
	}
}

func (r *run) countDeadLetters(ctx context.Context) (int, error) {
	n, err := r.dlq.Count(ctx, r.env.Job)
	if err == nil {
		r.monitor.counted(ctx, n)
	}
	return n, err
}

// recount refreshes the size of the DLQ. It is only a figure, so a failure is
// logged and no more.
func (r *run) recount(ctx context.Context) {
	err := r.policies[StageDLQ].attempt(ctx, func(ctx context.Context) error {
		_, err := r.countDeadLetters(ctx)
		return err
	})
	if err != nil && ctx.Err() == nil {
		r.env.Logger.WarnContext(ctx, "could not count the dead letters", "error", err)
	}
}

// keepCounting keeps the size of the DLQ fresh until done is closed.
func (r *run) keepCounting(ctx context.Context, done <-chan struct{}) {
	for {
		var poll <-chan time.Time
		if r.monitor.snapshot().DeadLetters > 0 {
			poll = time.After(maxCountInterval)
		}
		select {
		case <-poll:
		case <-r.dlqChanged:
		case <-done:
			if len(r.dlqChanged) > 0 {
				r.recount(ctx)
			}
			return
		}
		r.recount(ctx)
		sleep(ctx, minCountInterval, done)
	}
}
