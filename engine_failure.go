package couchflow

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

const (
	actionRetry   Action = "retry"
	maxRetryAfter        = time.Hour
)

// A stagePolicy is a Policy with its defaults filled in.
type stagePolicy struct {
	Policy
	stage   Stage
	contact *sourceContact // nil outside a pipeline's own stages
}

func newStagePolicy(stage Stage, p Policy, hasDLQ bool) stagePolicy {
	switch stage {
	case StageSink:
		p.Timeout = cmp.Or(p.Timeout, 5*time.Minute)
	case StageCheckpoint, StageDLQ:
		p.Timeout = cmp.Or(p.Timeout, 30*time.Second)
		p.MaxAttempts = cmp.Or(p.MaxAttempts, 30)
	}
	p.MaxBackoff = cmp.Or(p.MaxBackoff, max(30*time.Second, p.MinBackoff))
	p.MinBackoff = cmp.Or(p.MinBackoff, min(100*time.Millisecond, p.MaxBackoff))
	if hasDLQ && stage != StageDLQ && stage != StageCheckpoint {
		p.OnRejected = cmp.Or(p.OnRejected, ActionDeadLetter)
	}
	p.OnRejected = cmp.Or(p.OnRejected, ActionHalt)
	p.OnFatal = cmp.Or(p.OnFatal, ActionHalt)
	return stagePolicy{Policy: p, stage: stage}
}

// attempt calls into a driver once, under the stage's timeout. Any error that it
// returns has a class.
func (p stagePolicy) attempt(ctx context.Context, call func(context.Context) error) (err error) {
	limited := ctx
	if p.Timeout > 0 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, p.Timeout)
		defer cancel()
	}
	defer func() {
		if cause := recover(); cause != nil {
			err = p.panicError(ctx, cause)
		}
	}()
	if err = call(limited); err == nil {
		return nil
	}
	_ = err.Error() // A nil pointer in an error panics here, and not in the scheduler.
	if limited.Err() != nil && ctx.Err() == nil && !isSkip(err) {
		return Transient(fmt.Errorf("no result within %v: %w", p.Timeout, err))
	}
	return p.classify(err)
}

// panicError rejects the document for a panic in a transformer, which usually met a shape
// that it did not expect. Any other panic is a fault of the driver, and fatal.
func (p stagePolicy) panicError(ctx context.Context, cause any) error {
	err := fmt.Errorf("panic: %v", cause)
	EnvFrom(ctx).Logger.ErrorContext(ctx, "recovered from a panic", "stage", p.stage, "error", err, "stack", string(debug.Stack()))
	if p.stage == StageTransform {
		return Reject(err)
	}
	return Fatal(err)
}

// classify gives err the stage's default class if it has none. It also makes an
// outage of the source transient.
func (p stagePolicy) classify(err error) error {
	if p.contact != nil && p.stage == StageSource && !errors.Is(err, ErrSourceMissing) {
		p.contact.renewGrace()
	}
	if p.contact != nil && ClassOf(err) == ClassFatal && p.contact.isOutage(err) {
		return Transient(err)
	}
	if classificationOf(err).class != "" || isSkip(err) {
		return err
	}
	if p.stage == StageTransform && !errs.IsOutage(err) {
		return Reject(err)
	}
	return Transient(err)
}

// decide returns the action that follows the given number of attempts, the last of which
// failed with the classified error err. Nothing else decides what a failure means.
func (p stagePolicy) decide(err error, attempts int) Action {
	class := ClassOf(err)
	switch {
	case class == ClassTransient && (p.MaxAttempts == 0 || attempts < p.MaxAttempts):
		return actionRetry
	case errors.Is(err, context.Canceled), errors.Is(err, ErrFenced):
		return ActionHalt // The error says nothing about the document.
	case class == ClassRejected:
		return p.OnRejected
	}
	return p.OnFatal
}

// backoff returns the delay after the given number of failed attempts.
func (p stagePolicy) backoff(err error, attempts int) time.Duration {
	return max(flow.Backoff(attempts, p.MinBackoff, p.MaxBackoff), retryAfter(err))
}

func retryAfter(err error) time.Duration { return min(classificationOf(err).retryAfter, maxRetryAfter) }

// stagePauses remembers how long a server has asked a whole stage to wait, with [RetryAfter].
type stagePauses struct {
	mu   sync.Mutex
	ends map[Stage]time.Time
}

func (p *stagePauses) extend(stage Stage, d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if end := time.Now().Add(d); d > 0 && end.After(p.ends[stage]) {
		p.ends[stage] = end
	}
}

func (p *stagePauses) until(stage Stage) time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ends[stage]
}

// retry repeats call until it succeeds, the policy gives up, the run halts or ctx ends. Its
// error is an *Error: the last failure that the end of ctx did not cause, if there is one.
//
// It is for work that is about no single document. The failureHandler applies the same
// policies to single documents, but lets other documents pass while one waits.
func (c *runControl) retry(ctx context.Context, p stagePolicy, call func(context.Context) error) error {
	var previous *Error
	for attempts := 1; ; attempts++ {
		err := p.attempt(ctx, call)
		if err == nil {
			return nil
		}
		failure := &Error{Job: c.cfg.env.Job, Stage: p.stage, Attempts: attempts, Err: err}
		if ctx.Err() != nil {
			return cmp.Or(previous, failure)
		}
		previous = failure
		willRetry := p.decide(err, attempts) == actionRetry
		errs.NotifyRetry(err, willRetry)
		if !willRetry {
			return failure
		}
		if attempts == 1 {
			c.monitor.addFailing(1)
			defer c.monitor.addFailing(-1)
		}
		c.pauses.extend(p.stage, retryAfter(err))
		delay := max(p.backoff(err, attempts), time.Until(c.pauses.until(p.stage)))
		c.monitor.noteRetry(ctx, failure, 1, delay)
		if !flow.Sleep(ctx, delay, c.halted) {
			return failure
		}
	}
}

// When outageStreak tasks in a row fail at their first attempt, the trouble is not with single
// documents. The step then pauses after each failure. Otherwise a backlog of documents with
// a backoff each would hammer a server that is down.
const (
	outageStreak = 32
	outagePause  = time.Second
)

// A failureHandler applies the policies to the failures of single documents, and holds the
// documents that wait after a failure. It runs on the scheduler's goroutine.
type failureHandler struct {
	*runControl
	dlq     *dlqUpdater
	steps   stepList
	origins *originScheduler // nil unless the source has many origins

	retrying  retryHeap   // these documents wait for a time
	parked    []*docQueue // these broke a constraint, and wait for earlier changes to finish
	mayUnpark bool        // something has happened that may free a parked document
}

// handle retries, parks, dead-letters or skips the item, or halts the run. It reports
// whether the item's document can move on.
func (h *failureHandler) handle(ctx context.Context, t *task, it *item, err error, retries *taskRetries) (canMoveOn bool) {
	policy := t.step.policy
	failure := &Error{Job: h.cfg.env.Job, Stage: policy.stage, Doc: it.doc.key, Attempts: it.attempts + 1, Err: err}
	t.span.err = failure

	// A postponed change uses up no attempt, and does not count towards pausing the step.
	if delay, isPostponed := errs.PostponedFor(err); isPostponed && ClassOf(err) == ClassTransient {
		h.monitor.noteError(ctx, failure, 1)
		h.retryLater(it.doc, max(delay, retryAfter(err)))
		return false
	}
	it.attempts++
	if classificationOf(err).isConstraint && !it.wasParked {
		h.park(it)
		return false
	}
	action := policy.decide(err, it.attempts)
	if action == actionRetry && it.isHopelessRequest() {
		h.monitor.noteError(ctx, withOriginName(it.doc.key.Origin, failure), 1)
		it.doc.dropCause = failure
		return false
	}
	errs.NotifyRetry(err, action == actionRetry)
	switch action {
	case actionRetry:
		isSignOfOutage := it.page.origin == nil || it.page.origin.noteRetry(policy)
		if isSignOfOutage && !it.doc.isFailing {
			retries.newlyFailing++
		}
		retries.hasFirstFailure = retries.hasFirstFailure || isSignOfOutage && failure.Attempts == 1
		h.retryLater(it.doc, retries.add(policy, failure))
		return false
	case ActionDeadLetter:
		h.noteGivenUp(ctx, it, failure, action)
		it.deadLetter = h.dlq.newDeadLetter(it, failure)
		it.outcome = outcomeDeadLettered
		it.step = stepUpdateDLQ
		return true
	case ActionSkip:
		h.noteGivenUp(ctx, it, failure, action)
		h.steps.skip(it)
		return true
	case ActionHalt:
	}
	if it.page.origin != nil && haltsOnlyItsOrigin(failure) {
		h.monitor.noteError(ctx, withOriginName(it.doc.key.Origin, failure), 1)
		it.doc.dropCause = failure
	} else {
		h.halt(failure)
	}
	return false
}

func (h *failureHandler) retryLater(d *docQueue, delay time.Duration) {
	d.setFailing(h.monitor, true)
	d.retryAt = time.Now().Add(delay)
	heap.Push(&h.retrying, d)
}

// noteGivenUp records that the item is dead-lettered or skipped for its failure.
func (h *failureHandler) noteGivenUp(ctx context.Context, it *item, failure *Error, action Action) {
	it.lastFailure = nil
	h.steps[it.step].rejections.noteRejected(it, failure)
	h.monitor.noteGivenUp(ctx, failure, action)
}

// finishTask reports the retries of a task, and pauses its step if they call for that.
func (h *failureHandler) finishTask(ctx context.Context, t *task, retries *taskRetries) {
	st := t.step
	if retries.count < len(t.docs) {
		st.failureStreak = 0
	} else if retries.hasFirstFailure {
		st.failureStreak++
	}
	if retries.count == 0 {
		return
	}
	h.monitor.noteRetry(ctx, retries.first, retries.count, retries.delays[retries.first.Attempts])
	h.pauses.extend(st.policy.stage, retries.longestRetryAfter)
	if st.failureStreak >= outageStreak {
		st.outageUntil = time.Now().Add(min(outagePause, st.policy.MaxBackoff))
	}
}

// taskRetries gathers the items of one task that will be tried again. Items with the same
// number of attempts share a delay, so that they stay in one batch.
type taskRetries struct {
	first             *Error
	count             int
	hasFirstFailure   bool // some item failed for the first time
	newlyFailing      int  // the documents that were not being retried before
	longestRetryAfter time.Duration
	delays            map[int]time.Duration // by the number of attempts
}

// add returns how long the failed item must wait.
func (r *taskRetries) add(p stagePolicy, failure *Error) time.Duration {
	if r.first == nil {
		r.first = failure
		r.delays = map[int]time.Duration{}
	}
	r.count++
	r.longestRetryAfter = max(r.longestRetryAfter, retryAfter(failure))
	if _, ok := r.delays[failure.Attempts]; !ok {
		r.delays[failure.Attempts] = p.backoff(failure, failure.Attempts)
	}
	return r.delays[failure.Attempts]
}

func (h *failureHandler) park(it *item) {
	it.wasParked = true
	it.doc.parkedFor = it
	h.parked = append(h.parked, it.doc)
	h.mayUnpark = true
}

// takeDue removes and returns a document whose retry is due, or nil if there is none.
func (h *failureHandler) takeDue(now time.Time) *docQueue {
	if len(h.retrying) == 0 || h.retrying[0].retryAt.After(now) {
		return nil
	}
	return heap.Pop(&h.retrying).(*docQueue)
}

// unpark removes and returns the parked documents for which every earlier change is done or
// parked itself. A document with a change from the feed does not wait for requests.
func (h *failureHandler) unpark(feedPages, requestPages *ledger) (freed []*docQueue) {
	if !h.mayUnpark || len(h.parked) == 0 {
		return nil
	}
	h.mayUnpark = false
	isUnderWay := func(it *item) bool { return !it.isStarted || it.doc.parkedFor == nil }
	oldestByOrigin := map[*origin]*item{} // Changes of different origins have no order.
	oldestFromFeed := func(o *origin) *item {
		if _, ok := oldestByOrigin[o]; !ok {
			oldestByOrigin[o] = feedPages.oldest(func(it *item) bool { return it.page.origin == o && isUnderWay(it) })
		}
		return oldestByOrigin[o]
	}
	oldestRequest := requestPages.oldest(isUnderWay)
	h.parked = slices.DeleteFunc(h.parked, func(d *docQueue) bool {
		waitsFor := func(other *item) bool { return other != nil && other.ordinal < d.parkedFor.ordinal && other.doc != d }
		if waitsFor(oldestFromFeed(d.parkedFor.page.origin)) || d.isIdleRequest() && waitsFor(oldestRequest) {
			return false
		}
		freed = append(freed, d)
		return true
	})
	// They go in feed order, since one document may free the value that the next needs.
	slices.SortFunc(freed, func(a, b *docQueue) int { return cmp.Compare(a.parkedFor.ordinal, b.parkedFor.ordinal) })
	return freed
}

// remove takes out the documents for which match is true.
func (h *failureHandler) remove(match func(*docQueue) bool) {
	h.parked = slices.DeleteFunc(h.parked, match)
	h.retrying = slices.DeleteFunc(h.retrying, match)
	heap.Init(&h.retrying)
}

// A retryHeap orders documents by retryAt, soonest first.
type retryHeap []*docQueue

func (h retryHeap) Len() int           { return len(h) }
func (h retryHeap) Less(i, j int) bool { return h[i].retryAt.Before(h[j].retryAt) }
func (h retryHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *retryHeap) Push(d any)        { *h = append(*h, d.(*docQueue)) }

func (h *retryHeap) Pop() any {
	last := len(*h) - 1
	d := (*h)[last]
	*h = slices.Delete(*h, last, last+1)
	return d
}
