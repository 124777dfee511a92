package couchflow

import (
	"context"
	"sync"
)

const defaultMemoryBudget = 32 << 20

// changeOverhead estimates the bookkeeping of one change in flight: its Change,
// item and lane, and the lane's place in a map and a queue.
const changeOverhead = 640

// A pageSize is the memory that a page holds.
type pageSize struct {
	bytes   int
	largest int // the part of bytes that belongs to the page's largest change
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
	// madeLimit is the share for bodies that stages make, which the scheduler
	// counts. It is set apart so that reading ahead cannot starve them.
	madeLimit int

	mu   sync.Mutex
	held int           // the bytes of all pages
	used int           // their cost
	room chan struct{} // closed while used is under pageLimit
}

func newBudget(total int) *budget {
	b := &budget{pageLimit: total - total/4, pageBytes: max(total/8, 1), madeLimit: max(total/4, 1), room: make(chan struct{})}
	close(b.room)
	return b
}

// wait returns once there is room for another page.
func (b *budget) wait(ctx context.Context) error {
	b.mu.Lock()
	room := b.room
	b.mu.Unlock()
	if err := await(ctx, room); err != nil {
		return err
	}
	return ctx.Err()
}

// cost returns what a page counts against the limit. That is its size, except that no
// single change takes the room for the next page: were it to keep failing, all other
// documents would wait for it.
func (b *budget) cost(size pageSize) int {
	mostForOneChange := b.pageLimit - b.pageBytes
	return max(min(size.bytes, mostForOneChange), size.bytes-size.largest)
}

func (b *budget) charge(size pageSize)  { b.resize(pageSize{}, size) }
func (b *budget) release(size pageSize) { b.resize(size, pageSize{}) }

// resize notes that a page has changed its size.
func (b *budget) resize(from, to pageSize) {
	b.mu.Lock()
	defer b.mu.Unlock()
	wasFull := b.used >= b.pageLimit
	b.held += to.bytes - from.bytes
	b.used += b.cost(to) - b.cost(from)
	switch full := b.used >= b.pageLimit; {
	case full && !wasFull:
		b.room = make(chan struct{})
	case wasFull && !full:
		close(b.room)
	}
}

// usage returns the bytes that pages hold, and whether reading must wait.
func (b *budget) usage() (held int, full bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.held, b.used >= b.pageLimit
}

// overheadOf returns the memory that a change holds beside its body.
func overheadOf(c *Change) int {
	const attachmentOverhead = 256
	return changeOverhead + len(c.ID) + len(c.Rev) + len(c.Seq) + len(c.Attachments)*attachmentOverhead
}
