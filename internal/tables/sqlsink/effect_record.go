package sqlsink

import (
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
)

// These limit what is remembered of a document.
const (
	maxDeliveries       = 4 // besides those of the transaction
	maxSharedDeliveries = 1000
	maxResetIDs         = 4 // of one delivery
)

// An effectRecord is a row of effectsTable. It tells a document's new changes from repeats.
type effectRecord struct {
	// rowsDigest is the digest of the rows that the sink left. latestDigest is that of the rows that the
	// latest delivery left, which differs while an outdated change is stored.
	rowsDigest, latestDigest string
	// deliveries are the latest changes, oldest first.
	deliveries []delivery
}

// A delivery is what is remembered of a change.
type delivery struct {
	// ID is a digest of the change, and Seq a digest of its sequence if it came from the feed with one.
	ID  string `json:"id"`
	Seq string `json:"seq,omitempty"`
	// ResetIDs are those under which the change has come, oldest first.
	ResetIDs   []int64 `json:"resets"`
	Generation uint64  `json:"generation,omitempty"`
	// IsUpsert and IsSoleLeaf are set for an Upsert, and for a change with no occurrence and no conflicts.
	IsUpsert   bool `json:"upsert,omitempty"`
	IsSoleLeaf bool `json:"sole_leaf,omitempty"`
	// IsReread is set if a replay, a backfill or a repair has read the change, and the feed has not brought it since.
	IsReread bool `json:"reread,omitempty"`
}

func shortDigest(text string) string { return internalKey(text)[:16] }

// newDelivery describes a change of a source that is not shared.
func newDelivery(c *couchflow.Change, isReread bool) delivery {
	d := delivery{
		ID:       shortDigest(fmt.Sprintf("%s %q", changeID(c, c.Op), c.Conflicts)),
		ResetIDs: []int64{c.ResetID}, Generation: generationOf(c.Rev),
		IsUpsert: c.Op == couchflow.Upsert, IsSoleLeaf: c.Occurrence == "" && len(c.Conflicts) == 0, IsReread: isReread,
	}
	if c.Seq != "" && !isReread {
		d.Seq = shortDigest(c.Seq)
	}
	return d
}

// A novelty says how a change relates to those that came before.
type novelty int

const (
	newChange      novelty = iota
	repeatedChange         // the latest change, once more
	outdatedChange         // an older change, after which the latest or a later one will come
)

// rememberShared adds a change of a shared source, which repeats a document's changes in order, each with the Seq that it had.
func (r *effectRecord) rememberShared(c *couchflow.Change) novelty {
	id := shortDigest(fmt.Sprintf("%v %q %q %q %d", c.Op, c.Rev, c.Occurrence, c.Seq, c.ResetID))
	switch r.indexOf(id) {
	case -1:
		r.deliveries = lastOf(append(r.deliveries, delivery{ID: id}), maxSharedDeliveries)
		return newChange
	case len(r.deliveries) - 1:
		return repeatedChange
	}
	return outdatedChange
}

// remember adds a change of any other source, and keeps at most limit deliveries.
func (r *effectRecord) remember(d delivery, limit int) novelty {
	if latest := r.latest(); latest != nil && latest.ID == d.ID {
		return latest.repeat(d)
	}
	if r.isOutdated(d) {
		return outdatedChange
	}
	// If the document has gone back, its later revisions are new when they return.
	r.deliveries = slices.DeleteFunc(r.deliveries, func(earlier delivery) bool {
		return earlier.ID == d.ID || earlier.Generation > d.Generation
	})
	r.deliveries = lastOf(append(r.deliveries, d), limit)
	return newChange
}

// repeat notes that the change has come again. It is new under a new ResetID, unless the feed is
// only catching up with a backfill.
func (d *delivery) repeat(again delivery) novelty {
	resetID := again.ResetIDs[0]
	isCatchingUp := d.IsReread && !again.IsReread && resetID <= d.ResetIDs[0]
	if !again.IsReread {
		d.IsReread = false
		d.Seq = again.Seq
	}
	if slices.Contains(d.ResetIDs, resetID) {
		return repeatedChange
	}
	d.ResetIDs = lastOf(append(d.ResetIDs, resetID), maxResetIDs)
	if isCatchingUp {
		return repeatedChange
	}
	return newChange
}

// isOutdated reports whether the source has a later state of the document than d, which is not
// the latest delivery. In doubt it says no: a document really goes back through a conflict, a purge
// or a restore, and an effect that is left out could not be made up for.
func (r *effectRecord) isOutdated(d delivery) bool {
	latest := r.latest()
	if latest == nil || d.IsReread {
		return false
	}
	resetID := d.ResetIDs[0]
	isOlder := d.IsSoleLeaf && latest.IsSoleLeaf && d.Generation > 0 && d.Generation < latest.Generation
	if i := r.indexOf(d.ID); i >= 0 {
		seen := r.deliveries[i]
		isRetry := d.Seq != "" && d.Seq == seen.Seq
		isFromLaggingNode := isOlder && latest.IsUpsert // After a delete and a purge, a revision can be made again.
		return slices.Contains(seen.ResetIDs, resetID) && (isRetry || isFromLaggingNode)
	}
	// The feed had read d before the latest delivery was reread. A purged document would begin again at 1.
	previous := uint64(1)
	if n := len(r.deliveries); n > 1 {
		previous = max(previous, r.deliveries[n-2].Generation)
	}
	return latest.IsReread && resetID <= latest.ResetIDs[0] && isOlder && d.Generation > previous
}

// isNeeded reports whether the document has rows, or the feed may yet bring an older change of it.
func (r *effectRecord) isNeeded() bool {
	latest := r.latest()
	return r.rowsDigest != "" || r.latestDigest != "" || latest != nil && latest.IsReread
}

// latest returns nil if there is no delivery.
func (r *effectRecord) latest() *delivery {
	if len(r.deliveries) == 0 {
		return nil
	}
	return &r.deliveries[len(r.deliveries)-1]
}

func (r *effectRecord) indexOf(id string) int {
	return slices.IndexFunc(r.deliveries, func(d delivery) bool { return d.ID == id })
}

func lastOf[T any](list []T, n int) []T { return list[max(len(list)-n, 0):] }
