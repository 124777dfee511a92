package couch

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
)

// A revision can rightly come twice: when it wins a conflict again, or when access to it
// returns. This file sets [couchflow.Change.Occurrence], which tells those deliveries apart.

// occurrenceOfLeaves returns an occurrence for CouchDB, whose sequences differ from one read to
// the next. A revision wins again because its rival was deleted, which changes the other leaves.
func occurrenceOfLeaves(winner string, leaves []string) string {
	others := slices.DeleteFunc(slices.Sorted(slices.Values(leaves)), func(rev string) bool { return rev == winner })
	if len(others) == 0 {
		return ""
	}
	return digestOf(strings.Join(others, " "))
}

// occurrenceOfSequence returns an occurrence for Sync Gateway. It keeps the sequences of the
// document and of the grant or revocation. It drops the low sequence, which depends on the
// moment of reading.
func occurrenceOfSequence(text string) string {
	parsed := parseGatewaySequence(text)
	own := strconv.FormatUint(parsed.seq, 10)
	if parsed.trigger == 0 {
		return own
	}
	return strconv.FormatUint(parsed.trigger, 10) + ":" + own
}

// occurrenceOfRow returns the occurrence of the change that a row of the feed gives.
func (d *dialect) occurrenceOfRow(r *row, c *couchflow.Change) string {
	switch {
	case d.hasStableSequences:
		return occurrenceOfSequence(c.Seq)
	case d.listsLeaves && r.hasSeveralRevs():
		return occurrenceOfLeaves(c.Rev, r.revs())
	}
	return ""
}

// setOccurrence gives c the occurrence that the feed's own row for c would have. c is the
// present state of the document of seen.
func (r *documentReader) setOccurrence(ctx context.Context, c *couchflow.Change, seen couchflow.Change) error {
	isFromSource := seen.Seq != "" || seen.Occurrence != "" // A change that is made from a sink's copy has neither.
	if c.Rev == seen.Rev && isFromSource || c.Op == couchflow.Remove {
		c.Occurrence = seen.Occurrence
		return nil
	}
	if !r.db.dialect().hasStableSequences || c.Occurrence != "" {
		return nil
	}
	c.Occurrence = seen.Occurrence // This value stays if the document has changed yet again.
	current, _, err := r.db.currentRow(ctx, c.ID)
	if current.id == c.ID && current.rev() == c.Rev {
		c.Occurrence = occurrenceOfSequence(current.sequence())
	}
	return err
}

// addOccurrences sets the occurrences of a filtered feed's changes, if the sink has asked for them.
//
// With style=all_docs, CouchDB runs a selector, function or view on every leaf, tombstones
// included, and shows the filter no _conflicts. So a filtered feed cannot list the leaves from
// which occurrences are made, and they need a request of their own.
func (f *feed) addOccurrences(changes []couchflow.Change) error {
	if !f.fetchesLeaves {
		return nil
	}
	blocked, err := f.src.db.tryOptional(f.ctx, func() error { return f.src.db.fetchOccurrences(f.ctx, changes) })
	if blocked != nil {
		f.fetchesLeaves = false
		couchflow.EnvFrom(f.ctx).Logger.WarnContext(f.ctx, "the leaves of documents cannot be read, so a revision that "+
			"wins a conflict again will look like a repeat", "error", blocked)
	}
	return err
}

func (db *database) fetchOccurrences(ctx context.Context, changes []couchflow.Change) error {
	const documentsPerRequest = 1000
	for chunk := range slices.Chunk(changes, documentsPerRequest) {
		diffs, err := db.fetchLeaves(ctx, chunk)
		if err != nil {
			return err
		}
		for i, change := range chunk {
			leaves := diffs[change.ID].Leaves
			if !slices.Contains(leaves, change.Rev) { // The document has changed, or the copy that answered is behind.
				tree, err := db.readTreeAfter(ctx, change.ID, change.Rev)
				if err != nil {
					return err
				}
				leaves = tree.revs()
			}
			chunk[i].Occurrence = occurrenceOfLeaves(change.Rev, leaves)
		}
	}
	return nil
}

// A revsDiff is the answer of _revs_diff for one document.
type revsDiff struct {
	Leaves []string `json:"possible_ancestors"`
}

// fetchLeaves returns the revisions of each document's leaves, deleted leaves included, by id.
func (db *database) fetchLeaves(ctx context.Context, changes []couchflow.Change) (map[string]revsDiff, error) {
	// This is later than any real revision, so _revs_diff names every leaf as its possible ancestor.
	const unknownRev = "9007199254740991-0"
	revsByID := make(map[string][]string, len(changes))
	for _, change := range changes {
		revsByID[change.ID] = []string{unknownRev}
	}
	r := postRequest(db.path("_revs_diff"), revsByID)
	reply, err := db.client.read(ctx, r, maxRowBytes)
	if err != nil {
		return nil, err
	}
	var diffs map[string]revsDiff
	if err := json.Unmarshal(reply, &diffs); err != nil {
		return nil, db.client.wrap(r, fmt.Errorf("the reply is not what a database would send: %w", err))
	}
	return diffs, nil
}
