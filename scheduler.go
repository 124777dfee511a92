package couchflow

import (
	"container/heap"
	"context"
	"errors"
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

	ledger   ledger
	inbox    []*item // in sequential mode, the items that have not begun
	lanes    map[DocKey]*lane
	sleeping sleepers
	parked   []*lane
	barriers []chan struct{}

	ordinal    uint64
	pending    int
	hasLetters bool // the DLQ may hold entries of this job
	flushing   bool // no more changes will come, so batches need not wait
	mayUnpark  bool
	warnAt     time.Time
	progress   progress // not yet published
}

func newScheduler(r *run, hasLetters bool) *scheduler {
	return &scheduler{run: r, steps: r.newSteps(), results: make(chan *task, 64), lanes: map[DocKey]*lane{}, hasLetters: hasLetters}
}

// schedule works until intakeDone is closed and all changes are done, or until
// the run halts or ctx ends and the running tasks have returned. It returns the
// number of changes left.
func (s *scheduler) schedule(ctx context.Context, stopping, intakeDone <-chan struct{}) int {
	timer := time.NewTimer(0)
	defer timer.Stop()
	pages, halted, aborted := s.pages, s.halted, ctx.Done()
	for {
		var wakeAt time.Time
		if !s.frozen(ctx) {
			wakeAt = s.advance(ctx, time.Now())
		}
		s.publish(ctx)
		if s.running == 0 && (s.frozen(ctx) || intakeDone == nil && s.ledger.empty()) {
			return s.abandon(ctx)
		}
		if timer.Stop(); !wakeAt.IsZero() {
			timer.Reset(time.Until(wakeAt))
		}

		select {
		case p := <-pages:
			s.admitPage(p)
		case t := <-s.results:
			s.complete(ctx, t)
			for range len(s.results) {
				s.complete(ctx, <-s.results)
			}
		case barrier := <-s.run.barriers:
			s.barriers = append(s.barriers, barrier)
		case <-intakeDone:
			intakeDone, pages, s.flushing = nil, nil, true
		case <-stopping:
			stopping, s.flushing = nil, true
			s.monitor.setPhase(StateDraining)
		case <-halted:
			halted = nil
		case <-aborted:
			aborted = nil
		case <-timer.C:
		}
	}
}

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
	if len(s.sleeping) > 0 {
		wakeAt = earliest(wakeAt, s.sleeping[0].wakeAt)
	}
	if !s.ledger.empty() {
		return earliest(wakeAt, s.warnIfStalled(ctx, now))
	}
	for _, barrier := range s.barriers {
		close(barrier)
	}
	s.barriers = nil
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
	s.pending += p.open
	if p.replay != nil {
		s.progress.counts.Replayed += int64(p.open)
	} else {
		s.progress.counts.Read += int64(p.open)
	}
	for _, it := range p.items {
		s.ordinal++
		it.ordinal = s.ordinal
		if !it.isMarker() && it.refusal == nil {
			it.at = s.stepAfter(stepReread, it)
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
	if l.at == stepSettle && !s.hasLetters {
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
	p := it.page
	if p.replay != nil {
		p.replay.add(it, documentDead)
	}
	s.progress.add(it.outcome)
	s.chargeMade(it, [stepSink]int{})
	s.pending--
	*it = item{done: true} // Its page may outlive it, and must not keep its bodies.
	if p.open--; p.open == 0 {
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
	s.budget.release(p.bytes)
	s.progress.made = s.progress.made || s.ledger.empty()
	if p.replay != nil {
		close(p.replay.done)
	}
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
	s.progress = progress{}
}

// abandon lets go of the changes that are left, and returns their number.
func (s *scheduler) abandon(ctx context.Context) int {
	for _, l := range s.lanes {
		s.setFailing(l, false)
	}
	s.monitor.publish(ctx, progress{})
	return s.pending
}
