package couch

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
)

// A revision can rightly come twice: when it wins a conflict again, or when access to it
// returns. This file sets [couchflow.Change.Occurrence], which tells those times apart.

// occurrenceOfLeaves is for CouchDB, whose sequences differ from one read to the next. A
// revision wins again because its rival was deleted, which changes the document's other leaves.
func occurrenceOfLeaves(winner string, leaves []string) string {
	others := slices.DeleteFunc(slices.Sorted(slices.Values(leaves)), func(rev string) bool { return rev == winner })
	if len(others) == 0 {
		return ""
	}
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(others, " "))))
}

// occurrenceOfSequence is for Sync Gateway. It keeps the document's own sequence and that of
// the grant or revocation, and drops the low sequence, which depends on the moment of reading.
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

// setOccurrence completes c, the present state of the document that the feed once gave as seen,
// so that it matches the feed's own row for that state.
func (s *Source) setOccurrence(ctx context.Context, c *couchflow.Change, seen couchflow.Change) error {
	if c.Rev == seen.Rev || c.Op == couchflow.Remove {
		c.Occurrence = seen.Occurrence
		return nil
	}
	if !s.dialect.Load().hasStableSequences {
		return nil
	}
	c.Occurrence = seen.Occurrence // It stays if the document has changed yet again.
	_, err := s.eachRow(ctx, s.rowsOf(c.ID), func(r *row) error {
		if place := r.seen(); place.id == c.ID && place.rev == c.Rev {
			c.Occurrence = occurrenceOfSequence(place.seq)
		}
		return nil
	})
	return err
}

// asksForLeaves reports whether the feed is read with style=all_docs, which would change
// what a filter sees; see leaves.go.
func (f *feed) asksForLeaves() bool {
	searches := f.src.filter.searches() && f.isFiltered()
	return !searches && (f.src.cfg.AllLeaves || f.dialect.listsLeaves)
}
