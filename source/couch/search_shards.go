package couch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"time"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// This file reads a part of CouchDB's feed a second time, from the copies that gave it first.

var errCopyChanged = errors.New("couch: another copy of a shard has answered while its rows were being filtered")

// A shardUpdate identifies one update of one copy of a shard.
type shardUpdate struct {
	shardCopy couchseq.Copy
	seq       uint64
}

// updateOfRow finds a row's own update in its sequence, which names every shard. It reports
// whether the sequence has that update.
func updateOfRow(id, seq string, isPartitioned bool) (shardUpdate, bool) {
	vector, _ := couchseq.Parse(seq)
	for _, shard := range vector {
		if shard.Range.Holds(id, isPartitioned) {
			return shardUpdate{shardCopy: shard.Copy, seq: shard.Seq}, shard.Seq > 0
		}
	}
	return shardUpdate{}, false
}

// A feedSpan says where the changes of a page are in the feed.
type feedSpan struct {
	// since is the sequence before the page.
	since string
	// vector is the sequence of the last change. It is nil if the format is unknown.
	vector couchseq.Vector
	// updates has the update of each change. They are zero if the format is unknown.
	updates       []shardUpdate
	isPartitioned bool
}

func spanOf(rows *pageBuilder, isPartitioned bool) (feedSpan, error) {
	changes := rows.page.Changes
	span := feedSpan{since: rows.from.since, updates: make([]shardUpdate, len(changes)), isPartitioned: isPartitioned}
	span.vector, _ = couchseq.Parse(changes[len(changes)-1].Seq)
	for i, c := range changes {
		update, isKnown := updateOfRow(c.ID, c.Seq, isPartitioned)
		if !isKnown {
			clear(span.updates)
			span.vector = nil
			return span, nil
		}
		if !span.vector.Has(update.shardCopy) {
			return span, errCopyChanged
		}
		span.updates[i] = update
	}
	return span, nil
}

// seqBounds are the first and the last of some updates of one copy.
type seqBounds struct{ first, last uint64 }

// boundsOf returns the bounds of updates in each copy. The updates must be in the order of the feed.
func boundsOf(updates []shardUpdate) map[couchseq.Copy]seqBounds {
	byCopy := map[couchseq.Copy]seqBounds{}
	for _, update := range updates {
		bounds, isSeen := byCopy[update.shardCopy]
		if !isSeen {
			bounds.first = update.seq
		}
		bounds.last = update.seq
		byCopy[update.shardCopy] = bounds
	}
	return byCopy
}

// A pageQuery describes one request for rows of the feed.
type pageQuery struct {
	since string
	limit int
	// isFiltered applies the source's filter.
	isFiltered bool
	withBodies bool
	// activeOnly leaves out deleted and removed documents, which CouchDB cannot do.
	activeOnly bool
	// omitsSequences spares CouchDB the work of giving each row a sequence. It suits no filtered page.
	omitsSequences bool
}

// A pageEnd says where a page has stopped.
type pageEnd struct {
	resumeAt string
	rows     int
	isFull   bool
	pending  *int64 // nil unless the server counts the rows that are left
}

// readUpdates calls yield for every row of the wanted updates, and may call it for later rows of
// the same copies. It makes each request from query, with the limit that nextLimit returns. It
// returns how far it has read each copy that it had to ask.
func (s *searcher) readUpdates(
	ctx context.Context, span feedSpan, wanted map[couchseq.Copy]seqBounds, query pageQuery, nextLimit func() int, yield func(*row, shardUpdate),
) (map[couchseq.Copy]uint64, error) {
	unread := map[couchseq.Copy]uint64{}
	for shardCopy, bounds := range wanted {
		if bounds.first <= bounds.last {
			unread[shardCopy] = bounds.first
		}
	}
	reached := map[couchseq.Copy]uint64{}
	for len(unread) > 0 {
		query.since = startAt(span.vector, unread).String()
		query.limit = nextLimit()
		end, err := s.readPage(ctx, query, func(r *row) {
			update, _ := updateOfRow(r.id, r.seq.Str, span.isPartitioned)
			if _, isWanted := unread[update.shardCopy]; isWanted {
				yield(r, update)
			}
		})
		if err != nil {
			return nil, err
		}

		answered, _ := couchseq.Parse(end.resumeAt)
		before := maps.Clone(unread)
		for shardCopy, first := range before {
			shard, hasAnswered := answered.Find(shardCopy)
			switch {
			case !end.isFull && !hasAnswered:
				return nil, errCopyChanged
			case !end.isFull, shard.Seq >= wanted[shardCopy].last:
				reached[shardCopy] = max(shard.Seq, wanted[shardCopy].last)
				delete(unread, shardCopy)
			default:
				unread[shardCopy] = max(first, shard.Seq+1)
			}
		}
		if maps.Equal(before, unread) { // Only other copies have given rows.
			return nil, errCopyChanged
		}
	}
	return reached, nil
}

// readToEnd calls yield for every row from query.since to the end of the feed, and returns that end.
func (s *searcher) readToEnd(ctx context.Context, query pageQuery, yield func(*row)) (lastSeq string, err error) {
	for {
		end, err := s.readPage(ctx, query, yield)
		if err != nil || !end.isFull {
			return end.resumeAt, err
		}
		query.since = end.resumeAt
	}
}

// readPage calls yield for the rows of one page. A full page resumes from its last row, since
// last_seq can lie past unsent matches.
func (s *searcher) readPage(ctx context.Context, query pageQuery, yield func(*row)) (pageEnd, error) {
	r := s.pageRequest(query)
	began := time.Now()
	rows := 0
	lastRowSeq := ""
	end, err := s.db.client.eachRow(ctx, r, func(r *row) error {
		rows++
		lastRowSeq = r.sequence()
		yield(r)
		return nil
	})
	if query.isFiltered || err != nil { // A quick page of ids says nothing about the filter.
		if shouldRetry := s.noteResult(err, time.Since(began)); shouldRetry {
			return s.readPage(ctx, query, yield)
		}
	}
	page := pageEnd{resumeAt: string(end.LastSeq), rows: rows, isFull: rows >= query.limit, pending: end.Pending}
	if page.isFull && !query.omitsSequences {
		page.resumeAt = lastRowSeq
	}
	switch {
	case err != nil:
		return pageEnd{}, s.explainMissingFilter(ctx, err)
	case page.resumeAt == "":
		return pageEnd{}, s.db.client.wrap(r, fmt.Errorf("the response has %d rows and no last_seq", rows))
	}
	return page, nil
}

func (s *searcher) pageRequest(query pageQuery) request {
	r := s.db.changesRequest(query.since, query.limit)
	r.idleTimeout = s.idleTimeout()
	r.setFlag("include_docs", query.withBodies)
	r.setFlag("active_only", query.activeOnly)
	if query.omitsSequences {
		r.query.Set("seq_interval", strconv.Itoa(query.limit))
	}
	if !query.isFiltered {
		r.setFlag("buffer_response", s.db.dialect().hasTuningParams)
		return r
	}
	r.setFlag("conflicts", s.db.dialect().addsConflicts)
	s.filter.addTo(&r)
	s.addLongpollIfSlow(&r)
	return r
}
