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
	requestPageSize = 256 // requests that are submitted at a time
	bulkRereadSize  = 100 // documents in one call of a [BulkRereader]
	bulkRereadTasks = 4   // such calls at once

	// Where the requests of many origins share the scheduler, none may keep the others waiting for ever. They are
	// dropped after originRequestAttempts, and a call of the source takes at most originRereadTimeout by default.
	originRequestAttempts = 8
	originRereadTimeout   = time.Minute
)

// A requestKind says why documents are read again, and so what becomes of one that is gone.
type requestKind uint8

const (
	requestReplay   requestKind = iota // deliver the document if it has a dead letter
	requestBackfill                    // deliver the document if the source has it
	requestRepair                      // the same, for a document whose copy differs
	requestRemove                      // deliver the document, or its removal
	requestDrop                        // deliver its removal, without asking the source
)

type requestOptions struct {
	kind       requestKind
	isListed   bool  // see [Reread.IsListed]
	resetID    int64 // if not 0, it replaces the checkpoint's in [Change.ResetID]
	keepsDrift bool  // the drift still counts the documents of this listing
}

// A request asks the scheduler to read some documents again, and to deliver them. Replay, repair
// and backfill all work that way. Its items begin without a body, and the reread step turns them
// into changes. They stay out of the feed's ledger, and wait behind live changes.
type request struct {
	requestOptions
	size   int            // the number of documents
	result BackfillResult // may be read once done is closed
	err    error          // why some of the documents were dropped, in a job with many origins; like result
	done   chan struct{}
	// isCanceled is set if a stop dropped one of the items. Then done is never closed.
	isCanceled bool
}

// add counts an item that is done. isDeadLettered is about the latest change of its document.
func (r *request) add(it *item, isDeadLettered bool) {
	switch {
	case isDeadLettered:
		r.result.DeadLettered++
	case it.isNotFound:
		r.result.NotFound++
	case it.outcome == outcomeSkipped:
		r.result.Skipped++
	case it.change.Unmatched:
		r.result.Removed++
	default:
		r.result.Delivered++
	}
}

// countDropped returns how many of the documents were dropped, or 0 until the request is done.
func (r *request) countDropped() int {
	if !flow.IsClosed(r.done) {
		return 0
	}
	return r.size - int(r.result.total())
}

// isHopelessRequest reports whether an item is a request of one of many origins that has failed too often, and can be dropped.
func (it *item) isHopelessRequest() bool {
	return it.page.origin != nil && it.attempts >= originRequestAttempts && it.doc.isIdleRequest()
}

// submitRequests hands the documents to the scheduler, as fast as it takes them. With an error
// it returns the requests that it has submitted so far.
func (in *intake) submitRequests(ctx context.Context, opts requestOptions, docs []Change) (submitted []*request, err error) {
	for chunk := range slices.Chunk(docs, requestPageSize) {
		p := newPage(Page{Changes: chunk})
		p.request = &request{requestOptions: opts, size: len(chunk), done: make(chan struct{})}
		for _, it := range p.items {
			it.source = nil
		}
		if err := in.budget.waitForRoom(ctx); err != nil {
			return submitted, err
		}
		if err := in.submit(ctx, p); err != nil {
			return submitted, err
		}
		submitted = append(submitted, p.request)
		noteSteps(ctx, 1)
	}
	return submitted, nil
}

// awaitRequests returns the sum of the results of those requests that are done before ctx ends.
func awaitRequests(ctx context.Context, requests []*request) (total BackfillResult, err error) {
	for _, r := range requests {
		if err := flow.Await(ctx, r.done); err != nil && !flow.IsClosed(r.done) {
			return total, err
		}
		total.add(r.result)
		err = cmp.Or(err, r.err)
	}
	return total, err
}

// deliver submits requests for the documents, and waits for their outcome.
func (in *intake) deliver(ctx context.Context, opts requestOptions, docs []Change) (BackfillResult, error) {
	submitted, err := in.submitRequests(ctx, opts, docs)
	if err != nil {
		return BackfillResult{}, err
	}
	return awaitRequests(ctx, submitted)
}

// rereadLeading returns the present state of one or more of the leading documents. If its error
// is a rejection, that is about the first document alone.
func (c *config) rereadLeading(ctx context.Context, docs []Reread, maxBytes int) (changes []Change, err error) {
	if c.bulkRereader != nil {
		changes, err = c.bulkRereader.RereadAll(ctx, docs, maxBytes)
		if err == nil {
			return changes, validateRereads(docs, changes)
		}
		if ClassOf(err) != ClassRejected {
			return nil, err
		}
	}
	changes = nil
	for bytes := 0; len(changes) < len(docs) && bytes < maxBytes; {
		current, err := c.rereader.Reread(ctx, docs[len(changes)].Seen)
		if err != nil && len(changes) == 0 {
			return nil, err
		}
		if err != nil {
			break // The next call begins with this document.
		}
		changes = append(changes, current)
		bytes += len(current.Doc)
	}
	return changes, validateRereads(docs, changes)
}

func validateRereads(docs []Reread, changes []Change) error {
	if len(changes) == 0 || len(changes) > len(docs) {
		return Fatal(fmt.Errorf("the source was asked for %d documents, and returned %d", len(docs), len(changes)))
	}
	for i := range changes {
		if asked := docs[i].Seen; changes[i].Key() != asked.Key() {
			return Fatal(fmt.Errorf("the source was asked for the document %q of %q, and returned %q of %q",
				asked.ID, asked.Origin, changes[i].ID, changes[i].Origin))
		}
	}
	return nil
}

var errSourceReplaced = errors.New(
	"the source no longer shows the document, and may have been replaced since it failed; delete this entry if it is not needed")

// A rereader does the work of the first step. It turns requests into changes, and fails the
// changes that the source has rejected.
type rereader struct {
	*runControl
	committer *committer
	processor *processor
	maxBytes  int // of the bodies that one task fetches
}

// rereadTask has either changes of one document, or requests of other kinds than replay.
func (r *rereader) rereadTask(ctx context.Context, t *task) {
	items := slices.Collect(t.items())
	if first := items[0]; first.sourceErr != nil || first.isReplay() {
		eachItem(func(ctx context.Context, it *item) error { return r.of(it).replayOrFail(ctx, it) })(ctx, t)
		return
	}
	// The other items stay untried, and so get a later task.
	first := items[0].page
	isDrop := func(p *page) bool { return p.request.kind == requestDrop }
	items = slices.DeleteFunc(items, func(it *item) bool { return it.page.origin != first.origin || isDrop(it.page) != isDrop(first) })
	if !isDrop(first) {
		r.of(items[0]).rereadAll(ctx, items)
		return
	}
	for _, it := range items {
		it.setResult(r.fill(it, removalOf(*it.change)))
	}
}

// of returns the rereader of the item's origin.
func (r *rereader) of(it *item) *rereader {
	o := it.page.origin
	if o == nil {
		return r
	}
	return &rereader{runControl: r.withConfig(o.cfg), committer: o.committer, processor: r.processor, maxBytes: r.maxBytes}
}

// rereadAll sets the results of the leading items, which must be requests of the rereader's origin.
func (r *rereader) rereadAll(ctx context.Context, items []*item) {
	policy := r.cfg.policies[StageSource]
	if r.cfg.env.ManyOrigins {
		policy.Timeout = cmp.Or(policy.Timeout, originRereadTimeout)
	}
	docs := make([]Reread, len(items))
	lineage := r.committer.current().Lineage
	for i, it := range items {
		docs[i] = Reread{Seen: *it.change, IsListed: it.page.request.isListed}
		it.feedGeneration = lineage
	}
	var changes []Change
	err := policy.attempt(ctx, func(ctx context.Context) (err error) {
		changes, err = r.cfg.rereadLeading(ctx, docs, r.maxBytes)
		return err
	})
	switch {
	case err == nil:
		for i, current := range changes {
			items[i].setResult(r.fill(items[i], current))
		}
	case ClassOf(err) == ClassRejected:
		items[0].setResult(err)
	default:
		for _, it := range items {
			it.setResult(err)
		}
	}
}

// fill gives a request the document's present state, or skips the request.
func (r *rereader) fill(it *item, current Change) error {
	kind := it.page.request.kind
	isGone := current.Op != Upsert && !current.Unmatched
	switch {
	case isGone && (kind == requestBackfill || kind == requestRepair):
		it.isNotFound = true
		return ErrSkip
	case current.Unmatched && kind != requestReplay && !r.cfg.removesUnmatched:
		return ErrSkip
	case current.Unmatched && r.processor.keepsForOtherJobs():
		return ErrSkip
	}
	if err := it.replaceChange(current); err != nil {
		return err
	}
	it.source = it.change
	it.outputBytes[stepReread] = len(current.Doc)
	return nil
}

// replayOrFail loads a dead letter only in the document's turn, since an earlier change may
// have deleted or replaced the dead letter.
func (r *rereader) replayOrFail(ctx context.Context, it *item) error {
	if it.sourceErr != nil {
		return it.sourceErr
	}
	found, err := r.listDeadLetters(ctx, DLQQuery{Job: r.cfg.env.Job, Key: it.change.Key()})
	if err != nil {
		if ctx.Err() == nil {
			r.halt(err)
		}
		return err
	}
	if len(found) == 0 {
		it.isNotFound = true
		return ErrSkip
	}
	deadLetter := found[0]
	it.change = &deadLetter.Change
	it.replays = deadLetter.Replays + 1
	it.feedGeneration = deadLetter.Lineage

	current, err := r.currentChange(ctx, deadLetter)
	if err != nil {
		return err
	}
	return r.fill(it, current)
}

// currentChange returns the change to deliver for a dead letter, from the source if possible.
func (r *rereader) currentChange(ctx context.Context, deadLetter DeadLetter) (Change, error) {
	switch {
	case r.cfg.rereader != nil:
		current, err := r.cfg.rereader.Reread(ctx, deadLetter.Change)
		switch {
		case err != nil && deadLetter.Change.Op != Upsert && r.cfg.isDeletedOrigin(ctx):
			return withoutContent(deadLetter.Change), nil
		case err != nil:
			return Change{}, err
		case current.Unmatched && r.cfg.env.Unmatched == KeepUnmatched:
			return Change{}, ErrSkip
		case current.Op == Remove && deadLetter.Change.Op == Upsert:
			return current, r.checkSameSource(ctx, deadLetter)
		}
		return current, nil
	case deadLetter.Original != nil:
		return *deadLetter.Original, nil
	case deadLetter.Stage == StageSource: // The source rejected the change, and cannot be asked again.
		return Change{}, Reject(errors.New(deadLetter.Cause))
	}
	return Change{}, Reject(errors.New("the dead letter has no original change, and the source cannot re-read it"))
}

// checkSameSource makes sure that a document is gone from the source that it came from.
// If that source was replaced, even so recently that the reader has yet to notice, the
// dead letter and the sink may hold all that is left of the document.
func (r *rereader) checkSameSource(ctx context.Context, deadLetter DeadLetter) error {
	checkpoint := r.committer.current()
	if checkpoint.Lineage != deadLetter.Lineage {
		return Reject(errSourceReplaced)
	}
	err := checkpoint.checkSource(ctx, r.cfg)
	if isOtherSource(err) {
		return Reject(errSourceReplaced)
	}
	return err
}
