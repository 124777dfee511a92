package blobkit

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/guard"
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
type Parts struct {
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
		if err := withGrace(ctx, p.Begin); err != nil {
			return err
		}
	}
	committed := false
	defer func() { // Also if the body panics.
		if committed || p.Abort == nil {
			return
		}
		if err := withGrace(ctx, p.Abort); err != nil {
			couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the parts of a failed upload are left for the bucket's lifecycle rule", "error", err)
		}
	}()
	count, err := p.sendAll(ctx, body, first, size)
	if err == nil {
		err = p.Commit(ctx, count)
	}
	committed = err == nil
	return err
}

// withGrace runs work until ten seconds after ctx ends.
func withGrace(ctx context.Context, work func(context.Context) error) error {
	lenient, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		select {
		case <-time.After(10 * time.Second):
			cancel()
		case <-lenient.Done():
		}
	})()
	return work(lenient)
}

func (p Parts) sendAll(ctx context.Context, body *Body, data []byte, size int) (count int, _ error) {
	sending, ctx := errgroup.WithContext(ctx)
	defer func() { _ = sending.Wait() }() // In case the body panics.
	free := make(chan []byte, buffers)
	for range buffers - 1 {
		free <- nil
	}
	send := func(number int, data []byte) {
		sending.Go(func() error {
			// A part that is cut short may still be stored, after the abort.
			err := withGrace(ctx, func(ctx context.Context) error {
				return guard.Call(ctx, func() error { return p.Send(ctx, number, data) })
			})
			if err == nil { // After a failure the transport may still be reading it.
				free <- data
			}
			return err
		})
	}
	// The body is read here, where a panic in it reaches the pipeline.
	readErr := func() (err error) {
		for last := false; ; {
			if count++; count > p.Max {
				return Rejection(fmt.Errorf("a body of unknown size can have %d parts of %d bytes; state its Size", p.Max, size))
			}
			if send(count, data); last {
				return nil
			}
			select {
			case data = <-free:
			case <-ctx.Done():
				return ctx.Err()
			}
			if data, last, err = body.Next(slices.Grow(data[:0], size), size); err != nil {
				return err
			}
		}
	}()
	return count, cmp.Or(body.Err(), sending.Wait(), readErr)
}
