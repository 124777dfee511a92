package couchflow

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	minCountInterval = time.Second      // between counts of the DLQ while the run changes it
	maxCountInterval = 30 * time.Second // between counts in case someone else changes it
)

// A dlqUpdater makes dead letters, stores and deletes them, and keeps count of them.
type dlqUpdater struct {
	*runControl
	committer  *committer
	changed    flow.Signal
	hasEntries atomic.Bool // as of the last count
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
	isOfOtherOrigin := it.source == nil && u.cfg.hasOneOrigin && u.cfg.env.Origin != it.change.Origin
	return u.cfg.rereader != nil && !isOfOtherOrigin && !errors.Is(failure, errSourceReplaced)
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
	err := u.retry(ctx, t.step.policy, func(ctx context.Context) error {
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
		u.halt(err)
	}
	for it := range t.items() {
		it.setResult(err)
	}
}

func (u *dlqUpdater) count(ctx context.Context) error {
	n, err := u.cfg.dlq.Count(ctx, u.cfg.env.Job)
	if err == nil {
		u.hasEntries.Store(n > 0)
		u.monitor.setDLQSize(ctx, n)
	}
	return err
}

// recount refreshes the size of the DLQ. That is only a figure, so a failure is only logged.
func (u *dlqUpdater) recount(ctx context.Context) {
	if err := u.cfg.policies[StageDLQ].attempt(ctx, u.count); err != nil && ctx.Err() == nil {
		u.cfg.env.Logger.WarnContext(ctx, "could not count the dead letters", "error", err)
	}
}

// keepCounting keeps the size of the DLQ fresh until done is closed.
func (u *dlqUpdater) keepCounting(ctx context.Context, done <-chan struct{}) {
	for {
		var poll <-chan time.Time
		if u.hasEntries.Load() {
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
