package couch

import (
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// Updates and purges also move a landmark of CouchDB. This file tells them apart from a restore.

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
	return toReadAgain, nil
}

// confirmInCluster treats a revision as lost only if every copy says so, and fails while a copy
// is unavailable. That copy may have the lost updates, and reading without it would undo them.
func (g *feedGuard) confirmInCluster(ctx context.Context, l landmark, e evidence, purgesThen, purgesNow uint64) (diagnosis, error) {
	result := e.diagnoseCluster(purgesThen, purgesNow)
	if result == harmless || !e.revUnknown {
		return result, nil
	}
	tree, err := g.cluster.readTreeAfter(ctx, l.ID, l.Rev)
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
		tree, err := g.cluster.readTreeAfter(ctx, l.ID, l.Rev)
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
	laterRows, ends, err := g.cluster.findLaterRows(ctx, position, moved)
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
		tree, err := g.cluster.readTree(ctx, l.ID, fromEveryCopy)
		if err != nil {
			return nil, err
		}
		e.revUnknown = !tree.contains(l.Rev)
	}
	return found, nil
}
