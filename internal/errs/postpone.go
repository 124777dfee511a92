package errs

import (
	"errors"
	"time"
)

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
