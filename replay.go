package couchflow

import (
	"context"
	"errors"
	"slices"
)

// replayPageSize is how many markers are queued at a time.
const replayPageSize = 256

// A replayTally is the outcome of one page of markers, to be read once done is
// closed.
type replayTally struct {
	ReplayResult
	done chan struct{}
	// canceled is set if a stop dropped one of the markers. Then done is never closed.
	canceled bool
}

func (t *replayTally) add(marker *item, documentDead bool) {
	switch {
	case documentDead:
		t.Failed++
	case marker.replays > 0 || marker.outcome == outcomeSuperseded:
		t.Resolved++
	}
}

func (r *run) replayAtStart(ctx context.Context) error {
	limit := r.dlqOptions.MaxReplays
	_, err := r.queueAll(ctx, func(l DeadLetter) bool { return limit == 0 || l.Replays < limit })
	return err
}

// replayAndWait serves Pipeline.Replay, on the caller's goroutine.
func (r *run) replayAndWait(ctx context.Context, keys []DocKey) (result ReplayResult, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		if await(ctx, r.ended) == nil {
			cancel(ErrNotRunning)
		}
	}()

	var tallies []*replayTally
	if len(keys) == 0 {
		tallies, err = r.queueAll(ctx, func(DeadLetter) bool { return true })
	} else {
		tallies, err = r.queueKeys(ctx, keys)
	}
	for _, tally := range tallies {
		if waitErr := await(ctx, tally.done); waitErr != nil && !isClosed(tally.done) {
			err = waitErr
			break
		}
		result.Resolved += tally.Resolved
		result.Failed += tally.Failed
	}
	switch {
	case err == nil:
		r.recount(ctx)
	case ctx.Err() != nil:
		err = r.pipeline.wrap(context.Cause(ctx))
	}
	return result, err
}

// queueAll queues a marker for each of the job's dead letters that is wanted.
func (r *run) queueAll(ctx context.Context, wanted func(DeadLetter) bool) (tallies []*replayTally, err error) {
	if err := await(ctx, r.sourceKnown); err != nil {
		return nil, err
	}
	query := DLQQuery{Job: r.env.Job, Limit: replayPageSize, OmitBodies: true}
	for {
		letters, err := r.listDeadLetters(ctx, query)
		if err != nil || len(letters) == 0 {
			return tallies, err
		}
		query.After = letters[len(letters)-1].Change.Key()
		var keys []DocKey
		for _, l := range letters {
			if wanted(l) {
				keys = append(keys, l.Change.Key())
			}
		}
		queued, err := r.queueKeys(ctx, keys)
		if tallies = append(tallies, queued...); err != nil {
			return tallies, err
		}
	}
}

// queueKeys queues a marker for each key. It waits for the source to accept the
// checkpoint, since one that was reset would report every document as gone.
func (r *run) queueKeys(ctx context.Context, keys []DocKey) (tallies []*replayTally, err error) {
	if err := await(ctx, r.sourceKnown); err != nil {
		return nil, err
	}
	keys = slices.DeleteFunc(slices.Clone(keys), func(key DocKey) bool { return key.ID == "" || r.shared != nil && !r.shared.Holds(key) })
	for chunk := range slices.Chunk(keys, replayPageSize) {
		markers := make([]Change, len(chunk))
		for i, key := range chunk {
			markers[i] = Change{ID: key.ID, Origin: key.Origin}
		}
		p := newPage(Page{Changes: markers})
		p.replay = &replayTally{done: make(chan struct{})}
		for _, it := range p.items {
			it.source = nil
		}
		if err := r.budget.wait(ctx); err != nil {
			return tallies, err
		}
		if err := r.submit(ctx, r.replayPages, p); err != nil {
			return tallies, err
		}
		tallies = append(tallies, p.replay)
	}
	return tallies, nil
}

func (r *run) listDeadLetters(ctx context.Context, q DLQQuery) (letters []DeadLetter, err error) {
	err = r.retry(ctx, r.policies[StageDLQ], func(ctx context.Context) (err error) {
		letters, err = r.dlq.List(ctx, q)
		return err
	})
	return letters, err
}

// reread turns a marker into a change. It looks at the dead letter only now, in
// the document's turn, since an earlier change may have closed or replaced it.
func (r *run) reread(ctx context.Context, it *item) error {
	letters, err := r.listDeadLetters(ctx, DLQQuery{Job: r.env.Job, Key: it.change.Key()})
	if err != nil {
		if ctx.Err() == nil {
			r.halt(err)
		}
		return err
	}
	if len(letters) == 0 {
		return ErrSkip
	}
	letter := letters[0]
	it.change, it.replays, it.lineage = &letter.Change, letter.Replays+1, letter.Lineage

	var current Change
	switch {
	case r.rereader != nil:
		if current, err = r.rereader.Reread(ctx, letter.Change); err != nil {
			return err
		}
		if current.Unmatched && r.env.Unmatched == KeepUnmatched {
			return ErrSkip
		}
		if current.Op == Remove && letter.Change.Op == Upsert {
			if err := r.checkSameSource(ctx, letter); err != nil {
				return err
			}
		}
	case letter.Original != nil:
		current = *letter.Original
	case letter.Stage == StageSource: // The source rejected it, and cannot be asked again.
		return Reject(errors.New(letter.Cause))
	default:
		return Reject(errors.New("the dead letter has no original change, and the source cannot re-read it"))
	}
	if current.Unmatched && r.sparesOtherJobs() {
		return ErrSkip
	}
	if err := it.replaceChange(current); err != nil {
		return err
	}
	it.source, it.made[stepReread] = it.change, len(current.Doc)
	return nil
}

var errSourceReplaced = errors.New("the source no longer shows the document, and may have been replaced since it failed; delete this entry if it is not needed")

// checkSameSource makes sure that a document is gone from the source that it came
// from. If that was replaced, even so recently that the reader has yet to notice,
// the letter and the sink may hold all that is left of the document.
func (r *run) checkSameSource(ctx context.Context, letter DeadLetter) error {
	saved := r.committer.current()
	err := ErrSourceReset
	if saved.Lineage == letter.Lineage {
		err = r.checkSource(ctx, saved)
	}
	if isOtherSource(err) {
		return Reject(errSourceReplaced)
	}
	return err
}
