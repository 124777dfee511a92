// Package flow holds the building blocks of the engine that need none of the root package's
// types, such as waiting and backoff. Drivers and jobs use some of them too.
package flow

import (
	"context"
	"math/rand/v2"
	"time"
)

// LargeFileBytes is the size above which attachments wait in a separate queue, so that they
// do not delay smaller attachments.
const LargeFileBytes = 8 << 20

// A Signal wakes one waiter. Raising it again before the waiter wakes changes nothing.
type Signal chan struct{}

// NewSignal returns a Signal that has not been raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise wakes the waiter. It never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// A Broadcast wakes all who wait for an event that can recur. Its zero value is ready for use, and
// its owner's lock must guard it.
type Broadcast struct{ next chan struct{} }

// Next returns a channel that the next call of Raise closes.
func (b *Broadcast) Next() <-chan struct{} {
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Raise wakes the waiters. It never blocks.
func (b *Broadcast) Raise() {
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}

// Send sends v on ch, or returns the error of ctx if ctx ends first.
func Send[T any](ctx context.Context, ch chan<- T, v T) error {
	select {
	case ch <- v:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Await waits until ch is closed, or returns the error of ctx if ctx ends first.
func Await(ctx context.Context, ch <-chan struct{}) error {
	select {
	case <-ch:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// IsClosed reports whether ch is closed. Nothing may ever be sent on ch.
func IsClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// Sleep waits for d and returns true. It returns false as soon as ctx ends or interrupt,
// which may be nil, is closed or raised.
func Sleep(ctx context.Context, d time.Duration, interrupt <-chan struct{}) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
	case <-interrupt:
	}
	return false
}

// WithGrace returns a context that ends a grace period after ctx does. Closing skipGrace,
// which may be nil, shortens that period to nothing.
func WithGrace(ctx context.Context, grace time.Duration, skipGrace <-chan struct{}) (context.Context, context.CancelFunc) {
	extended, cancel := context.WithCancel(context.WithoutCancel(ctx))
	done := make(chan struct{})
	go func() {
		defer close(done)
		if Await(extended, ctx.Done()) == nil {
			Sleep(extended, grace, skipGrace)
			cancel()
		}
	}()
	return extended, func() {
		cancel()
		<-done
	}
}

// Backoff returns the wait after a number of failures. It doubles from first up to
// longest, and jitter takes off up to half.
func Backoff(failures int, first, longest time.Duration) time.Duration {
	d := first
	for i := 1; i < failures && d < longest; i++ {
		d += min(d, longest-d)
	}
	return d - rand.N(d/2+1)
}
