package couch

import (
	"context"
	"maps"
	"slices"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// shardHistory is the [historyChecker] of CouchDB, where each copy of each shard has its
// own counter. It keeps one landmark for each copy that the position names, at or after
// the position. It does nothing for sequences of an unknown format.
type shardHistory struct {
	db      *database
	cluster *cluster
}

func (k shardHistory) record(ctx context.Context, h *history, step feedStep, state databaseState) error {
	position, _ := couchseq.Parse(step.to)
	h.Landmarks = slices.DeleteFunc(h.Landmarks, func(old landmark) bool {
		shard, isRead := position.Find(old.Copy)
		return !isRead || old.Seq < shard.Seq
	})
	unmarked := map[couchseq.Copy]uint64{}
	for _, shard := range position {
		hasLandmark := slices.ContainsFunc(h.Landmarks, func(l landmark) bool { return l.Copy == shard.Copy })
		if !hasLandmark && shard.Seq > 0 && shard.UUID != "" && !shard.Split {
			unmarked[shard.Copy] = shard.Seq
		}
	}
	if !step.isFiltered {
		for _, l := range landmarksAmong(step, unmarked, state.isPartitioned) {
			h.Landmarks = append(h.Landmarks, l)
			delete(unmarked, l.Copy)
		}
	}
	probe, err := k.cluster.probeCopies(ctx, position, unmarked)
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

// landmarksAmong finds landmarks among the changes of an unfiltered step, which saves a request.
// In such a step, the last row of a shard is at the sequence that the shard has reached.
// reached has those sequences, by copy.
func landmarksAmong(step feedStep, reached map[couchseq.Copy]uint64, isPartitioned bool) (landmarks []landmark) {
	start, hasStart := couchseq.Parse(step.from)
	unmarked := maps.Clone(reached)
	maps.DeleteFunc(unmarked, func(shardCopy couchseq.Copy, _ uint64) bool {
		isSkipped := func(id string) bool { return shardCopy.Range.Holds(id, isPartitioned) }
		// The last row may have come from another copy, or may have given no change.
		return hasStart && !start.Has(shardCopy) || slices.ContainsFunc(step.skippedIDs, isSkipped)
	})
	for i := len(step.changes) - 1; i >= 0 && len(unmarked) > 0; i-- {
		c := &step.changes[i]
		for shardCopy, seq := range unmarked {
			if shardCopy.Range.Holds(c.ID, isPartitioned) {
				landmarks = append(landmarks, landmark{Copy: shardCopy, Seq: seq, ID: c.ID, Rev: c.Rev})
				delete(unmarked, shardCopy)
			}
		}
	}
	return landmarks
}

func (shardHistory) hasChangedCopy(h *history, since string) bool {
	position, _ := couchseq.Parse(since)
	return slices.ContainsFunc(h.Landmarks, func(l landmark) bool { return !position.Has(l.Copy) })
}

func (k shardHistory) verify(ctx context.Context, h *history, since string, state databaseState) (result historyResult, err error) {
	position, _ := couchseq.Parse(since)
	wanted := map[couchseq.Copy]uint64{}
	for _, l := range h.Landmarks {
		if position.Has(l.Copy) {
			wanted[l.Copy] = l.Seq
		}
	}
	probe, err := k.cluster.probeCopies(ctx, position, wanted)
	if err != nil {
		return result, err
	}

	var moved, replaced []landmark
	for _, l := range h.Landmarks {
		row, answered := probe.rows[l.Copy]
		switch {
		case !answered && state.copies == 1 && probe.isReplaced(l.Copy):
			return result, k.db.resetError(ctx, "was created anew")
		case !answered && state.copies > 1 && probe.isReplaced(l.Copy):
			replaced = append(replaced, l)
		case !answered:
			result.incomplete = true
		case state.copies <= 1 && row.replaces(l):
			return result, k.db.restoredError(ctx)
		case row != l || l.ID == "":
			moved = append(moved, l)
		}
	}
	if err := k.checkReplacedCopies(ctx, h, replaced); err != nil {
		return result, err
	}
	if len(moved) > 0 {
		result.rolledBack, err = k.diagnose(ctx, h, position, moved, probe)
		if err != nil {
			return result, err
		}
	}
	for i, l := range h.Landmarks {
		if row, answered := probe.rows[l.Copy]; answered {
			h.Landmarks[i] = row
		}
	}
	return result, nil
}
