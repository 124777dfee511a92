// Package postpone lets a driver hand a change back to the pipeline, to be tried again
// later without using up one of its attempts.
package postpone

import (
	"errors"
	"time"
)

type postponedError struct {
	error
	delay time.Duration
}

func (e *postponedError) Unwrap() error { return e.error }

// Mark marks the transient failure of one change as a wait, which delays no other change.
// The pipeline sets no limit on such waits, so the driver must.
func Mark(err error, delay time.Duration) error { return &postponedError{err, delay} }

// Delay returns the delay that [Mark] put on err, and whether there is one.
func Delay(err error) (time.Duration, bool) {
	postponed, ok := errors.AsType[*postponedError](err)
	if !ok {
		return 0, false
	}
	return postponed.delay, true
}
