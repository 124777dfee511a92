package couchflow

import (
	"context"
	"errors"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

var errGaveWay = Transient(errors.New("gave way to the same kind of work, which someone has asked for"))

// A turn lets one operation of a kind work at a time. Its zero value is free.
type turn struct {
	mu      sync.Mutex
	freed   chan struct{} // nil while the turn is free
	giveWay func()        // nil unless an unasked operation has the turn
}

// take calls work once the turn is free. Unasked work does not wait, and gives way to asked work.
func (t *turn) take(ctx context.Context, isUnasked bool, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var giveWay func()
	if isUnasked {
		giveWay = func() { cancel(errGaveWay) }
	}
	for {
		freed := t.tryTake(giveWay)
		switch {
		case freed == nil:
			defer t.release()
			return work(ctx)
		case isUnasked:
			return errGaveWay
		}
		if err := flow.Await(ctx, freed); err != nil {
			return err
		}
	}
}

// tryTake takes the turn and returns nil, or returns a channel that is closed when the turn is free.
func (t *turn) tryTake(giveWay func()) (freed <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.freed == nil {
		t.freed = make(chan struct{})
		t.giveWay = giveWay
		return nil
	}
	if giveWay == nil && t.giveWay != nil {
		t.giveWay()
	}
	return t.freed
}

func (t *turn) release() {
	t.mu.Lock()
	defer t.mu.Unlock()
	close(t.freed)
	t.freed, t.giveWay = nil, nil
}

// awaitFree returns once the operation that has the turn, if any, has ended.
func (t *turn) awaitFree(ctx context.Context) error {
	t.mu.Lock()
	freed := t.freed
	t.mu.Unlock()
	if freed == nil {
		return ctx.Err()
	}
	return flow.Await(ctx, freed)
}
