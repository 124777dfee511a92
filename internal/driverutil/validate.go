package driverutil

import (
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// FieldErrorf returns a [*couchflow.FieldError]. Where the message names another field,
// pass that name as an [errs.Field].
func FieldErrorf(field, format string, args ...any) error {
	return &couchflow.FieldError{Field: field, Err: errs.Errorf(format, args...)}
}

// A Validator collects the errors of a Config, so that its constructor can report them
// together. The zero value is ready to use.
type Validator struct{ found []error }

// Refuse records [FieldErrorf] of its other arguments, if isInvalid is true.
func (v *Validator) Refuse(isInvalid bool, field, format string, args ...any) {
	if isInvalid {
		v.Join(FieldErrorf(field, format, args...))
	}
}

// Add records err as the error of the given field, unless err is nil.
func (v *Validator) Add(field string, err error) {
	if err != nil {
		v.Join(&couchflow.FieldError{Field: field, Err: err})
	}
}

// Join records an error that names its own fields, unless it is nil.
func (v *Validator) Join(err error) {
	if err != nil {
		v.found = append(v.found, err)
	}
}

// Err returns the recorded errors after the name of the package, or nil if there are none.
func (v *Validator) Err(packageName string) error {
	if len(v.found) == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", packageName, errors.Join(v.found...))
}
