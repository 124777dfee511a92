package errs

import (
	"errors"
	"sync/atomic"
)

// A RetryObserver is an error that learns whether the pipeline retries it.
type RetryObserver struct {
	Err error
	// Retried is called before another attempt, and Exhausted, unless it is nil,
	// when there is none. Only the first decision counts, though the error may be
	// judged again for each change of a batch.
	Retried, Exhausted func()

	wasNotified atomic.Bool
}

func (e *RetryObserver) Error() string { return e.Err.Error() }

func (e *RetryObserver) Unwrap() error { return e.Err }

// NotifyRetry tells the RetryObserver in err, if there is one, whether err will be retried.
func NotifyRetry(err error, willRetry bool) {
	observer, ok := errors.AsType[*RetryObserver](err)
	if !ok || observer.wasNotified.Swap(true) {
		return
	}
	if willRetry {
		observer.Retried()
	} else if observer.Exhausted != nil {
		observer.Exhausted()
	}
}
