package couchflow

import (
	"context"
	"errors"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

const (
	minCountInterval = time.Second      // between counts of the DLQ while the run changes it
	maxCountInterval = 30 * time.Second // between counts in case someone else changes it
)

// A dlqUpdater makes dead letters, stores and deletes them, and keeps count of them.
type dlqUpdater struct {
	cfg           *config
	monitor       *monitor
	retrier       *retrier
	control       *runControl
	committer     *committer
	checkMayWrite func() error
	changed       flow.Signal
}

func (u *dlqUpdater) newDeadLetter(it *item, failure *Error) *DeadLetter {
	deadLetter := &DeadLetter{
		Job:      u.cfg.env.Job,
		Change:   *it.change,
		Stage:    failure.Stage,
		Class:    ClassOf(failure),
		Cause:    failure.Err.Error(),
		Attempts: failure.Attempts,
		Replays:  it.replays,
		Lineage:  u.committer.current().Lineage,
		FailedAt: time.Now(),
	}
	if it.source == nil { // The replay got no further than the old dead letter.
		deadLetter.Lineage = it.feedGeneration
	}
	if u.cfg.rereader == nil && it.sourceErr == nil {
		deadLetter.Original = it.source
	}
	if u.cfg.dlqOptions.OmitBodies {
		deadLetter.Change.Doc = nil
	}
	isTransformed := it.step > stepTransform
	if !isTransformed && u.canReread(it, failure) {
		deadLetter.Change.Doc = nil
		deadLetter.Change.Attachments = nil
	}
	return deadLetter
}

// canReread reports whether a replay can get the item's document from the source. If
// it cannot, the dead letter may be all that is left of the document.
func (u *dlqUpdater) canReread(it *item, failure *Error) bool {
	if u.cfg.rereader == nil || errors.Is(failure, errSourceReplaced) {
		return false
	}
	source, hasOneOrigin := optional.As[SingleOrigin](u.cfg.source)
	if !hasOneOrigin || it.source != nil {
		return true
	}
	origin, _ := source.Origin()
	return origin == it.change.Origin
}

// update is the work of the last step. It makes the DLQ agree with how each document's latest
// change ended. It deletes without looking, also while the DLQ seems empty: another process
// may have stored a dead letter, whose replay would bring back an old state.
func (u *dlqUpdater) update(ctx context.Context, t *task) {
	var deadLetters []DeadLetter
	var resolved []DocKey
	for _, doc := range t.docs {
		if deadLetter := doc.latest().deadLetter; deadLetter != nil {
			deadLetters = append(deadLetters, *deadLetter)
		} else {
			resolved = append(resolved, doc.key)
		}
	}
	err := u.retrier.retry(ctx, t.step.policy, func(ctx context.Context) error {
		if err := u.checkMayWrite(); err != nil {
			return err
		}
		if len(deadLetters) > 0 {
			if err := u.cfg.dlq.Put(ctx, deadLetters); err != nil {
				return err
			}
		}
		if len(resolved) > 0 {
			return u.cfg.dlq.Delete(ctx, u.cfg.env.Job, resolved)
		}
		return nil
	})
	u.changed.Raise()
	if err != nil && ctx.Err() == nil {
		u.control.halt(err)
	}
	for it := range t.items() {
		it.setResult(err)
	}
}

func (u *dlqUpdater) count(ctx context.Context) (int, error) {
	n, err := u.cfg.dlq.Count(ctx, u.cfg.env.Job)
	if err == nil {
		u.monitor.setDLQSize(ctx, n)
	}
	return n, err
}

// recount refreshes the size of the DLQ. That is only a figure, so a failure is only logged.
func (u *dlqUpdater) recount(ctx context.Context) {
	err := u.cfg.policies[StageDLQ].attempt(ctx, func(ctx context.Context) error {
		_, err := u.count(ctx)
		return err
	})
	if err != nil && ctx.Err() == nil {
		u.cfg.env.Logger.WarnContext(ctx, "could not count the dead letters", "error", err)
	}
}

// keepCounting keeps the size of the DLQ fresh until done is closed.
func (u *dlqUpdater) keepCounting(ctx context.Context, done <-chan struct{}) {
	for {
		var poll <-chan time.Time
		if u.monitor.snapshot().DeadLetters > 0 {
			poll = time.After(maxCountInterval)
		}
		select {
		case <-poll:
		case <-u.changed:
		case <-done:
			if len(u.changed) > 0 {
				u.recount(ctx)
			}
			return
		}
		u.recount(ctx)
		flow.Sleep(ctx, minCountInterval, done)
	}
}
