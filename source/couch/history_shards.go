package couch

import (
	"context"
	"fmt"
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
	probe, err := g.db.probeCopies(ctx, position, unmarked)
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
	probe, err := g.db.probeCopies(ctx, position, wanted)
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

// Updates and purges also move a landmark of CouchDB. What follows tells them apart from a restore.

// evidence is what is known about a landmark that is no longer in its place.
type evidence struct {
	// wentBack is proof that the copy has gone back: it is shorter than it was, or has
	// another row at the landmark's sequence.
	wentBack bool
	// noLaterRow is set if the copy has no later row of the document. An update would leave such a row.
	noLaterRow bool
	// sameRevLater is set if the document's later row is the very same revision.
	sameRevLater bool
	// revUnknown is set if no copy that answered contains the landmark's revision.
	revUnknown bool
}

// A diagnosis is what the evidence about one landmark means.
type diagnosis int

const (
	// harmless means that an update or a purge has moved the landmark.
	harmless diagnosis = iota
	// rolledBack means that the shard must be read again.
	rolledBack
	// restored means that the whole database was restored from a backup.
	restored
)

// diagnoseSingleCopy returns the diagnosis in a database that has one copy of each shard.
func (e evidence) diagnoseSingleCopy(purgesThen, purgesNow uint64) diagnosis {
	switch {
	case e.wentBack:
		return restored
	case purgesNow > purgesThen:
		return harmless
	case e.noLaterRow, e.revUnknown:
		return restored
	case e.sameRevLater:
		return rolledBack
	}
	return harmless
}

// diagnoseCluster is more careful than diagnoseSingleCopy, since the count of purges may come
// from a copy that is behind.
func (e evidence) diagnoseCluster(purgesThen, purgesNow uint64) diagnosis {
	switch {
	case e.wentBack && e.revUnknown && purgesNow <= purgesThen:
		return restored
	case e.wentBack:
		return rolledBack
	case purgesNow != purgesThen:
		return harmless
	case e.noLaterRow, e.revUnknown, e.sameRevLater:
		return rolledBack
	}
	return harmless
}

// diagnose returns the copies to read again, or an error if the whole database was restored.
func (g *feedGuard) diagnose(ctx context.Context, position couchseq.Vector, moved []landmark, probe copyProbe) ([]couchseq.Copy, error) {
	found, err := g.gatherEvidence(ctx, position, moved, probe)
	if err != nil {
		return nil, err
	}
	// The count must be read after the evidence, or a purge in between would be missed.
	state, err := g.db.state(ctx)
	if err != nil {
		return nil, err
	}
	var toReadAgain []couchseq.Copy
	for i, e := range found {
		result := e.diagnoseSingleCopy(g.history.Purges, state.purges)
		if state.copies > 1 {
			result, err = g.confirmInCluster(ctx, moved[i], e, g.history.Purges, state.purges)
		}
		switch {
		case err != nil:
			return nil, err
		case result == restored:
			return nil, g.db.restoredError(ctx)
		case result == rolledBack:
			toReadAgain = append(toReadAgain, moved[i].Copy)
		}
	}
	if state.copies <= 1 {
		return toReadAgain, nil
	}
	return g.copiesOfRolledBackNodes(ctx, moved, toReadAgain, probe)
}

// copiesOfRolledBackNodes returns the copy of each moved landmark whose node was rolled back. That
// is a node which has one of the known copies, or whose copies contradict the census.
func (g *feedGuard) copiesOfRolledBackNodes(ctx context.Context, moved []landmark, known []couchseq.Copy, probe copyProbe) ([]couchseq.Copy, error) {
	isRolledBack := map[string]bool{}
	for _, shardCopy := range known {
		isRolledBack[shardCopy.Node] = true
	}
	var copies []couchseq.Copy
	for _, l := range moved {
		node := l.Copy.Node
		if _, isDecided := isRolledBack[node]; !isDecided {
			hasGained, err := g.db.hasGainedRows(ctx, g.history.Census, node, probe.answered)
			if err != nil {
				return nil, err
			}
			isRolledBack[node] = hasGained
		}
		if isRolledBack[node] {
			copies = append(copies, l.Copy)
		}
	}
	return copies, nil
}

// confirmInCluster treats a revision as lost only if every copy says so, and fails while a copy
// is unavailable. That copy may have the lost updates, and reading without it would undo them.
func (g *feedGuard) confirmInCluster(ctx context.Context, l landmark, e evidence, purgesThen, purgesNow uint64) (diagnosis, error) {
	result := e.diagnoseCluster(purgesThen, purgesNow)
	if result == harmless || !e.revUnknown {
		return result, nil
	}
	tree, err := g.db.readTreeAfter(ctx, l.ID, l.Rev)
	if err != nil {
		return harmless, err
	}
	e.revUnknown = !tree.contains(l.Rev)
	return e.diagnoseCluster(purgesThen, purgesNow), nil
}

// checkReplacedCopies checks the landmarks whose node has replaced its file of their shard. The
// server reads the new file from its beginning, so nothing is skipped. The database was restored
// if no copy has the landmark's revision. Otherwise the node only has a new disk.
func (g *feedGuard) checkReplacedCopies(ctx context.Context, replaced []landmark) error {
	for _, l := range replaced {
		if l.ID == "" {
			continue
		}
		tree, err := g.db.readTreeAfter(ctx, l.ID, l.Rev)
		if err != nil {
			return err
		}
		if tree.contains(l.Rev) {
			continue
		}
		state, err := g.db.state(ctx)
		if err != nil {
			return err
		}
		if state.purges == g.history.Purges {
			return g.db.restoredError(ctx)
		}
	}
	return nil
}

func (g *feedGuard) gatherEvidence(ctx context.Context, position couchseq.Vector, moved []landmark, probe copyProbe) ([]evidence, error) {
	laterRows, ends, err := g.db.findLaterRows(ctx, position, moved)
	if err != nil {
		return nil, err
	}
	found := make([]evidence, len(moved))
	for i, l := range moved {
		e := &found[i]
		row := probe.rows[l.Copy]
		end, answered := ends.Find(l.Copy)
		if !answered {
			return nil, fmt.Errorf("couch: check the position: %w: %s", errNodeUnavailable, l.Copy.Node)
		}
		// Older servers give the requested sequence as the end, which is one below the landmark.
		e.wentBack = row.replaces(l) || end.Seq+1 < l.Seq
		if l.ID == "" {
			continue
		}
		later := findRow(laterRows, l.ID)
		e.noLaterRow = later.id == ""
		e.sameRevLater = slices.Equal(later.revs(), []string{l.Rev})
		tree, err := g.db.readTree(ctx, l.ID, fromEveryCopy)
		if err != nil {
			return nil, err
		}
		e.revUnknown = !tree.contains(l.Rev)
	}
	return found, nil
}
