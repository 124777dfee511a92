package couchflow

import "fmt"

// A FieldError reports one invalid field of a Config or a mapping. A constructor that
// finds several returns them joined with [errors.Join].
//
// In a job that comes from config, the error is reported at the key that set the field.
type FieldError struct {
	// Field is the Go name of the field, such as "URL", or "Batch.MaxDocs" for a nested one.
	Field string
	// Line is the line of the file that holds the field, or 0 if there is no file.
	Line int
	// Err says what is wrong with the field, without repeating its name.
	Err error
}

// Error returns the line and the field, as far as they are known, and then the cause.
func (e *FieldError) Error() string {
	message := e.Err.Error()
	if e.Field != "" {
		message = e.Field + ": " + message
	}
	if e.Line > 0 {
		message = fmt.Sprintf("line %d: %s", e.Line, message)
	}
	return message
}

// Unwrap returns Err.
func (e *FieldError) Unwrap() error { return e.Err }
