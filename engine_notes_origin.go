package couchflow

import (
	"slices"
	"time"
)

// originNotesOf returns the notes of an origin's stored checkpoint, as they apply to this pipeline. An
// earlier run may have had other drivers and options.
func (c *config) originNotesOf(saved Checkpoint) (notes, error) {
	n, err := parseNotes(saved.Notes)
	if !c.backfillsUnasked() {
		n.leaveBackfill()
	}
	if !c.repairsUnasked() {
		n.leaveDoubts(time.Now())
	}
	switch {
	case !c.removesDeleted:
		n.Removal = nil
	case saved.Instance == deletedInstance:
		n.noteVanished(saved)
	}
	return n, err
}

// openOrigin takes the notes of an origin's checkpoint. The settings and the schedule are in the job's notes alone.
func (b *notebook) openOrigin(saved Checkpoint) error {
	stored, err := b.cfg.originNotesOf(saved)
	if err != nil {
		return err
	}
	b.edit(func(n *notes) {
		*n = stored
		n.CaughtUpAt = earliest(earliest(n.CaughtUpAt, saved.SavedAt), time.Now().UTC())
	})
	return nil
}

// ofJob returns the notebook for what concerns all origins.
func (b *notebook) ofJob() *notebook {
	if b.agenda != nil {
		return b.agenda.notebook
	}
	return b
}

// isSettled reports whether the sink is known to have nothing from before a reset. An origin that was
// never reset by itself is settled if its job began with an empty sink.
func (b *notebook) isSettled() bool {
	own, job := b.committer.current(), b.ofJob()
	if b.read().SettledLineage == own.Lineage {
		return true
	}
	return job != b && own.ResetID == job.committer.current().ResetID && job.isSettled()
}

// addOriginVerification is addVerification for the notes of one origin. It leaves them as they are if there is nothing new.
func (n *notes) addOriginVerification(v Verification, mayHaveExtras bool, lineage int64, wasRepairing, wasSettled bool) {
	if wasSettled {
		lineage = n.SettledLineage
	}
	n.addVerification(v, mayHaveExtras, lineage, wasRepairing)
	n.LastVerification = nil
	n.Unrepaired = v.Unrepaired
	if n.Removal != nil && n.Removal.IsWithheld && !mayHaveExtras {
		n.endRemoval()
		n.RemovedAt = n.RemovedAt.Add(-vanishWindow) // A person has looked at it.
	}
}

// forgetDifferences is for an origin that has no source to differ from.
func (n *notes) forgetDifferences() {
	n.Doubts, n.Backfill = nil, nil
	n.Unrepaired, n.UnrepairedContents = 0, 0
}

func (n notes) hasDoubt(doubt Doubt) bool {
	return slices.ContainsFunc(n.Doubts, func(note doubtNote) bool { return note.Doubt == doubt })
}

// takeDoubts adds the job's doubts to those of an origin.
func (n *notes) takeDoubts(doubts []doubtNote) {
	for _, note := range doubts {
		n.addDoubt(note)
	}
}
