package couch

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A server that is restored from a backup hands out the same sequences a second time.
// It accepts a position from before the restore, and skips the new writes below it.
// To notice that, a feed remembers a few rows near its position as landmarks, and
// checks from time to time that the server still has them in the same place.

// A landmark is a row of the feed. It has no ID if there was no row at its sequence.
type landmark struct {
	// Copy is the file of a CouchDB shard that Seq belongs to. Other servers have none.
	Copy couchseq.Copy `json:"copy,omitzero"`
	Seq  uint64        `json:"seq"`
	ID   string        `json:"id,omitempty"`
	Rev  string        `json:"rev,omitempty"`
}

// takesPlaceOf reports whether l is another row at the very sequence of old. Only a server
// that has gone back uses a sequence twice.
func (l landmark) takesPlaceOf(old landmark) bool {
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
	// Position is a digest of the position. If that was set by hand, the history is ignored.
	Position string `json:"position"`
}

func digestOf(position string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(position))) }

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
	// changes are those that were read on the way, in order.
	changes []couchflow.Change
	// skippedIDs are those of the rows that gave no change.
	skippedIDs []string
	// isFiltered is set if the server has left rows out.
	isFiltered bool
}

// A historyKeeper keeps and checks landmarks for one kind of sequence.
type historyKeeper interface {
	// record brings the landmarks up to the end of a step.
	record(ctx context.Context, h *history, step feedStep, state databaseState) error
	// hasLeft reports whether a position is in other files than the landmarks.
	hasLeft(h *history, since string) bool
	// verify checks the landmarks of a position. If the database was restored, its
	// error wraps [couchflow.ErrSourceReset].
	verify(ctx context.Context, h *history, since string, state databaseState) (historyVerdict, error)
}

// A historyVerdict is the result of a check that found no restore.
type historyVerdict struct {
	// rolledBack are the copies that have lost updates which the cluster still has. Their
	// shards must be read again.
	rolledBack []couchseq.Copy
	// incomplete is set if a copy did not answer.
	incomplete bool
}

// resetError reports that the database is not the one that the position came from.
func (s *Source) resetError(ctx context.Context, format string, args ...any) error {
	return fmt.Errorf("couch: %w: %s %s; reset the checkpoint, or let the job start over with %s",
		couchflow.ErrSourceReset, s.keyspace, fmt.Sprintf(format, args...), errs.SettingName(ctx, "WithStartOver"))
}

func (s *Source) restoredError(ctx context.Context) error {
	return s.resetError(ctx, "has lost updates that the job has read, so it was restored from a backup")
}
