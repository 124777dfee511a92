package sqlsink

import (
	"context"
	"fmt"
	"sync"

	"github.com/couchflow/couchflow"
)

// maxConcurrency is the most writes at once that a sink asks for.
const maxConcurrency = 4

// Slots limit how many connections of a pool are in use for one purpose. Nil sets no limit.
type Slots chan struct{}

// NewSlots returns n slots, but at least one.
func NewSlots(n int) Slots { return make(Slots, max(n, 1)) }

// Take waits for a free slot.
func (s Slots) Take(ctx context.Context) (release func(), err error) {
	if s == nil {
		return func() {}, nil
	}
	select {
	case s <- struct{}{}:
		return sync.OnceFunc(func() { <-s }), nil
	case <-ctx.Done():
		return nil, fmt.Errorf("wait for a connection, of which the sink uses at most %d here: %w", cap(s), ctx.Err())
	}
}

// Limits returns the limits of a sink that writes through the slots.
func (s Slots) Limits() couchflow.Limits {
	limits := couchflow.Limits{MaxChanges: 1000, Concurrency: maxConcurrency}
	if s != nil {
		limits.Concurrency = min(cap(s), maxConcurrency)
	}
	return limits
}
