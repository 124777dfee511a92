package couchflow

import (
	"bytes"
	"slices"
)

// chargeMade brings the steps' counts of the bodies made for it to the given sizes.
func (s *scheduler) chargeMade(it *item, sizes [stepSink]int) {
	for id, size := range sizes {
		st := s.steps[id]
		st.madeBytes += size - it.charged[id]
		st.madeCost += st.cost(size) - st.cost(it.charged[id])
	}
	it.charged = sizes
}

// cost returns what a body counts against the step's room. No single body fills that,
// since the step would then wait for a large change that keeps failing.
func (st *step) cost(bodyBytes int) int { return min(bodyBytes, max(st.room/4, 1)) }

func (st *step) full() bool { return st.room > 0 && st.madeCost >= st.room }

func (s *scheduler) usedBytes() int {
	used, _ := s.budget.usage()
	for _, st := range s.steps {
		used += st.madeBytes
	}
	return used
}

// mustFlush reports whether waiting would not fill a batch, or would hold up
// something else.
func (s *scheduler) mustFlush() bool {
	_, full := s.budget.usage()
	return full || s.flushing || len(s.barriers) > 0 || len(s.waits) > 0 || slices.ContainsFunc(s.steps[:], (*step).full)
}

// hasQueue leaves out large attachments, which may wait for long while others pass.
func (st *step) hasQueue() bool { return !st.queue.empty() }

// outOfRoom reports whether a step that makes new bodies must wait for memory.
// It need not if no other work would ever free any.
func (s *scheduler) outOfRoom(st *step) bool {
	return st.full() && (s.running > 0 || len(s.sleeping) > 0 || slices.ContainsFunc(s.steps[st.id+1:], (*step).hasQueue))
}

// dropSuperseded finishes the replaced changes of a lane but the oldest, which
// holds the checkpoint for them all. Markers stay, to learn the outcome.
func (s *scheduler) dropSuperseded(l *lane) {
	held := false
	l.superseded = slices.DeleteFunc(l.superseded, func(it *item) bool {
		drop := held && !it.isMarker()
		if held = held || !it.isMarker(); drop {
			s.finishItem(it, false)
		}
		return drop
	})
}

// reclaim frees the pages that a few stragglers keep alive, by copying those out.
// It acts only when the budget is all that stands in the way of more work.
func (s *scheduler) reclaim() {
	if _, full := s.budget.usage(); !full || slices.ContainsFunc(s.steps[:], (*step).hasQueue) {
		return
	}
	for _, l := range [...]*ledger{&s.ledger, &s.replays} {
		for p := l.head; p != nil; p = p.next {
			needed, movable := p.needs()
			if movable && needed.bytes <= p.size.bytes/2 {
				p.compact()
				s.budget.resize(p.size, needed)
				p.size = needed
			}
		}
	}
}

// needs returns the memory that the page's open items would need on their own,
// and whether all references to their bodies are the scheduler's to change.
func (p *page) needs() (size pageSize, movable bool) {
	size.bytes = len(p.resume.position) + len(p.resume.fingerprint)
	for _, it := range p.items[p.firstOpen:] {
		switch {
		case it.done:
		case it.outcome == outcomeSuperseded:
			size.addChange(overheadOf(it.change))
		case it.started && it.lane.busy, it.writeBack != nil, it.letter != nil:
			return pageSize{}, false
		case it.isMarker(): // Its body counts as one that a step has made.
			size.addChange(overheadOf(it.change))
		default:
			size.addChange(overheadOf(it.source) + len(it.source.Doc))
		}
	}
	return size, true
}

func sameBytes(a, b []byte) bool { return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0]) }

func (p *page) compact() {
	own := func(c Change) *Change {
		c.Doc = bytes.Clone(c.Doc)
		return &c
	}
	open := make([]*item, 0, p.open)
	for _, it := range p.items {
		switch {
		case it.done:
			continue
		case it.outcome == outcomeSuperseded:
			it.change, it.source, it.writeBack = &Change{ID: it.change.ID, Origin: it.change.Origin}, nil, nil
		case it.isMarker():
			it.change = new(*it.change)
		case sameBytes(it.change.Doc, it.source.Doc):
			it.source = own(*it.source)
			it.change = new(*it.change)
			it.change.Doc = it.source.Doc
		default:
			it.change, it.source = own(*it.change), own(*it.source)
		}
		open = append(open, it)
	}
	p.items, p.firstOpen = open, 0
}
