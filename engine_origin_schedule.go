package couchflow

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/errs"
)

const (
	// reviewInterval is how often the scheduler looks for stuck origins while documents are being retried.
	reviewInterval = time.Second
	// evictionGrace is how long an origin's documents may be retried before they can be dropped to make room.
	evictionGrace = 2 * time.Second
	// stuckGrace is how long they may be retried before the origin counts as failing.
	stuckGrace = 30 * time.Second
)

var errOriginRestarted = errors.New("the origin's checkpoint is being reset")

// An originScheduler is the part of the scheduler that keeps origins from holding each other up. It has
// their ledgers, and drops the changes of those that fail. It runs on the scheduler's goroutine.
type originScheduler struct {
	*runControl
	scheduler *scheduler
	pool      *originPool

	crowded  map[*origin]bool // the origins that may have used up their share of the budget
	stuck    map[*origin]*stuckOrigin
	reviewAt time.Time
	halting  []*origin // their changes have yet to be taken out of the queues
	hangs    hangWatch
}

// A stuckOrigin is an origin with documents that are being retried.
type stuckOrigin struct {
	since      time.Time
	isReported bool // the origin counts as failing

	// These are from the latest review.
	failure *Error
	oldest  time.Time // when the oldest of the documents was read
	// weight is the memory of the documents, where 1 is as much as all stuck origins may keep from the others.
	weight float64
}

func newOriginScheduler(s *scheduler, pool *originPool) *originScheduler {
	return &originScheduler{
		runControl: s.runControl, scheduler: s, pool: pool, crowded: map[*origin]bool{}, stuck: map[*origin]*stuckOrigin{},
		hangs: hangWatch{calls: map[*task]fileCall{}},
	}
}

// admit enters a page from an origin's feed in that origin's ledger, which alone moves its checkpoint.
func (s *originScheduler) admit(p *page) {
	o := p.origin
	p.stub = &page{resume: p.resume}
	p.resume = resumePoint{}
	p.isDropped = o.isHalted.Load()
	o.ledger.add(p.stub)
	o.admitted++
	if o.share.isFull() {
		s.crowded[o] = true
	}
}

// finish moves the origin's checkpoint if it can. The stub of a dropped page stays, and holds back those after it.
func (s *originScheduler) finish(p *page) {
	o := p.origin
	var safe resumePoint
	if !p.isDropped {
		safe = o.ledger.remove(p.stub)
	}
	o.admitted--
	if o.admitted == 0 {
		o.ledger = ledger{}
		s.forgetStuck(o)
	}
	o.releasePage(p, safe)
}

// isShortOfRoom reports whether some origin cannot be read on for lack of room. With forFlowing it
// leaves out the stuck origins, which no early batch would help.
func (s *originScheduler) isShortOfRoom(forFlowing bool) bool {
	s.forgetUncrowded()
	for o := range s.crowded {
		if !forFlowing || s.stuck[o] == nil {
			return true
		}
	}
	return s.scheduler.intake.budget.forBacklog.isFull()
}

// forgetUncrowded tells the pool of the origins that have room again.
func (s *originScheduler) forgetUncrowded() {
	for o := range s.crowded {
		if !o.share.isFull() {
			delete(s.crowded, o)
			s.pool.wake.Raise()
		}
	}
}

// originOf returns the origin that a document's changes belong to, or nil.
func originOf(d *docQueue) *origin {
	for it := range d.items() {
		if it.page.origin != nil {
			return it.page.origin
		}
	}
	return nil
}

// haltsOnlyItsOrigin reports whether a failure that would halt a job is about one database or one of its documents.
func haltsOnlyItsOrigin(failure *Error) bool {
	if failure.Stage == StageDLQ || errors.Is(failure, ErrFenced) {
		return false
	}
	return ClassOf(failure) == ClassRejected || failure.Stage == StageSource || failure.Stage == StageAttachments || errs.IsOfOrigin(failure)
}

// dropFailed drops a document whose failure would halt a job of one database. Unless only requests
// depend on the document, that halts its origin.
func (s *originScheduler) dropFailed(d *docQueue, failure *Error) {
	if !d.hasOnlyRequests() {
		s.haltOrigin(originOf(d), failure, faultLasting)
	}
	s.dropDocument(d, failure)
}

// haltOrigin drops the origin's unfinished changes, and has them read again later.
func (s *originScheduler) haltOrigin(o *origin, cause error, kind fault) {
	if o.admitted > 0 && !o.isHalted.Swap(true) {
		o.haltCause = cause
		s.pool.noteDropped(o, cause, kind)
	}
	o.haltCause = cmp.Or(o.haltCause, cause)
	s.halting = append(s.halting, o)
}

// dropIfHalted drops a document that is about to be queued, and reports whether it did.
func (s *originScheduler) dropIfHalted(d *docQueue) bool {
	o := originOf(d)
	if o == nil || !o.isHalted.Load() || d.step == stepUpdateDLQ || d.hasOnlyRequests() {
		return false
	}
	s.dropDocument(d, o.haltCause)
	return true
}

// dropHalted takes the waiting documents of the origins that have just halted out of the queues.
// Those in a task are dropped when they come back.
func (s *originScheduler) dropHalted() {
	if len(s.halting) == 0 {
		return
	}
	isHalting := map[*origin]bool{}
	for _, o := range s.halting {
		isHalting[o] = true
	}
	s.halting = nil
	var dropped []*docQueue
	take := func(d *docQueue) bool {
		isDropped := d.step != stepUpdateDLQ && isHalting[originOf(d)]
		if isDropped {
			dropped = append(dropped, d)
		}
		return isDropped
	}
	for _, st := range s.scheduler.steps {
		for _, q := range st.queues() {
			q.remove(take)
		}
	}
	s.scheduler.failures.remove(take)
	for _, d := range dropped {
		s.dropDocument(d, originOf(d).haltCause)
	}
	s.scheduler.unstarted = slices.DeleteFunc(s.scheduler.unstarted, func(it *item) bool {
		o := it.page.origin
		if isHalting[o] {
			s.dropItem(it, o.haltCause)
		}
		return isHalting[o]
	})
}

func (s *originScheduler) dropDocument(d *docQueue, cause error) {
	delete(s.scheduler.docs, d.key)
	d.setFailing(s.monitor, false)
	for it := range d.items() {
		s.dropItem(it, cause)
	}
	d.clearFinished() // The caller may still look at the document.
	d.waiting = nil
	s.scheduler.failures.mayUnpark = true
}

func (s *originScheduler) dropItem(it *item, cause error) {
	it.page.isDropped = true
	if it.isRequest() {
		it.page.request.err = cause
	}
	s.scheduler.releaseItem(it)
}

// nextReview returns when review must be called, or the zero time.
func (s *originScheduler) nextReview(now time.Time) time.Time {
	if len(s.scheduler.failures.retrying) == 0 && len(s.stuck) == 0 && len(s.hangs.calls) == 0 {
		s.reviewAt = time.Time{}
	} else if s.reviewAt.IsZero() {
		s.reviewAt = now.Add(reviewInterval)
	}
	return s.reviewAt
}

// review looks after the origins that are stuck, if that is due.
func (s *originScheduler) review(now time.Time) {
	if s.reviewAt.IsZero() || now.Before(s.reviewAt) {
		return
	}
	s.reviewAt = now.Add(reviewInterval)
	s.endHangs(now)
	s.findStuck(now)
	var weight float64
	for o, stuck := range s.stuck {
		stuck.weight += s.weightOfBytes(o.overhead())
		weight += stuck.weight
		if now.Sub(stuck.since) >= stuckGrace && s.faultOf(stuck) == faultOwn {
			s.reportStuck(o, stuck)
		}
	}
	if s.isHoldingUpOthers() {
		s.evict(now, weight)
	}
}

// reportStuck makes an origin failing. If the run waits only for its last changes, those are left to the next run.
func (s *originScheduler) reportStuck(o *origin, stuck *stuckOrigin) {
	stuck.isReported = s.pool.setStuck(o, stuck.failure)
	if s.scheduler.isFlushing && !s.scheduler.isStopping && !o.wasDeleted() { // A stop has the drain timeout.
		s.haltOrigin(o, stuck.failure, faultLasting)
	}
}

// isReportedStuck reports whether an origin counts as failing for documents that are being retried. The receiver may be nil.
func (s *originScheduler) isReportedStuck(o *origin) bool {
	return s != nil && s.stuck[o] != nil && s.stuck[o].isReported
}

// findStuck weighs the documents that are being retried, and those that are parked behind them.
func (s *originScheduler) findStuck(now time.Time) {
	for _, stuck := range s.stuck {
		*stuck = stuckOrigin{since: stuck.since, isReported: stuck.isReported}
	}
	for _, d := range s.scheduler.docs {
		if !d.isFailing {
			continue
		}
		o := originOf(d)
		if o == nil {
			continue
		}
		if s.stuck[o] == nil {
			s.stuck[o] = &stuckOrigin{since: now}
		}
		stuck := s.stuck[o]
		stuck.oldest = earliest(stuck.oldest, d.arrivedAt())
		if d.isInTask { // Its changes are the task's to read and write.
			continue
		}
		stuck.weight += s.weightOf(d)
		for _, it := range d.active {
			if it.lastFailure != nil && stuck.failure == nil {
				stuck.failure = &Error{Job: s.cfg.env.Job, Stage: s.scheduler.steps[d.step].policy.stage, Doc: d.key, Attempts: it.attempts, Err: it.lastFailure}
			}
		}
	}
	for _, d := range s.scheduler.failures.parked {
		if stuck := s.stuck[originOf(d)]; stuck != nil {
			stuck.weight += s.weightOf(d)
		}
	}
	for o, stuck := range s.stuck {
		switch {
		case stuck.oldest.IsZero():
			s.forgetStuck(o)
		case stuck.oldest.After(stuck.since): // The documents that failed earlier have passed.
			stuck.since = stuck.oldest
		}
	}
}

// weightOf counts a document against a quarter of the memory for pages, or half of that for a step's output.
func (s *originScheduler) weightOf(d *docQueue) (weight float64) {
	for it := range d.items() {
		bytes := overheadOf(it.change)
		if it.source != nil && !it.isRequest() {
			bytes += len(it.source.Doc)
		}
		itemWeight := s.weightOfBytes(bytes)
		for id, size := range it.chargedBytes {
			if output := s.scheduler.steps[id].output; output.limit > 0 {
				itemWeight = max(itemWeight, 2*float64(output.cost(size))/float64(output.limit))
			}
		}
		weight += itemWeight
	}
	if s.cfg.sequential { // One document keeps all others waiting.
		return max(weight, 1)
	}
	return weight
}

func (s *originScheduler) weightOfBytes(bytes int) float64 {
	return 4 * float64(bytes) / float64(s.scheduler.intake.budget.pageLimit)
}

func (s *originScheduler) forgetStuck(o *origin) {
	if stuck := s.stuck[o]; stuck != nil && stuck.isReported {
		s.pool.setStuck(o, nil)
	}
	delete(s.stuck, o)
}

// faultOf reports whether an origin's documents fail at a step that others pass.
func (s *originScheduler) faultOf(stuck *stuckOrigin) fault {
	isFailingAll := func(st *step) bool { return st.policy.stage == stuck.failure.Stage && st.health.isFailing() }
	if stuck.failure == nil || slices.ContainsFunc(s.scheduler.steps, isFailingAll) {
		return faultUnclear
	}
	return faultOwn
}

// isHoldingUpOthers reports whether an origin that is not stuck waits for memory, or for its turn in sequential mode.
func (s *originScheduler) isHoldingUpOthers() bool {
	if s.scheduler.intake.budget.forBacklog.isFull() && s.pool.hasWaiting() {
		return true
	}
	isOfOther := func(d *docQueue) bool { return s.stuck[originOf(d)] == nil }
	waitsForOutput := func(st *step) bool { return st.isOutputFull() && slices.ContainsFunc(st.queue.docs, isOfOther) }
	return slices.ContainsFunc(s.scheduler.steps, waitsForOutput) ||
		slices.ContainsFunc(s.scheduler.unstarted, func(it *item) bool { return s.stuck[it.page.origin] == nil })
}

// evict drops the changes of the heaviest stuck origins, until the rest leave room for the others.
func (s *originScheduler) evict(now time.Time, weight float64) {
	heaviestFirst := func(a, b *origin) int { return cmp.Compare(s.stuck[b].weight, s.stuck[a].weight) }
	for _, o := range slices.SortedFunc(maps.Keys(s.stuck), heaviestFirst) {
		stuck := s.stuck[o]
		// The changes of a deleted origin cannot be read again.
		if weight < 1 || stuck.failure == nil || now.Sub(stuck.since) < evictionGrace || o.wasDeleted() {
			continue
		}
		weight -= stuck.weight
		s.haltOrigin(o, stuck.failure, s.faultOf(stuck))
	}
}

// noteRetry reports whether a document's failure may be a sign that the whole step is down. Of each
// origin only the first failure in a while counts, and none of an origin that is known to be failing.
func (o *origin) noteRetry(policy stagePolicy) (isSign bool) {
	isSign = time.Since(o.lastRetryAt) > 2*policy.MaxBackoff && !o.hadProblem.Load()
	o.lastRetryAt = time.Now()
	return isSign
}
