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
	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// PartSize is the size of a large object's parts, unless the object would have too many.
	PartSize = 8 << 20
	// buffers lets two parts be sent while the next is read.
	buffers = 3
)

// An Uploader stores small bodies in one request, and large bodies in parts. The SDKs' own
// uploaders need more memory, leave parts behind when they are cancelled, or take
// some failures of a body for its end.
//
// Each function but PutWhole is called again after a transient failure, so it must be
// safe to repeat.
type Uploader struct {
	// Provider names the kind of store in logs and metrics.
	Provider string
	// MaxParts is the store's limit on the parts of an object.
	MaxParts int
	// PutWhole stores a body that fits in one part.
	PutWhole func(ctx context.Context, data []byte) error
	// Begin, unless it is nil, starts an upload in parts.
	Begin func(ctx context.Context) error
	// Send uploads one part. It is called concurrently, with numbers from 1.
	Send func(ctx context.Context, number int, data []byte) error
	// Commit joins the parts into the object.
	Commit func(ctx context.Context, parts int) error
	// Abort, unless it is nil, drops the parts. Its context outlives the caller's.
	Abort func(ctx context.Context) error
}

// Upload stores a body.
func (u Uploader) Upload(ctx context.Context, body *Body) error {
	size := max(PartSize, int((body.size+int64(u.MaxParts)-1)/int64(u.MaxParts)))
	first, last, err := body.ReadPart(nil, size)
	if err != nil {
		return err
	}
	if last {
		return u.PutWhole(ctx, first)
	}
	if u.Begin != nil {
		// A cancelled Begin could leave an upload whose id we do not know, and so cannot abort.
		if err := u.retry(ctx, withGrace(u.Begin)); err != nil {
			return err
		}
	}
	committed := false
	defer func() { // Also if the body panics.
		if committed || u.Abort == nil {
			return
		}
		if err := u.retry(ctx, withGrace(u.Abort)); err != nil && !isUploadLost(err) {
			couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the parts of a failed upload are left for the bucket's lifecycle rule", "error", err)
		}
	}()
	count, err := u.sendAll(ctx, body, first, size)
	if err == nil {
		err = u.retry(ctx, func(ctx context.Context) error { return u.Commit(ctx, count) })
	}
	committed = err == nil
	return err
}

// A request makes one attempt at a step of an upload.
type request = func(context.Context) error

// retry makes the first attempt even if ctx has ended, but no other.
func (u Uploader) retry(ctx context.Context, attempt request) error {
	retrier := Retrier{Provider: u.Provider}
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
		lenient, cancel := flow.WithGrace(ctx, 10*time.Second, nil)
		defer cancel()
		return attempt(lenient)
	}
}

// sendAll sends first and the rest of body as parts of the given size, and returns
// their number.
func (u Uploader) sendAll(ctx context.Context, body *Body, first []byte, size int) (int, error) {
	ctx, stopRetries := context.WithCancel(ctx)
	sending, ctx := errgroup.WithContext(ctx)
	defer func() { // In case the body fails or panics.
		stopRetries()
		_ = sending.Wait()
	}()
	free := make(chan []byte, buffers)
	for range buffers - 1 {
		free <- nil
	}
	send := func(number int, data []byte) {
		sending.Go(func() error { return u.sendPart(ctx, number, data, free) })
	}

	send(1, first)
	for number := 2; number <= u.MaxParts; number++ {
		var buffer []byte
		select {
		case buffer = <-free:
		case <-ctx.Done():
			return 0, cmp.Or(sending.Wait(), ctx.Err())
		}
		// The body is read on this goroutine, where a panic in it reaches the pipeline.
		data, isLast, err := body.ReadPart(slices.Grow(buffer[:0], size), size)
		if err != nil {
			return 0, err
		}
		send(number, data)
		if isLast {
			return number, sending.Wait()
		}
	}
	tooLarge := fmt.Errorf("a body of unknown size can have %d parts of %d bytes; state its Size", u.MaxParts, size)
	return 0, cmp.Or(sending.Wait(), RejectObject(tooLarge))
}

// sendPart sends one part, and then puts a buffer for another part in free.
func (u Uploader) sendPart(ctx context.Context, number int, data []byte, free chan<- []byte) error {
	attempts := 0
	// A cancelled part could still be stored after the abort, so it gets time to finish.
	err := u.retry(ctx, withGrace(func(ctx context.Context) error {
		attempts++
		return driverutil.CallRecovering(ctx, func() error { return u.Send(ctx, number, data) })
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
