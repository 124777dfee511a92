package couchflow

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A reader follows the source, as far ahead as the budget allows.
type reader struct {
	*runControl
	committer *committer
	notebook  *notebook
	intake    *intake
	handOver  func(grace time.Duration)
	barrier   feedBarrier
	// origins is set in the reader of a [MultiSource]'s own feed, and visit in the reader of one origin.
	origins *originBook
	visit   *visit

	feed     Feed // nil while closed; the feed of a shared source is passed on to the next run
	isBroken bool // the feed has failed, and must be replaced
	// isRenewing is set while the feed is replaced for the barrier, which is too common to log or count.
	isRenewing bool
	// needsRefresh is set until the feed has been told of the barrier's present round.
	needsRefresh bool
	request      OpenRequest
	history      pageHistory // of the next page
	identity     Identity

	// isCaughtUp is set once the reader has reached the end of the feed, until the barrier sends it there again.
	isCaughtUp    bool
	caughtUpAt    time.Time
	hasDiscovered bool // the feed of a [MultiSource] has named all its origins once
}

// prepare points the reader at the loaded checkpoint.
func (r *reader) prepare(isFirstLoad bool) {
	cfg := r.cfg
	saved := r.committer.current()
	r.request = OpenRequest{
		Position: saved.Position, Fingerprint: saved.Fingerprint, FromBeginning: saved.FromBeginning,
		PageBytes: r.intake.budget.pageBytes, EverySeq: cfg.limits.EverySeq, Occurrences: cfg.limits.Occurrences,
		Unmatched: cfg.removesUnmatched, FirstLoad: isFirstLoad, HandOver: r.handOver,
	}
	if r.origins != nil {
		r.request.Position = "" // That feed has no position.
	}
	r.caughtUpAt = r.notebook.read().CaughtUpAt
	if isFirstLoad && cfg.hasStage(StageTransform) {
		r.history.delivered = flow.NewIDSet(cfg.env.MemoryBudget / 16)
	}
}

// follow submits pages until ctx ends or the source fails.
func (r *reader) follow(ctx context.Context) error { return r.read(ctx, false) }

// read is like follow, but with untilCaughtUp returns nil at the end of the feed.
func (r *reader) read(ctx context.Context, untilCaughtUp bool) error {
	for {
		if r.origins == nil { // Notices take no room.
			if err := r.intake.budget.waitForRoom(ctx); err != nil {
				return err
			}
		}
		page, err := r.nextPage(ctx)
		switch {
		case err == nil:
			err = r.submit(ctx, page)
			if err == nil && page.CaughtUp && untilCaughtUp {
				return nil
			}
		case r.mustStartOver(err):
			err = r.startOver(ctx, err)
		}
		if err != nil {
			return err
		}
	}
}

// nextPage returns the next page. Once caught up, it begins a round whenever the barrier asks for
// one: it refreshes the feed, or else replaces it.
func (r *reader) nextPage(ctx context.Context) (Page, error) {
	_, canRefresh := optional.As[Refresher](r.feed)
	if r.isCaughtUp && r.barrier.beginRound() {
		r.isCaughtUp = false
		r.needsRefresh = true
		if !canRefresh {
			r.isRenewing = true
			r.isBroken = true
		}
	}
	if !r.isCaughtUp || canRefresh {
		return r.readPage(ctx)
	}
	untilAsked, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := r.barrier.onAsk(cancel)
	page, err := r.readPage(untilAsked)
	stop()
	if err != nil && untilAsked.Err() != nil && ctx.Err() == nil {
		return r.nextPage(ctx)
	}
	return page, err
}

// readPage reads one page, reconnecting for as long as the policy allows.
func (r *reader) readPage(ctx context.Context) (page Page, err error) {
	policy := r.cfg.policies[StageSource]
	withoutTimeout := policy
	withoutTimeout.Timeout = 0
	defer r.monitor.setSourceFailing(false)
	isRetry := false
	err = r.retry(ctx, withoutTimeout, func(ctx context.Context) error {
		r.monitor.setSourceFailing(isRetry)
		isRetry = true
		if r.isBroken && r.cfg.shared == nil {
			r.closeFeed(ctx)
		}
		if r.feed == nil {
			if err := policy.attempt(ctx, r.openFeed); err != nil {
				return err
			}
		}
		r.isBroken = true // In case the call panics.
		page, err = r.callNext(ctx)
		r.isBroken = err != nil
		return err
	})
	return page, err
}

func (r *reader) callNext(ctx context.Context) (page Page, err error) {
	began := time.Now()
	ctx, span := r.monitor.startSpan(ctx, StageSource)
	defer func() { endSpan(span, len(page.Changes), err) }()
	if refresher, ok := optional.As[Refresher](r.feed); ok {
		if r.needsRefresh {
			refresher.Refresh()
			r.needsRefresh = false
		}
		if r.isCaughtUp { // This call began before the next round, so its page does not end that round.
			stop := r.barrier.onAsk(refresher.Refresh)
			defer stop()
		}
	}
	if page, err = r.feed.Next(ctx); err != nil {
		return Page{}, err
	}
	if !page.CaughtUp { // Otherwise most of the time went on waiting for a change.
		r.monitor.noteCall(ctx, StageSource, time.Since(began))
	}
	if err := validatePage(page, r.request.Position); err != nil {
		return Page{}, err
	}
	return page, nil
}

func validatePage(page Page, previousPosition string) error {
	for i := range page.Changes {
		if err := page.Changes[i].validate(); err != nil {
			return fmt.Errorf("at index %d of the page after the position %q: %w", i, previousPosition, err)
		}
	}
	return nil
}

// identify asks the source who it is, and ties the checkpoint to the answer.
func (r *reader) identify(ctx context.Context) error {
	if r.origins != nil {
		return r.identifyServer(ctx)
	}
	identity, err := as[Identifier](r.cfg.source).Identify(ctx)
	if err != nil {
		return err
	}
	if o := r.committer.origin; o != nil {
		if err := o.noteIdentity(identity); err != nil {
			return err
		}
	}
	r.identity = identity
	r.monitor.noteSource(ctx, identity)
	r.notebook.noteFilterVersion(identity.FilterVersion)
	isResuming := r.request.Position != ""
	if isResuming {
		r.notebook.noteResuming(identity, r.request.Position)
	} else if !r.skipsHistory() {
		r.notebook.edit((*notes).coverWholeFeed)
		r.notebook.edit((*notes).clearDrift)
	}
	if _, ok := optional.As[Identifier](r.cfg.source); !ok && r.visit == nil { // Any origin can have been deleted.
		return nil
	}
	if isResuming && r.cfg.isFilterChange(r.committer.current().Feed, identity.Feed) {
		r.notebook.noteSettingsChanged("the source's filter")
		r.committer.setFeed(identity.Feed)
	}
	return r.committer.setSource(ctx, identity, isResuming)
}

// skipsHistory reports whether the next feed would begin at the source's configured starting point.
func (r *reader) skipsHistory() bool {
	return r.identity.SkipsHistory && r.request.Position == "" && !r.request.FromBeginning
}

// greet takes the place of the first page in a run that does not read the feed. It allows a
// source that was reset, since that is when a verification is needed most.
func (r *reader) greet(ctx context.Context) error {
	err := r.retry(ctx, r.cfg.policies[StageSource], r.identify)
	if err == nil && r.mode == modeWrite && r.request.Position != "" {
		err = r.peekAtDoubts(ctx)
	}
	if err != nil && !errors.Is(err, ErrSourceReset) {
		return err
	}
	if r.skipsHistory() {
		return r.cfg.jobError(Fatal(errors.New("the job starts at a later position of the feed, and has not run yet; run it first")))
	}
	return r.acceptSource(ctx)
}

// peekAtDoubts reads one page for its doubts, since a rollback limits what a repair may remove.
func (r *reader) peekAtDoubts(ctx context.Context) error {
	defer r.closeFeed(ctx)
	page, err := r.readPage(ctx)
	r.notebook.noteDoubts(ctx, page.Doubts...)
	return err
}

// acceptSource lets the run write, once the source has answered.
func (r *reader) acceptSource(ctx context.Context) error {
	if r.origins != nil {
		if err := r.beginOrigins(ctx); err != nil {
			return err
		}
	}
	if err := r.committer.claim(ctx); err != nil {
		return err
	}
	if reason := r.notebook.read().status().NeedsBackfill; reason != "" && r.mode.readsFeed() {
		r.cfg.env.Logger.WarnContext(ctx, "the sink's earlier documents need a backfill, which someone must ask for", "reason", reason)
	}
	close(r.intake.sourceAnswered)
	return nil
}

func (r *reader) openFeed(ctx context.Context) error {
	if err := r.identify(ctx); err != nil {
		return err
	}
	feed, err := r.cfg.source.Open(ctx, r.request)
	if err != nil {
		return err
	}
	r.feed = feed
	r.isBroken = false
	r.needsRefresh = r.barrier.isInRound()
	if !r.isRenewing {
		r.monitor.noteFeedOpened(ctx, r.identity, r.request.Position)
	}
	r.isRenewing = false
	return nil
}

func (r *reader) closeFeed(ctx context.Context) {
	if r.feed == nil {
		return
	}
	feed := r.feed
	r.feed = nil
	if err := r.cfg.policies[StageSource].attempt(ctx, func(context.Context) error { return feed.Close() }); err != nil {
		r.cfg.env.Logger.WarnContext(ctx, "could not close the feed", "error", err)
	}
}

// submit hands a page to the scheduler, and notes where a new feed would have to start.
func (r *reader) submit(ctx context.Context, src Page) error {
	if r.origins != nil {
		return r.submitNotices(ctx, src)
	}
	r.cfg.contact.notePage()
	if !flow.IsClosed(r.intake.sourceAnswered) {
		// The source's starting point may be the present moment, which no later run could find.
		if r.request.Position == "" && src.Position != "" && len(src.Changes) == 0 && r.cfg.shared == nil {
			if r.skipsHistory() {
				r.notebook.noteStart(src.Position)
			}
			r.committer.advance(resumePoint{position: src.Position, fingerprint: src.Fingerprint})
		}
		if err := r.acceptSource(ctx); err != nil {
			return err
		}
	}
	r.notebook.noteDoubts(ctx, src.Doubts...)
	if src.Position != "" {
		r.request.Position = src.Position
		r.request.Fingerprint = src.Fingerprint
		r.request.FromBeginning = false
	}
	if src.Position != "" || len(src.Changes) > 0 {
		r.request.FirstLoad = false
	}
	p := newPage(src)
	p.history = r.history
	if r.history.isLive && len(src.Changes) > 0 {
		r.intake.lastLiveChange.Store(new(p.arrivedAt))
	}
	if src.CaughtUp {
		r.history = pageHistory{isLive: true}
	}
	r.watchTombstones(ctx, p, src.CaughtUp)
	if r.visit != nil {
		r.visit.label(p, src)
	}
	r.monitor.notePage(ctx, src)
	if err := r.intake.submit(ctx, p); err != nil {
		return err
	}
	// The page may have passed the old filter, so a backfill must not get ahead of it.
	r.notebook.noteFilterVersion(src.FilterVersion)
	r.noteCaughtUp(src)
	return nil
}

// noteCaughtUp ends the barrier's round if the page was the last.
func (r *reader) noteCaughtUp(src Page) {
	if src.CaughtUp && !r.isCaughtUp {
		r.isCaughtUp = true
		r.barrier.endRound()
	}
}

// watchTombstones raises a doubt if the source may have dropped a tombstone before the reader
// got to it. It gives the page the time that the next run needs to tell the same.
func (r *reader) watchTombstones(ctx context.Context, p *page, isLastPage bool) {
	if r.identity.TombstoneLifetime <= 0 {
		return
	}
	if isLastPage {
		now := time.Now().Round(0) // The monotonic clock stands still while the machine sleeps.
		if now.Sub(r.caughtUpAt) > r.identity.TombstoneLifetime {
			r.notebook.noteDoubts(ctx, DoubtLongAbsence)
		}
		r.caughtUpAt = now
	}
	p.resume = resumePoint{position: r.request.Position, fingerprint: r.request.Fingerprint, caughtUpAt: r.caughtUpAt}
}

func (r *reader) mustStartOver(err error) bool {
	return r.cfg.startOver && r.request.Position != "" && isOtherSource(err)
}

// startOver reads the feed from its beginning, once nothing of the old feed is in flight.
func (r *reader) startOver(ctx context.Context, cause error) error {
	r.cfg.env.Logger.WarnContext(ctx, "starting over from the beginning of the feed", "cause", cause)
	if err := r.intake.await(ctx, &wait{untilIdle: true}); err != nil {
		return err
	}
	if err := r.committer.save(ctx); err != nil {
		return err
	}
	return r.rewind(ctx)
}

// rewind moves the reader and the checkpoint to the beginning of the feed. No page may be in flight.
func (r *reader) rewind(ctx context.Context) error {
	r.isBroken = true
	r.request.Position, r.request.Fingerprint = "", ""
	r.request.FromBeginning = true
	r.history = pageHistory{}
	r.isCaughtUp = false
	r.committer.rewind()
	return r.committer.claim(ctx)
}
