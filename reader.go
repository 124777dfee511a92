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
	*run
	policy     stagePolicy
	identifier Identifier

	broken bool // the feed has failed, and must be replaced
	from   OpenRequest
	past   pagePast // of the next page
}

func newReader(r *run) *reader {
	identifier, _ := optional.As[Identifier](r.source)
	saved := r.committer.current()
	var past pagePast
	if r.isFirstLoad && r.has(StageTransform) {
		past.delivered = flow.NewIDSet(r.memoryBudget / 16)
	}
	return &reader{
		past:       past,
		run:        r,
		policy:     r.policies[StageSource],
		identifier: identifier,
		from: OpenRequest{
			Position: saved.Position, Fingerprint: saved.Fingerprint, FromBeginning: saved.FromBeginning,
			PageBytes: r.budget.pageBytes, EverySeq: r.limits.EverySeq, Occurrences: r.limits.Occurrences, HandOver: r.pipeline.handOver,
			Unmatched: r.removesUnmatched, FirstLoad: r.isFirstLoad,
		},
	}
}

// read submits pages until ctx ends or the source fails. It returns nil only
// when the run was to end on catching up, and has.
func (rd *reader) read(ctx context.Context) error {
	for {
		if err := rd.budget.wait(ctx); err != nil {
			return err
		}
		page, err := rd.nextPage(ctx)
		switch {
		case err == nil:
			err = rd.accept(ctx, page)
			if err == nil && page.CaughtUp && rd.untilCaughtUp {
				return nil
			}
		case rd.startOver && rd.from.Position != "" && isOtherSource(err):
			err = rd.restart(ctx, err)
		}
		if err != nil {
			return err
		}
	}
}

// nextPage reads one page, reconnecting for as long as the policy allows.
func (rd *reader) nextPage(ctx context.Context) (page Page, err error) {
	untimed := rd.policy
	untimed.Timeout = 0
	err = rd.retry(ctx, untimed, func(ctx context.Context) error {
		if rd.broken && rd.shared == nil {
			rd.closeFeed(ctx)
		}
		if rd.feed == nil {
			if err := rd.policy.attempt(ctx, rd.open); err != nil {
				return err
			}
		}
		rd.broken = true
		page, err = rd.next(ctx)
		rd.broken = err != nil
		return err
	})
	return page, err
}

func (rd *reader) next(ctx context.Context) (page Page, err error) {
	began := time.Now()
	ctx, span := rd.startSpan(ctx, StageSource)
	defer func() { endSpan(span, len(page.Changes), err) }()
	if page, err = rd.feed.Next(ctx); err != nil {
		return Page{}, err
	}
	if !page.CaughtUp { // Otherwise the time is mostly that of waiting for a change.
		rd.monitor.timed(ctx, StageSource, time.Since(began))
	}
	for i := range page.Changes {
		if err := page.Changes[i].check(); err != nil {
			return Page{}, fmt.Errorf("at index %d of the page after the position %q: %w", i, rd.from.Position, err)
		}
	}
	return page, nil
}

func (rd *reader) open(ctx context.Context) error {
	var identity Identity
	if rd.identifier != nil {
		var err error
		if identity, err = rd.identifier.Identify(ctx); err != nil {
			return err
		}
		if err := rd.committer.adopt(ctx, identity, rd.from.Position != ""); err != nil {
			return err
		}
	}
	feed, err := rd.source.Open(ctx, rd.from)
	if err != nil {
		return err
	}
	rd.feed, rd.broken = feed, false
	rd.monitor.opened(ctx, identity, rd.from.Position)
	return nil
}

func (rd *reader) accept(ctx context.Context, src Page) error {
	rd.contact.notePage()
	if !isClosed(rd.sourceKnown) {
		// The source's starting point may be the present moment, which no later run could find.
		if rd.from.Position == "" && src.Position != "" && len(src.Changes) == 0 && rd.shared == nil {
			rd.committer.advance(resumePoint{src.Position, src.Fingerprint})
		}
		if err := rd.committer.claim(ctx); err != nil {
			return err
		}
		close(rd.sourceKnown)
	}
	if src.Position != "" {
		rd.from.Position, rd.from.Fingerprint = src.Position, src.Fingerprint
		rd.from.FromBeginning = false
	}
	if src.Position != "" || len(src.Changes) > 0 {
		rd.from.FirstLoad = false
	}
	p := newPage(src)
	p.past = rd.past
	if src.CaughtUp {
		rd.past = pagePast{isLive: true}
	}
	rd.monitor.read(ctx, src)
	return rd.submit(ctx, rd.pages, p)
}

// restart begins the feed anew, once nothing of the old one is in flight.
func (rd *reader) restart(ctx context.Context, cause error) error {
	rd.env.Logger.WarnContext(ctx, "starting over from the beginning of the feed", "cause", cause)
	if err := rd.quiesce(ctx); err != nil {
		return err
	}
	rd.broken = true
	rd.from.Position, rd.from.Fingerprint = "", ""
	rd.from.FromBeginning = true
	rd.past = pagePast{}
	rd.committer.rewind()
	return rd.committer.claim(ctx)
}

func (r *run) closeFeed(ctx context.Context) {
	feed := r.feed
	if r.feed = nil; feed == nil {
		return
	}
	if err := r.policies[StageSource].attempt(ctx, func(context.Context) error { return feed.Close() }); err != nil {
		r.env.Logger.WarnContext(ctx, "could not close the feed", "error", err)
	}
}
