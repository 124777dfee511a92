package couch

import (
	"context"
	"maps"
	"slices"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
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
	if !step.isFiltered {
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

	var displaced, replaced []landmark
	for _, l := range h.Landmarks {
		row, answered := probe.rows[l.Copy]
		switch {
		case !answered && state.copies == 1 && probe.hasNewFile(l.Copy):
			return verdict, k.src.resetError(ctx, "was created anew")
		case !answered && state.copies > 1 && probe.hasNewFile(l.Copy):
			replaced = append(replaced, l)
		case !answered:
			verdict.incomplete = true
		case state.copies <= 1 && row.takesPlaceOf(l):
			return verdict, k.src.restoredError(ctx)
		case row != l || l.ID == "":
			displaced = append(displaced, l)
		}
	}
	if err := k.judgeNewFiles(ctx, h, replaced); err != nil {
		return verdict, err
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
	return verdict, nil
}

// rewind returns a sequence from which the shards of the given copies are read from their
// beginning. It names other copies if it can, since those that were rolled back would give
// old revisions until they have caught up.
func (s *Source) rewind(ctx context.Context, since string, rolledBack []couchseq.Copy) (string, error) {
	position, ok := couchseq.Parse(since)
	if !ok {
		return "0", nil
	}
	rings, err := s.listCopies(ctx)
	if err != nil {
		return "", err
	}
	isSuspect := func(node string) bool {
		return slices.ContainsFunc(rolledBack, func(c couchseq.Copy) bool { return c.Node == node })
	}
	for i, shard := range position {
		// The feed may have gone on to another copy of the shard, from the same wrong place.
		if !slices.ContainsFunc(rolledBack, func(c couchseq.Copy) bool { return c.Range == shard.Range }) {
			continue
		}
		position[i].Seq = 0
		for _, other := range slices.Concat(rings...) {
			if other.Range == shard.Range && !isSuspect(other.Node) {
				position[i] = couchseq.Shard{Copy: other.Copy}
				break
			}
		}
	}
	return position.String(), nil
}
