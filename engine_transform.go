package couchflow

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"

	"github.com/couchflow/couchflow/internal/engine/filerefs"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A processor does the work of the transform and attachments steps. It also decides whether
// a document that a filter does not select is removed from the sink.
type processor struct {
	cfg               *config
	chain             *transformerChain
	sharesDestination flow.SharingCheck // nil unless the caller knows of other jobs
}

// transformTask works in rounds, each with the next change of every document. A document drops
// out at a failure, so that its later changes do not overtake the failed one.
func (p *processor) transformTask(ctx context.Context, t *task) {
	round := make([]*item, 0, len(t.docs))
	for {
		round = round[:0]
		for _, d := range t.docs {
			if it := d.nextToTry(stepTransform); it != nil {
				round = append(round, it)
			}
		}
		if len(round) == 0 {
			return
		}
		p.transform(ctx, round)
	}
}

// transform sets the result of each item. The items must be of different documents.
func (p *processor) transform(ctx context.Context, items []*item) {
	results := make([]transformation, len(items))
	for i, it := range items {
		results[i].change = *it.change
	}
	p.chain.apply(ctx, results)

	var unmatched []*item
	for i, it := range items {
		hasStoppedMatching := isUnmatched(results[i].err) && it.change.Op == Upsert
		if delivered := it.page.history.delivered; delivered != nil && !hasStoppedMatching && !it.change.Unmatched {
			delivered.Add(it.change.Origin, it.change.ID) // Also after a failure, since a replay may deliver the document.
		}
		if hasStoppedMatching && p.needsRemoval(it) {
			unmatched = append(unmatched, it)
		} else {
			it.takeTransformation(results[i])
		}
	}
	if len(unmatched) > 0 {
		p.transformRemovals(ctx, unmatched)
	}
}

// transformRemovals replaces each item's change with a removal, which passes every step as if the source had sent it.
func (p *processor) transformRemovals(ctx context.Context, items []*item) {
	results := make([]transformation, len(items))
	for i, it := range items {
		results[i].change = unmatchedRemovalOf(*it.change)
	}
	p.chain.apply(ctx, results)
	for i, it := range items {
		if results[i].err == nil {
			it.source = new(unmatchedRemovalOf(*it.change))
		}
		it.takeTransformation(results[i])
	}
}

func (it *item) takeTransformation(t transformation) {
	if t.err != nil {
		it.setResult(t.err)
		return
	}
	t.change.Attachments, it.removedFiles = splitAttachments(it.change.Doc, t.change)
	it.setResult(it.replaceChange(t.change))
}

func (p *processor) handleAttachments(ctx context.Context, it *item) error {
	handled, err := p.cfg.attachments.Handle(ctx, p.attachmentRequest(it))
	it.handlerErr = err
	if err != nil {
		return err
	}
	it.writeBack = handled.WriteBack
	return it.replaceChange(handled.Change)
}

func (p *processor) attachmentRequest(it *item) AttachmentRequest {
	return AttachmentRequest{
		Change:    *it.change,
		Removed:   it.removedFiles,
		Transform: p.transformForHandler,
		SourceDoc: it.source.Doc,
		SourceOp:  it.source.Op,
		Previous:  it.handlerErr,
		IsRepair:  it.isRequest() && it.page.request.kind == requestRepair,
	}
}

// transformForHandler serves [AttachmentRequest.Transform]. Its errors have the class that
// they would have in the transform stage.
func (p *processor) transformForHandler(ctx context.Context, c Change) (Change, error) {
	results := []transformation{{change: c}}
	p.chain.apply(ctx, results)
	if err := results[0].err; err != nil {
		return c, err
	}
	result := results[0].change
	result.Attachments, _ = splitAttachments(c.Doc, result)
	return result, nil
}

// splitAttachments divides c.Attachments. An attachment is removed if its stub or blob is in
// the source's body and not in c.Doc.
func splitAttachments(sourceDoc json.RawMessage, c Change) (kept, removed []Attachment) {
	if len(c.Attachments) == 0 || bytes.Equal(sourceDoc, c.Doc) {
		return c.Attachments, nil
	}
	edit := filerefs.Compare(sourceDoc, c.Doc)
	for _, a := range c.Attachments {
		if edit.KeepsAttachment(a.Name) {
			kept = append(kept, a)
		} else {
			removed = append(removed, a)
		}
	}
	return kept, removed
}

func isUnmatched(err error) bool { return isSkip(err) && errors.Is(err, ErrUnmatched) }

// removalOf returns a Remove for the change's document, which has nothing of its body.
func removalOf(c Change) Change {
	c.Op = Remove
	return withoutContent(c)
}

func unmatchedRemovalOf(c Change) Change {
	c.Unmatched = true
	return removalOf(c)
}

// withoutContent leaves a Delete or a Remove only its id and revision.
func withoutContent(c Change) Change {
	c.Doc = flow.TombstoneBody(c.ID, c.Rev, c.Op == Remove)
	c.Attachments = nil
	c.Conflicts = nil
	return c
}

// A pageHistory is what the reader knows of the earlier revisions of a page's documents.
type pageHistory struct {
	// delivered is set during a first load, and has every document that the sink may hold.
	delivered *flow.IDSet
	// isLive is set once the run has caught up. Before that, the feed may be read again
	// under a new filter, and even a document's first revision may be in the sink.
	isLive bool
}

// needsRemoval reports whether the sink must get a Remove for a document that a transformer did not select.
func (p *processor) needsRemoval(it *item) bool {
	history := it.page.history
	mayBeInSink := !history.isLive || !it.source.IsNew
	if history.delivered != nil {
		mayBeInSink = history.delivered.MayContain(it.change.Origin, it.change.ID)
	}
	return p.cfg.removesUnmatched && mayBeInSink && !p.keepsForOtherJobs()
}

// isNeedlessRemoval reports whether the source has sent the removal of an unmatched
// document that the sink does not want, or cannot have.
func (p *processor) isNeedlessRemoval(it *item) bool {
	if !it.change.Unmatched {
		return false
	}
	wasNeverStored := it.page.history.isLive && it.change.IsNew
	return !p.cfg.removesUnmatched || wasNeverStored || p.keepsForOtherJobs()
}

// keepsForOtherJobs reports whether unmatched documents stay, because another job may have stored them.
func (p *processor) keepsForOtherJobs() bool {
	return p.cfg.env.Unmatched != RemoveUnmatched && p.sharesDestination != nil && p.sharesDestination()
}
