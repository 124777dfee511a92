package couchflow

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// originTurn is how long an origin is read while others wait.
	originTurn = time.Second
	// slowAnswer is how long an origin may take for a page before it must leave its reader to the others.
	slowAnswer = 2 * time.Second
	// firstAnswerTimeout is how long a slow origin may take for a page. It doubles with each timeout, since
	// a filter may rightly take long, up to maxTimeoutDoublings times.
	firstAnswerTimeout  = 10 * time.Second
	maxTimeoutDoublings = 6
)

var (
	errSlowAnswer       = Transient(errors.New("the database is slow to answer"))
	errNoAnswer         = Transient(errors.New("the database did not answer"))
	errVisitInterrupted = errors.New("the visit was interrupted")
)

// A pageEnd is what the pool must know when every change up to the end of an origin's page is done.
type pageEnd struct {
	visit          uint64 // the origin's visit that read the page; never 0
	isCaughtUp     bool
	mark           OriginMark
	backlog        int64
	isBacklogKnown bool
}

// A visit reads one origin from its position, until it is caught up or its turn is over.
type visit struct {
	pool    *originPool
	record  *originRecord
	number  uint64 // among the origin's visits
	serial  uint64 // among all visits
	timeout time.Duration
	isProbe bool

	ctx    context.Context //nolint:containedctx // The pool ends a visit through cancel.
	cancel context.CancelCauseFunc

	// The book's lock guards these.
	lane       lane
	wasSlow    bool
	isCaughtUp bool // the origin's last page was submitted
	isDone     bool // that page is done
	isOver     bool

	origin   *origin // nil until it is open
	isUrgent bool    // the origin was live, and this is its first page
}

func (p *originPool) beginVisitLocked(ctx context.Context, rec *originRecord, l lane) *visit {
	rec.visits++
	v := &visit{
		pool: p, record: rec, number: rec.visits, serial: p.health.nextSerial(),
		timeout: firstAnswerTimeout << rec.timeouts, lane: l, isUrgent: rec.due == laneLive,
	}
	v.ctx, v.cancel = context.WithCancelCause(ctx)
	p.dequeueLocked(rec)
	p.active[l]++
	rec.visit = v
	rec.due = laneNone
	rec.hasNews = false
	if o := rec.open; o != nil && o.feedPages == 0 {
		o.mustSettle = false
		o.isHalted.Store(false)
	}
	return v
}

// interrupt ends the visit, which may be nil, without a failure.
func (v *visit) interrupt() {
	if v != nil {
		v.cancel(errVisitInterrupted)
	}
}

func (v *visit) perform() {
	err := errEndedGoroutine // It stays if a call never returns.
	defer func() { v.finish(err) }()
	v.origin, err = v.pool.book.open(v.ctx, v.record)
	if err != nil {
		return
	}
	env := EnvFrom(v.ctx)
	env.Origin, env.Logger = v.origin.cfg.env.Origin, v.origin.cfg.env.Logger
	ctx := ContextWithEnv(v.ctx, env)
	r := v.prepareReader()
	defer r.closeFeed(context.WithoutCancel(ctx))
	err = v.read(ctx, r)
}

// prepareReader returns the origin's reader. While pages are in flight that goes on after the last of
// them, and otherwise from the checkpoint.
func (v *visit) prepareReader() *reader {
	p, rec, o := v.pool, v.record, v.origin
	p.book.mu.Lock()
	history, confirmedAt := rec.history, rec.confirmedAt
	mayBeFirstLoad := p.isFirstLoad && !rec.hasBeenRead
	isSettled := o.feedPages == 0
	o.hadProblem.Store(rec.problem != nil)
	p.book.mu.Unlock()

	if isSettled {
		cfg := *o.cfg
		cfg.policies = p.visitPolicies
		control := p.book.withConfig(&cfg)
		control.monitor = o.notebook.monitor
		o.reader = &reader{runControl: control, committer: o.committer, notebook: o.notebook, intake: o.intake}
		o.reader.prepare(false)
		o.reader.request.PageBytes = o.share.pageBytes
		if confirmedAt.After(o.reader.caughtUpAt) {
			o.reader.caughtUpAt = confirmedAt
		}
	}
	r := o.reader
	r.visit = v
	r.history = history
	if mayBeFirstLoad && r.request.Position == "" && !r.request.FromBeginning {
		r.request.FirstLoad = true
		r.history = p.firstLoad
	}
	return r
}

func (v *visit) read(ctx context.Context, r *reader) error {
	turnEnd := time.Now().Add(originTurn)
	for {
		page, err := v.readPage(ctx, r)
		switch {
		case err == nil:
			v.pool.noteAnswer(v, page.Warnings)
			if err := r.submit(ctx, page); err != nil {
				v.requireSettling() // The reader is ahead of what was submitted.
				return err
			}
			v.noteSubmitted(r, page.CaughtUp)
		case !r.mustStartOver(err):
			return err
		case v.requireSettling():
			return nil
		default:
			v.pool.logStartOver(v.record, err)
			if err := r.rewind(ctx); err != nil {
				return err
			}
			v.noteSubmitted(r, false)
		}
		if v.isCaughtUp || !v.waitForRoom(ctx) || time.Now().After(turnEnd) && v.pool.hasWaiting() {
			return nil
		}
	}
}

func (v *visit) readPage(ctx context.Context, r *reader) (Page, error) {
	slow := time.AfterFunc(slowAnswer, v.noteSlow)
	defer slow.Stop()
	timeout := time.AfterFunc(v.timeout, func() { v.cancel(fmt.Errorf("%w within %v", errNoAnswer, v.timeout)) })
	defer timeout.Stop()
	return r.readPage(ctx)
}

// noteSlow moves the visit to one of the slow readers, or ends it if none is free.
func (v *visit) noteSlow() {
	p := v.pool
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	v.wasSlow = true
	switch {
	case v.isOver || v.lane == laneSlow:
	case p.active[laneSlow] < slowReaders:
		p.active[v.lane]--
		p.active[laneSlow]++
		v.lane = laneSlow
		p.wake.Raise()
	default:
		v.cancel(errSlowAnswer)
	}
}

// label tells a page that the reader is about to submit where in the origin's feed it ends.
func (v *visit) label(p *page, src Page) {
	request := v.origin.reader.request
	p.resume.position, p.resume.fingerprint = request.Position, request.Fingerprint
	p.resume.end = pageEnd{visit: v.number, isCaughtUp: src.CaughtUp, mark: src.Mark, backlog: src.Backlog, isBacklogKnown: src.BacklogKnown}
	if p.open > 0 {
		p.overhead = v.origin.overhead()
		p.size.bytes += p.overhead
	}
	p.isUrgent = v.isUrgent && src.CaughtUp
	p.isLast = false // Other origins have more.
	v.isUrgent = false
}

func (v *visit) noteSubmitted(r *reader, isCaughtUp bool) {
	v.pool.book.mu.Lock()
	defer v.pool.book.mu.Unlock()
	v.isCaughtUp = isCaughtUp
	v.pool.setUnfinishedLocked(v.record, !isCaughtUp)
	v.record.hasBeenRead = true
	v.record.history = r.history
	if v.origin.isHalted.Load() {
		v.record.history.isLive = false
	} else if isCaughtUp {
		if t := v.record.trouble; t != nil {
			t.wasReadSince = true
		}
		v.record.endWaits(nil, func(w originWaiter) bool { return w.wait.goal != goalDone && w.visit <= v.number })
	}
}

// requireSettling makes the origin's next visit wait for its unfinished pages, and reports whether it has any.
func (v *visit) requireSettling() bool {
	v.pool.book.mu.Lock()
	defer v.pool.book.mu.Unlock()
	v.origin.mustSettle = v.origin.feedPages > 0
	return v.origin.mustSettle
}

// waitForRoom reports whether there is room for another page within a turn.
func (v *visit) waitForRoom(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, originTurn)
	defer cancel()
	return v.origin.share.waitForRoom(ctx) == nil && v.pool.book.intake.budget.forBacklog.waitForRoom(ctx) == nil
}

// finish frees the visit's reader, and decides when the origin is read next.
func (v *visit) finish(err error) {
	p, rec := v.pool, v.record
	if cause := context.Cause(v.ctx); cause != nil && err != nil {
		err = nil
		if errors.Is(cause, errSlowAnswer) || errors.Is(cause, errNoAnswer) {
			err = p.book.cfg.stageError(StageSource, cause)
		}
	}
	defer v.cancel(nil)
	if failure, ok := errors.AsType[*Error](err); ok && failure.Stage == StageCheckpoint {
		p.book.halt(err)
		err = nil
	}
	switch {
	case err == nil || errors.Is(err, errNotSelected):
	case errors.Is(err, ErrOriginDeleted):
		v.origin.noteDeleted()
	default:
		p.book.monitor.noteError(v.ctx, p.describeFailure(rec.name, err), 1)
	}

	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	v.isOver = true
	p.active[v.lane]--
	rec.visit = nil
	rec.isSlow = v.wasSlow
	p.health.noteEnd(v)
	p.setUnfinishedLocked(rec, err == nil && !v.isCaughtUp)
	switch {
	case err != nil:
		p.noteFailedVisitLocked(v, err)
	case v.isCaughtUp:
	case v.lane == laneBacklog:
		p.askLocked(rec, laneBacklog)
	default:
		p.askLocked(rec, laneResumed)
	}
	if v.origin != nil {
		v.origin.releaseLocked()
	}
	p.enqueueLocked(rec)
	p.noteSettlingLocked()
}
