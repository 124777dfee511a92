package couchflow

import (
	"container/heap"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/errs"
)

// When this many tasks in a row fail at their first attempt, the trouble is not
// with single documents. The step then pauses after each failure, or a backlog
// of documents with a backoff each would hammer a server that is down.
const (
	outageStreak = 32
	outagePause  = time.Second
)

// retries gathers the items of one task that will be tried again. Those with
// as many attempts share a delay, so that they stay in one batch.
type retries struct {
	first   *Error
	count   int
	fresh   bool // one of them failed for the first time
	atLeast time.Duration
	delays  map[int]time.Duration
}

func (r *retries) add(p stagePolicy, failure *Error) time.Duration {
	if r.first == nil {
		r.first, r.delays = failure, map[int]time.Duration{}
	}
	r.count++
	r.fresh = r.fresh || failure.Attempts == 1
	r.atLeast = max(r.atLeast, retryAfter(failure))
	if _, ok := r.delays[failure.Attempts]; !ok {
		r.delays[failure.Attempts] = p.backoff(failure, failure.Attempts)
	}
	return r.delays[failure.Attempts]
}

// complete acts on the results of a task.
func (s *scheduler) complete(ctx context.Context, t *task) {
	st := t.step
	t.from.running--
	s.running--

	var again retries
	for _, l := range t.lanes {
		s.judgeLane(ctx, t, l, &again)
	}
	s.leaveWave(t)

	if again.count < len(t.lanes) {
		st.failStreak = 0
	} else if again.fresh {
		st.failStreak++
	}
	if again.count == 0 {
		return
	}
	s.monitor.retrying(ctx, again.first, again.count, again.delays[again.first.Attempts])
	st.hold.extend(again.atLeast)
	if st.failStreak >= outageStreak {
		st.pausedUntil = time.Now().Add(min(outagePause, st.policy.MaxBackoff))
	}
}

// judgeLane moves on the lane's items that the task finished with, and sends
// the lane wherever it must go next.
func (s *scheduler) judgeLane(ctx context.Context, t *task, l *lane, again *retries) {
	l.busy = false
	moving, settled := true, false
	for _, it := range l.active {
		s.chargeMade(it, it.made)
		tried, err := it.tried, it.err
		it.tried, it.err = false, nil

		// Behind a change that must be repeated, later ones are repeated too,
		// even if they succeeded, or the document would end at the older state.
		switch {
		case !tried || !moving:
		case err == nil && t.step.id == stepSettle:
			settled = true
		case err == nil:
			s.pass(it)
		case isSkip(err):
			s.skip(it)
		default:
			it.noteCause(ctx, err)
			moving = !s.frozen(ctx) && s.judgeFailure(ctx, t, it, err, again)
		}
	}
	switch {
	case settled:
		s.finishLane(l)
	case moving:
		s.setFailing(l, false)
		s.route(l)
	}
}

// noteCause remembers why the item failed, unless err says only that the drain has ended.
func (it *item) noteCause(ctx context.Context, err error) {
	if ctx.Err() == nil || it.cause == nil && !errors.Is(err, ctx.Err()) {
		it.cause = err
	}
}

// judgeFailure applies the stage's policy, and reports whether that has
// disposed of the item, so that its lane can move on.
func (s *scheduler) judgeFailure(ctx context.Context, t *task, it *item, err error, again *retries) bool {
	l, policy := it.lane, t.step.policy
	failure := &Error{Job: s.env.Job, Stage: policy.stage, Doc: l.key, Attempts: it.attempts + 1, Err: err}
	t.wave.err = failure

	// A postponed change uses up no attempt, and does not count towards pausing the step.
	if delay, isPostponed := errs.PostponedFor(err); isPostponed && ClassOf(err) == ClassTransient {
		s.monitor.noteError(ctx, failure, 1)
		s.setFailing(l, true)
		l.wakeAt = time.Now().Add(max(delay, retryAfter(err)))
		heap.Push(&s.sleeping, l)
		return false
	}
	it.attempts++
	if marksOf(err, "").constraint && !it.reconsidered {
		it.reconsidered, l.parkedFor, s.mayUnpark = true, it, true
		s.parked = append(s.parked, l)
		return false
	}
	action := policy.decide(err, it.attempts)
	errs.NotifyRetry(err, action == actionRetry)
	switch action {
	case actionRetry:
		s.setFailing(l, true)
		l.wakeAt = time.Now().Add(again.add(policy, failure))
		heap.Push(&s.sleeping, l)
		return false
	case ActionDeadLetter:
		s.giveUp(ctx, it, failure, action)
		it.letter, it.outcome, it.at = s.newDeadLetter(it, failure), outcomeDeadLettered, stepSettle
		return true
	case ActionSkip:
		s.giveUp(ctx, it, failure, action)
		s.skip(it)
		return true
	default:
		s.halt(failure)
		return false
	}
}

// giveUp records that the item is dead-lettered or skipped for its failure.
func (s *scheduler) giveUp(ctx context.Context, it *item, failure *Error, action Action) {
	it.cause = nil
	s.steps[it.at].rejections.noteRejected(it, failure)
	s.monitor.gaveUp(ctx, failure, action)
}

// pass moves on an item that its step has accepted.
func (s *scheduler) pass(it *item) {
	s.steps[it.at].rejections.noteAccepted(it)
	s.moveOn(it)
}

func (s *scheduler) moveOn(it *item) {
	it.at = s.stepAfter(it.at, it)
	it.attempts = 0
	it.cause = nil
}

// skip drops an item, or only its present step if the sink has stored it.
func (s *scheduler) skip(it *item) {
	if it.at > stepSink {
		s.moveOn(it)
		return
	}
	it.outcome, it.at = outcomeSkipped, stepSettle
}

// unpark resumes the lanes that broke a constraint, once every earlier change
// is done or parked itself. A lane with a change from the feed does not wait for replays.
func (s *scheduler) unpark() {
	if !s.mayUnpark || len(s.parked) == 0 {
		return
	}
	s.mayUnpark = false
	isUnderWay := func(it *item) bool { return !it.started || it.lane.parkedFor == nil }
	oldestLive := s.ledger.oldest(isUnderWay)
	oldestMarker := s.replays.oldest(isUnderWay)
	var free []*lane
	s.parked = slices.DeleteFunc(s.parked, func(l *lane) bool {
		blocked := l.waitsFor(oldestLive) || l.isIdleReplay() && l.waitsFor(oldestMarker)
		if !blocked {
			free = append(free, l)
		}
		return !blocked
	})
	// In feed order, since one of them may free the value that the next needs.
	slices.SortFunc(free, func(a, b *lane) int { return int(a.parkedFor.ordinal) - int(b.parkedFor.ordinal) })
	for _, l := range free {
		l.parkedFor = nil
		s.resume(l)
	}
}

// waitsFor reports whether it, which may be nil, is an earlier change of another document
// than that of the parked lane.
func (l *lane) waitsFor(it *item) bool {
	return it != nil && it.ordinal < l.parkedFor.ordinal && it.lane != l
}

func (s *scheduler) setFailing(l *lane, failing bool) {
	if l.failing == failing {
		return
	}
	if l.failing = failing; failing {
		s.monitor.addFailing(1)
	} else {
		s.monitor.addFailing(-1)
	}
}
