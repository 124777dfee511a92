package couch

import (
	"context"
	"maps"
	"slices"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// In CouchDB each copy of each shard has its own counter. The history has one landmark for each
// copy that the position names, at or after the position, and none if the position has an
// unknown format.

// recordShards moves the landmarks past rows, to the sequence since.
func (g *feedGuard) recordShards(ctx context.Context, rows *pageBuilder, since string) error {
	h := g.history
	position, _ := couchseq.Parse(since)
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
	if !rows.isFiltered {
		for _, l := range landmarksAmong(rows, unmarked, g.state.isPartitioned) {
			h.Landmarks = append(h.Landmarks, l)
			delete(unmarked, l.Copy)
		}
	}
	probe, err := g.cluster.probeCopies(ctx, position, unmarked)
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

// landmarksAmong finds landmarks among the changes of an unfiltered page, which saves a request.
// In such a page, the last row of a shard is at the sequence that the shard has reached.
// reached has those sequences, by copy.
func landmarksAmong(rows *pageBuilder, reached map[couchseq.Copy]uint64, isPartitioned bool) (landmarks []landmark) {
	start, hasStart := couchseq.Parse(rows.from.since)
	unmarked := maps.Clone(reached)
	maps.DeleteFunc(unmarked, func(shardCopy couchseq.Copy, _ uint64) bool {
		isSkipped := func(id string) bool { return shardCopy.Range.Holds(id, isPartitioned) }
		// The last row may have come from another copy, or may have given no change.
		return hasStart && !start.Has(shardCopy) || slices.ContainsFunc(rows.skippedIDs, isSkipped)
	})
	for i := rows.sequenced - 1; i >= 0 && len(unmarked) > 0; i-- {
		c := &rows.page.Changes[i]
		for shardCopy, seq := range unmarked {
			if shardCopy.Range.Holds(c.ID, isPartitioned) {
				landmarks = append(landmarks, landmark{Copy: shardCopy, Seq: seq, ID: c.ID, Rev: c.Rev})
				delete(unmarked, shardCopy)
			}
		}
	}
	return landmarks
}

// A historyResult is the result of a check that found no restore.
type historyResult struct {
	// rolledBack lists the copies that have lost updates which the cluster still has. Their
	// shards must be read again.
	rolledBack []couchseq.Copy
	// incomplete is set if a copy did not answer.
	incomplete bool
}

// verifyShards checks the landmarks of the sequence since. If the database was restored, its
// error wraps [couchflow.ErrSourceReset].
func (g *feedGuard) verifyShards(ctx context.Context, since string) (result historyResult, err error) {
	h, state := g.history, g.state
	position, _ := couchseq.Parse(since)
	wanted := map[couchseq.Copy]uint64{}
	for _, l := range h.Landmarks {
		if position.Has(l.Copy) {
			wanted[l.Copy] = l.Seq
		}
	}
	probe, err := g.cluster.probeCopies(ctx, position, wanted)
	if err != nil {
		return result, err
	}

	var moved, replaced []landmark
	for _, l := range h.Landmarks {
		row, answered := probe.rows[l.Copy]
		switch {
		case !answered && state.copies == 1 && probe.isReplaced(l.Copy):
			return result, g.db.resetError(ctx, "was created anew")
		case !answered && state.copies > 1 && probe.isReplaced(l.Copy):
			replaced = append(replaced, l)
		case !answered:
			result.incomplete = true
		case state.copies <= 1 && row.replaces(l):
			return result, g.db.restoredError(ctx)
		case row != l || l.ID == "":
			moved = append(moved, l)
		}
	}
	if err := g.checkReplacedCopies(ctx, replaced); err != nil {
		return result, err
	}
	if len(moved) > 0 {
		result.rolledBack, err = g.diagnose(ctx, position, moved, probe)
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
