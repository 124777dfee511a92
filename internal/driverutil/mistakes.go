package driverutil

import (
	"errors"
	"fmt"
)

// A List is ready to use.
type List []error

// If notes a mistake if wrong is true.
func (l *List) If(wrong bool, text string) {
	if wrong {
		*l = append(*l, errors.New(text))
	}
}

// Add notes err, unless it is nil.
func (l *List) Add(err error) {
	if err != nil {
		*l = append(*l, err)
	}
}

// Note notes err, unless it is nil, as a mistake in the named field.
func (l *List) Note(field string, err error) {
	if err != nil {
		l.Add(fmt.Errorf("%s: %w", field, err))
	}
}

// Err returns them all, after the name of a package, or nil.
func (l *List) Err(pkg string) error {
	if len(*l) == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", pkg, errors.Join(*l...))
}
