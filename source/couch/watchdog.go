package couch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"
)

var errSilent = errors.New("the server fell silent")

// A watchdog cancels a request that makes no progress. It is armed only while
// we wait for the server, so time spent waiting for the sink is not silence.
type watchdog struct {
	ctx      context.Context
	cancel   context.CancelCauseFunc
	timer    *time.Timer
	patience time.Duration
	done     func() // called on release
}

func newWatchdog(ctx context.Context, patience time.Duration, done func()) *watchdog {
	w := &watchdog{patience: patience, done: done}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timer = time.AfterFunc(patience, func() { w.cancel(errSilent) })
	w.timer.Stop()
	return w
}

func (w *watchdog) arm() { w.timer.Reset(w.patience) }

// disarm returns the error of the wait, naming silence if that was the cause.
func (w *watchdog) disarm(err error) error {
	w.timer.Stop()
	if err != nil && errors.Is(context.Cause(w.ctx), errSilent) {
		return fmt.Errorf("%w for %v", errSilent, w.patience)
	}
	return err
}

func (w *watchdog) release() {
	w.timer.Stop()
	w.cancel(nil)
	w.done()
}

type watchedBody struct {
	io.ReadCloser
	dog *watchdog
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.dog.arm()
	n, err := b.ReadCloser.Read(p)
	return n, b.dog.disarm(err)
}

func (b *watchedBody) Close() error {
	defer b.dog.release()
	return b.ReadCloser.Close()
}
