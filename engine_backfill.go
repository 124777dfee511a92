package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// namedPageSize is how many of the documents that a caller has named are delivered between two points of resumption.
	namedPageSize = 5000
	// maxRequestWait is how long a backfill waits for its latest requests before it submits more.
	// A document that keeps failing then holds back only the stored progress.
	maxRequestWait = 30 * time.Second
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
	// keepsDrift is set for an origin if the others are not backfilled, so that the drift is not counted afresh.
	keepsDrift bool

	// These are about the present run.
	result     BackfillResult
	unfinished []*request
}

// A backfillState is the progress from which a backfill can go on. Its JSON is a [Progress.Resume].
type backfillState struct {
	Basis    string         `json:"basis"`
	ResetID  int64          `json:"reset_id"`
	Position string         `json:"position,omitempty"` // in the source's listing
	Result   BackfillResult `json:"result"`
	// Walk is set for a job with many origins. Result is then the sum of those that are finished.
	Walk *walkState `json:"walk,omitempty"`
}

func (b *backfill) perform(ctx context.Context, r *run) error {
	// During a first load the reader relies on knowing all that the sink has, so nothing else may write.
	if err := r.catchUp(ctx); err != nil {
		return err
	}
	err := r.checkSource(ctx)
	if err != nil {
		return err
	}
	basis := shortHash(r.notebook.basis(), r.notebook.read().Start, fmt.Sprint(b.reason != "", len(b.docs)))
	if b.saved.Basis != basis {
		b.saved = backfillState{Basis: basis, ResetID: time.Now().UnixMicro()}
	}
	b.result, b.unfinished = b.saved.Result, nil
	r.notebook.ofJob().edit(func(n *notes) { n.BackfillID = b.saved.ResetID })
	r.notebook.noteRewrites()
	defer r.notebook.noteRewrites()
	b.logStart(ctx, r)

	if len(b.docs) > 0 {
		err = b.deliverNamed(ctx, r)
	} else {
		err = b.deliverAll(ctx, r)
	}
	if err != nil {
		return err
	}
	return b.finish(ctx, r)
}

func (b *backfill) logStart(ctx context.Context, r *run) {
	r.cfg.env.Logger.Log(ctx, r.operationLevel(), "backfill starting", "reason", b.reason, "done", b.saved.Result.total())
}

func (b *backfill) finish(ctx context.Context, r *run) error {
	result := b.saved.Result
	r.cfg.env.Logger.Log(ctx, r.operationLevel(), "backfill finished", "delivered", result.Delivered, "removed", result.Removed, "skipped", result.Skipped,
		"dead_lettered", result.DeadLettered, "not_found", result.NotFound)
	if r.origin != nil {
		return nil // The walk saves the notes of all its origins.
	}
	return r.committer.save(ctx)
}

func (b *backfill) deliverNamed(ctx context.Context, r *run) error {
	total := int64(len(b.docs))
	for docs := b.docs[min(b.saved.Result.total(), total):]; len(docs) > 0; {
		n := min(namedPageSize, len(docs))
		if err := b.deliverPage(ctx, r, Page{Changes: docs[:n], CaughtUp: n == len(docs)}, total); err != nil {
			return err
		}
		docs = docs[n:]
	}
	return nil
}

func (b *backfill) deliverAll(ctx context.Context, r *run) error {
	isAsked := b.reason == ""
	before := r.notebook.read()
	req := ListRequest{Position: b.saved.Position, Unmatched: r.cfg.removesUnmatched}
	if !isAsked {
		req.Since = before.Start
	}
	if req.Position == "" {
		r.notebook.edit((*notes).clearDrift)
	}
	listed := b.saved.Result.total()
	err := r.listSource(ctx, r.cfg.policies[StageSource], req, func(page Page) error {
		listed += int64(len(page.Changes))
		return b.deliverPage(ctx, r, page, estimateTotal(listed, page))
	})
	if err != nil {
		return err
	}
	r.notebook.edit(func(n *notes) {
		if n.SettingsChanges == before.SettingsChanges { // Otherwise the filter has changed meanwhile.
			b.settle(n)
		}
	})
	return nil
}

// settle takes out of the notes what a backfill of all documents has done.
func (b *backfill) settle(n *notes) {
	n.Backfill = nil
	if b.reason == "" {
		startedAt := time.UnixMicro(b.saved.ResetID + 1)
		n.coverWholeFeed()
		n.dropDoubts(func(note doubtNote) bool { return !note.IsDue && note.RaisedAt.Before(startedAt) })
	}
}

// deliverPage slows down while the job gets live changes, which share the servers with it.
func (b *backfill) deliverPage(ctx context.Context, r *run, page Page, total int64) error {
	opts := requestOptions{kind: requestBackfill, isListed: len(b.docs) == 0, resetID: b.saved.ResetID, keepsDrift: b.keepsDrift}
	pacer := newPacer()
	var latest []*request
	for docs := page.Changes; len(docs) > 0; {
		b.progress.report(phaseDelivering, b.result.total(), total, b.saved)
		isPaced := r.intake.expectsLiveChanges()
		n := min(requestPageSize, len(docs))
		if isPaced {
			n = min(bulkRereadSize, n)
		}
		submitted, err := r.intake.submitRequests(ctx, opts, docs[:n])
		if err != nil {
			return err
		}
		docs = docs[n:]
		b.unfinished = append(b.unfinished, submitted...)
		latest = append(latest, submitted...)
		if isPaced || len(docs) == 0 {
			awaitBriefly(ctx, latest)
			latest = nil
		}
		if err := b.countFinished(); err != nil {
			return err
		}
		if err := pacer.restIf(ctx, isPaced); err != nil {
			return err
		}
	}
	if page.CaughtUp {
		last, err := awaitRequests(ctx, b.unfinished)
		if err != nil {
			return err
		}
		b.result.add(last)
		b.unfinished = nil
	}
	if len(b.unfinished) == 0 {
		b.saved.Position = page.Position
		b.saved.Result = b.result
	}
	b.progress.report(phaseDelivering, b.result.total(), total, b.saved)
	return nil
}

func awaitBriefly(ctx context.Context, requests []*request) {
	ctx, cancel := context.WithTimeout(ctx, maxRequestWait)
	defer cancel()
	_, _ = awaitRequests(ctx, requests) // The unfinished requests are counted later.
}

// countFinished adds the requests that are done to the result. It returns the error of one that was dropped.
func (b *backfill) countFinished() (err error) {
	b.unfinished = slices.DeleteFunc(b.unfinished, func(r *request) bool {
		isDone := flow.IsClosed(r.done)
		if isDone {
			b.result.add(r.result)
			err = cmp.Or(err, r.err)
		}
		return isDone
	})
	return err
}
