package couchflow

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"time"
)

// A verification is one call of [Pipeline.Verify].
type verification struct {
	opts     VerifyOptions
	progress *progressReporter
	saved    verifyState

	result             Verification
	hasWithheldRepairs bool
	// For a run that saves no checkpoint: the checkpoint that it loaded, and the edits that its notes and those of its origins are owed.
	loaded        Checkpoint
	owedEdit      func(*notes)
	owedToOrigins map[string]func(*notes)
}

// A verifyState is the progress from which a verification can go on. Its JSON is a [Progress.Resume].
type verifyState struct {
	Basis string `json:"basis"`
	// Position and Listed say how far the source's documents have been compared.
	Position     string `json:"position,omitempty"`
	Listed       int64  `json:"listed,omitempty"`
	IsSourceDone bool   `json:"source_done,omitempty"`
	Tally        tally  `json:"tally"`
	// Origins is set for a job with many origins. Tally is then the sum of those that are finished.
	Origins *originsVerifyState `json:"origins,omitempty"`
}

func (v *verification) perform(ctx context.Context, r *run) error {
	if r.origins != nil {
		return v.performOnOrigins(ctx, r)
	}
	if err := r.catchUpUnlessReset(ctx); err != nil {
		return err
	}
	jobBasis := r.notebook.basis()
	lineage := r.committer.current().Lineage
	v.begin(ctx, r)

	c := newComparison(v, r)
	for _, phase := range []func(context.Context) error{c.survey, c.compareSource, c.compareSinks, c.removeExtras} {
		if err := phase(ctx); err != nil {
			return err
		}
	}
	if r.notebook.basis() != jobBasis {
		return r.cfg.jobError(errors.New("the job started over, or its filter changed, during the verification; verify again"))
	}
	result := c.finalResult()
	v.hasWithheldRepairs = c.tally.HasWithheldRepairs
	mayHaveExtras := result.Extra > c.removed || len(c.tally.Unchecked) > 0
	wasRepairing := v.opts.Repair && !v.hasWithheldRepairs
	edit := func(n *notes) { n.addVerification(result, mayHaveExtras, lineage, wasRepairing) }
	if r.origin != nil {
		wasSettled := r.notebook.isSettled()
		edit = func(n *notes) { n.addOriginVerification(result, mayHaveExtras, lineage, wasRepairing, wasSettled) }
	}
	return v.finish(ctx, r, result, edit)
}

// begin starts over, unless the saved state is that of the same work.
func (v *verification) begin(ctx context.Context, r *run) {
	opts := v.opts
	parts := []string{r.notebook.basis(), fmt.Sprint(opts.Depth, opts.Repair, opts.RemoveExtra, opts.Force), opts.Reason, r.notebook.read().Start}
	if r.origins != nil {
		parts = append(parts, opts.Origin)
	}
	if basis := shortHash(parts...); v.saved.Basis != basis {
		started := Verification{Depth: opts.Depth, Reason: opts.Reason, StartedAt: time.Now().UTC(), Position: r.committer.current().Position}
		v.saved = verifyState{Basis: basis, Tally: tally{Result: started}}
	}
	r.cfg.env.Logger.Log(ctx, r.operationLevel(), "verification starting", "depth", opts.Depth, "repair", opts.Repair, "reason", opts.Reason)
}

// finish takes the result, and makes the edit of the notes that records it.
func (v *verification) finish(ctx context.Context, r *run, result Verification, edit func(*notes)) error {
	v.result = result
	level := r.operationLevel()
	if result.Unrepaired > 0 && r.origin == nil {
		level = slog.LevelWarn
	}
	r.cfg.env.Logger.Log(ctx, level, "verification finished", "checked", result.Checked, "missing", result.Missing, "stale", result.Stale, "extra", result.Extra,
		"missing_files", result.MissingFiles, "repaired", result.Repaired, "unchecked", result.Unchecked, "withheld", result.Withheld)

	if r.origin != nil {
		v.record(r, edit)
		return nil // The walk saves the notes of all its origins.
	}
	r.notebook.edit(edit)
	if r.mode == modeInspect {
		ofOrigins := r.notebook.read().Origins
		v.loaded = r.committer.saved
		v.owedEdit = func(n *notes) {
			edit(n)
			n.Origins = ofOrigins
		}
	}
	return r.committer.save(ctx)
}

// record edits the notes of an origin, and remembers an edit that has changed them.
func (v *verification) record(view *run, edit func(*notes)) {
	before := view.committer.current().Notes
	view.notebook.edit(edit)
	if view.committer.current().Notes != before {
		v.owedEdit = edit
	}
}

// storeVerification records a verification that was done without claiming the checkpoint. It leaves
// the checkpoint alone if a run has saved it meanwhile, since that run may not have ended.
func (p *Pipeline) storeVerification(ctx context.Context, v *verification) {
	if v.owedEdit == nil || v.loaded == (Checkpoint{}) || p.cfg.env.DryRun {
		return
	}
	ctx = ContextWithEnv(ctx, p.cfg.env)
	err := p.slot.whileEmpty(func() error {
		return p.attempt(ctx, StageCheckpoint, func(ctx context.Context) error {
			saved, err := p.cfg.loadCheckpoint(ctx)
			if err != nil || saved.Epoch != v.loaded.Epoch || !saved.SavedAt.Equal(v.loaded.SavedAt) {
				return err
			}
			if err := saved.editNotes(v.owedEdit); err != nil {
				return err
			}
			if len(v.owedToOrigins) > 0 {
				return p.cfg.storeOwedEdits(ctx, saved, v.owedToOrigins)
			}
			return p.cfg.checkpoints.Save(ctx, saved)
		})
	})
	if err != nil {
		p.cfg.env.Logger.WarnContext(ctx, "could not record the verification in the checkpoint", "error", err)
	}
}

// A tally counts the findings of a verification.
type tally struct {
	Result    Verification          `json:"result"`
	Unchecked map[findingKind]int64 `json:"unchecked,omitempty"`
	// NotListed counts the documents that were found through the sink, and not in the source's listing.
	NotListed int64 `json:"not_listed,omitempty"`
	// ListedSoftDeleted counts the documents of the source's listing that the sink has marked as deleted.
	ListedSoftDeleted  int64 `json:"listed_soft_deleted,omitempty"`
	HasWithheldRepairs bool  `json:"withheld_repairs,omitempty"`
}

func (t tally) clone() tally {
	t.Unchecked = maps.Clone(t.Unchecked)
	return t
}

func (t *tally) count(kind findingKind) {
	intended := &t.Result.Intended
	switch kind {
	case foundSame, foundSoftDeleted: // The survey has counted these.
	case foundChanging:
		t.Result.Changing++
	case foundMissing, foundStale, foundExtra, foundMissingFiles:
		*t.Result.countOf(DifferenceKind(kind))++
	case foundFiltered:
		intended.Filtered++
	case foundUnmapped:
		intended.Unmapped++
	case foundDeadLettered:
		intended.DeadLettered++
	case foundKept:
		intended.Kept++
	case foundMovedOut:
		intended.MovedOut++
	default:
		if t.Unchecked == nil {
			t.Unchecked = map[findingKind]int64{}
		}
		t.Unchecked[kind]++
	}
}
