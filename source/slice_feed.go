package source

import (
	"context"
	"strconv"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

const maxPageChanges = 500

// A feed follows a Slice.
type feed struct {
	source     *Slice
	next       int // the index of the next change
	goal       int // the number of changes when the feed was opened
	pageBytes  int // 0 for no limit
	isCaughtUp bool
}

func (f *feed) Next(ctx context.Context) (couchflow.Page, error) {
	for ctx.Err() == nil {
		page, grown := f.readPage()
		if len(page.Changes) > 0 || !f.isCaughtUp {
			f.isCaughtUp = page.CaughtUp
			return page, nil
		}
		select {
		case <-grown:
		case <-ctx.Done():
		}
	}
	return couchflow.Page{}, ctx.Err()
}

// readPage returns the next page, which may be empty, and a channel that is closed when the slice grows.
func (f *feed) readPage() (couchflow.Page, <-chan struct{}) {
	s := f.source
	s.mu.Lock()
	defer s.mu.Unlock()
	var changes []couchflow.Change
	size := 0
	for _, e := range s.entries[f.next:min(f.next+maxPageChanges, len(s.entries))] {
		size += len(e.change.Doc)
		if len(changes) > 0 && f.pageBytes > 0 && size > f.pageBytes {
			break
		}
		changes = append(changes, driverutil.CloneChange(e.change))
	}
	f.next += len(changes)
	return couchflow.Page{
		Changes:      changes,
		Position:     strconv.Itoa(f.next),
		Fingerprint:  s.fingerprintAt(f.next),
		Backlog:      int64(len(s.entries) - f.next),
		BacklogKnown: true,
		CaughtUp:     f.next >= f.goal,
	}, s.grown
}

func (*feed) Close() error { return nil }

// A listing goes through the changes that a Slice had when the listing was opened.
type listing struct {
	source    *Slice
	next, end int
}

func (l *listing) Next(ctx context.Context) (couchflow.Page, error) {
	if err := ctx.Err(); err != nil {
		return couchflow.Page{}, err
	}
	s := l.source
	s.mu.Lock()
	defer s.mu.Unlock()
	var changes []couchflow.Change
	for ; l.next < l.end && len(changes) < maxPageChanges; l.next++ {
		c := s.entries[l.next].change
		if c.Op == couchflow.Upsert && s.latest[c.ID] == l.next {
			changes = append(changes, couchflow.Change{ID: c.ID, Rev: c.Rev, Origin: c.Origin, Keyspace: c.Keyspace})
		}
	}
	return couchflow.Page{
		Changes:      changes,
		Position:     strconv.Itoa(l.next),
		Backlog:      int64(l.end - l.next),
		BacklogKnown: true,
		CaughtUp:     l.next == l.end,
	}, nil
}

func (*listing) Close() error { return nil }
