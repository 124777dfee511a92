package couchflow

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A waitGoal says how far an origin must get for an [originWait].
type waitGoal uint8

const (
	goalTried waitGoal = iota // its changes are submitted, or a visit has failed
	goalRead                  // its changes are submitted; a failing origin is tried at once
	goalDone                  // its changes are done
)

// An originWait waits until some origins have each been read to their end, or have turned out to be
// failing or deleted. The book's lock guards it.
type originWait struct {
	goal      waitGoal
	left      int   // the number of origins
	err       error // the problem of an origin that has not reached the goal
	done      chan struct{}
	abandoned <-chan struct{} // closed once the caller has stopped waiting
}

// An originWaiter is the part of a wait that is about one origin.
type originWaiter struct {
	wait  *originWait
	visit uint64 // the first of the origin's visits that counts
}

// addWait makes w wait for all that the pool knows the origin to have.
func (rec *originRecord) addWait(w *originWait) {
	waiter := originWaiter{wait: w, visit: rec.visits}
	if rec.due != laneNone {
		waiter.visit++
	}
	rec.waiters = slices.DeleteFunc(rec.waiters, func(old originWaiter) bool { return flow.IsClosed(old.wait.abandoned) })
	rec.waiters = append(rec.waiters, waiter)
	w.left++
}

// endWaits ends the waiters for which match is true. cause is the origin's problem, or nil.
func (rec *originRecord) endWaits(cause error, match func(originWaiter) bool) {
	rec.waiters = slices.DeleteFunc(rec.waiters, func(waiter originWaiter) bool {
		if !match(waiter) {
			return false
		}
		w := waiter.wait
		w.err = cmp.Or(w.err, cause)
		w.left--
		if w.left == 0 {
			close(w.done)
		}
		return true
	})
	if len(rec.waiters) == 0 {
		rec.waiters = nil
	}
}

// awaitAll returns once each origin has reached the goal with the changes that the pool knows of, or is failing or deleted.
// It reports whether all have reached the goal.
func (p *originPool) awaitAll(ctx context.Context, goal waitGoal) (isComplete bool, err error) {
	w := &originWait{goal: goal, done: make(chan struct{}), abandoned: ctx.Done()}
	p.book.mu.Lock()
	for _, rec := range p.book.records {
		isBeingRead := rec.due != laneNone || rec.visit != nil && !rec.visit.isCaughtUp && !rec.visit.isDone
		isBeingDelivered := rec.open != nil && rec.open.feedPages > 0 && rec.state() != OriginDeleted
		switch {
		case rec.hasJustFailed() && (goal != goalRead || rec.isSlow):
			w.err = rec.problem.cause
		case isBeingRead, goal == goalDone && isBeingDelivered:
			rec.addWait(w)
			p.retryNowLocked(rec)
		}
	}
	isOver := w.left == 0
	p.book.mu.Unlock()
	if !isOver {
		if err := flow.Await(ctx, w.done); err != nil {
			return false, err
		}
	}
	return w.err == nil, nil
}

// hasJustFailed reports whether the origin is failing, and no visit has read it to its end since its last failure.
func (rec *originRecord) hasJustFailed() bool {
	return rec.state() == OriginFailing && rec.trouble != nil && !rec.trouble.wasReadSince
}

// catchUp returns once the scheduler has every change that the origin has now. It returns the origin's
// problem if that is failing or deleted.
func (p *originPool) catchUp(ctx context.Context, rec *originRecord) error {
	w := &originWait{goal: goalRead, done: make(chan struct{}), abandoned: ctx.Done()}
	p.book.mu.Lock()
	p.askLocked(rec, laneResumed)
	rec.addWait(w)
	p.retryNowLocked(rec)
	p.book.mu.Unlock()
	if err := flow.Await(ctx, w.done); err != nil {
		return err
	}
	if w.err != nil {
		return p.book.cfg.stageError(StageSource, fmt.Errorf("the origin %.200q: %w", rec.name, w.err))
	}
	return nil
}

// retryNowLocked ends the backoff of a failing origin, which may take minutes, for someone who waits.
func (p *originPool) retryNowLocked(rec *originRecord) {
	if rec.problem != nil {
		rec.trouble.endBackoff()
		p.enqueueLocked(rec)
	}
}
