package couchflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// An originsVerification is the work of a verification within one run of a job with many origins.
// It verifies each origin by itself, and adds up the results.
type originsVerification struct {
	*verification
	run   *run
	scope walkScope
	abort context.CancelCauseFunc

	mu sync.Mutex // guards owedToOrigins, and keeps the calls of OnDifferences apart
}

// originsVerifyState is the part of a [verifyState] that is about many origins.
type originsVerifyState struct {
	Walk      walkState `json:"walk"`
	Unchecked remarks   `json:"unchecked,omitzero"`
	Withheld  remarks   `json:"withheld,omitzero"`
}

func (v *verification) performOnOrigins(ctx context.Context, r *run) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	o := &originsVerification{verification: v, run: r, scope: walkScope{v.opts.Origin, v.opts.Reason}, abort: abort}
	origins, err := r.originsIn(ctx, o.scope, choreVerify)
	if err != nil {
		return err
	}
	v.begin(ctx, r)
	if v.saved.Origins == nil {
		v.saved.Origins = &originsVerifyState{}
		v.saved.Tally.Result.Position = ""
	}
	w := newWalk(r, o, &v.saved.Origins.Walk, v.opts.Concurrency)
	if err := w.visit(ctx, origins); err != nil {
		return err
	}
	if o.scope.origin != "" && w.firstErr != nil {
		return w.firstErr
	}

	state := v.saved.Origins
	compared := v.saved.Tally.Result
	compared.FinishedAt = time.Now().UTC()
	compared.Origin, compared.Origins = o.scope.origin, state.Walk.Finished
	compared.Withheld = state.Withheld.String()
	compared.Unchecked = append(r.cfg.neverChecked(v.opts.Depth), state.Unchecked.list()...)
	result := compared
	result.Unchecked = append(slices.Clone(compared.Unchecked), state.Walk.Failed.list()...)

	wasRepairing := v.opts.Repair && !v.saved.Tally.HasWithheldRepairs
	return v.finish(ctx, r, result, func(n *notes) {
		if o.scope.isWholeJob() {
			n.LastVerification = &result
			n.settleDoubts(compared, wasRepairing) // The origins that failed have taken the doubts over.
		}
	})
}

func (o *originsVerification) perform(ctx context.Context, origin, resume string, onProgress func(Progress)) (func(), error) {
	v := &verification{opts: o.opts, progress: &progressReporter{onProgress: onProgress}}
	if o.opts.OnDifferences != nil {
		v.opts.OnDifferences = o.passOnDifferences
	}
	if err := readResume(resume, &v.saved); err != nil {
		return nil, err
	}
	var err error
	if o.run.cfg.selects(origin) {
		err = o.run.workOnOrigin(ctx, origin, func(ctx context.Context, view *run) error { return o.verifyOrigin(ctx, view, v) })
	} else {
		err = v.countKept(ctx, o.run, origin)
	}
	if err != nil {
		return nil, err
	}
	o.owe(origin, v.owedEdit)
	return func() { o.add(origin, v) }, nil
}

func (o *originsVerification) passOnDifferences(ctx context.Context, page []Difference) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	err := o.opts.OnDifferences(ctx, page)
	if err != nil {
		o.abort(err)
	}
	return err
}

func (o *originsVerification) verifyOrigin(ctx context.Context, view *run, v *verification) error {
	err := view.greetOrigin(ctx, v.opts.RemoveExtra)
	switch {
	case err != nil:
	case o.scope.isForNotes():
		err = v.settleOriginDoubts(ctx, view)
	default:
		err = v.perform(ctx, view)
	}
	if errors.Is(err, ErrOriginDeleted) {
		return v.verifyDeleted(ctx, o.run, view)
	}
	if err == nil && v.result.Unrepaired > 0 && view.isCreatedAnew(ctx) {
		v.result.Unchecked = append(v.result.Unchecked, "it was created anew, and the job does not read it; reset that origin, and verify again")
	}
	return err
}

// isCreatedAnew reports whether the server says that a view's origin is not the one of its checkpoint.
func (r *run) isCreatedAnew(ctx context.Context) bool {
	id, err := r.cfg.identifyOnce(ctx)
	return err == nil && errors.Is(r.committer.current().checkIdentity(ctx, id), ErrSourceReset)
}

// settleOriginDoubts does for one origin what [upkeep.verifyDoubts] does for a job.
func (v *verification) settleOriginDoubts(ctx context.Context, view *run) error {
	began := time.Now()
	if view.notebook.read().hasDoubt(DoubtServerRestart) && view.notebook.ofJob().read().HasRewrites {
		v.opts.Depth = DepthContents
	}
	err := v.perform(ctx, view)
	if err == nil && v.opts.Depth == DepthRevisions && v.result.WithoutRevision > 0 {
		v.opts.Depth = DepthContents
		err = v.perform(ctx, view)
	}
	if err != nil {
		return err
	}
	view.notebook.edit(func(n *notes) { n.leaveDoubts(v.result.StartedAt) })
	view.origin.book.agenda.rest(choreVerify, view.cfg.env.Origin, restAfterDoubt(time.Since(began)))
	return nil
}

// countKept is the whole verification of an origin that the source does not have.
func (v *verification) countKept(ctx context.Context, job *run, origin string) error {
	v.result = Verification{}
	env := EnvFrom(ctx)
	env.Origin = origin
	for _, t := range job.cfg.targets {
		var stored int64
		policy := job.cfg.policies[StageSink].atMost(checkAttempts)
		policy.Timeout = 0
		err := job.retry(ContextWithEnv(ctx, env), policy, func(ctx context.Context) error {
			stored = 0
			return t.listKeys(ctx, func(docs []StoredDoc) error {
				stored += int64(len(slices.DeleteFunc(docs, StoredDoc.isNoDocument)))
				return nil
			})
		})
		if err != nil {
			return err
		}
		v.result.Intended.Kept = max(v.result.Intended.Kept, stored)
	}
	v.result.Checked = v.result.Intended.Kept
	return nil
}

// verifyDeleted counts the documents of a deleted origin as kept. If the job has yet to remove them they
// are extra, and the options can force their removal.
func (v *verification) verifyDeleted(ctx context.Context, job, view *run) error {
	origin := view.cfg.env.Origin
	if err := v.countKept(ctx, job, origin); err != nil {
		return err
	}
	isRemovalOver := view.origin.wasDeleted() && view.notebook.read().Removal == nil
	switch stored := v.result.Checked; {
	case !view.cfg.removesDeleted:
	case v.opts.RemoveExtra && v.opts.Force:
		view.origin.confirmRemoval()
		if err := view.removeFormerDocuments(ctx); err != nil {
			return err
		}
		if err := v.countKept(ctx, job, origin); err != nil {
			return err
		}
		removed := max(stored-v.result.Checked, 0)
		v.result.Checked, v.result.Extra, v.result.Repaired = stored, removed, removed
	case stored > 0 && !isRemovalOver:
		v.result.Intended.Kept, v.result.Extra, v.result.Unrepaired = 0, stored, stored
		if v.opts.RemoveExtra {
			v.result.Withheld = fmt.Sprintf("it was deleted, and the sink may have the only copy of its %d documents; force the repair to remove them", stored)
		}
		if err := v.reportAsExtra(ctx, view); err != nil {
			return err
		}
	}
	v.record(view, (*notes).forgetDifferences)
	return nil
}

// reportAsExtra passes the documents of a view's origin to OnDifferences, as the first sink that has any lists them.
func (v *verification) reportAsExtra(ctx context.Context, view *run) error {
	if v.opts.OnDifferences == nil {
		return nil
	}
	hasReported := false
	report := func(stored []StoredDoc) error {
		var page []Difference
		for _, doc := range view.cfg.changesOf(slices.DeleteFunc(stored, StoredDoc.isNoDocument)) {
			page = append(page, Difference{Key: doc.Key(), Kind: DifferenceExtra})
		}
		if len(page) == 0 {
			return nil
		}
		hasReported = true
		return v.opts.OnDifferences(ctx, page)
	}
	policy := view.cfg.policies[StageSink]
	policy.Timeout = 0
	for _, t := range view.cfg.targets {
		if err := policy.attempt(ctx, func(ctx context.Context) error { return t.listKeys(ctx, report) }); err != nil || hasReported {
			return err
		}
	}
	return nil
}

// owe remembers an edit of an origin's notes that the run will not save. The edit may be nil.
func (o *originsVerification) owe(origin string, edit func(*notes)) {
	if edit == nil || o.run.mode != modeInspect {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.owedToOrigins == nil {
		o.owedToOrigins = map[string]func(*notes){}
	}
	o.owedToOrigins[origin] = edit
}

// add adds the result of one origin to the sum.
func (o *originsVerification) add(origin string, v *verification) {
	state, sum := o.saved.Origins, &o.saved.Tally
	sum.Result.addCounts(v.result)
	sum.HasWithheldRepairs = sum.HasWithheldRepairs || v.hasWithheldRepairs
	if o.scope.origin != "" {
		sum.Result.Position = v.result.Position
	}
	if v.result.Withheld != "" {
		state.Withheld.add(origin, v.result.Withheld)
	}
	everywhere := o.run.cfg.neverChecked(v.opts.Depth)
	own := slices.DeleteFunc(v.result.Unchecked, func(part string) bool { return slices.Contains(everywhere, part) })
	if len(own) > 0 {
		state.Unchecked.add(origin, remarks{First: own}.String())
	}
}

// postpone hands the job's doubts to an origin that could not be verified.
func (o *originsVerification) postpone(ctx context.Context, origin string) error {
	if o.scope.isForNotes() {
		o.run.origins.agenda.backOff(choreVerify, origin)
	}
	doubts := o.run.notebook.read().Doubts
	if !o.scope.isWholeJob() || len(doubts) == 0 {
		return nil
	}
	edit := func(n *notes) { n.takeDoubts(doubts) }
	o.owe(origin, edit)
	if err := o.run.editOriginNotes(ctx, origin, edit); err != nil {
		return err
	}
	return o.run.committer.save(ctx)
}

func (o *originsVerification) report(inOpenOrigins int64, share float64) {
	checked := o.saved.Tally.Result.Checked
	o.progress.report(phaseComparing, checked+inOpenOrigins, estimateWalkTotal(checked, inOpenOrigins, share), o.saved)
}

// addCounts adds the counts of documents in another verification to those of v.
func (v *Verification) addCounts(other Verification) {
	v.Checked += other.Checked
	v.Missing += other.Missing
	v.Stale += other.Stale
	v.Extra += other.Extra
	v.MissingFiles += other.MissingFiles
	v.Repaired += other.Repaired
	v.Unrepaired += other.Unrepaired
	v.Changing += other.Changing
	v.WithoutRevision += other.WithoutRevision
	v.Intended.Filtered += other.Intended.Filtered
	v.Intended.Unmapped += other.Intended.Unmapped
	v.Intended.DeadLettered += other.Intended.DeadLettered
	v.Intended.SoftDeleted += other.Intended.SoftDeleted
	v.Intended.Kept += other.Intended.Kept
	v.Intended.MovedOut += other.Intended.MovedOut
}

// storeOwedEdits saves the job's own checkpoint, with the stored origins whose notes are owed an edit.
func (c *config) storeOwedEdits(ctx context.Context, own Checkpoint, edits map[string]func(*notes)) error {
	var edited []OriginCheckpoint
	for origin, edit := range edits {
		stored, err := c.originStore.ListOrigins(ctx, OriginQuery{Job: c.env.Job, Origin: origin})
		if err != nil {
			return err
		}
		for _, saved := range stored {
			if err := saved.editNotes(edit); err != nil {
				return err
			}
			edited = append(edited, saved)
		}
	}
	return c.originStore.SaveWithOrigins(ctx, own, edited)
}
