package couchflow

import (
	"context"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A turn lets one operation of a kind work at a time.
type turn struct {
	working chan struct{} // a semaphore of one

	mu      sync.Mutex
	callers int           // the operations that work or wait
	free    chan struct{} // closed while there are no callers
	giveWay func()        // nil unless an unasked operation is among the callers
}

func newTurn() *turn {
	t := &turn{working: make(chan struct{}, 1), free: make(chan struct{})}
	close(t.free)
	return t
}

// take calls work in its turn. Unasked work does not wait, and gives way to asked work.
func (t *turn) take(ctx context.Context, isUnasked bool, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if !t.enter(isUnasked, func() { cancel(ErrGaveWay) }) {
		return ErrGaveWay
	}
	defer t.leave(isUnasked)
	if flow.Send(ctx, t.working, struct{}{}) != nil {
		return context.Cause(ctx)
	}
	defer func() { <-t.working }()
	return work(ctx)
}

func (t *turn) enter(isUnasked bool, giveWay func()) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case isUnasked && t.callers > 0:
		return false
	case isUnasked:
		t.giveWay = giveWay
	case t.giveWay != nil:
		t.giveWay()
	}
	if t.callers == 0 {
		t.free = make(chan struct{})
	}
	t.callers++
	return true
}

func (t *turn) leave(isUnasked bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if isUnasked {
		t.giveWay = nil
	}
	t.callers--
	if t.callers == 0 {
		close(t.free)
	}
}

// awaitFree returns once no operation works or waits.
func (t *turn) awaitFree(ctx context.Context) error {
	t.mu.Lock()
	free := t.free
	t.mu.Unlock()
	return flow.Await(ctx, free)
}
