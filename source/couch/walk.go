package couch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"strconv"
	"time"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// This file reads a part of CouchDB's feed a second time, from the copies that gave it first.

var errCopyChanged = errors.New("couch: another copy of a shard has answered while its rows were being filtered")

// A place is one update of one copy of a shard.
type place struct {
	file couchseq.Copy
	seq  uint64
}

// placeOf finds a row's own place in its sequence, which names every shard.
func placeOf(id, seq string, isPartitioned bool) (_ place, isKnown bool) {
	vector, _ := couchseq.Parse(seq)
	for _, shard := range vector {
		if shard.Range.Holds(id, isPartitioned) {
			return place{file: shard.Copy, seq: shard.Seq}, shard.Seq > 0
		}
	}
	return place{}, false
}

// A feedSpan says where the changes of a page are in the feed.
type feedSpan struct {
	// since is the sequence before the page.
	since string
	// vector is the sequence of the last change. It is nil if the format is unknown.
	vector couchseq.Vector
	// places has that of each change. They are zero if the format is unknown.
	places        []place
	isPartitioned bool
}

func spanOf(rows *pageBuilder, isPartitioned bool) (feedSpan, error) {
	changes := rows.page.Changes
	span := feedSpan{since: rows.firstSeq, places: make([]place, len(changes)), isPartitioned: isPartitioned}
	span.vector, _ = couchseq.Parse(changes[len(changes)-1].Seq)
	for i, c := range changes {
		at, isKnown := placeOf(c.ID, c.Seq, isPartitioned)
		if !isKnown {
			clear(span.places)
			span.vector = nil
			return span, nil
		}
		if _, isStillRead := span.vector.Find(at.file); !isStillRead {
			return span, errCopyChanged
		}
		span.places[i] = at
	}
	return span, nil
}

// seqBounds are the first and the last of some updates of one copy.
type seqBounds struct{ first, last uint64 }

// boundsOf is given places in the order of the feed.
func boundsOf(places []place) map[couchseq.Copy]seqBounds {
	byCopy := map[couchseq.Copy]seqBounds{}
	for _, at := range places {
		bounds, isSeen := byCopy[at.file]
		if !isSeen {
			bounds.first = at.seq
		}
		bounds.last = at.seq
		byCopy[at.file] = bounds
	}
	return byCopy
}

// A stretch is one request for rows of the feed.
type stretch struct {
	since string
	limit int
	// isFiltered applies the source's filter, and asks for bodies.
	isFiltered bool
}

// A stretchEnd says where a stretch has stopped.
type stretchEnd struct {
	resumeAt string
	isFull   bool
}

// walk passes on every row of the wanted updates, and may pass on later ones of those copies.
// It returns how far it has read each copy that it had to ask.
func (s *Source) walk(
	ctx context.Context, span feedSpan, wanted map[couchseq.Copy]seqBounds, next stretch, limit func() int, yield func(*row, place),
) (reached map[couchseq.Copy]uint64, _ error) {
	unread := map[couchseq.Copy]uint64{}
	for file, bounds := range wanted {
		if bounds.first <= bounds.last {
			unread[file] = bounds.first
		}
	}
	reached = map[couchseq.Copy]uint64{}
	for len(unread) > 0 {
		next.since, next.limit = startAt(span.vector, unread).String(), limit()
		end, err := s.readStretch(ctx, next, func(r *row) {
			at, _ := placeOf(r.id, r.seq.Str, span.isPartitioned)
			if _, isAsked := unread[at.file]; isAsked {
				yield(r, at)
			}
		})
		if err != nil {
			return nil, err
		}

		answered, _ := couchseq.Parse(end.resumeAt)
		before := maps.Clone(unread)
		for file, first := range before {
			shard, hasAnswered := answered.Find(file)
			switch {
			case !end.isFull && !hasAnswered:
				return nil, errCopyChanged
			case !end.isFull, shard.Seq >= wanted[file].last:
				reached[file] = max(shard.Seq, wanted[file].last)
				delete(unread, file)
			default:
				unread[file] = max(first, shard.Seq+1)
			}
		}
		if maps.Equal(before, unread) { // Only other copies have given rows.
			return nil, errCopyChanged
		}
	}
	return reached, nil
}

// walkToTheEnd passes on every row from the start of a stretch on.
func (s *Source) walkToTheEnd(ctx context.Context, next stretch, yield func(*row)) error {
	for {
		end, err := s.readStretch(ctx, next, yield)
		if err != nil || !end.isFull {
			return err
		}
		next.since = end.resumeAt
	}
}

// readStretch resumes a full page from its last row, since last_seq can lie past unsent matches.
func (s *Source) readStretch(ctx context.Context, wanted stretch, yield func(*row)) (stretchEnd, error) {
	r := s.stretchRequest(wanted)
	began := time.Now()
	rows := 0
	var lastRowSeq sequence
	end, err := s.eachRow(ctx, r, func(r *row) error {
		rows++
		lastRowSeq = sequenceOf(r.seq)
		yield(r)
		return nil
	})
	switch {
	case wanted.isFiltered && s.noteSearch(err, time.Since(began)):
		return s.readStretch(ctx, wanted, yield)
	case err != nil:
		return stretchEnd{}, s.explainMissingFilter(ctx, err)
	case rows >= wanted.limit:
		return stretchEnd{resumeAt: string(lastRowSeq), isFull: true}, nil
	case end.LastSeq == "":
		return stretchEnd{}, s.client.wrap(r, fmt.Errorf("the response has %d rows and no last_seq", rows))
	}
	return stretchEnd{resumeAt: string(end.LastSeq)}, nil
}

func (s *Source) stretchRequest(wanted stretch) request {
	r := get(s.path("_changes"))
	r.query = url.Values{"since": {wanted.since}, "limit": {strconv.Itoa(wanted.limit)}}
	r.isProbe = true
	r.patience = s.searchPatience()
	if !wanted.isFiltered {
		r.query.Set("buffer_response", "true")
		return r
	}
	if !s.cfg.IDsOnly {
		r.query.Set("include_docs", "true")
	}
	if s.cfg.AllLeaves {
		r.query.Set("conflicts", "true")
	}
	s.filter.apply(&r)
	s.shapeFilteredSearch(&r)
	return r
}
