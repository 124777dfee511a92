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
	if len(h.Landmarks) == 0 {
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

// A feedStep is a move of the feed's position.
type feedStep struct {
	from, to string
	// changes lists what was read on the way, in order.
	changes []couchflow.Change
	// skippedIDs lists the documents whose rows gave no change.
	skippedIDs []string
	// isFiltered is set if the server has left rows out.
	isFiltered bool
}

// A historyChecker keeps and checks landmarks for one kind of sequence.
type historyChecker interface {
	// record brings the landmarks up to the end of a step.
	record(ctx context.Context, h *history, step feedStep, state databaseState) error
	// hasChangedCopy reports whether the sequence since names other copies than the landmarks do.
	hasChangedCopy(h *history, since string) bool
	// verify checks the landmarks of a position. If the database was restored, its
	// error wraps [couchflow.ErrSourceReset].
	verify(ctx context.Context, h *history, since string, state databaseState) (historyResult, error)
}

// A historyResult is the result of a check that found no restore.
type historyResult struct {
	// rolledBack lists the copies that have lost updates which the cluster still has. Their
	// shards must be read again.
	rolledBack []couchseq.Copy
	// incomplete is set if a copy did not answer.
	incomplete bool
}

// numberedLandmarks is how many landmarks a [numberedHistory] keeps. Several are needed, since the account
// may not see the document that takes a sequence after a restore.
const numberedLandmarks = 8

// numberedHistory is the [historyChecker] of servers with one counter for a database.
// They do not say what they have purged, so a landmark that is gone proves nothing.
// Another document in its place does.
type numberedHistory struct {
	db     *database
	filter *filter
	search *searcher
}

func (numberedHistory) record(_ context.Context, h *history, step feedStep, _ databaseState) error {
	for _, c := range step.changes[max(len(step.changes)-numberedLandmarks, 0):] {
		if seq, err := strconv.ParseUint(c.Seq, 10, 64); err == nil {
			h.Landmarks = slices.DeleteFunc(h.Landmarks, func(old landmark) bool { return old.Seq >= seq })
			h.Landmarks = append(h.Landmarks, landmark{Seq: seq, ID: c.ID})
		}
	}
	surplus := max(len(h.Landmarks)-numberedLandmarks, 0)
	h.Landmarks = slices.Delete(h.Landmarks, 0, surplus)
	return nil
}

func (numberedHistory) hasChangedCopy(*history, string) bool { return false }

func (n numberedHistory) verify(ctx context.Context, h *history, _ string, _ databaseState) (historyResult, error) {
	if len(h.Landmarks) == 0 {
		return historyResult{}, nil
	}
	beforeFirst := max(h.Landmarks[0].Seq, 1) - 1
	r := n.db.changesRequest(strconv.FormatUint(beforeFirst, 10), 2*numberedLandmarks)
	r.noCache = true
	if n.filter.channels != nil {
		n.filter.addTo(&r)
	}
	isReused := false
	_, err := n.search.eachRow(ctx, r, func(row *row) error {
		seq, err := strconv.ParseUint(string(sequenceOf(row.seq)), 10, 64)
		isReplaced := func(old landmark) bool { return old.Seq == seq && old.ID != row.id }
		if err == nil && !row.isPrincipal() && slices.ContainsFunc(h.Landmarks, isReplaced) {
			isReused = true
		}
		return nil
	})
	if err == nil && isReused {
		err = n.db.restoredError(ctx)
	}
	return historyResult{}, err
}
