package couchflow

import (
	"context"
	"errors"
	"slices"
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

// replayPageSize is how many replay requests are submitted at a time.
const replayPageSize = 256

var errSourceReplaced = errors.New(
	"the source no longer shows the document, and may have been replaced since it failed; delete this entry if it is not needed")

// A replayer delivers dead letters again. For each it submits a replay request: an item that
// has only the document's key, and that the reread step turns into a change.
type replayer struct {
	*runControl
	committer *committer
	intake    *intake
	processor *processor
	dlq       *dlqUpdater
}

// A replayOutcome is the result of one page of replay requests, to be read once done is closed.
type replayOutcome struct {
	result ReplayResult
	done   chan struct{}
	// isCanceled is set if a stop dropped one of the requests. Then done is never closed.
	isCanceled bool
}

func (o *replayOutcome) add(request *item, isDeadLettered bool) {
	switch {
	case isDeadLettered:
		o.result.Failed++
	case request.replays > 0 || request.outcome == outcomeSuperseded:
		o.result.Resolved++
	}
}

func (r *replayer) replayAtStart(ctx context.Context) error {
	_, err := r.submitAll(ctx, r.cfg.dlqOptions.MaxReplays)
	return err
}

// replayAndWait serves [Pipeline.Replay], on the caller's goroutine.
func (r *replayer) replayAndWait(ctx context.Context, keys []DocKey) (total ReplayResult, err error) {
	ctx, cancel := r.untilEnded(ctx)
	defer cancel(nil)

	var outcomes []*replayOutcome
	if len(keys) == 0 {
		outcomes, err = r.submitAll(ctx, 0)
	} else {
		outcomes, err = r.submitKeys(ctx, keys)
	}
	for _, outcome := range outcomes {
		if waitErr := flow.Await(ctx, outcome.done); waitErr != nil && !flow.IsClosed(outcome.done) {
			err = waitErr
			break
		}
		total.Resolved += outcome.result.Resolved
		total.Failed += outcome.result.Failed
	}
	switch {
	case err == nil:
		r.dlq.recount(ctx)
	case ctx.Err() != nil:
		err = r.cfg.jobError(context.Cause(ctx))
	}
	return total, err
}

// submitAll submits a request for each of the job's dead letters. Unless maxReplays is 0,
// it leaves out the dead letters that have failed that many replays.
func (r *replayer) submitAll(ctx context.Context, maxReplays int) (outcomes []*replayOutcome, err error) {
	if err := flow.Await(ctx, r.intake.sourceAnswered); err != nil {
		return nil, err
	}
	query := DLQQuery{Job: r.cfg.env.Job, Limit: replayPageSize, OmitBodies: true}
	for {
		deadLetters, err := r.list(ctx, query)
		if err != nil || len(deadLetters) == 0 {
			return outcomes, err
		}
		query.After = deadLetters[len(deadLetters)-1].Change.Key()
		var keys []DocKey
		for _, deadLetter := range deadLetters {
			if maxReplays == 0 || deadLetter.Replays < maxReplays {
				keys = append(keys, deadLetter.Change.Key())
			}
		}
		submitted, err := r.submitKeys(ctx, keys)
		outcomes = append(outcomes, submitted...)
		if err != nil {
			return outcomes, err
		}
	}
}

// submitKeys submits a request for each key. It waits for the source to accept the
// checkpoint, since a source that was reset would report every document as gone.
func (r *replayer) submitKeys(ctx context.Context, keys []DocKey) (outcomes []*replayOutcome, err error) {
	if err := flow.Await(ctx, r.intake.sourceAnswered); err != nil {
		return nil, err
	}
	keys = slices.DeleteFunc(slices.Clone(keys), func(key DocKey) bool {
		return key.ID == "" || r.cfg.shared != nil && !r.cfg.shared.Holds(key)
	})
	for chunk := range slices.Chunk(keys, replayPageSize) {
		requests := make([]Change, len(chunk))
		for i, key := range chunk {
			requests[i] = Change{ID: key.ID, Origin: key.Origin}
		}
		p := newPage(Page{Changes: requests})
		p.replay = &replayOutcome{done: make(chan struct{})}
		for _, it := range p.items {
			it.source = nil
		}
		if err := r.intake.budget.waitForRoom(ctx); err != nil {
			return outcomes, err
		}
		if err := r.intake.submit(ctx, p); err != nil {
			return outcomes, err
		}
		outcomes = append(outcomes, p.replay)
	}
	return outcomes, nil
}

func (r *replayer) list(ctx context.Context, q DLQQuery) (deadLetters []DeadLetter, err error) {
	err = r.retry(ctx, r.cfg.policies[StageDLQ], func(ctx context.Context) (err error) {
		deadLetters, err = r.cfg.dlq.List(ctx, q)
		return err
	})
	return deadLetters, err
}

// reread is the work of the first step. It fails a change that the source has rejected, and
// turns a replay request into a change. It loads the dead letter only in the document's turn,
// since an earlier change may have deleted or replaced the dead letter.
func (r *replayer) reread(ctx context.Context, it *item) error {
	if it.sourceErr != nil {
		return it.sourceErr
	}
	found, err := r.list(ctx, DLQQuery{Job: r.cfg.env.Job, Key: it.change.Key()})
	if err != nil {
		if ctx.Err() == nil {
			r.halt(err)
		}
		return err
	}
	if len(found) == 0 {
		return ErrSkip
	}
	deadLetter := found[0]
	it.change = &deadLetter.Change
	it.replays = deadLetter.Replays + 1
	it.feedGeneration = deadLetter.Lineage

	current, err := r.currentChange(ctx, deadLetter)
	if err != nil {
		return err
	}
	if current.Unmatched && r.processor.keepsForOtherJobs() {
		return ErrSkip
	}
	if err := it.replaceChange(current); err != nil {
		return err
	}
	it.source = it.change
	it.outputBytes[stepReread] = len(current.Doc)
	return nil
}

// currentChange returns the change to deliver for a dead letter, from the source if possible.
func (r *replayer) currentChange(ctx context.Context, deadLetter DeadLetter) (Change, error) {
	switch {
	case r.cfg.rereader != nil:
		current, err := r.cfg.rereader.Reread(ctx, deadLetter.Change)
		switch {
		case err != nil:
			return Change{}, err
		case current.Unmatched && r.cfg.env.Unmatched == KeepUnmatched:
			return Change{}, ErrSkip
		case current.Op == Remove && deadLetter.Change.Op == Upsert:
			return current, r.checkSameSource(ctx, deadLetter)
		}
		return current, nil
	case deadLetter.Original != nil:
		return *deadLetter.Original, nil
	case deadLetter.Stage == StageSource: // The source rejected the change, and cannot be asked again.
		return Change{}, Reject(errors.New(deadLetter.Cause))
	}
	return Change{}, Reject(errors.New("the dead letter has no original change, and the source cannot re-read it"))
}

// checkSameSource makes sure that a document is gone from the source that it came from.
// If that source was replaced, even so recently that the reader has yet to notice, the
// dead letter and the sink may hold all that is left of the document.
func (r *replayer) checkSameSource(ctx context.Context, deadLetter DeadLetter) error {
	checkpoint := r.committer.current()
	if checkpoint.Lineage != deadLetter.Lineage {
		return Reject(errSourceReplaced)
	}
	err := checkpoint.checkSource(ctx, r.cfg.source)
	if isOtherSource(err) {
		return Reject(errSourceReplaced)
	}
	return err
}
