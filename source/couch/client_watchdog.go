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
// the client waits for the server, so time spent waiting for the sink is not silence.
type watchdog struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	timeout time.Duration
	done    func() // called on release
}

func newWatchdog(ctx context.Context, timeout time.Duration, done func()) *watchdog {
	w := &watchdog{timeout: timeout, done: done}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timer = time.AfterFunc(timeout, func() { w.cancel(errSilent) })
	w.timer.Stop()
	return w
}

func (w *watchdog) arm() { w.timer.Reset(w.timeout) }

// disarm stops the timer. It returns err, or errSilent if the watchdog has caused err.
func (w *watchdog) disarm(err error) error {
	w.timer.Stop()
	if err != nil && errors.Is(context.Cause(w.ctx), errSilent) {
		return fmt.Errorf("%w for %v", errSilent, w.timeout)
	}
	return err
}

func (w *watchdog) release() {
	w.timer.Stop()
	w.cancel(nil)
	w.done()
}

// A watchedBody arms its watchdog during each read.
type watchedBody struct {
	io.ReadCloser
	watchdog *watchdog
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.watchdog.arm()
	n, err := b.ReadCloser.Read(p)
	return n, b.watchdog.disarm(err)
}

func (b *watchedBody) Close() error {
	defer b.watchdog.release()
	return b.ReadCloser.Close()
}
