package couch

import (
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// Updates and purges also move a landmark of CouchDB. This file tells them from a restore.

// evidence is what is known about a landmark that is no longer in its place.
type evidence struct {
	// rewritten is proof that the copy has gone back: it is shorter than it was, or has
	// another row at the landmark's sequence.
	rewritten bool
	// dropped is set if the copy has no later row of the document. An update leaves one.
	dropped bool
	// pushedBack is set if the document's later row is the very same revision.
	pushedBack bool
	// forgotten is set if no copy that answered knows the landmark's revision.
	forgotten bool
}

// A finding is what the evidence about one landmark means.
type finding int

const (
	movedOn finding = iota
	// rolledBack means that the shard must be read again.
	rolledBack
	restored
)

// findingForOneCopy is for a database that has one copy of each shard.
func (e evidence) findingForOneCopy(purgesThen, purgesNow uint64) finding {
	switch {
	case e.rewritten:
		return restored
	case purgesNow > purgesThen:
		return movedOn
	case e.dropped, e.forgotten:
		return restored
	case e.pushedBack:
		return rolledBack
	}
	return movedOn
}

// findingForCluster is more careful, since the count of purges may come from a copy that is behind.
func (e evidence) findingForCluster(purgesThen, purgesNow uint64) finding {
	switch {
	case e.rewritten && e.forgotten && purgesNow <= purgesThen:
		return restored
	case e.rewritten:
		return rolledBack
	case purgesNow != purgesThen:
		return movedOn
	case e.dropped, e.forgotten, e.pushedBack:
		return rolledBack
	}
	return movedOn
}

// judge returns the copies to read again, or an error if the whole database was restored.
func (k shardHistory) judge(ctx context.Context, h *history, position couchseq.Vector, displaced []landmark, probe copyProbe) ([]couchseq.Copy, error) {
	found, err := k.gatherEvidence(ctx, position, displaced, probe)
	if err != nil {
		return nil, err
	}
	// The count must be read after the evidence, or a purge in between would be missed.
	state, err := k.src.state(ctx)
	if err != nil {
		return nil, err
	}
	var toReadAgain []couchseq.Copy
	for i, e := range found {
		result := e.findingForOneCopy(h.Purges, state.purges)
		if state.copies > 1 {
			result, err = k.confirmInCluster(ctx, displaced[i], e, h.Purges, state.purges)
		}
		switch {
		case err != nil:
			return nil, err
		case result == restored:
			return nil, k.src.restoredError(ctx)
		case result == rolledBack:
			toReadAgain = append(toReadAgain, displaced[i].Copy)
		}
	}
	return toReadAgain, nil
}

// confirmInCluster takes a revision for lost only on the word of every copy, and fails while
// one is away. That copy may have the lost updates, and reading without it would undo them.
func (k shardHistory) confirmInCluster(ctx context.Context, l landmark, e evidence, purgesThen, purgesNow uint64) (finding, error) {
	result := e.findingForCluster(purgesThen, purgesNow)
	if result == movedOn || !e.forgotten {
		return result, nil
	}
	tree, err := k.src.readTreeAfter(ctx, l.ID, l.Rev)
	if err != nil {
		return movedOn, err
	}
	e.forgotten = !tree.knows(l.Rev)
	return e.findingForCluster(purgesThen, purgesNow), nil
}

// judgeNewFiles is for landmarks whose node has another file of their shard now. The server
// then reads that from its beginning, so nothing is skipped. It is a restore if no copy has
// the landmark's revision, and otherwise the node only has a new disk.
func (k shardHistory) judgeNewFiles(ctx context.Context, h *history, replaced []landmark) error {
	for _, l := range replaced {
		if l.ID == "" {
			continue
		}
		tree, err := k.src.readTreeAfter(ctx, l.ID, l.Rev)
		if err != nil {
			return err
		}
		if tree.knows(l.Rev) {
			continue
		}
		state, err := k.src.state(ctx)
		if err != nil {
			return err
		}
		if state.purges == h.Purges {
			return k.src.restoredError(ctx)
		}
	}
	return nil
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
			return nil, fmt.Errorf("couch: check the position: %w: %s", errNodeIsAway, l.Copy.Node)
		}
		// Older servers give the requested sequence as the end, which is one below the landmark.
		e.rewritten = row.takesPlaceOf(l) || end.Seq+1 < l.Seq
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
