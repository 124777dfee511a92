package couchflow

import (
	"cmp"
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
	if o := it.page.origin; o != nil {
		deadLetter.Lineage = o.committer.current().Lineage
	}
	if it.source == nil { // The request did not get the document from the source.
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
		if latest := doc.latest(); latest.deadLetter != nil {
			deadLetters = append(deadLetters, *latest.deadLetter)
		} else if !latest.isNotFound {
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

// A replayer delivers dead letters again, by submitting a request for each.
type replayer struct {
	*runControl
	committer *committer
	notebook  *notebook
	intake    *intake
	dlq       *dlqUpdater
	run       *run // nil unless the job has many origins
}

// A replay is the requests of one replay.
type replay struct {
	submitted []*request
	// withheld counts the dead letters that were left as they are, for the sake of their origins.
	withheld int
	// problems has what was found when each origin was first asked. That is nil if it can be replayed.
	problems map[string]error
}

func (r *replayer) replayAtStart(ctx context.Context) error {
	if err := flow.Await(ctx, r.intake.sourceAnswered); err != nil {
		return err
	}
	return r.submitAll(ctx, &replay{}, "", r.cfg.dlqOptions.MaxReplays)
}

// replayAndWait serves [Pipeline.Replay], on the caller's goroutine. Without keys it replays the dead
// letters of the origin, or all if that is empty. It waits for the source to accept the checkpoint, since
// a source that was reset would report every document as gone.
func (r *replayer) replayAndWait(ctx context.Context, origin string, keys []DocKey) (ReplayResult, error) {
	ctx, cancel := r.untilEnded(ctx)
	defer cancel(nil)

	var work replay
	err := flow.Await(ctx, r.intake.sourceAnswered)
	switch {
	case err != nil:
	case len(keys) == 0:
		err = r.submitAll(ctx, &work, origin, 0)
	case r.run != nil:
		err = r.submitKeysByOrigin(ctx, &work, keys)
	default:
		err = r.submitKeys(ctx, &work, keys)
	}
	total, waitErr := awaitRequests(ctx, work.submitted)
	result := ReplayResult{Resolved: int(total.Delivered + total.Removed + total.Skipped), Failed: int(total.DeadLettered) + work.withheld}
	for _, request := range work.submitted {
		result.Failed += request.countDropped() // Their dead letters stay as they are.
	}
	switch {
	case cmp.Or(waitErr, err) != nil && ctx.Err() != nil:
		err = r.cfg.jobError(context.Cause(ctx))
	case err == nil:
		r.dlq.recount(ctx)
	}
	return result, err
}

// submitAll submits a request for each of the job's dead letters, or for those of one origin. Unless maxReplays
// is 0, it leaves out the dead letters that have failed that many replays.
func (r *replayer) submitAll(ctx context.Context, into *replay, origin string, maxReplays int) error {
	query := DLQQuery{Job: r.cfg.env.Job, Origin: origin, Limit: requestPageSize, OmitBodies: true}
	for {
		deadLetters, err := r.listDeadLetters(ctx, query)
		if err != nil || len(deadLetters) == 0 {
			return err
		}
		query.After = deadLetters[len(deadLetters)-1].Change.Key()
		var changes []Change
		for _, deadLetter := range deadLetters {
			isWanted := origin == "" || deadLetter.Change.Origin == origin
			if isWanted && (maxReplays == 0 || deadLetter.Replays < maxReplays) {
				changes = append(changes, deadLetter.Change)
			}
		}
		if r.run != nil {
			err = r.submitByOrigin(ctx, into, changes)
		} else {
			err = r.submitKeys(ctx, into, keysOf(changes))
		}
		if err != nil {
			return err
		}
	}
}

func keysOf(changes []Change) []DocKey {
	keys := make([]DocKey, len(changes))
	for i := range changes {
		keys[i] = changes[i].Key()
	}
	return keys
}

// submitKeys submits a request for each key.
func (r *replayer) submitKeys(ctx context.Context, into *replay, keys []DocKey) error {
	var docs []Change
	for _, key := range keys {
		if key.ID != "" && (r.cfg.shared == nil || r.cfg.shared.Holds(key)) {
			docs = append(docs, Change{ID: key.ID, Origin: key.Origin})
		}
	}
	// The dead letter may be a backfill's, which a receiver must not take for a repeat of the first delivery.
	resetID := max(r.notebook.ofJob().read().BackfillID, r.committer.current().ResetID)
	submitted, err := r.intake.submitRequests(ctx, requestOptions{kind: requestReplay, resetID: resetID}, docs)
	into.submitted = append(into.submitted, submitted...)
	return err
}

func (c *runControl) listDeadLetters(ctx context.Context, q DLQQuery) (deadLetters []DeadLetter, err error) {
	err = c.retry(ctx, c.cfg.policies[StageDLQ], func(ctx context.Context) (err error) {
		deadLetters, err = c.cfg.dlq.List(ctx, q)
		return err
	})
	return deadLetters, err
}
