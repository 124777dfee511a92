package couchflow

import (
	"cmp"
	"time"
)

// A page is a run of changes in flight. Its memory is released as a whole,
// because bodies usually share one buffer; see [scheduler.reclaim].
type page struct {
	items   []*item
	resume  resumePoint // may be saved once this page and all before it are done
	size    pageSize
	arrived time.Time
	past    pagePast
	replay  *replayTally // set on pages of replay markers

	open       int // items not done
	firstOpen  int // no item before this index is open
	prev, next *page
}

// A resumePoint is the position after a page, with its fingerprint. It is zero if the
// page did not move the position.
type resumePoint struct{ position, fingerprint string }

func newPage(src Page) *page {
	p := &page{items: make([]*item, len(src.Changes)), open: len(src.Changes), arrived: time.Now()}
	if src.Position != "" {
		p.resume = resumePoint{src.Position, src.Fingerprint}
	}
	bodies := 0
	for i := range src.Changes {
		c := &src.Changes[i]
		p.items[i] = &item{change: c, source: c, page: p, refusal: Reject(src.Rejected[i])}
		p.size.addChange(overheadOf(c) + len(c.Doc))
		bodies += len(c.Doc)
	}
	// A buffer with much room to spare was grown for the largest change.
	spare := max(src.Bytes-bodies, 0)
	p.size.largest += spare
	p.size.bytes += spare + len(src.Position) + len(src.Fingerprint)
	return p
}

// A ledger lists the unfinished pages in feed order, and so knows how far the
// checkpoint may move. It is the only thing that does.
type ledger struct {
	head, tail *page
}

func (l *ledger) empty() bool { return l.head == nil }

func (l *ledger) add(p *page) {
	if p.prev = l.tail; p.prev == nil {
		l.head = p
	} else {
		p.prev.next = p
	}
	l.tail = p
}

// remove takes out a finished page, and returns the position that is now safe
// to save, if any. A page that finishes early leaves its position with the one
// before it, so the ledger does not grow behind a slow document.
func (l *ledger) remove(p *page) (safe resumePoint) {
	if p.prev == nil {
		l.head, safe = p.next, p.resume
	} else {
		p.prev.next, p.prev.resume = p.next, cmp.Or(p.resume, p.prev.resume)
	}
	if p.next == nil {
		l.tail = p.prev
	} else {
		p.next.prev = p.prev
	}
	p.prev, p.next, p.items = nil, nil, nil
	return safe
}

// oldest returns the first unfinished item for which match is true, or nil.
func (l *ledger) oldest(match func(*item) bool) *item {
	for p := l.head; p != nil; p = p.next {
		for p.firstOpen < len(p.items) && p.items[p.firstOpen].done {
			p.firstOpen++
		}
		for i := p.firstOpen; i < len(p.items); i++ {
			if it := p.items[i]; !it.done && match(it) {
				return it
			}
		}
	}
	return nil
}
