package couchflow

import (
	"context"
	"math/big"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// maxBatchDriftPaths bounds what is gathered during one write. It leaves room for paths that are folded afterwards.
const maxBatchDriftPaths = 5 * maxDriftPaths

// A batchDrift gathers what a [DriftReporter] reports during one call of Write.
type batchDrift struct {
	changes []Change

	mu sync.Mutex
	// found has a bit set for the index of each change that had the path.
	found       map[driftKey]*big.Int
	names       memberNames
	isTruncated bool
	indexes     map[flow.Revision]int
}

// add notes that a change of the batch has a path.
func (b *batchDrift) add(c *Change, p DriftPath) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.found == nil {
		b.found = map[driftKey]*big.Int{}
		b.names = memberNames{}
		b.indexes = make(map[flow.Revision]int, len(b.changes))
		for i := range b.changes {
			b.indexes[revisionOf(&b.changes[i])] = i
		}
	}
	index, isInBatch := b.indexes[revisionOf(c)]
	if !isInBatch {
		return
	}
	key := p.key().shortened()
	changes := b.found[key]
	if changes == nil {
		changes = b.admit(key)
	}
	changes.SetBit(changes, index, 1)
}

// admit returns the set of changes for a path that is not among those found.
func (b *batchDrift) admit(key driftKey) *big.Int {
	key = b.names.fold(key)
	switch {
	case b.found[key] != nil:
	case len(b.found) == maxBatchDriftPaths:
		b.isTruncated = true
		return new(big.Int)
	default:
		b.names.add(key)
		b.found[key] = new(big.Int)
	}
	return b.found[key]
}

func revisionOf(c *Change) flow.Revision {
	return flow.Revision{Origin: c.Origin, ID: c.ID, Rev: c.Rev}
}

// addedTo returns old with the drift of those items that were stored. It leaves old alone.
func (b *batchDrift) addedTo(old Drift, items []*item) Drift {
	b.mu.Lock()
	defer b.mu.Unlock()
	names := memberNames{}
	for _, p := range old.Paths {
		names.add(p.key())
	}
	for key := range b.found {
		names.add(key)
	}
	found := map[driftKey]*big.Int{}
	for key, changes := range b.found {
		key = names.fold(key)
		if found[key] == nil {
			found[key] = new(big.Int)
		}
		found[key].Or(found[key], changes)
	}

	tally := newDriftTally(old, names)
	tally.isTruncated = tally.isTruncated || b.isTruncated
	latest := latestStored(items)
	tally.forget(func(doc DocKey) bool { return latest[doc] != nil })
	now := time.Now().UTC()
	for _, key := range sortedDriftKeys(found) {
		if p, isStored := summarizeDrift(key, found[key], items, latest); isStored {
			p.FirstSeen = now
			tally.add(p)
		}
	}
	return tally.drift()
}

// summarizeDrift returns a path with the count of the stored changes that had it, and a few
// documents whose latest change had it. isStored is false if no such change was stored.
func summarizeDrift(key driftKey, changes *big.Int, items []*item, latest map[DocKey]*item) (p DriftPath, isStored bool) {
	p = DriftPath{Table: key.table, Path: key.path, Type: key.jsonType, IsMisfit: key.isMisfit}
	for i, it := range slices.Backward(items) {
		if changes.Bit(i) == 0 || it.err != nil {
			continue
		}
		isStored = true
		if !it.isRewrite() {
			p.Count++
		}
		if doc := it.change.Key(); len(p.Docs) < maxDriftDocs && latest[doc] == it {
			p.Docs = append(p.Docs, doc)
		}
	}
	return p, isStored
}

// latestStored returns, for each document, its last item that the sink stored or skipped.
func latestStored(items []*item) map[DocKey]*item {
	latest := make(map[DocKey]*item, len(items))
	for _, it := range items {
		if it.err == nil || isSkip(it.err) {
			latest[it.change.Key()] = it
		}
	}
	return latest
}

// isRewrite reports whether the item's document may be counted already. A dead letter is not,
// and a backfill of all documents begins by clearing the counts.
func (it *item) isRewrite() bool {
	if !it.isRequest() || it.isReplay() {
		return false
	}
	request := it.page.request
	return request.kind != requestBackfill || !request.isListed || request.keepsDrift
}

// noteDrift counts the drift of a batch whose items have their results, and logs the paths that are new.
func (b *notebook) noteDrift(ctx context.Context, batch *batchDrift, items []*item) {
	if batch.isEmpty() && len(b.monitor.drift().Paths) == 0 {
		return
	}
	var before, after Drift
	b.editDrift(func(old Drift) Drift {
		before = old
		after = batch.addedTo(old, items)
		return after
	})
	log := b.cfg.env.Logger
	for _, p := range after.pathsSince(before) {
		log.InfoContext(ctx, "documents have a path that no column takes", "table", p.Table, "path", p.Path, "type", p.Type, "misfit", p.IsMisfit)
	}
	if after.IsTruncated && !before.IsTruncated {
		log.InfoContext(ctx, "further paths that no column takes will not be listed", "limit", maxDriftPaths)
	}
}

func (b *batchDrift) isEmpty() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.found) == 0
}

// editDrift replaces the drift. With a shared source there are no notes, so only the status has it.
func (b *notebook) editDrift(change func(Drift) Drift) {
	if b.cfg.shared != nil {
		b.monitor.updateCopy(func(c *copyReport) { c.status.Drift = change(c.status.Drift) })
		return
	}
	b.edit(func(n *notes) { n.Drift = change(n.Drift) })
}

func (m *monitor) drift() (drift Drift) {
	m.updateCopy(func(c *copyReport) { drift = c.status.Drift })
	return drift
}
