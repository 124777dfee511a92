package errs

import (
	"errors"
	"sync/atomic"
)

// An RetryObserver is told what the pipeline does about it.
type RetryObserver struct {
	Err error
	// Retried is called before another attempt, and Exhausted, unless it is nil,
	// when there is none. Only the first decision counts, though the error may be
	// judged again for each change of a batch.
	Retried, Exhausted func()

	noted atomic.Bool
}

func (e *RetryObserver) Error() string { return e.Err.Error() }

func (e *RetryObserver) Unwrap() error { return e.Err }

// NotifyRetry tells the RetryObserver in err, if there is one, whether it will be retried.
func NotifyRetry(err error, retried bool) {
	switch e, ok := errors.AsType[*RetryObserver](err); {
	case !ok || e.noted.Swap(true):
	case retried:
		e.Retried()
	case e.Exhausted != nil:
		e.Exhausted()
	}
}
