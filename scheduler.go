package couchflow

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"time"
)

// stallWarning is how long the oldest page may stay unfinished before the log
// says so, and how often it says so again.
const stallWarning = time.Minute

var errEndedGoroutine = errors.New("the call ended its goroutine")

// A scheduler takes changes through the steps. One goroutine owns all its
// state; calls into drivers run as tasks, which report back on a channel.
type scheduler struct {
	*run
	steps   [stepCount]*step
	results chan *task
	running int

	ledger   ledger  // of the feed's pages
	replays  ledger  // of the pages of replay markers, which never hold the checkpoint
	inbox    []*item // in sequential mode, the items that have not begun
	lanes    map[DocKey]*lane
	sleeping sleepers
	parked   []*lane
	barriers []chan struct{}
	waits    []*documentWait

	ordinal   uint64
	pending   int
	markers   int  // the part of pending that is replay markers
	flushing  bool // no more changes will come, so batches need not wait
	stopping  bool // the run was told to stop
	mayUnpark bool
	warnAt    time.Time
	progress  progress // not yet published

	// replayWasCanceled is set once a stop has left a queued dead letter for the next run.
	replayWasCanceled bool
}

func newScheduler(r *run) *scheduler {
	return &scheduler{run: r, steps: r.newSteps(), results: make(chan *task, 64), lanes: map[DocKey]*lane{}}
}

// schedule works until intakeDone is closed and all changes are done, or until
// the run halts or ctx ends and the running tasks have returned.
func (s *scheduler) schedule(ctx context.Context, stopping, intakeDone <-chan struct{}) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	halted, aborted := s.halted, ctx.Done()
	for {
		if s.stopping {
			s.cancelReplays()
		}
		var wakeAt time.Time
		if !s.frozen(ctx) {
			wakeAt = s.advance(ctx, time.Now())
		}
		s.publish(ctx)
		if s.running == 0 && (s.frozen(ctx) || intakeDone == nil && s.idle()) {
			s.abandon(ctx)
			return
		}
		timer.Stop()
		if !wakeAt.IsZero() {
			timer.Reset(time.Until(wakeAt))
		}
		var pages, replayPages <-chan *page
		if intakeDone != nil {
			pages = s.pages
			if s.hasRoomForReplays() {
				replayPages = s.replayPages
			}
		}

		select {
		case p := <-pages:
			s.admitPage(p)
		case p := <-replayPages:
			s.admitReplayPage(p)
		case t := <-s.results:
			s.complete(ctx, t)
			for range len(s.results) {
				s.complete(ctx, <-s.results)
			}
		case barrier := <-s.run.barriers:
			s.barriers = append(s.barriers, barrier)
		case wait := <-s.documentWaits:
			s.waits = append(s.waits, wait)
		case <-intakeDone:
			intakeDone = nil
			s.flushing = true
		case <-stopping:
			stopping = nil
			s.stopping = true
			s.flushing = true
			s.monitor.setPhase(StateDraining)
		case <-halted:
			halted = nil
		case <-aborted:
			aborted = nil
		case <-timer.C:
		}
	}
}

// idle reports whether every page that was submitted is done.
func (s *scheduler) idle() bool { return s.ledger.empty() && s.replays.empty() }

// frozen reports whether no more tasks may start.
func (s *scheduler) frozen(ctx context.Context) bool { return isClosed(s.halted) || ctx.Err() != nil }

// advance starts all the work that can start, and returns when there may be
// more: the zero time if only an event can bring some.
func (s *scheduler) advance(ctx context.Context, now time.Time) (wakeAt time.Time) {
	for len(s.sleeping) > 0 && !s.sleeping[0].wakeAt.After(now) {
		s.resume(heap.Pop(&s.sleeping).(*lane))
	}
	for len(s.inbox) > 0 && len(s.lanes) == 0 {
		it := s.inbox[0]
		s.inbox[0], s.inbox = nil, s.inbox[1:]
		s.admit(it)
	}
	s.unpark()

	// Later steps go first, since finishing changes is what frees memory.
	for id := len(s.steps) - 1; id >= 0; id-- {
		st := s.steps[id]
		if st.large != nil {
			wakeAt = earliest(wakeAt, s.dispatch(ctx, st, st.large, now))
		}
		wakeAt = earliest(wakeAt, s.dispatch(ctx, st, &st.queue, now))
	}
	s.reclaim()
	s.releaseDocumentWaits()
	if len(s.sleeping) > 0 {
		wakeAt = earliest(wakeAt, s.sleeping[0].wakeAt)
	}
	if !s.ledger.empty() {
		wakeAt = earliest(wakeAt, s.warnIfStalled(ctx, now))
	}
	if s.idle() {
		for _, barrier := range s.barriers {
			close(barrier)
		}
		s.barriers = nil
	}
	return wakeAt
}

// earliest returns the earlier of two times, where the zero time means never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func (s *scheduler) admitPage(p *page) {
	if s.ledger.empty() {
		s.postponeWarning()
	}
	s.ledger.add(p)
	if p.open == 0 {
		s.finishPage(p)
		return
	}
	s.progress.counts.Read += int64(p.open)
	s.admitItems(p)
}

func (s *scheduler) admitItems(p *page) {
	s.pending += p.open
	for _, it := range p.items {
		s.ordinal++
		it.ordinal = s.ordinal
		switch {
		case it.isMarker(), it.refusal != nil: // Only these need the first step.
		case s.isNeedlessRemoval(it):
			s.skip(it)
		default:
			s.pass(it)
		}
		if s.sequential {
			s.inbox = append(s.inbox, it)
		} else {
			s.admit(it)
		}
	}
}

func (s *scheduler) admit(it *item) {
	l := s.lanes[it.change.Key()]
	if l == nil {
		l = newLane(it)
		it.lane, s.lanes[l.key], l.mayGoBack = l, l, s.env.Shared
		s.route(l)
		return
	}
	it.lane = l
	l.waiting = append(l.waiting, it)
	s.mayUnpark = s.mayUnpark || l.parkedFor != nil
	if l.queue != nil && l.at == it.at && l.at != stepSettle {
		l.queue.absorb(l, s.limits)
	}
	s.dropSuperseded(l)
}

// stepAfter returns the first step after id that the item needs.
func (s *scheduler) stepAfter(id stepID, it *item) stepID {
	for id++; id < stepSettle; id++ {
		if s.steps[id].work != nil && (id != stepWriteBack || it.writeBack != nil) {
			break
		}
	}
	return id
}

// route queues a lane for its next step, or finishes it if there is none.
func (s *scheduler) route(l *lane) {
	l.aim()
	if l.at == stepSettle && !s.usesDLQ() {
		s.finishLane(l)
		return
	}
	s.steps[l.at].queueFor(l).push(l)
}

// resume routes a lane that has waited after a failure. A newer change of the
// document may replace the failed one, unless the sink already has that.
func (s *scheduler) resume(l *lane) {
	if l.aim(); l.at <= stepSink {
		l.absorb(s.limits)
		s.dropSuperseded(l)
	}
	s.route(l)
}

// dispatch starts the tasks that the step can take from q, and returns when to
// call it again if it is waiting for a time.
func (s *scheduler) dispatch(ctx context.Context, st *step, q *queue, now time.Time) time.Time {
	for !q.empty() && q.running < q.limits.Concurrency && !s.outOfRoom(st) {
		for _, until := range [...]time.Time{st.hold.until(), st.pausedUntil} {
			if until.After(now) {
				return until
			}
		}
		if due := q.due(); due.After(now) && !s.mustFlush() {
			return due
		}
		t := &task{step: st, from: q}
		t.lanes, t.count = q.take()
		t.wave = s.joinWave(ctx, st, t.count)
		q.running++
		s.running++
		go s.perform(t)
	}
	return time.Time{}
}

func (s *scheduler) perform(t *task) {
	returned := false
	defer func() {
		if !returned {
			s.halt(&Error{Job: s.env.Job, Stage: t.step.policy.stage, Err: Fatal(errEndedGoroutine)})
		}
		s.results <- t
	}()
	began := time.Now()
	t.step.work(t.wave.ctx, t)
	s.monitor.timed(t.wave.ctx, t.step.policy.stage, time.Since(began))
	returned = true
}

// finishLane ends the lane's active changes, and starts on those that waited.
func (s *scheduler) finishLane(l *lane) {
	s.setFailing(l, false)
	dead := l.active[len(l.active)-1].outcome == outcomeDeadLettered
	for _, items := range [...][]*item{l.superseded, l.active} {
		for _, it := range items {
			s.finishItem(it, dead)
		}
	}
	s.mayUnpark = true
	if len(l.waiting) == 0 {
		delete(s.lanes, l.key)
		return
	}
	l.inline[0] = nil
	l.active, l.superseded, l.count, l.bytes = l.inline[:0], nil, 0, 0
	l.absorb(s.limits)
	s.route(l)
}

func (s *scheduler) finishItem(it *item, documentDead bool) {
	if it.isMarker() {
		it.page.replay.add(it, documentDead)
	}
	s.progress.add(it.outcome)
	s.releaseItem(it)
}

// releaseItem frees what the item holds, and finishes its page if it was the last one open.
func (s *scheduler) releaseItem(it *item) {
	p := it.page
	s.chargeMade(it, [stepSink]int{})
	s.pending--
	if it.isMarker() {
		s.markers--
	}
	*it = item{done: true} // Its page may outlive it, and must not keep its bodies.
	p.open--
	switch {
	case p.open > 0:
	case p.replay != nil:
		s.finishReplayPage(p)
	default:
		s.finishPage(p)
	}
}

func (s *scheduler) finishPage(p *page) {
	if p == s.ledger.head {
		s.postponeWarning()
	}
	if safe := s.ledger.remove(p); safe.position != "" {
		s.committer.advance(safe)
	}
	s.budget.release(p.size)
	s.progress.made = s.progress.made || s.idle()
}

func (s *scheduler) postponeWarning() { s.warnAt = time.Now().Add(stallWarning + s.limits.MaxWait) }

// warnIfStalled names the change that holds the checkpoint, since a call that
// merely hangs gives no error to log. It returns when to look again.
func (s *scheduler) warnIfStalled(ctx context.Context, now time.Time) time.Time {
	if !now.Before(s.warnAt) {
		s.warnAt = now.Add(stallWarning)
		if it := s.ledger.oldest(func(it *item) bool { return it.lane != nil }); it != nil {
			s.env.Logger.WarnContext(ctx, "a change is holding back the checkpoint", "stage", s.steps[it.lane.at].policy.stage,
				"doc_id", it.lane.key.ID, "waited", now.Sub(it.page.arrived).Round(time.Second))
		}
	}
	return s.warnAt
}

func (s *scheduler) publish(ctx context.Context) {
	s.progress.pending, s.progress.pendingBytes = s.pending, s.usedBytes()
	s.monitor.publish(ctx, s.progress)
	s.monitor.setRejections(ctx, s.longestRejectionStreak())
	s.progress = progress{}
}

// abandon takes the changes that are left out of the status.
func (s *scheduler) abandon(ctx context.Context) {
	for _, l := range s.lanes {
		s.setFailing(l, false)
	}
	s.monitor.publish(ctx, progress{})
}

// firstCause returns the latest failure of the oldest unfinished change that has had
// one, or nil.
func (s *scheduler) firstCause() error {
	hasFailed := func(it *item) bool { return it.cause != nil }
	it := cmp.Or(s.ledger.oldest(hasFailed), s.replays.oldest(hasFailed))
	if it == nil {
		return nil
	}
	cause := it.cause
	if failure, ok := errors.AsType[*Error](cause); ok {
		cause = failure.Err // To callers, an Error means that the pipeline has halted.
	}
	return fmt.Errorf("%s: document %q: %w", s.steps[it.at].policy.stage, it.change.ID, cause)
}
