package couchflow

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// originReaders is how many origins are read at once, and liveReaders how many of the readers only take live origins.
	originReaders = 8
	liveReaders   = 2
	// slowReaders is how many more readers there are for origins that are slow to answer.
	slowReaders = 4
	// maxLiveOrigins is how many new origins, and how many others, wait in the live lane.
	maxLiveOrigins = 8 * originReaders
)

// A lane is a queue of origins that wait for a reader.
type lane uint8

const (
	laneNone    lane = iota
	laneLive         // origins that have just been written
	laneResumed      // live origins that need more than one turn, and origins that have failed
	laneBacklog      // first loads, and whatever else a sweep has found
	laneSlow         // origins that took long to answer
	lanes
)

// A visitState is the pool's part of an [originRecord].
type visitState struct {
	noticed OriginMark // from the latest notice that had one
	// confirmedAt is when a sweep last showed that the origin had nothing after its position.
	confirmedAt time.Time
	history     pageHistory
	visits      uint64 // the number of visits that have begun
	visit       *visit // nil between visits
	waiters     []originWaiter
	trouble     *originTrouble // nil unless the origin has failed since it last made progress

	due      lane  // where the origin is to wait for its next visit; laneNone if it needs none
	queuedIn lane  // where it does wait
	timeouts uint8 // how often a call has timed out while other origins were answered

	hasNews      bool // a notice since the start of the last visit has said that the origin has changed
	isNamed      bool // the present sweep has named the origin
	hasBeenRead  bool // a page of the origin was submitted in this run
	isUnfinished bool // the origin's latest page was not its last
	isSlow       bool
	isBlocked    bool // the record is in the pool's blocked list
}

// An originPool decides which origins are read, and reads a few at a time. The book's lock guards it.
type originPool struct {
	book *originBook
	wake flow.Signal

	// queues may also have origins that have moved to another lane since. Those are passed over.
	queues [lanes][]*originRecord
	queued [lanes]int
	active [lanes]int // the number of visits
	// blocked has the origins that wait for their own pages to be done.
	blocked        []*originRecord
	settled        flow.Broadcast // raised when a visit or a page ends
	backgroundTurn lane           // which of laneResumed and laneBacklog was served last
	// These have the latest origins to join the live lane, of those that were never read and of the others.
	latestNew, latestKnown []*originRecord

	unfinished    int // the number of origins with isUnfinished
	visitPolicies map[Stage]stagePolicy

	swept       chan struct{} // closed once hasSwept is set
	hasSwept    bool          // the source has named all its origins once
	isFirstLoad bool
	firstLoad   pageHistory // of the origins that have no position, if isFirstLoad
	health      serverHealth
	log         originLog
	warnings    originWarnings
}

func newOriginPool(b *originBook) *originPool {
	return &originPool{book: b, wake: flow.NewSignal(), swept: make(chan struct{}), log: originLog{logger: b.cfg.env.Logger}}
}

// notice takes a page of the source's own feed.
func (p *originPool) notice(page Page) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	for _, n := range page.Origins {
		if p.book.cfg.readsOrigin(n.Origin) {
			p.noticeLocked(n)
		}
	}
	if page.EndsSweep {
		p.endSweepLocked()
	}
	if page.CaughtUp && !p.hasSwept {
		p.hasSwept = true
		close(p.swept)
	}
}

func (p *originPool) setUnfinishedLocked(rec *originRecord, isUnfinished bool) {
	switch {
	case isUnfinished && !rec.isUnfinished:
		p.unfinished++
	case !isUnfinished && rec.isUnfinished:
		p.unfinished--
	}
	rec.isUnfinished = isUnfinished
}

func (p *originPool) noticeLocked(n OriginNotice) {
	rec := p.book.records[n.Origin]
	isNew := rec == nil
	if isNew {
		rec = &originRecord{name: n.Origin, backlog: n.Mark.Updates, isBehind: true}
		p.book.addLocked(rec)
	}
	if !p.book.mode.readsFeed() {
		return
	}
	if isNew {
		p.book.publishLocked(rec, rec.checkpointWith(Checkpoint{}))
	}
	rec.isNamed = true

	hasMark := n.Mark != OriginMark{}
	isRepeat := hasMark && n.Mark == rec.noticed
	if hasMark {
		rec.noticed = n.Mark
	}
	switch {
	case hasMark && n.Mark == rec.mark && rec.state() == OriginCurrent:
		rec.noticed = rec.mark // The two then share their memory.
		rec.confirmedAt = time.Now().Round(0)
		p.health.lastGood = cmp.Or(p.health.lastGood, rec)
		return
	case isRepeat && rec.isBusy(): // A visit that began after the first such notice covers this one.
		return
	}

	hasNews := isNew || n.IsLive || hasMark && !isRepeat
	if hasNews {
		rec.hasNews = true
		p.book.editLocked(rec, func() {
			rec.isBehind = true
			if hasMark && n.Mark.History == rec.mark.History {
				rec.backlog = max(n.Mark.Updates-rec.mark.Updates, 0)
			}
		})
	}
	if n.IsLive || hasNews && p.hasSwept {
		p.hastenRetryLocked(rec)
		p.askLiveLocked(rec)
	} else {
		p.askLocked(rec, laneBacklog)
	}
}

// isBusy reports whether the origin is being read or delivered, or waits for a visit.
func (rec *originRecord) isBusy() bool {
	return rec.due != laneNone || rec.visit != nil || rec.open != nil && rec.open.feedPages > 0
}

// endSweepLocked visits the origins that the sweep did not name, since only their own source can say that they were deleted.
func (p *originPool) endSweepLocked() {
	for _, rec := range p.book.records {
		if !rec.isNamed && rec.state() != OriginDeleted && p.book.mode.readsFeed() {
			p.askLocked(rec, laneBacklog)
		}
		rec.isNamed = false
	}
}

// askLocked makes the origin due for a visit that has not begun yet.
func (p *originPool) askLocked(rec *originRecord, l lane) {
	if rec.due == laneNone || l < rec.due {
		rec.due = l
	}
	p.enqueueLocked(rec)
}

// askLiveLocked puts an origin in the live lane, which keeps only the latest to join it. Thousands of
// databases that are created or written at once are a backlog, for which the next write must not wait.
func (p *originPool) askLiveLocked(rec *originRecord) {
	if rec.due == laneLive {
		return
	}
	p.askLocked(rec, laneLive)
	latest := &p.latestKnown
	if !rec.hasBeenRead && rec.mark == (OriginMark{}) {
		latest = &p.latestNew
	}
	*latest = slices.DeleteFunc(*latest, func(other *originRecord) bool { return other == rec || other.due != laneLive })
	*latest = append(*latest, rec)
	if len(*latest) > maxLiveOrigins {
		oldest := (*latest)[0]
		oldest.due = laneResumed
		p.enqueueLocked(oldest)
	}
}

// enqueueLocked puts an origin that is due in its lane, unless it must wait for something else first.
func (p *originPool) enqueueLocked(rec *originRecord) {
	if rec.due == laneNone || rec.visit != nil || rec.isBlocked || rec.trouble.isBackingOff() {
		return
	}
	l := rec.due
	if rec.isSlow && rec.trouble.count() > 1 { // The first time may have been the server's hiccup.
		l = laneSlow
	}
	if l == rec.queuedIn {
		return
	}
	p.dequeueLocked(rec)
	rec.queuedIn = l
	p.queued[l]++
	p.queues[l] = append(p.queues[l], rec)
	p.wake.Raise()
}

func (p *originPool) dequeueLocked(rec *originRecord) {
	l := rec.queuedIn
	if l == laneNone {
		return
	}
	rec.queuedIn = laneNone
	p.queued[l]--
	if p.queued[l] == 0 {
		p.queues[l] = nil
	}
}

// takeLocked returns the next origin of a lane that can be visited, or nil.
func (p *originPool) takeLocked(l lane) *originRecord {
	for p.queued[l] > 0 {
		rec := p.queues[l][0]
		p.queues[l] = p.queues[l][1:]
		if rec.queuedIn != l {
			continue
		}
		p.dequeueLocked(rec)
		if !rec.waitsForItsPages() {
			return rec
		}
		rec.isBlocked = true
		p.blocked = append(p.blocked, rec)
	}
	return nil
}

// waitsForItsPages reports whether the origin cannot be visited before some of its pages are done, or a pause ends.
func (rec *originRecord) waitsForItsPages() bool {
	o := rec.open
	if o == nil {
		return false
	}
	mustSettle := o.mustSettle || o.isHalted.Load()
	return o.pauses > 0 || mustSettle && o.feedPages > 0 || o.share.isFull()
}

// noteSettlingLocked wakes whatever waits for a visit or a page to end.
func (p *originPool) noteSettlingLocked() {
	p.settled.Raise()
	p.wake.Raise()
}

// work visits origins until ctx ends.
func (p *originPool) work(ctx context.Context) {
	var visits sync.WaitGroup
	defer p.stopRetries()
	defer visits.Wait()
	budget := p.book.intake.budget
	for ctx.Err() == nil {
		// These are taken first, so that room which is freed meanwhile is not missed.
		liveRoom, backlogRoom := budget.nextRoom(), budget.forBacklog.nextRoom()
		started, probeAt := p.startVisits(ctx, liveRoom == nil, backlogRoom == nil)
		for _, v := range started {
			visits.Go(v.perform)
		}
		var probeDue <-chan time.Time
		if !probeAt.IsZero() {
			probeDue = time.After(time.Until(probeAt))
		}
		select {
		case <-p.wake:
		case <-liveRoom:
		case <-backlogRoom:
		case <-probeDue:
		case <-ctx.Done():
		}
	}
}

// startVisits returns the visits that can begin, and when a probe is due if one must wait.
func (p *originPool) startVisits(ctx context.Context, hasLiveRoom, hasBacklogRoom bool) (started []*visit, probeAt time.Time) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	p.blocked = slices.DeleteFunc(p.blocked, func(rec *originRecord) bool {
		rec.isBlocked = rec.waitsForItsPages()
		p.enqueueLocked(rec)
		return !rec.isBlocked
	})
	if !hasLiveRoom {
		return nil, time.Time{}
	}
	for l := p.nextLaneLocked(hasBacklogRoom); l != laneNone; l = p.nextLaneLocked(hasBacklogRoom) {
		if rec := p.takeLocked(l); rec != nil {
			started = append(started, p.beginVisitLocked(ctx, rec, l))
		}
	}
	probe, probeAt := p.beginProbeLocked(ctx)
	if probe != nil {
		started = append(started, probe)
	}
	return started, probeAt
}

// nextLaneLocked returns the lane that gets a free reader, or laneNone.
func (p *originPool) nextLaneLocked(hasBacklogRoom bool) lane {
	background := p.active[laneResumed] + p.active[laneBacklog]
	wantsBackground := hasBacklogRoom && p.queued[laneResumed]+p.queued[laneBacklog] > 0
	switch {
	case hasBacklogRoom && p.queued[laneSlow] > 0 && p.active[laneSlow] < slowReaders:
		return laneSlow
	case p.health.isDown() || p.active[laneLive]+background >= originReaders:
		return laneNone
	case p.queued[laneLive] > 0 && (background > 0 || !wantsBackground): // Live origins leave the others one reader.
		return laneLive
	case !wantsBackground || background >= originReaders-liveReaders:
		return laneNone
	case p.queued[laneResumed] == 0 || p.queued[laneBacklog] > 0 && p.backgroundTurn == laneResumed:
		p.backgroundTurn = laneBacklog
	default:
		p.backgroundTurn = laneResumed
	}
	return p.backgroundTurn
}

// hasWaiting reports whether some origin waits for a reader, or for room.
func (p *originPool) hasWaiting() bool {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	return p.queued != [lanes]int{}
}

// noteDoneLocked notes that every change of the origin up to the end of a page is done.
func (p *originPool) noteDoneLocked(o *origin, end pageEnd, hasMoved bool) {
	rec := o.record
	hasRecovered := (hasMoved || end.isCaughtUp) && (rec.trouble == nil || end.visit > rec.trouble.visit)
	isGone := rec.state() == OriginDeleted && !hasRecovered
	p.book.editLocked(rec, func() {
		if hasRecovered {
			p.clearTroubleLocked(rec)
		}
		if isGone {
			return
		}
		if end.isBacklogKnown {
			rec.backlog = end.backlog
		}
		if end.isCaughtUp {
			rec.mark = end.mark
			rec.backlog = 0
			rec.isBehind = o.feedPages > 0 || rec.hasNews
		}
	})
	if !end.isCaughtUp {
		return
	}
	if v := rec.visit; v != nil && v.number == end.visit {
		v.isDone = true
	}
	rec.endWaits(nil, func(w originWaiter) bool { return w.visit <= end.visit })
}

// pause ends the origin's visit, and lets no other begin until resume is called.
func (p *originPool) pause(o *origin) (resume func()) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	o.pauses++
	o.record.visit.interrupt()
	return func() {
		p.book.mu.Lock()
		defer p.book.mu.Unlock()
		o.pauses--
		p.wake.Raise()
	}
}

// awaitSettled returns once the origin has no visit, and no unfinished page from its feed.
func (p *originPool) awaitSettled(ctx context.Context, o *origin) error {
	for {
		p.book.mu.Lock()
		isSettled := o.record.visit == nil && o.feedPages == 0
		changed := p.settled.Next()
		p.book.mu.Unlock()
		if isSettled {
			return nil
		}
		if err := flow.Await(ctx, changed); err != nil {
			return err
		}
	}
}

// noteRestarted forgets what the pool knows of an origin whose checkpoint was rewound, and has it read.
func (p *originPool) noteRestarted(o *origin) {
	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	rec := o.record
	rec.history = pageHistory{}
	rec.hasBeenRead = true
	p.book.editLocked(rec, func() {
		p.clearTroubleLocked(rec)
		rec.mark = OriginMark{}
		rec.isBehind = true
	})
	p.askLocked(rec, laneLive)
}
