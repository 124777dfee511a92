package errs

import "errors"

type originError struct{ error }

func (e originError) Unwrap() error { return e.error }

// OfOrigin marks a sink's fatal failure of one change as a problem of that change's origin. A job
// with many origins then halts only that origin.
func OfOrigin(err error) error { return originError{err} }

// IsOfOrigin reports whether err has the mark of [OfOrigin].
func IsOfOrigin(err error) bool {
	_, ok := errors.AsType[originError](err)
	return ok
}
