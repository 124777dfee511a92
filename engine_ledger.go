package couchflow

import (
	"cmp"
	"time"
)

// A page is a series of changes in flight. Its memory is released as a whole,
// because bodies usually share one buffer; see [ledger.compact].
type page struct {
	items     []*item
	resume    resumePoint // may be saved once this page and all before it are done
	size      pageSize
	arrivedAt time.Time
	history   pageHistory
	isLast    bool     // the source had nothing more to send
	request   *request // set on a page of requests

	// These are for a job with many origins.
	origin    *origin
	stub      *page // stands for the page in its origin's ledger
	overhead  int   // the part of size that stands for the open origin
	isUrgent  bool  // the page has a live write, which goes ahead of backlogs
	isDropped bool  // some of its changes were dropped, so the checkpoint must not pass it

	open       int // the number of items that are not done
	firstOpen  int // no item before this index is open
	prev, next *page
}

// A resumePoint is the position after a page, with its fingerprint. It is zero if the
// page did not move the position.
type resumePoint struct {
	position, fingerprint string
	// caughtUpAt is when the reader last reached the end of the feed, at or before this point. It
	// is zero unless the source drops its tombstones.
	caughtUpAt time.Time
	end        pageEnd // zero unless the job has many origins
}

func newPage(src Page) *page {
	p := &page{items: make([]*item, len(src.Changes)), open: len(src.Changes), arrivedAt: time.Now(), isLast: src.CaughtUp}
	if src.Position != "" {
		p.resume = resumePoint{position: src.Position, fingerprint: src.Fingerprint}
	}
	for i := range src.Changes {
		c := &src.Changes[i]
		p.items[i] = &item{change: c, source: c, page: p, sourceErr: Reject(src.Rejected[i])}
		p.size.addChange(overheadOf(c) + len(c.Doc))
	}
	// A buffer with much room to spare was grown for the largest change.
	spare := max(src.Bytes-bodyBytes(src.Changes), 0)
	p.size.largest += spare
	p.size.bytes += spare + len(src.Position) + len(src.Fingerprint)
	return p
}

// A ledger lists the unfinished pages in feed order, and so knows how far the
// checkpoint may move. Nothing else decides that.
type ledger struct {
	head, tail *page
}

func (l *ledger) isEmpty() bool { return l.head == nil }

func (l *ledger) add(p *page) {
	p.prev = l.tail
	if p.prev == nil {
		l.head = p
	} else {
		p.prev.next = p
	}
	l.tail = p
}

// remove takes out a finished page, and returns the position that has become safe
// to save, if any. A page that finishes early leaves its position with the page
// before it, so the ledger does not grow behind a slow document.
func (l *ledger) remove(p *page) (safe resumePoint) {
	if p.prev == nil {
		l.head = p.next
		safe = p.resume
	} else {
		p.prev.next = p.next
		p.prev.resume = cmp.Or(p.resume, p.prev.resume)
	}
	if p.next == nil {
		l.tail = p.prev
	} else {
		p.next.prev = p.prev
	}
	p.prev, p.next = nil, nil
	p.items = nil
	return safe
}

// oldest returns the first unfinished item for which match is true, or nil.
func (l *ledger) oldest(match func(*item) bool) *item {
	for p := l.head; p != nil; p = p.next {
		for p.firstOpen < len(p.items) && p.items[p.firstOpen].isDone {
			p.firstOpen++
		}
		for _, it := range p.items[p.firstOpen:] {
			if !it.isDone && match(it) {
				return it
			}
		}
	}
	return nil
}
