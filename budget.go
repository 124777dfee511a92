package couchflow

import (
	"context"
	"sync"
)

// changeOverhead estimates the bookkeeping of one change in flight: its Change,
// item and lane, and the lane's place in a map and a queue.
const changeOverhead = 640

// A budget bounds the memory that pages hold. It may be overdrawn by one page,
// since the size of a page is known only once it has been read.
type budget struct {
	pageLimit int
	// madeLimit is the share for bodies that stages make, which the scheduler
	// counts. It is set apart so that reading ahead cannot starve them.
	madeLimit int

	mu   sync.Mutex
	used int
	room chan struct{} // closed while used is under pageLimit
}

func newBudget(total int) *budget {
	b := &budget{pageLimit: total - total/4, madeLimit: max(total/4, 1), room: make(chan struct{})}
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

func (b *budget) charge(bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	wasFull := b.used >= b.pageLimit
	b.used += bytes
	switch full := b.used >= b.pageLimit; {
	case full && !wasFull:
		b.room = make(chan struct{})
	case wasFull && !full:
		close(b.room)
	}
}

func (b *budget) release(bytes int) { b.charge(-bytes) }

func (b *budget) usage() (used int, full bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used, b.used >= b.pageLimit
}

// overheadOf returns the memory that a change holds beside its body.
func overheadOf(c *Change) int {
	const attachmentOverhead = 256
	return changeOverhead + len(c.ID) + len(c.Rev) + len(c.Seq) + len(c.Attachments)*attachmentOverhead
}
