package couch

import (
	"context"
	"maps"
	"slices"

	"github.com/couchflow/couchflow/internal/couchseq"
)

// shardHistory is the [historyKeeper] of CouchDB, where each copy of each shard has its
// own counter. It keeps one landmark for each copy that the position names, at or after
// the position. It does nothing for sequences of an unknown format.
type shardHistory struct{ src *Source }

func (k shardHistory) record(ctx context.Context, h *history, step feedStep, state databaseState) error {
	position, _ := couchseq.Parse(step.to)
	h.Landmarks = slices.DeleteFunc(h.Landmarks, func(old landmark) bool {
		shard, isRead := position.Find(old.Copy)
		return !isRead || old.Seq < shard.Seq
	})
	lacking := map[couchseq.Copy]uint64{}
	for _, shard := range position {
		isMarked := slices.ContainsFunc(h.Landmarks, func(l landmark) bool { return l.Copy == shard.Copy })
		if !isMarked && shard.Seq > 0 && shard.UUID != "" && !shard.Split {
			lacking[shard.Copy] = shard.Seq
		}
	}
	if !k.src.filter.onServer(k.src.dialect.Load()) {
		for _, l := range landmarksAmong(step, lacking, state.isPartitioned) {
			h.Landmarks = append(h.Landmarks, l)
			delete(lacking, l.Copy)
		}
	}
	probe, err := k.src.probeCopies(ctx, position, lacking)
	if err != nil {
		return err
	}
	for _, shard := range position {
		if row, answered := probe.rows[shard.Copy]; answered {
			h.Landmarks = append(h.Landmarks, row)
		}
	}
	return nil
}

// landmarksAmong saves an unfiltered feed a request. There, the last row of a shard is at
// the sequence which that shard has reached. It is given those sequences, by copy.
func landmarksAmong(step feedStep, reached map[couchseq.Copy]uint64, isPartitioned bool) (landmarks []landmark) {
	start, hasStart := couchseq.Parse(step.from)
	unmarked := maps.Clone(reached)
	maps.DeleteFunc(unmarked, func(file couchseq.Copy, _ uint64) bool {
		_, isSameCopy := start.Find(file)
		isSkipped := func(id string) bool { return file.Range.Holds(id, isPartitioned) }
		// The last row may be that of another copy, or one that gave no change.
		return hasStart && !isSameCopy || slices.ContainsFunc(step.skippedIDs, isSkipped)
	})
	for i := len(step.changes) - 1; i >= 0 && len(unmarked) > 0; i-- {
		c := &step.changes[i]
		for file, seq := range unmarked {
			if file.Range.Holds(c.ID, isPartitioned) {
				landmarks = append(landmarks, landmark{Copy: file, Seq: seq, ID: c.ID, Rev: c.Rev})
				delete(unmarked, file)
			}
		}
	}
	return landmarks
}

func (shardHistory) hasLeft(h *history, since string) bool {
	position, _ := couchseq.Parse(since)
	return slices.ContainsFunc(h.Landmarks, func(l landmark) bool {
		_, isRead := position.Find(l.Copy)
		return !isRead
	})
}

func (k shardHistory) verify(ctx context.Context, h *history, since string, state databaseState) (verdict historyVerdict, _ error) {
	position, _ := couchseq.Parse(since)
	wanted := map[couchseq.Copy]uint64{}
	for _, l := range h.Landmarks {
		if _, isRead := position.Find(l.Copy); isRead {
			wanted[l.Copy] = l.Seq
		}
	}
	probe, err := k.src.probeCopies(ctx, position, wanted)
	if err != nil {
		return verdict, err
	}

	var displaced []landmark
	for _, l := range h.Landmarks {
		row, answered := probe.rows[l.Copy]
		switch {
		case !answered && state.copies == 1 && probe.hasNewFile(l.Copy):
			return verdict, k.src.resetError(ctx, "was created anew")
		case !answered:
			verdict.incomplete = true
		case row != l || l.ID == "":
			displaced = append(displaced, l)
		}
	}
	if len(displaced) > 0 {
		verdict.rolledBack, err = k.judge(ctx, h, position, displaced, probe)
		if err != nil {
			return verdict, err
		}
	}
	for i, l := range h.Landmarks {
		if row, answered := probe.rows[l.Copy]; answered {
			h.Landmarks[i] = row
		}
	}
	if !verdict.incomplete {
		h.Purges = state.purges
	}
	return verdict, nil
}

// evidence is what is known about a landmark that is no longer in its place.
type evidence struct {
	// rewritten is proof that the copy has gone back: it is shorter than it was, or has
	// another row at the landmark's sequence.
	rewritten bool
	// dropped is set if the copy has no later row of the document, as after an update.
	dropped bool
	// pushedBack is set if its later row is the very same revision.
	pushedBack bool
	// forgotten is set if no copy that answered knows the landmark's revision.
	forgotten bool
}

// judge tells updates and purges, which also move a landmark, from a rollback. It returns
// the copies to read again, or an error if the whole database was restored.
func (k shardHistory) judge(ctx context.Context, h *history, position couchseq.Vector, displaced []landmark, probe copyProbe) (rolledBack []couchseq.Copy, _ error) {
	found, err := k.gatherEvidence(ctx, position, displaced, probe)
	if err != nil {
		return nil, err
	}
	// The count must be read after the evidence, or a purge in between would be missed.
	state, err := k.src.state(ctx)
	if err != nil {
		return nil, err
	}
	morePurges := state.purges > h.Purges
	for i, e := range found {
		var isRestored, isRolledBack bool
		if state.copies <= 1 {
			isRestored = e.rewritten || (e.dropped || e.forgotten) && !morePurges
			isRolledBack = e.pushedBack && !morePurges
		} else {
			// The count may come from a copy that is behind, so any change may hide a purge.
			isRolledBack = e.rewritten || (e.dropped || e.forgotten || e.pushedBack) && state.purges == h.Purges
			isRestored = e.rewritten && e.forgotten && !morePurges && k.src.requireAllCopies(ctx) == nil
		}
		if isRestored {
			return nil, k.src.restoredError(ctx)
		}
		if isRolledBack {
			rolledBack = append(rolledBack, displaced[i].Copy)
		}
	}
	return rolledBack, nil
}

func (k shardHistory) gatherEvidence(ctx context.Context, position couchseq.Vector, displaced []landmark, probe copyProbe) ([]evidence, error) {
	later, err := k.src.findLaterRows(ctx, position, displaced)
	if err != nil {
		return nil, err
	}
	found := make([]evidence, len(displaced))
	for i, l := range displaced {
		e := &found[i]
		row := probe.rows[l.Copy]
		end, answered := later.ends.Find(l.Copy)
		if !answered {
			return nil, errCopyWentAway
		}
		// Older servers give the requested sequence as the end, which is one below the landmark.
		e.rewritten = row.Seq == l.Seq && row.ID != "" || end.Seq+1 < l.Seq
		if l.ID == "" {
			continue
		}
		revs, hasRow := later.revs[l.ID]
		e.dropped = !hasRow
		e.pushedBack = slices.Equal(revs, []string{l.Rev})
		tree, err := k.src.readTree(ctx, l.ID, fromEveryCopy)
		if err != nil {
			return nil, err
		}
		e.forgotten = !tree.knows(l.Rev)
	}
	return found, nil
}

// rewind returns a sequence from which the given copies are read from their beginning.
func rewind(since string, copies []couchseq.Copy) string {
	position, ok := couchseq.Parse(since)
	if !ok {
		return "0"
	}
	for i, shard := range position {
		// The feed may have gone on to another copy of the shard, from the same wrong place.
		if slices.ContainsFunc(copies, func(c couchseq.Copy) bool { return c.Range == shard.Range }) {
			position[i].Seq = 0
		}
	}
	return position.String()
}
