package blobkit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

const (
	// PartSize is that of a large object's parts, unless it needs larger ones.
	PartSize = 8 << 20
	// buffers lets two parts be sent while the next is read.
	buffers = 3
)

// Parts uploads bodies to a store that takes large ones in parts. The SDKs' own
// uploaders need more memory, leave parts behind when they are cancelled, or take
// some failures of a body for its end.
//
// Each function but Whole is called again after a transient failure, so it must be
// safe to repeat.
type Parts struct {
	// Provider names the kind of store in logs and metrics.
	Provider string
	// Max is the most parts in an object.
	Max int
	// Whole stores a body that fits in one part.
	Whole func(ctx context.Context, data []byte) error
	// Begin may be nil.
	Begin func(ctx context.Context) error
	// Send is called concurrently, with numbers from 1.
	Send   func(ctx context.Context, number int, data []byte) error
	Commit func(ctx context.Context, parts int) error
	// Abort, unless it is nil, drops the parts. Its context outlives the caller's.
	Abort func(ctx context.Context) error
}

// Upload stores a body.
func (p Parts) Upload(ctx context.Context, body *Body) error {
	size := max(PartSize, int((body.size+int64(p.Max)-1)/int64(p.Max)))
	first, last, err := body.Next(nil, size)
	if err != nil {
		return err
	} else if last {
		return p.Whole(ctx, first)
	}
	if p.Begin != nil {
		// If it were cut short, there might be an upload that we cannot name to abort.
		if err := p.retry(ctx, withGrace(p.Begin)); err != nil {
			return err
		}
	}
	committed := false
	defer func() { // Also if the body panics.
		if committed || p.Abort == nil {
			return
		}
		if err := p.retry(ctx, withGrace(p.Abort)); err != nil && !isUploadLost(err) {
			couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the parts of a failed upload are left for the bucket's lifecycle rule", "error", err)
		}
	}()
	count, err := p.sendAll(ctx, body, first, size)
	if err == nil {
		err = p.retry(ctx, func(ctx context.Context) error { return p.Commit(ctx, count) })
	}
	committed = err == nil
	return err
}

// A request makes one attempt at a step of an upload.
type request = func(context.Context) error

// retry makes the first attempt even if ctx has ended, but no other.
func (p Parts) retry(ctx context.Context, attempt request) error {
	retrier := Retrier{Provider: p.Provider}
	for {
		err := attempt(ctx)
		if err == nil {
			return nil
		}
		if retrier.Wait(ctx, err) {
			continue
		}
		if errors.Is(ctx.Err(), context.Canceled) && !isUploadLost(err) {
			return fmt.Errorf("%w, after %v", ctx.Err(), err) //nolint:errorlint // A stop must not take the class of the failure.
		}
		return err
	}
}

// withGrace returns a request that goes on for up to ten seconds after its context ends.
func withGrace(attempt request) request {
	return func(ctx context.Context) error {
		lenient, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		stop := context.AfterFunc(ctx, func() {
			select {
			case <-time.After(10 * time.Second):
				cancel()
			case <-lenient.Done():
			}
		})
		defer stop()
		return attempt(lenient)
	}
}

// sendAll sends first and the rest of body as parts of the given size, and returns
// their number.
func (p Parts) sendAll(ctx context.Context, body *Body, first []byte, size int) (count int, _ error) {
	ctx, stopRetries := context.WithCancel(ctx)
	sending, ctx := errgroup.WithContext(ctx)
	defer func() { // In case the body panics.
		stopRetries()
		_ = sending.Wait()
	}()
	free := make(chan []byte, buffers)
	for range buffers - 1 {
		free <- nil
	}
	send := func(number int, data []byte) {
		sending.Go(func() error { return p.sendPart(ctx, number, data, free) })
	}
	// The body is read here, where a panic in it reaches the pipeline.
	readErr := func() (err error) {
		for data, last := first, false; ; {
			count++
			if count > p.Max {
				return Rejection(fmt.Errorf("a body of unknown size can have %d parts of %d bytes; state its Size", p.Max, size))
			}
			send(count, data)
			if last {
				return nil
			}
			select {
			case data = <-free:
			case <-ctx.Done():
				return ctx.Err()
			}
			data, last, err = body.Next(slices.Grow(data[:0], size), size)
			if err != nil {
				return err
			}
		}
	}()
	if body.Err() != nil {
		return count, body.Err()
	}
	return count, cmp.Or(sending.Wait(), readErr)
}

// sendPart sends one part, and then puts a buffer for another part in free.
func (p Parts) sendPart(ctx context.Context, number int, data []byte, free chan<- []byte) error {
	attempts := 0
	// A part that is cut short may still be stored, after the abort.
	err := p.retry(ctx, withGrace(func(ctx context.Context) error {
		attempts++
		return driverutil.CallRecovering(ctx, func() error { return p.Send(ctx, number, data) })
	}))
	switch {
	case err != nil:
		return err
	case attempts > 1: // The transport of a failed attempt may still be reading data.
		free <- nil
	default:
		free <- data
	}
	return nil
}
