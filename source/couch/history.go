package couch

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A server that is restored from a backup hands out the same sequences a second time.
// It accepts a position from before the restore, and skips the new writes below it.
// To notice that, a feed remembers a few rows near its position as landmarks, and
// checks from time to time that the server still has them in the same place.

// A landmark is a row of the feed. It has no ID if there was no row at its sequence.
type landmark struct {
	// Copy is the copy of a CouchDB shard that Seq belongs to. Other servers have none.
	Copy couchseq.Copy `json:"copy,omitzero"`
	Seq  uint64        `json:"seq"`
	ID   string        `json:"id,omitempty"`
	Rev  string        `json:"rev,omitempty"`
}

// replaces reports whether l is another row at the very sequence of old. Only a server
// that has gone back uses a sequence twice.
func (l landmark) replaces(old landmark) bool {
	return l.Seq == old.Seq && l.ID != "" && l != old
}

// A history is what a feed knows of the updates that led to its position.
type history struct {
	Landmarks []landmark `json:"landmarks"`
	// Purges is how many purges the database had, at some time before each landmark was last seen.
	Purges uint64 `json:"purges,omitempty"`
	// KnownPurges is the highest count of purges that needs no further doubt. It is nil until a
	// server that counts purges has been asked.
	KnownPurges *uint64 `json:"known_purges,omitempty"`
	// Census is taken only in a cluster.
	Census census `json:"census,omitzero"`
}

// A storedHistory is the fingerprint of a checkpoint.
type storedHistory struct {
	history
	// Position is a digest of the position. If the position was set by hand, the history is ignored.
	Position string `json:"position"`
}

// digestOf returns a short hash of text. Checkpoints store such hashes, so the format cannot change.
func digestOf(text string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(text))) }

// fingerprint returns the history in the form that a checkpoint stores.
func (h *history) fingerprint(position string) string {
	if len(h.Landmarks) == 0 && h.KnownPurges == nil {
		return ""
	}
	text, _ := json.Marshal(storedHistory{*h, digestOf(position)}) // Strings and numbers always encode.
	return string(text)
}

// historyOf returns the history in a request's fingerprint, or an empty one.
func historyOf(req couchflow.OpenRequest, state databaseState) *history {
	var stored storedHistory
	err := json.Unmarshal([]byte(req.Fingerprint), &stored)
	if err != nil || stored.Position != digestOf(req.Position) {
		return &history{Purges: state.purges}
	}
	return &stored.history
}

// notePurges takes the server's count of purges, and reports whether there are new ones. A lower
// count means nothing, since it may come from a copy that is behind.
func (h *history) notePurges(count uint64) (hasNew bool) {
	hasNew = h.KnownPurges != nil && count > *h.KnownPurges
	if hasNew || h.KnownPurges == nil {
		h.KnownPurges = &count
	}
	return hasNew
}

// hasChangedCopy reports whether the sequence since names other copies than the landmarks do.
func (h *history) hasChangedCopy(since string) bool {
	position, _ := couchseq.Parse(since)
	return slices.ContainsFunc(h.Landmarks, func(l landmark) bool { return l.Copy != couchseq.Copy{} && !position.Has(l.Copy) })
}

// numberedLandmarks is how many landmarks are kept if the server has one counter for a database.
// Several are needed, since the account may not see the document that takes a sequence after a restore.
const numberedLandmarks = 8

// recordNumbered makes the last changes the landmarks, for a server with one counter.
func (h *history) recordNumbered(changes []couchflow.Change) {
	for _, c := range changes[max(len(changes)-numberedLandmarks, 0):] {
		if seq, err := strconv.ParseUint(c.Seq, 10, 64); err == nil {
			h.Landmarks = slices.DeleteFunc(h.Landmarks, func(old landmark) bool { return old.Seq >= seq })
			h.Landmarks = append(h.Landmarks, landmark{Seq: seq, ID: c.ID})
		}
	}
	surplus := max(len(h.Landmarks)-numberedLandmarks, 0)
	h.Landmarks = slices.Delete(h.Landmarks, 0, surplus)
}

// verifyNumbered fails if a server with one counter was restored. Such a server does not say what
// it has purged, so a landmark that is gone proves nothing. Another document in its place does.
func (g *feedGuard) verifyNumbered(ctx context.Context) error {
	landmarks := g.history.Landmarks
	if len(landmarks) == 0 {
		return nil
	}
	beforeFirst := max(landmarks[0].Seq, 1) - 1
	r := g.db.changesRequest(strconv.FormatUint(beforeFirst, 10), 2*numberedLandmarks)
	if g.search.filter.channels != nil {
		g.search.filter.addTo(&r)
	}
	rows, _, err := g.search.readRows(ctx, r)
	if err != nil {
		return err
	}
	for _, row := range rows {
		seq, err := strconv.ParseUint(row.sequence(), 10, 64)
		isReplaced := func(old landmark) bool { return old.Seq == seq && old.ID != row.id }
		if err == nil && !row.isPrincipal() && slices.ContainsFunc(landmarks, isReplaced) {
			return g.db.restoredError(ctx)
		}
	}
	return nil
}
