package couchflow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"
)

// A verification is one call of [Pipeline.Verify].
type verification struct {
	opts     VerifyOptions
	progress *progressReporter
	saved    verifyState

	result Verification
	// For a run that saves no checkpoint: the checkpoint that it loaded, and the edit that its notes are owed.
	loaded   Checkpoint
	owedEdit func(*notes)
}

// A verifyState is the progress from which a verification can go on. Its JSON is a [Progress.Resume].
type verifyState struct {
	Basis string `json:"basis"`
	// Position and Listed say how far the source's documents have been compared.
	Position     string `json:"position,omitempty"`
	Listed       int64  `json:"listed,omitempty"`
	IsSourceDone bool   `json:"source_done,omitempty"`
	Tally        tally  `json:"tally"`
}

func (v *verification) perform(ctx context.Context, r *run) error {
	if err := r.catchUp(ctx); err != nil {
		return err
	}
	opts := v.opts
	jobBasis := r.notebook.basis()
	basis := shortHash(jobBasis, fmt.Sprint(opts.Depth, opts.Repair, opts.RemoveExtra, opts.Force), opts.Reason, r.notebook.read().Start)
	checkpoint := r.committer.current()
	if v.saved.Basis != basis {
		started := Verification{Depth: opts.Depth, Reason: opts.Reason, StartedAt: time.Now().UTC(), Position: checkpoint.Position}
		v.saved = verifyState{Basis: basis, Tally: tally{Result: started}}
	}
	log := r.cfg.env.Logger
	log.InfoContext(ctx, "verification starting", "depth", opts.Depth, "repair", opts.Repair, "reason", opts.Reason)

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
	v.result = result
	logResult := log.InfoContext
	if result.Unrepaired > 0 {
		logResult = log.WarnContext
	}
	logResult(ctx, "verification finished", "checked", result.Checked, "missing", result.Missing, "stale", result.Stale, "extra", result.Extra,
		"missing_files", result.MissingFiles, "repaired", result.Repaired, "unchecked", result.Unchecked, "withheld", result.Withheld)

	mayHaveExtras := result.Extra > c.removed || len(c.tally.Unchecked) > 0
	wasRepairing := opts.Repair && !c.tally.HasWithheldRepairs
	edit := func(n *notes) { n.addVerification(result, mayHaveExtras, checkpoint.Lineage, wasRepairing) }
	r.notebook.edit(edit)
	if r.mode == modeInspect {
		v.loaded, v.owedEdit = r.committer.saved, edit
	}
	return r.committer.save(ctx)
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
			n, err := parseNotes(saved.Notes)
			if err != nil {
				return err
			}
			v.owedEdit(&n)
			saved.Notes = toJSON(n)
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
