package couchflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// How many documents a backfill delivers before it reports progress, and looks for live changes.
const (
	backfillRound      = 4096
	pacedBackfillRound = bulkRereadSize
)

func (c *config) checkBackfillable(isOfAll bool) error {
	switch {
	case c.env.DryRun:
		return errors.New("a dry run cannot backfill")
	case c.rereader == nil || c.shared != nil:
		return fmt.Errorf("%w: the source cannot read documents again, so deliver them by resetting the checkpoint", errors.ErrUnsupported)
	case c.lister == nil && isOfAll:
		return fmt.Errorf("%w: the source cannot list its documents, so name them, or reset the checkpoint", errors.ErrUnsupported)
	}
	return nil
}

// A backfill is one call of [Pipeline.Backfill].
type backfill struct {
	docs     []Change // empty for all documents
	reason   string
	progress *progressReporter
	saved    backfillState
}

// A backfillState is the progress from which a backfill can go on. Its JSON is a [Progress.Resume].
type backfillState struct {
	Basis    string         `json:"basis"`
	ResetID  int64          `json:"reset_id"`
	Position string         `json:"position,omitempty"` // in the source's listing
	Result   BackfillResult `json:"result"`
}

func (b *backfill) perform(ctx context.Context, r *run) error {
	// During a first load the reader relies on knowing all that the sink has, so nothing else may write.
	if err := r.catchUp(ctx); err != nil {
		return err
	}
	policy := r.cfg.policies[StageSource]
	err := r.retry(ctx, policy, func(ctx context.Context) error { return r.committer.current().checkSource(ctx, r.cfg) })
	if err != nil {
		return err
	}
	basis := shortHash(r.notebook.basis(), fmt.Sprint(b.reason != "", len(b.docs)))
	if b.saved.Basis != basis {
		b.saved = backfillState{Basis: basis, ResetID: time.Now().UnixMicro()}
	}
	log := r.cfg.env.Logger
	log.InfoContext(ctx, "backfill starting", "reason", b.reason, "done", b.saved.Result.total())

	if len(b.docs) > 0 {
		err = b.deliverNamed(ctx, r)
	} else {
		err = b.deliverAll(ctx, r)
	}
	if err != nil {
		return err
	}
	result := b.saved.Result
	log.InfoContext(ctx, "backfill finished", "delivered", result.Delivered, "skipped", result.Skipped,
		"dead_lettered", result.DeadLettered, "not_found", result.NotFound)
	return r.committer.save(ctx)
}

func (b *backfill) deliverNamed(ctx context.Context, r *run) error {
	total := int64(len(b.docs))
	for docs := range slices.Chunk(b.docs[min(b.saved.Result.total(), total):], backfillRound) {
		if err := b.deliverPage(ctx, r, Page{Changes: docs}, total); err != nil {
			return err
		}
	}
	return nil
}

func (b *backfill) deliverAll(ctx context.Context, r *run) error {
	isAsked := b.reason == ""
	req := ListRequest{Position: b.saved.Position, Unmatched: r.cfg.removesUnmatched}
	if !isAsked {
		req.Since = r.notebook.read().Start
	}
	err := r.listSource(ctx, r.cfg.policies[StageSource], req, func(page Page) error {
		listed := b.saved.Result.total() + int64(len(page.Changes))
		return b.deliverPage(ctx, r, page, estimateTotal(listed, page))
	})
	if err != nil {
		return err
	}
	r.notebook.edit(func(n *notes) {
		n.Backfill = nil
		if isAsked {
			startedAt := time.UnixMicro(b.saved.ResetID + 1)
			n.restartFeed()
			n.dropDoubts(func(note doubtNote) bool { return !note.IsDue && note.RaisedAt.Before(startedAt) })
		}
	})
	return nil
}

// deliverPage slows down while the job gets live changes, which share the servers with it.
func (b *backfill) deliverPage(ctx context.Context, r *run, page Page, total int64) error {
	opts := requestOptions{kind: requestBackfill, isListed: len(b.docs) == 0, resetID: b.saved.ResetID}
	result := b.saved.Result
	pacer := newPacer()
	for docs := page.Changes; len(docs) > 0; {
		isPaced := r.intake.expectsLiveChanges()
		n := min(backfillRound, len(docs))
		if isPaced {
			n = min(pacedBackfillRound, n)
		}
		delivered, err := r.intake.deliver(ctx, opts, docs[:n])
		if err != nil {
			return err
		}
		docs = docs[n:]
		result.add(delivered)
		if len(docs) > 0 {
			b.progress.report(phaseDelivering, result.total(), total, b.saved)
		}
		if err := pacer.restIf(ctx, isPaced); err != nil {
			return err
		}
	}
	b.saved.Position = page.Position
	b.saved.Result = result
	b.progress.report(phaseDelivering, result.total(), total, b.saved)
	return nil
}
