// Package errs holds the error helpers that the engine and the drivers share.
// It does not import the root package, so the root package can import it.
package errs

import (
	"errors"
	"sync/atomic"
	"time"
)

// WithMessage returns an error that has the given message and wraps cause.
func WithMessage(cause error, message string) error { return messageError{cause, message} }

type messageError struct {
	cause   error
	message string
}

func (e messageError) Error() string { return e.message }

func (e messageError) Unwrap() error { return e.cause }

// Marshalable wraps err so that JSON encodes it as its message. It returns nil for nil.
func Marshalable(err error) error {
	if _, isWrapped := err.(marshalableError); err == nil || isWrapped { //nolint:errorlint // Only the outermost error is encoded.
		return err
	}
	return marshalableError{err}
}

type marshalableError struct{ error }

func (e marshalableError) Unwrap() error { return e.error }

func (e marshalableError) MarshalText() ([]byte, error) { return []byte(e.Error()), nil }

type postponedError struct {
	error
	delay time.Duration
}

func (e *postponedError) Unwrap() error { return e.error }

// Postpone marks the transient failure of one change as a wait, which delays no other change.
// The pipeline sets no limit on such waits, so the driver must.
func Postpone(err error, delay time.Duration) error { return &postponedError{err, delay} }

// PostponedFor returns the delay that [Postpone] put on err, and whether there is one.
func PostponedFor(err error) (time.Duration, bool) {
	postponed, ok := errors.AsType[*postponedError](err)
	if !ok {
		return 0, false
	}
	return postponed.delay, true
}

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
