package couchflow

import (
	"context"
	"time"
)

// A signal wakes one waiter. Raising it again before then changes nothing.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

func send[T any](ctx context.Context, ch chan<- T, v T) error {
	select {
	case ch <- v:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func await(ctx context.Context, ch <-chan struct{}) error {
	select {
	case <-ch:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// sleep reports whether d passed before ctx ended or interrupt, which may be
// nil, was closed.
func sleep(ctx context.Context, d time.Duration, interrupt <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
	case <-interrupt:
	}
	return false
}

// outlive returns a context that ends the given time after ctx does, or after it at
// once if hurry, which may be nil, is closed.
func outlive(ctx context.Context, grace time.Duration, hurry <-chan struct{}) (_ context.Context, stop func()) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	done := make(chan struct{})
	go func() {
		defer close(done)
		if await(longer, ctx.Done()) == nil {
			sleep(longer, grace, hurry)
			cancel()
		}
	}()
	return longer, func() { cancel(); <-done }
}
