package couch

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strconv"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// matchPageSize bounds each request of a search for one document's row.
const matchPageSize = 100

// matchesOnServer reports whether a revision passes CouchDB's selector, function or view.
// Only the feed can run all three, so this finds the document's row without the filter,
// and then reads the filtered feed of the same copies from just before that row.
func (s *Source) matchesOnServer(ctx context.Context, c couchflow.Change) (bool, error) {
	var place seenRow
	end, err := s.eachRow(ctx, s.rowsOf(c.ID), func(r *row) error {
		if r.id == c.ID {
			place = r.seen()
		}
		return nil
	})
	if err != nil {
		return false, err
	}
	errBehind := fmt.Errorf("couch: the copy that ran the filter for %q is behind or ahead of its revision %s", c.ID, c.Rev)
	if place.rev != c.Rev {
		return false, errBehind
	}

	// The row's sequence does not say which shard the document is in. Each shard that it
	// shows as read gives its last row again.
	rowPosition, _ := couchseq.Parse(place.seq)
	start, isKnownFormat := couchseq.Parse(string(end.LastSeq))
	for i, shard := range start {
		if read, isRead := rowPosition.Find(shard.Copy); isRead && read.Seq > 0 {
			start[i].Seq = read.Seq - 1
		}
	}
	since := "0"
	if isKnownFormat {
		since = start.String()
	}
	for {
		page, err := s.searchFiltered(ctx, c.ID, since)
		reached, _ := couchseq.Parse(page.resumeAt)
		switch {
		case err != nil:
			return false, err
		case page.rev == c.Rev:
			return true, nil
		case page.rev != "", !hasSameCopies(start, reached):
			return false, errBehind
		case !page.isFull, isKnownFormat && hasReached(reached, rowPosition):
			return false, nil
		}
		since = page.resumeAt
	}
}

func hasSameCopies(a, b couchseq.Vector) bool {
	return !slices.ContainsFunc(a, func(shard couchseq.Shard) bool {
		_, found := b.Find(shard.Copy)
		return !found
	})
}

func hasReached(position, goal couchseq.Vector) bool {
	return !slices.ContainsFunc(goal, func(wanted couchseq.Shard) bool {
		shard, _ := position.Find(wanted.Copy)
		return shard.Seq < wanted.Seq
	})
}

// A searchedPage is one page of the filtered feed.
type searchedPage struct {
	rev      string // of the wanted document, if the page has it
	isFull   bool
	resumeAt string
}

func (s *Source) searchFiltered(ctx context.Context, id, since string) (page searchedPage, _ error) {
	r := get(s.path("_changes"))
	r.query = url.Values{"since": {since}, "limit": {strconv.Itoa(matchPageSize)}}
	s.filter.apply(&r)
	if s.filter.selector != nil { // Every other document passes, so the server never searches far.
		anyOther := map[string]any{"_id": map[string]string{"$ne": id}}
		r.body = s.filter.selectorOr(anyOther)
	}
	s.shapeFilteredSearch(&r)
	rows := 0
	end, err := s.search(ctx, r, func(r *row) error {
		rows++
		seen := r.seen()
		page.resumeAt = seen.seq
		if seen.id == id {
			page.rev = seen.rev
		}
		return nil
	})
	page.isFull = rows >= matchPageSize
	if !page.isFull {
		page.resumeAt = string(end.LastSeq)
	}
	return page, err
}
