package couchflow

import (
	"context"
	"fmt"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A reader follows the source, as far ahead as the budget allows.
type reader struct {
	*runControl
	committer     *committer
	intake        *intake
	handOver      func(grace time.Duration)
	untilCaughtUp bool

	feed     Feed // nil while closed; the feed of a shared source is passed on to the next run
	isBroken bool // the feed has failed, and must be replaced
	request  OpenRequest
	history  pageHistory // of the next page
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
	if isFirstLoad && cfg.hasStage(StageTransform) {
		r.history.delivered = flow.NewIDSet(cfg.env.MemoryBudget / 16)
	}
}

// read submits pages until ctx ends or the source fails. It returns nil only
// when the run was to end on catching up, and has caught up.
func (r *reader) read(ctx context.Context) error {
	for {
		if err := r.intake.budget.waitForRoom(ctx); err != nil {
			return err
		}
		page, err := r.nextPage(ctx)
		switch {
		case err == nil:
			err = r.submit(ctx, page)
			if err == nil && page.CaughtUp && r.untilCaughtUp {
				return nil
			}
		case r.cfg.startOver && r.request.Position != "" && isOtherSource(err):
			err = r.startOver(ctx, err)
		}
		if err != nil {
			return err
		}
	}
}

// nextPage reads one page, reconnecting for as long as the policy allows.
func (r *reader) nextPage(ctx context.Context) (page Page, err error) {
	policy := r.cfg.policies[StageSource]
	withoutTimeout := policy
	withoutTimeout.Timeout = 0
	err = r.retry(ctx, withoutTimeout, func(ctx context.Context) error {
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
	if page, err = r.feed.Next(ctx); err != nil {
		return Page{}, err
	}
	if !page.CaughtUp { // Otherwise most of the time went on waiting for a change.
		r.monitor.noteCall(ctx, StageSource, time.Since(began))
	}
	for i := range page.Changes {
		if err := page.Changes[i].validate(); err != nil {
			return Page{}, fmt.Errorf("at index %d of the page after the position %q: %w", i, r.request.Position, err)
		}
	}
	return page, nil
}

func (r *reader) openFeed(ctx context.Context) (err error) {
	var identity Identity
	if identifier, ok := optional.As[Identifier](r.cfg.source); ok {
		if identity, err = identifier.Identify(ctx); err != nil {
			return err
		}
		if err := r.committer.setSource(ctx, identity, r.request.Position != ""); err != nil {
			return err
		}
	}
	feed, err := r.cfg.source.Open(ctx, r.request)
	if err != nil {
		return err
	}
	r.feed = feed
	r.isBroken = false
	r.monitor.noteFeedOpened(ctx, identity, r.request.Position)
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
	r.cfg.contact.notePage()
	if !flow.IsClosed(r.intake.sourceAnswered) {
		// The source's starting point may be the present moment, which no later run could find.
		if r.request.Position == "" && src.Position != "" && len(src.Changes) == 0 && r.cfg.shared == nil {
			r.committer.advance(resumePoint{src.Position, src.Fingerprint})
		}
		if err := r.committer.claim(ctx); err != nil {
			return err
		}
		close(r.intake.sourceAnswered)
	}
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
	if src.CaughtUp {
		r.history = pageHistory{isLive: true}
	}
	r.monitor.notePage(ctx, src)
	return r.intake.submit(ctx, p)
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
	r.isBroken = true
	r.request.Position, r.request.Fingerprint = "", ""
	r.request.FromBeginning = true
	r.history = pageHistory{}
	r.committer.rewind()
	return r.committer.claim(ctx)
}

// An intake is how other goroutines reach the scheduler: they submit pages, and wait for
// what was submitted to be done.
type intake struct {
	budget         *budget
	feedPages      chan *page
	replayPages    chan *page
	waits          chan *wait
	sourceAnswered chan struct{} // closed once the source has answered from the checkpoint
}

// A wait asks the scheduler to close done once it has finished with some changes.
type wait struct {
	keys      []DocKey // each of these documents must have had no unfinished change at some moment
	untilIdle bool     // all submitted pages must be done
	done      chan struct{}
}

func newIntake(memoryBudget int) *intake {
	return &intake{
		budget:         newBudget(memoryBudget),
		feedPages:      make(chan *page),
		replayPages:    make(chan *page),
		waits:          make(chan *wait),
		sourceAnswered: make(chan struct{}),
	}
}

// submit hands a page to the scheduler, and charges it to the budget.
func (in *intake) submit(ctx context.Context, p *page) error {
	pages := in.feedPages
	if p.replay != nil {
		pages = in.replayPages
	}
	in.budget.charge(p.size)
	if err := flow.Send(ctx, pages, p); err != nil {
		in.budget.release(p.size)
		return err
	}
	return nil
}

// await returns once the wait is over.
func (in *intake) await(ctx context.Context, w *wait) error {
	w.done = make(chan struct{})
	if err := flow.Send(ctx, in.waits, w); err != nil {
		return err
	}
	return flow.Await(ctx, w.done)
}
