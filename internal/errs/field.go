package errs

import (
	"fmt"
	"slices"
)

// A Field is the Go name of a Config field. As an argument of [Errorf], it lets
// the message be shown with the field's config key instead.
type Field string

// A FormattedError remembers which of its arguments are names of fields.
type FormattedError struct {
	format string
	args   []any
	err    error
}

// Errorf is [fmt.Errorf] for a message whose arguments may be of type [Field].
func Errorf(format string, args ...any) error {
	return &FormattedError{format: format, args: args, err: fmt.Errorf(format, args...)}
}

func (e *FormattedError) Error() string { return e.err.Error() }

func (e *FormattedError) Unwrap() error { return e.err }

// Renamed returns the message with each field under the name that rename gives it.
func (e *FormattedError) Renamed(rename func(goName string) string) string {
	args := slices.Clone(e.args)
	for i, arg := range args {
		if field, isField := arg.(Field); isField {
			args[i] = rename(string(field))
		}
	}
	return fmt.Errorf(e.format, args...).Error()
}
