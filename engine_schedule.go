package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// stallWarning is how long the oldest page may stay unfinished before the log
// says so, and how often the log says so again.
const stallWarning = time.Minute

var errEndedGoroutine = Fatal(errors.New("the call ended its goroutine"))

// A scheduler takes changes through the steps. One goroutine owns all its state. Calls into
// drivers run as tasks, which report back on a channel.
//
// Requests have a ledger and queues of their own, and only a few pages of them are admitted at a
// time, so that a long DLQ or a backfill delays neither the feed, nor the checkpoint, nor a stop.
type scheduler struct {
	*runControl
	committer *committer
	notebook  *notebook
	intake    *intake
	processor *processor
	failures  *failureHandler
	origins   *originScheduler // nil unless the source has many origins

	steps        stepList
	results      chan *task
	runningTasks int
	holds        int // the number of holds that are granted and not released

	feedPages    ledger
	requestPages ledger
	unstarted    []*item // in sequential mode, the items that wait for their turn
	docs         map[DocKey]*docQueue
	waits        []*wait

	lastOrdinal         uint64
	pending             int  // the number of unfinished items
	pendingRequests     int  // how many of those are requests
	isFlushing          bool // no more changes will come, so batches need not wait
	isStopping          bool // the run was told to stop
	hasCanceledRequests bool // a stop has dropped a request
	warnAt              time.Time
	readiness           readiness
	progress            progress // not yet published
}

// schedule works until producersDone is closed and all changes are done, or until
// the run halts or ctx ends and the running tasks have returned.
func (s *scheduler) schedule(ctx context.Context, stopping, producersDone <-chan struct{}) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	halted, aborted := s.halted, ctx.Done()
	for {
		if s.isStopping {
			s.cancelRequests()
		}
		s.waits = slices.DeleteFunc(s.waits, func(w *wait) bool { return flow.IsClosed(w.abandoned) })
		var wakeAt time.Time
		if !s.isHalted(ctx) {
			wakeAt = s.startWork(ctx, time.Now())
		}
		s.publishProgress(ctx)
		s.releaseWaits() // Those who wait may look at the status next.
		if s.runningTasks == 0 && s.holds == 0 && (s.isHalted(ctx) || producersDone == nil && s.isIdle()) {
			s.clearStatus(ctx)
			return
		}
		timer.Stop()
		if !wakeAt.IsZero() {
			timer.Reset(time.Until(wakeAt))
		}
		var feedPages, requestPages <-chan *page
		var holds <-chan *hold
		if producersDone != nil {
			feedPages = s.intake.feedPages
			holds = s.intake.holds
			if s.hasRoomForRequests() {
				requestPages = s.intake.requestPages
			}
		}

		select {
		case p := <-feedPages:
			s.admitFeedPage(p)
		case p := <-requestPages:
			s.admitRequestPage(p)
		case t := <-s.results:
			s.finishTask(ctx, t)
			for range len(s.results) {
				s.finishTask(ctx, <-s.results)
			}
		case h := <-holds:
			s.grantHold(h)
		case h := <-s.intake.releases:
			s.releaseHold(h)
		case o := <-s.intake.drops:
			s.origins.haltOrigin(o, errOriginRestarted, faultUnclear)
		case w := <-s.intake.waits:
			w.lastOrdinal = s.lastOrdinal
			s.waits = append(s.waits, w)
		case <-producersDone:
			producersDone = nil
			s.isFlushing = true
		case <-stopping:
			stopping = nil
			s.isStopping = true
			s.isFlushing = true
			s.setPhase(StateDraining)
		case <-halted:
			halted = nil
		case <-aborted:
			aborted = nil
		case <-timer.C:
		}
	}
}

// isIdle reports whether every page that was submitted is done.
func (s *scheduler) isIdle() bool { return s.feedPages.isEmpty() && s.requestPages.isEmpty() }

// isHalted reports whether no more tasks may start.
func (s *scheduler) isHalted(ctx context.Context) bool {
	return flow.IsClosed(s.halted) || ctx.Err() != nil
}

// startWork starts all the work that can start. It returns when there may be more, or the
// zero time if only an event can bring more.
func (s *scheduler) startWork(ctx context.Context, now time.Time) (wakeAt time.Time) {
	if s.origins != nil {
		s.origins.review(now)
		s.origins.dropHalted()
	}
	for d := s.failures.takeDue(now); d != nil; d = s.failures.takeDue(now) {
		s.resume(d)
	}
	for len(s.unstarted) > 0 && len(s.unstarted) == s.pending {
		it := s.unstarted[0]
		s.unstarted[0] = nil
		s.unstarted = s.unstarted[1:]
		s.addToDocument(it)
	}
	for _, d := range s.failures.unpark(&s.feedPages, &s.requestPages) {
		d.parkedFor = nil
		s.resume(d)
	}

	// Later steps go first, since finishing changes is what frees memory.
	for _, st := range slices.Backward(s.steps) {
		for _, q := range st.queues() {
			wakeAt = earliest(wakeAt, s.startTasks(ctx, st, q, now))
		}
	}
	// Compacting is worth its copies only when the budget is all that stands in the way of more work.
	isShortOfRoom := s.intake.budget.isFull() || s.origins != nil && s.origins.isShortOfRoom(false)
	if isShortOfRoom && !slices.ContainsFunc(s.steps, (*step).hasQueuedChanges) {
		s.feedPages.compact(s.intake.budget)
		s.requestPages.compact(s.intake.budget)
		if s.origins != nil {
			s.origins.forgetUncrowded()
		}
	}
	if s.origins != nil {
		wakeAt = earliest(wakeAt, s.origins.nextReview(now))
	}
	if len(s.failures.retrying) > 0 {
		wakeAt = earliest(wakeAt, s.failures.retrying[0].retryAt)
	}
	if !s.feedPages.isEmpty() {
		s.warnIfStalled(ctx, now)
		wakeAt = earliest(wakeAt, s.warnAt)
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

func (s *scheduler) admitFeedPage(p *page) {
	if s.feedPages.isEmpty() {
		s.postponeStallWarning()
	}
	if p.origin != nil {
		s.origins.admit(p)
	}
	s.feedPages.add(p)
	if p.open == 0 {
		s.finishPage(p)
	} else {
		s.progress.counts.Read += int64(p.open)
		s.admitItems(p)
	}
	if p.isLast {
		s.readiness.noteEndOfFeed(s.lastOrdinal)
	}
}

// hasRoomForRequests reports whether the scheduler takes another page of requests.
// It takes enough to fill one batch while another is being written.
func (s *scheduler) hasRoomForRequests() bool {
	mustBecomeIdle := slices.ContainsFunc(s.waits, func(w *wait) bool { return w.untilIdle })
	return s.pendingRequests < 2*max(s.cfg.limits.MaxChanges, requestPageSize) && !mustBecomeIdle
}

func (s *scheduler) admitRequestPage(p *page) {
	s.requestPages.add(p)
	s.pendingRequests += p.open
	if p.request.kind == requestReplay {
		s.progress.counts.Replayed += int64(p.open)
	} else {
		s.progress.counts.Backfilled += int64(p.open)
	}
	s.admitItems(p)
}

func (s *scheduler) admitItems(p *page) {
	s.pending += p.open
	for _, it := range p.items {
		s.lastOrdinal++
		it.ordinal = s.lastOrdinal
		switch {
		case it.isRequest(), it.sourceErr != nil: // Only these need the first step.
		case s.processor.isNeedlessRemoval(it):
			s.steps.skip(it)
		default:
			s.steps.accept(it)
		}
		if s.cfg.sequential {
			s.unstarted = inTurn(s.unstarted, it)
		} else {
			s.addToDocument(it)
		}
	}
}

// inTurn adds an item to those that wait in sequential mode, where requests come last.
func inTurn(unstarted []*item, it *item) []*item {
	place := len(unstarted)
	for !it.isRequest() && place > 0 && unstarted[place-1].isRequest() {
		place--
	}
	return slices.Insert(unstarted, place, it)
}

// addToDocument puts the item behind the unfinished changes of its document, if there are any.
func (s *scheduler) addToDocument(it *item) {
	d := s.docs[it.change.Key()]
	if d == nil {
		d = newDocQueue(it, s.cfg.env.Shared)
		it.doc = d
		s.docs[d.key] = d
		s.enqueue(d)
		return
	}
	it.doc = d
	d.waiting = append(d.waiting, it)
	if d.parkedFor != nil {
		s.failures.mayUnpark = true
	}
	switch {
	case d.hold != nil:
		d.hold.noteWaiting()
	case d.queue == nil:
	case d.queue.isBackground && !it.isRequest(): // A live change must not wait behind a backfill.
		d.queue.remove(func(queued *docQueue) bool { return queued == d })
		s.resume(d)
	case d.step == it.step && d.step != stepUpdateDLQ:
		d.queue.activateWaiting(d, s.cfg.limits)
	}
	s.dropSuperseded(d)
}

// enqueue queues a document for its next step, or finishes its changes if they need none.
func (s *scheduler) enqueue(d *docQueue) {
	d.updateStep()
	if s.origins != nil && s.origins.dropIfHalted(d) {
		return
	}
	if d.step == stepUpdateDLQ && !s.cfg.usesDLQ() {
		s.finishDocument(d)
		return
	}
	s.steps[d.step].queueFor(d).push(d)
}

// resume queues a document that has waited outside the queues, as after a failure. A newer
// change of the document may replace the active change, unless the sink already has that.
func (s *scheduler) resume(d *docQueue) {
	d.updateStep()
	if d.step <= stepSink {
		d.activateWaiting(s.cfg.limits)
		s.dropSuperseded(d)
	}
	s.enqueue(d)
}

// startTasks starts the tasks that the step can take from q. If the step is waiting for
// a time, it returns that time.
func (s *scheduler) startTasks(ctx context.Context, st *step, q *stepQueue, now time.Time) time.Time {
	for !q.isEmpty() && st.hasSlotFor(q) && !s.mustWaitForMemory(st, q) {
		for _, until := range [...]time.Time{s.pauses.until(st.policy.stage), st.outageUntil} {
			if until.After(now) {
				st.health.notePaused(now)
				return until
			}
		}
		if dueAt := q.dueAt(); dueAt.After(now) && !s.mustFlush(st, q) {
			return dueAt
		}
		t := &task{step: st, queue: q}
		t.docs, t.changes = q.takeBatch()
		t.joinSpan(ctx, s.monitor, s.cfg.limits.MaxChanges)
		st.health.noteStarted(t, now)
		q.running++
		s.runningTasks++
		t.ctx = t.span.ctx
		if s.origins != nil {
			s.origins.hangs.watch(t, now)
		}
		go s.runTask(t)
	}
	return time.Time{}
}

// mustWaitForMemory reports whether a step that produces bodies has used up its budget.
// The step need not wait if no other work would ever free any memory.
func (s *scheduler) mustWaitForMemory(st *step, q *stepQueue) bool {
	if !st.isOutputFullFor(q) {
		return false
	}
	return s.runningTasks > 0 || len(s.failures.retrying) > 0 || slices.ContainsFunc(s.steps[st.id+1:], (*step).hasQueuedDocs)
}

// mustFlush reports whether waiting would not fill a batch, or would hold up something else.
func (s *scheduler) mustFlush(st *step, q *stepQueue) bool {
	if q.isBackground && !slices.ContainsFunc(s.steps[:st.id], (*step).isPassingRequests) {
		return true
	}
	isFull := s.intake.budget.isFull() || s.origins != nil && s.origins.isShortOfRoom(true)
	return isFull || s.isFlushing || len(s.waits) > 0 || slices.ContainsFunc(s.steps, (*step).isOutputFull)
}

// runTask is the only method that runs outside the scheduler's goroutine.
func (s *scheduler) runTask(t *task) {
	stage := t.step.policy.stage
	hasReturned := false
	defer func() {
		if !hasReturned {
			s.halt(&Error{Job: s.cfg.env.Job, Stage: stage, Err: errEndedGoroutine})
		}
		s.results <- t
	}()
	began := time.Now()
	t.step.work(t.ctx, t)
	s.monitor.noteCall(t.span.ctx, stage, time.Since(began))
	hasReturned = true
}

func (s *scheduler) finishTask(ctx context.Context, t *task) {
	t.queue.running--
	s.runningTasks--
	if t.step.taskOutputBytes > 0 {
		t.step.expectGrowth(t.bodyBytes())
	}
	if s.origins != nil {
		s.origins.hangs.forget(t)
	}
	var retries taskRetries
	for _, d := range t.docs {
		s.applyResults(ctx, t, d, &retries)
	}
	t.leaveSpan()
	t.step.health.noteFinished(t, &retries)
	s.failures.finishTask(ctx, t, &retries)
}

// applyResults moves on the document's items that the task finished with, and sends
// the document wherever it must go next.
func (s *scheduler) applyResults(ctx context.Context, t *task, d *docQueue, retries *taskRetries) {
	d.isInTask = false
	canMoveOn := true
	isFinished := false
	for _, it := range d.active {
		s.steps.chargeOutput(it, it.outputBytes)
		wasTried, err := it.wasTried, it.err
		it.wasTried, it.err = false, nil

		// Behind a change that must be repeated, later changes are repeated too,
		// even if they succeeded, or the document would end at the older state.
		switch {
		case !wasTried || !canMoveOn || d.dropCause != nil:
		case err == nil && t.step.id == stepUpdateDLQ:
			isFinished = true
		case err == nil:
			s.steps.accept(it)
		case isSkip(err):
			s.steps.skip(it)
		default:
			// An error that says only that the drain has ended explains nothing.
			if ctx.Err() == nil || it.lastFailure == nil && !errors.Is(err, ctx.Err()) {
				it.lastFailure = err
			}
			canMoveOn = !s.isHalted(ctx) && s.failures.handle(ctx, t, it, err, retries)
		}
	}
	switch {
	case d.dropCause != nil:
		s.origins.dropFailed(d, d.dropCause)
	case isFinished:
		s.finishDocument(d)
	case canMoveOn:
		d.setFailing(s.monitor, false)
		s.enqueue(d)
	}
}

// finishDocument ends the document's active changes, and starts on the changes that waited.
func (s *scheduler) finishDocument(d *docQueue) {
	d.setFailing(s.monitor, false)
	isDeadLettered := d.latest().outcome == outcomeDeadLettered
	for _, it := range d.superseded {
		s.finishItem(it, isDeadLettered)
	}
	for _, it := range d.active {
		s.finishItem(it, isDeadLettered)
	}
	s.failures.mayUnpark = true
	s.startWaiting(d)
}

// startWaiting starts on the changes that waited for the document, or forgets it if there are none.
func (s *scheduler) startWaiting(d *docQueue) {
	if len(d.waiting) == 0 {
		delete(s.docs, d.key)
		return
	}
	d.clearFinished()
	d.activateWaiting(s.cfg.limits)
	s.enqueue(d)
}

// dropSuperseded finishes the replaced changes of a document except the oldest, which holds
// back the checkpoint for them all. Requests stay, to learn the outcome.
func (s *scheduler) dropSuperseded(d *docQueue) {
	hasKeptOldest := false
	d.superseded = slices.DeleteFunc(d.superseded, func(it *item) bool {
		switch {
		case it.isRequest():
			return false
		case !hasKeptOldest:
			hasKeptOldest = true
			return false
		}
		s.finishItem(it, false)
		return true
	})
}

// finishItem counts the item's outcome and releases the item. isDeadLettered is about
// the latest change of its document.
func (s *scheduler) finishItem(it *item, isDeadLettered bool) {
	if it.isRequest() {
		it.page.request.add(it, isDeadLettered)
	}
	s.progress.add(it.outcome)
	s.releaseItem(it)
}

// releaseItem frees what the item holds, and finishes its page if no other item is open.
func (s *scheduler) releaseItem(it *item) {
	p := it.page
	s.steps.chargeOutput(it, [stepSink]int{})
	s.pending--
	if it.isRequest() {
		s.pendingRequests--
	}
	*it = item{isDone: true} // The page may outlive the item, and must not keep its bodies.
	p.open--
	if p.open == 0 {
		s.finishPage(p)
	}
}

func (s *scheduler) finishPage(p *page) {
	if p.request != nil {
		s.requestPages.remove(p)
		s.intake.budget.release(p.size)
		if p.origin != nil {
			p.origin.releasePage(p, resumePoint{})
		}
		if !p.request.isCanceled {
			close(p.request.done)
		}
		return
	}
	if p == s.feedPages.head {
		s.postponeStallWarning()
	}
	if safe := s.feedPages.remove(p); safe.position != "" {
		s.committer.advance(safe)
		s.notebook.noteCaughtUp(safe.caughtUpAt)
	}
	s.intake.budget.release(p.size)
	if p.origin != nil {
		s.origins.finish(p)
	}
	s.progress.wasMade = s.progress.wasMade || s.isIdle()
}

// cancelRequests drops the requests that a stop need not wait for. Dead letters stay in the DLQ
// for the next run, and a backfill has not stored its progress past these documents.
func (s *scheduler) cancelRequests() {
	canCancel := func(request *item) bool { return request.doc == nil || request.doc.isIdleRequest() }
	if s.requestPages.oldest(canCancel) == nil {
		return
	}
	s.hasCanceledRequests = true
	cancel := func(request *item) {
		request.page.request.isCanceled = true
		s.releaseItem(request)
	}

	s.unstarted = slices.DeleteFunc(s.unstarted, func(it *item) bool {
		if !it.isRequest() {
			return false
		}
		cancel(it)
		return true
	})
	for _, st := range s.steps {
		for _, q := range st.queues() {
			q.remove((*docQueue).isIdleRequest)
		}
	}
	s.failures.remove((*docQueue).isIdleRequest)
	for key, d := range s.docs {
		if d.isIdleRequest() {
			delete(s.docs, key)
			d.setFailing(s.monitor, false)
			for request := range d.items() {
				cancel(request)
			}
		}
	}
}

// releaseWaits ends the waits that are over.
func (s *scheduler) releaseWaits() {
	isFinished := func(key DocKey) bool {
		return s.docs[key] == nil && !slices.ContainsFunc(s.unstarted, func(it *item) bool { return it.change.Key() == key })
	}
	s.waits = slices.DeleteFunc(s.waits, func(w *wait) bool {
		w.keys = slices.DeleteFunc(w.keys, isFinished)
		if w.isEndless || len(w.keys) > 0 || w.untilIdle && !s.isIdle() || w.untilDelivered && !s.hasFinishedFeedUpTo(w.lastOrdinal) {
			return false
		}
		close(w.done)
		return true
	})
}

func (s *scheduler) hasFinishedFeedUpTo(ordinal uint64) bool {
	oldest := s.feedPages.oldest(func(it *item) bool { return !s.origins.isReportedStuck(it.page.origin) })
	return oldest == nil || oldest.ordinal > ordinal
}

func (s *scheduler) postponeStallWarning() {
	s.warnAt = time.Now().Add(stallWarning + s.cfg.limits.MaxWait)
}

// warnIfStalled names the change that holds back the checkpoint, since a call that
// merely hangs gives no error to log.
func (s *scheduler) warnIfStalled(ctx context.Context, now time.Time) {
	if now.Before(s.warnAt) {
		return
	}
	s.warnAt = now.Add(stallWarning)
	if it := s.feedPages.oldest(func(it *item) bool { return it.doc != nil }); it != nil {
		s.monitor.loggerFor(it.doc.key).WarnContext(ctx, "a change is holding back the checkpoint", "stage", s.steps[it.doc.step].policy.stage,
			"doc_id", it.doc.key.ID, "waited", now.Sub(it.page.arrivedAt).Round(time.Second))
	}
}

func (s *scheduler) publishProgress(ctx context.Context) {
	pageBytes, isFull := s.intake.budget.usage()
	s.updateReadiness(isFull)
	if s.progress.counts.Written > 0 {
		s.notebook.noteWritten()
	}
	if oldest := s.feedPages.head; oldest != nil {
		s.progress.oldestPageAt = oldest.arrivedAt
	}
	s.progress.pending = s.pending
	s.progress.pendingBytes = pageBytes + s.steps.outputBytes()
	s.monitor.noteProgress(ctx, s.progress)
	s.monitor.setRejections(ctx, s.steps.longestRejectionStreak())
	s.progress = progress{}
}

// clearStatus takes the changes that the run leaves unfinished out of the status.
func (s *scheduler) clearStatus(ctx context.Context) {
	for _, d := range s.docs {
		d.setFailing(s.monitor, false)
	}
	s.monitor.noteProgress(ctx, progress{})
}

// oldestFailure returns the latest failure of the oldest unfinished change that has failed, or nil.
func (s *scheduler) oldestFailure() error {
	hasFailed := func(it *item) bool { return it.lastFailure != nil }
	it := cmp.Or(s.feedPages.oldest(hasFailed), s.requestPages.oldest(hasFailed))
	if it == nil {
		return nil
	}
	cause := it.lastFailure
	if failure, ok := errors.AsType[*Error](cause); ok {
		cause = failure.Err // To callers, an Error means that the pipeline has halted.
	}
	return fmt.Errorf("%s: document %s: %w", s.steps[it.step].policy.stage, rawjson.QuotePrintable(it.change.ID), cause)
}
