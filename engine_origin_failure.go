package couchflow

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// originGrace is how long an origin may fail transiently, while others work, before it counts as failing.
	originGrace = 10 * time.Second
	// quickRetry is the longest backoff of an origin that does not count as failing. Its trouble may be the server's.
	quickRetry = 2 * time.Second
	// liveRetry is the longest backoff of a failing origin that has been written, which may have cured it.
	liveRetry = 5 * time.Second

	// serverDownStreak is how many visits in a row must fail for the server to count as down.
	serverDownStreak = originReaders
	// The delay between probes doubles from firstProbeDelay to maxProbeDelay.
	firstProbeDelay = 250 * time.Millisecond
	maxProbeDelay   = 4 * time.Second
	// searchDelay is the delay between probes of untried origins, while none is known to work.
	searchDelay     = 50 * time.Millisecond
	probeCandidates = 64
)

// An originTrouble is a series of failures of one origin.
type originTrouble struct {
	failures int
	visit    uint64 // the origin's latest visit when it last failed
	serial   uint64 // the latest of all visits at that time
	failedAt time.Time
	// wasReadSince is set if a later visit has reached the end of the feed. Its changes may yet fail.
	wasReadSince bool
	// ownSince is when it was first seen that the origin fails while others work.
	ownSince time.Time
	backoff  *time.Timer // nil unless the origin waits for its next attempt
	retryAt  time.Time
}

func (t *originTrouble) isBackingOff() bool { return t != nil && t.backoff != nil }

func (t *originTrouble) endBackoff() {
	if t.isBackingOff() {
		t.backoff.Stop()
		t.backoff = nil
	}
}

// A serverHealth tells a server that is down from origins that fail. After a transient failure the pool
// probes: it visits an origin that has worked. While the server is down it does nothing else.
type serverHealth struct {
	serial       uint64        // of the latest visit
	lastAnswered uint64        // the serial of the latest visit that the server has answered
	lastGood     *originRecord // an origin that has worked, if possible the latest
	streak       int           // the transient failures since the last answer
	failingSince time.Time
	isLogged     bool // the log has said that the server is down

	probe        *visit // nil unless one is under way
	failedProbes int
	probeAt      time.Time
}

func (h *serverHealth) isDown() bool { return h.streak >= serverDownStreak }

func (h *serverHealth) nextSerial() uint64 {
	h.serial++
	return h.serial
}

func (h *serverHealth) noteAnswer(v *visit) {
	h.lastAnswered = max(h.lastAnswered, v.serial)
	h.streak, h.failedProbes = 0, 0
	h.failingSince = time.Time{}
}

func (h *serverHealth) noteFailure(v *visit, err error) {
	if h.streak == 0 || v.isProbe {
		delay := flow.Backoff(h.failedProbes+1, firstProbeDelay, maxProbeDelay)
		if h.lastGood == nil && v.record.trouble == nil {
			delay = searchDelay
		}
		h.probeAt = time.Now().Add(max(delay, retryAfter(err)))
	}
	if v.isProbe {
		h.failedProbes++
	}
	// Without an origin that is known to work, a probe would look for one by hanging in each in turn.
	if h.lastGood != nil || !v.wasSlow || h.streak == 0 {
		h.streak++
	}
	h.failingSince = earliest(h.failingSince, time.Now())
}

func (h *serverHealth) noteEnd(v *visit) {
	if h.probe == v {
		h.probe = nil
	}
}

// noteAnswer notes that a visit has read a page.
func (p *originPool) noteAnswer(v *visit, warnings []string) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	if p.health.isLogged {
		p.health.isLogged = false
		p.book.cfg.env.Logger.InfoContext(v.ctx, "the server answers again")
	}
	if p.health.isDown() {
		p.wake.Raise()
	}
	p.health.noteAnswer(v)
	p.health.lastGood = v.record
	for _, warning := range p.warnings.replace(v.record.name, warnings) {
		p.log.warn("the source needs attention", v.record.name, "warning", warning)
	}
}

// beginProbeLocked returns a probe if one is due, or else when that will be, if one is needed.
func (p *originPool) beginProbeLocked(ctx context.Context) (probe *visit, dueAt time.Time) {
	h := &p.health
	switch {
	case h.streak == 0 || h.probe != nil:
		return nil, time.Time{}
	case h.probeAt.After(time.Now()):
		return nil, h.probeAt
	}
	rec := p.chooseProbeLocked()
	if rec == nil {
		return nil, time.Now().Add(maxProbeDelay)
	}
	rec.trouble.endBackoff()
	h.probe = p.beginVisitLocked(ctx, rec, laneLive)
	h.probe.isProbe = true
	return h.probe, time.Time{}
}

// chooseProbeLocked returns an origin that is likely to answer if the server does, or nil.
func (p *originPool) chooseProbeLocked() (best *originRecord) {
	isFree := func(rec *originRecord) bool { return rec.visit == nil && !rec.waitsForItsPages() }
	if rec := p.health.lastGood; rec != nil && rec.trouble == nil && isFree(rec) {
		return rec
	}
	risk := func(rec *originRecord) (risk int) {
		if rec.trouble != nil {
			risk = rec.trouble.failures
		}
		if rec.problem != nil {
			risk += 1 << 20
		}
		return risk
	}
	seen := 0
	for _, rec := range p.book.records { // The order is random.
		if rec.state() == OriginDeleted && rec.due == laneNone || !isFree(rec) {
			continue
		}
		if best == nil || risk(rec) < risk(best) {
			best = rec
		}
		seen++
		if risk(best) == 0 || seen == probeCandidates {
			break
		}
	}
	if best != nil && risk(best) > 0 { // An origin that has never failed may be waiting.
		for _, l := range []lane{laneLive, laneBacklog} {
			if rec := p.takeLocked(l); rec != nil {
				return rec
			}
		}
	}
	return best
}

// noteFailedVisitLocked decides what the failure of a visit says about its origin, and about the server.
func (p *originPool) noteFailedVisitLocked(v *visit, err error) {
	rec := v.record
	switch {
	case errors.Is(err, errNotSelected):
		p.noteGoneLocked(rec, errNotSelected)
		return
	case errors.Is(err, ErrOriginDeleted):
		p.health.noteAnswer(v)
		p.noteGoneLocked(rec, ErrOriginDeleted)
		return
	case ClassOf(err) != ClassTransient:
		p.health.noteAnswer(v)
		p.noteFailureLocked(rec, err, faultLasting)
		return
	}

	kind := faultUnclear
	if rec.trouble != nil && p.health.lastAnswered > rec.trouble.serial && !p.health.isDown() {
		kind = faultOwn
	}
	if kind == faultOwn && errors.Is(err, errNoAnswer) {
		rec.timeouts = min(rec.timeouts+1, maxTimeoutDoublings)
	}
	if limit := p.book.cfg.policies[StageSource].MaxAttempts; limit > 0 && rec.trouble.count()+1 >= limit {
		kind = faultLasting
	}
	if rec.state() != OriginFailing || v.isProbe {
		p.health.noteFailure(v, err)
		if v.isProbe && p.health.isDown() && !p.health.isLogged {
			p.health.isLogged = true
			p.book.cfg.env.Logger.WarnContext(v.ctx, "no database can be read; will retry", "error", causeOf(err))
		}
	}
	p.noteFailureLocked(rec, err, kind)
}

func (t *originTrouble) count() int {
	if t == nil {
		return 0
	}
	return t.failures
}

// A fault says what is known about a failure of an origin.
type fault uint8

const (
	faultUnclear fault = iota // it is transient, and all origins may have it
	faultOwn                  // it is transient, and other origins work
	faultLasting              // it would halt a job of that one database
)

// noteFailureLocked has the origin tried again after a backoff, and makes it failing if the failure calls for that.
func (p *originPool) noteFailureLocked(rec *originRecord, err error, kind fault) {
	if rec.trouble == nil {
		rec.trouble = &originTrouble{}
	}
	t, now := rec.trouble, time.Now()
	t.failures++
	t.visit, t.serial, t.failedAt = rec.visits, p.health.serial, now
	t.wasReadSince = false
	rec.endWaits(nil, func(w originWaiter) bool { return w.wait.goal == goalTried })
	if kind == faultOwn {
		t.ownSince = earliest(t.ownSince, now)
	}
	hasOutlastedGrace := kind == faultOwn && now.Sub(t.ownSince) >= originGrace && rec.state() != OriginFailing
	if kind == faultLasting || hasOutlastedGrace {
		p.setProblemLocked(rec, OriginFailing, err)
	}

	policy := p.book.cfg.policies[StageSource]
	delay := flow.Backoff(t.failures, min(policy.MinBackoff, quickRetry), min(policy.MaxBackoff, quickRetry))
	if rec.state() == OriginFailing {
		rec.endWaits(rec.problem.cause, func(originWaiter) bool { return true })
		delay = flow.Backoff(t.failures, 10*policy.MinBackoff, 10*policy.MaxBackoff) // There may be thousands of them.
	}
	p.dequeueLocked(rec)
	p.backOffLocked(rec, max(delay, retryAfter(err)))
	p.askLocked(rec, laneResumed)
}

func (p *originPool) backOffLocked(rec *originRecord, delay time.Duration) {
	t := rec.trouble
	t.endBackoff()
	t.retryAt = time.Now().Add(delay)
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		p.book.mu.Lock()
		defer p.book.mu.Unlock()
		if t.backoff == timer {
			t.backoff = nil
			p.enqueueLocked(rec)
		}
	})
	t.backoff = timer
}

// hastenRetryLocked shortens the backoff of a failing origin that has been written.
func (p *originPool) hastenRetryLocked(rec *originRecord) {
	if t := rec.trouble; t.isBackingOff() && rec.problem != nil && t.retryAt.Sub(t.failedAt) > liveRetry {
		p.backOffLocked(rec, time.Until(t.failedAt.Add(liveRetry)))
	}
}

func (p *originPool) stopRetries() {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	for _, rec := range p.book.records {
		rec.trouble.endBackoff()
	}
	p.health = serverHealth{}
}

// noteGoneLocked records an origin that is deleted or no longer selected. It is read again only if it is named.
func (p *originPool) noteGoneLocked(rec *originRecord, cause error) {
	rec.trouble.endBackoff()
	rec.trouble = &originTrouble{visit: rec.visits} // The pages that are still in flight do not bring the origin back.
	if rec.state() != OriginDeleted || errors.Is(cause, ErrOriginDeleted) {
		p.setProblemLocked(rec, OriginDeleted, cause)
	}
	p.warnings.replace(rec.name, nil)
	rec.endWaits(cause, func(w originWaiter) bool { return w.visit <= rec.visits })
}

// setProblemLocked gives the origin a problem, and logs that unless the origin was in that state already.
func (p *originPool) setProblemLocked(rec *originRecord, state OriginState, err error) {
	problem := &originProblem{state: state, cause: causeOf(err), since: time.Now().UTC()}
	switch {
	case rec.state() == state:
		problem.since = rec.problem.since
	case state == OriginDeleted:
		p.log.warn("a database was deleted", rec.name)
	default:
		p.log.warn("a database is failing; will retry", rec.name, "error", problem.cause)
	}
	p.book.editLocked(rec, func() {
		rec.problem = problem
		rec.isBehind = true
		if state == OriginDeleted {
			rec.mark = OriginMark{}
			rec.backlog = 0
		}
	})
}

// clearTroubleLocked must be called within editLocked.
func (p *originPool) clearTroubleLocked(rec *originRecord) {
	if rec.state() == OriginFailing {
		p.log.info("a database works again", rec.name)
	}
	rec.trouble.endBackoff()
	rec.trouble = nil
	rec.problem = nil
	p.enqueueLocked(rec)
}

// noteDropped notes that the scheduler drops the origin's unfinished changes, which must be read again.
func (p *originPool) noteDropped(o *origin, err error, kind fault) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	rec := o.record
	rec.visit.interrupt()
	rec.history.isLive = false // The sink may have some of the changes that will come again.
	p.noteFailureLocked(rec, err, kind)
}

// setStuck makes an origin failing while some of its documents have long been retried. A nil err ends that.
// It reports whether the origin is failing.
func (p *originPool) setStuck(o *origin, err error) (isFailing bool) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	rec := o.record
	switch {
	case err != nil && rec.problem == nil:
		p.setProblemLocked(rec, OriginFailing, err)
	case err == nil && rec.trouble == nil:
		p.book.editLocked(rec, func() { p.clearTroubleLocked(rec) })
	}
	isFailing = rec.state() == OriginFailing
	if err != nil && isFailing { // Nobody waits for the documents, or for the room that they take.
		rec.endWaits(rec.problem.cause, func(w originWaiter) bool { return w.wait.goal == goalDone || o.share.isFull() })
	}
	return isFailing
}

func (p *originPool) logStartOver(rec *originRecord, cause error) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	p.log.warn("starting over from the beginning of the feed", rec.name, "cause", causeOf(cause))
}

// causeOf returns a failure without its [*Error], which to callers means that the pipeline has halted.
func causeOf(err error) error {
	failure, ok := errors.AsType[*Error](err)
	switch {
	case !ok:
		return err
	case failure.Doc.ID == "":
		return failure.Err
	}
	return fmt.Errorf("%s: document %.200q: %w", failure.Stage, failure.Doc.ID, failure.Err)
}

// describeFailure is like withOriginName, but does not blame the origin while the server is down.
func (p *originPool) describeFailure(name string, err error) error {
	p.book.mu.Lock()
	isOutage := p.health.isDown() && ClassOf(err) == ClassTransient
	p.book.mu.Unlock()
	if isOutage {
		return p.book.cfg.stageError(StageSource, fmt.Errorf("no database of the server can be read: %w", causeOf(err)))
	}
	return withOriginName(name, err)
}

// withOriginName returns the failure of a visit as an [*Error] that names the origin.
func withOriginName(name string, err error) error {
	failure, ok := errors.AsType[*Error](err)
	if !ok {
		return err
	}
	named := *failure
	named.Err = fmt.Errorf("the origin %.200q: %w", name, failure.Err)
	return &named
}
