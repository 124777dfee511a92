package couchflow

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// ErrUnmatched is what a transformer returns for a document that its filter does not
// select. It is an [ErrSkip], but the document may have matched before, so the pipeline
// also removes it from a sink that mirrors; see [WithUnmatched]. For a Delete or a
// Remove it drops only the body.
var ErrUnmatched = fmt.Errorf("the document does not match: %w", ErrSkip)

// A Mirror is a [Sink] that may hold the present state of each document, as a table does.
// Any other sink is taken to receive events.
type Mirror interface {
	// Mirrors reports whether a Remove takes a document out of the destination, and does
	// no harm for one that is not there. It is asked when a pipeline is made.
	Mirrors() bool
}

// An EmptyChecker is a [Mirror] that can tell whether it holds any document. A first load
// into an empty one is faster, since what does not match needs no removal.
type EmptyChecker interface {
	// IsEmpty is called after Start. It returns [errors.ErrUnsupported] if it cannot tell.
	IsEmpty(ctx context.Context) (bool, error)
}

// An UnmatchedAction says what becomes of a document that stops matching the source's
// filter or a transformer's.
type UnmatchedAction string

const (
	// RemoveUnmatched sends the sink a Remove. That is the default for a [Mirror].
	RemoveUnmatched UnmatchedAction = "remove"
	// KeepUnmatched sends nothing, so the sink keeps what it last stored. That is the
	// default for any other sink.
	KeepUnmatched UnmatchedAction = "keep"
)

// appliesTo reports whether, under this choice, a sink gets the removals of unmatched documents.
func (a UnmatchedAction) appliesTo(sink Sink) bool {
	if a != "" {
		return a == RemoveUnmatched
	}
	mirror, ok := optional.As[Mirror](sink)
	return ok && mirror.Mirrors()
}

func isEmpty(ctx context.Context, sink Sink) (bool, error) {
	if checker, ok := optional.As[EmptyChecker](sink); ok {
		return checker.IsEmpty(ctx)
	}
	return false, errors.ErrUnsupported
}

// checkFirstLoad reports whether the run starts the feed with a sink that has none of its
// documents. Where the sink cannot tell, it goes by whether the job has ever run.
func (r *run) checkFirstLoad(ctx context.Context, saved Checkpoint) (isFirst bool, err error) {
	switch {
	case !r.removesUnmatched || saved.Position != "" || r.shared != nil:
		return false, nil
	case r.env.DryRun:
		return true, nil
	}
	err = r.retry(ctx, r.policies[StageSink], func(ctx context.Context) (err error) {
		isFirst, err = isEmpty(ctx, r.sink)
		if errors.Is(err, errors.ErrUnsupported) {
			_, hasNoStore := r.checkpoints.(*lastCheckpoint)
			isFirst, err = saved == Checkpoint{} && !hasNoStore, nil
		}
		return err
	})
	return isFirst, err
}

// A pagePast is what the reader knows of the earlier revisions of a page's documents.
type pagePast struct {
	// delivered is set during a first load, and has every document that the sink may hold.
	delivered *flow.IDSet
	// isLive is set once the run has caught up. Before that, the feed may be read again
	// under a new filter, and even a document's first revision may be in the sink.
	isLive bool
}

// mayBeInSink reports whether the sink can hold an earlier state of the item's document.
func (it *item) mayBeInSink() bool {
	past := it.page.past
	if past.delivered != nil {
		return past.delivered.MayContain(it.change.Origin, it.change.ID)
	}
	return !past.isLive || !it.source.IsNew
}

// sparesOtherJobs reports whether an unmatched document stays because another job may have stored it.
func (r *run) sparesOtherJobs() bool {
	return r.env.Unmatched != RemoveUnmatched && r.sharesDestination != nil && r.sharesDestination()
}

// isNeedlessRemoval reports whether the source has sent the removal of an unmatched
// document that the sink does not want, or cannot have.
func (r *run) isNeedlessRemoval(it *item) bool {
	if !it.change.Unmatched {
		return false
	}
	wasNeverStored := it.page.past.isLive && it.change.IsNew
	return !r.removesUnmatched || wasNeverStored || r.sparesOtherJobs()
}

// transform is the work of the transform step.
func (r *run) transform(ctx context.Context, it *item) error {
	c, err := r.applyTransformers(ctx, *it.change)
	isUnmatched := isSkip(err) && errors.Is(err, ErrUnmatched) && it.change.Op == Upsert
	if delivered := it.page.past.delivered; delivered != nil && !isUnmatched && !it.change.Unmatched {
		delivered.Add(it.change.Origin, it.change.ID) // Also after a failure, since a replay may deliver it.
	}
	if isUnmatched && r.removesUnmatched && it.mayBeInSink() && !r.sparesOtherJobs() {
		// The removal passes every step, as if the source had sent it.
		removal := removalOf(*it.change)
		removal.Unmatched = true
		c, err = r.applyTransformers(ctx, removal)
		if err == nil {
			it.source = &removal
		}
	}
	if err != nil {
		return err
	}
	c, it.removedFiles = splitAttachments(it.change.Doc, c)
	return it.replaceChange(c)
}

func (r *run) applyTransformers(ctx context.Context, c Change) (Change, error) {
	for _, t := range r.transformers {
		result, err := t.Transform(ctx, c)
		if c.Op != Upsert && isSkip(err) && errors.Is(err, ErrUnmatched) {
			// A tombstone has nothing to match, and must reach the sink.
			result, err = withoutContent(c), nil
		}
		if err != nil {
			return result, err
		}
		c = result
	}
	return c, nil
}

// removalOf returns a Remove for the change's document, which has nothing of its body.
func removalOf(c Change) Change {
	c.Op = Remove
	return withoutContent(c)
}

// withoutContent leaves a Delete or a Remove only its id and revision.
func withoutContent(c Change) Change {
	c.Attachments = nil
	c.Doc, _ = json.Marshal(struct { // Strings and booleans always encode.
		ID      string `json:"_id"`
		Rev     string `json:"_rev"`
		Deleted bool   `json:"_deleted,omitempty"`
		Removed bool   `json:"_removed,omitempty"`
	}{c.ID, c.Rev, c.Op == Delete, c.Op == Remove})
	return c
}
