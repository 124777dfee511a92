package couchflow

import (
	"bytes"
	"context"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	defaultMemoryBudget = 32 << 20

	// changeOverhead estimates the bookkeeping of one change in flight: its Change,
	// item and docQueue, and the docQueue's entries in a map and a stepQueue.
	changeOverhead     = 640
	attachmentOverhead = 256
	stringOverhead     = 16
	// originOverhead estimates an open origin, which each of its unfinished pages keeps alive.
	originOverhead = 6 << 10
)

// overheadOf returns the memory that a change holds beside its body.
func overheadOf(c *Change) int {
	total := changeOverhead + len(c.ID) + len(c.Rev) + len(c.Seq) + len(c.Attachments)*attachmentOverhead
	for _, rev := range c.Conflicts {
		total += stringOverhead + len(rev)
	}
	return total
}

func bodyBytes(changes []Change) (total int) {
	for i := range changes {
		total += len(changes[i].Doc)
	}
	return total
}

// A pageSize is the memory that a page holds.
type pageSize struct {
	bytes   int
	largest int // how many of the bytes belong to the page's largest change
}

func (s *pageSize) addChange(bytes int) {
	s.bytes += bytes
	s.largest = max(s.largest, bytes)
}

// A budget bounds the memory that pages hold. It may be overdrawn by one page,
// since the size of a page is known only once it has been read, and by one
// large change; see [budget.cost].
type budget struct {
	pageLimit int
	pageBytes int // the size of page that the source is asked for
	// outputLimit is for the bodies that steps produce, which an [outputBudget] counts.
	// It is set apart so that reading ahead cannot starve the steps.
	outputLimit int
	// forBacklog counts the same pages against a lower limit, which leaves room for the origins that
	// are live. It is nil unless the job has many origins.
	forBacklog *budget

	mu      sync.Mutex
	held    int           // the bytes of all pages
	used    int           // the cost of all pages
	hasRoom chan struct{} // closed while used is under pageLimit
}

func newBudget(total int) *budget {
	b := newPageBudget(total-total/4, total/8)
	b.outputLimit = max(total/4, 1)
	return b
}

func newPageBudget(pageLimit, pageBytes int) *budget {
	b := &budget{pageLimit: max(pageLimit, 1), pageBytes: max(pageBytes, 1), hasRoom: make(chan struct{})}
	close(b.hasRoom)
	return b
}

// divideAmongOrigins prepares the budget for several readers, whose pages together are as large as that of one.
func (b *budget) divideAmongOrigins() {
	b.forBacklog = newPageBudget(b.pageLimit-b.pageLimit/3, b.pageBytes)
}

// newShare returns the budget of one origin's pages.
func (b *budget) newShare() *budget { return newPageBudget(b.pageLimit/3, b.pageBytes/originReaders) }

// nextRoom returns a channel that is closed once there is room for another page, or nil if there is room now.
func (b *budget) nextRoom() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used < b.pageLimit {
		return nil
	}
	return b.hasRoom
}

func (b *budget) isFull() bool { return b.nextRoom() != nil }

// waitForRoom returns once there is room for another page.
func (b *budget) waitForRoom(ctx context.Context) error {
	b.mu.Lock()
	hasRoom := b.hasRoom
	b.mu.Unlock()
	if err := flow.Await(ctx, hasRoom); err != nil {
		return err
	}
	return ctx.Err()
}

// cost returns what a page counts against the limit. That is its size, except that no
// single change takes the room for the next page: if that change kept failing, all other
// documents would wait for it.
func (b *budget) cost(size pageSize) int {
	mostForOneChange := b.pageLimit - b.pageBytes
	return max(min(size.bytes, mostForOneChange), size.bytes-size.largest)
}

func (b *budget) charge(size pageSize)  { b.resize(pageSize{}, size) }
func (b *budget) release(size pageSize) { b.resize(size, pageSize{}) }

// resize notes that a page has changed its size.
func (b *budget) resize(from, to pageSize) {
	if b.forBacklog != nil {
		b.forBacklog.resize(from, to)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	wasFull := b.used >= b.pageLimit
	b.held += to.bytes - from.bytes
	b.used += b.cost(to) - b.cost(from)
	switch isFull := b.used >= b.pageLimit; {
	case isFull && !wasFull:
		b.hasRoom = make(chan struct{})
	case wasFull && !isFull:
		close(b.hasRoom)
	}
}

// usage returns the bytes that pages hold, and whether reading must wait.
func (b *budget) usage() (held int, isFull bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.held, b.used >= b.pageLimit
}

// An outputBudget bounds the bodies that one step has produced for unfinished changes.
// Only the scheduler uses it.
type outputBudget struct {
	limit int // zero if the step produces no bodies
	held  int // the bytes of the bodies
	used  int // the cost of the bodies
}

// cost returns what a body counts against the limit. No single body reaches the limit,
// since the step would then wait for a large change that keeps failing.
func (b *outputBudget) cost(size int) int { return min(size, max(b.limit/4, 1)) }

func (b *outputBudget) resize(from, to int) {
	b.held += to - from
	b.used += b.cost(to) - b.cost(from)
}

// compact frees the pages that a few slow changes keep alive, by copying those changes out.
func (l *ledger) compact(b *budget) {
	for p := l.head; p != nil; p = p.next {
		needed, canCompact := p.compactedSize()
		if canCompact && needed.bytes <= p.size.bytes/2 {
			p.compact()
			b.resize(p.size, needed)
			if p.stub != nil {
				p.origin.share.resize(p.size, needed)
			}
			p.size = needed
		}
	}
}

// compactedSize returns the memory that the page's open items would need on their own,
// and whether all references to their bodies are the scheduler's to change.
func (p *page) compactedSize() (size pageSize, canCompact bool) {
	size.bytes = len(p.resume.position) + len(p.resume.fingerprint) + p.overhead
	for _, it := range p.items[p.firstOpen:] {
		switch {
		case it.isDone:
		case it.outcome == outcomeSuperseded:
			size.addChange(overheadOf(it.change))
		case it.isStarted && it.doc.isInTask, it.writeBack != nil, it.deadLetter != nil:
			return pageSize{}, false
		case it.isRequest(): // Its body counts as the output of a step.
			size.addChange(overheadOf(it.change))
		default:
			size.addChange(overheadOf(it.source) + len(it.source.Doc))
		}
	}
	return size, true
}

// compact gives the open items memory of their own, and forgets the others.
func (p *page) compact() {
	withOwnBody := func(c Change) *Change {
		c.Doc = bytes.Clone(c.Doc)
		return &c
	}
	open := make([]*item, 0, p.open)
	for _, it := range p.items {
		switch {
		case it.isDone:
			continue
		case it.outcome == outcomeSuperseded:
			it.change = &Change{ID: it.change.ID, Origin: it.change.Origin}
			it.source = nil
			it.writeBack = nil
		case it.isRequest():
			it.change = new(*it.change)
		case isSameSlice(it.change.Doc, it.source.Doc):
			it.source = withOwnBody(*it.source)
			it.change = new(*it.change)
			it.change.Doc = it.source.Doc
		default:
			it.change = withOwnBody(*it.change)
			it.source = withOwnBody(*it.source)
		}
		open = append(open, it)
	}
	p.items = open
	p.firstOpen = 0
}

func isSameSlice(a, b []byte) bool { return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0]) }
