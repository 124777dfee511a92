package blob

import (
	"errors"
	"fmt"
)

// ErrNotFound reports that an object does not exist.
var ErrNotFound = errors.New("no such object")

// A Reason says why a store failed. It is the class label of cloud_errors_total.
type Reason string

// The reasons. A rate limit, a server error and a lost connection are transient. The others
// are fatal, unless the store marks the error with couchflow.Reject, as specific to one object.
const (
	ReasonAuth         Reason = "auth"
	ReasonAccessDenied Reason = "access_denied"
	ReasonNoBucket     Reason = "not_found"
	ReasonRateLimit    Reason = "rate_limit"
	ReasonServerError  Reason = "server_error"
	ReasonConnection   Reason = "connection"
	ReasonClientError  Reason = "client_error"
)

// An Error is a failure of a store. Find it with [errors.As].
type Error struct {
	Reason Reason
	// Status is the HTTP status, and Code is the provider's error code, if there are any.
	Status int
	Code   string
	Err    error
}

// Error returns the reason and the cause.
func (e *Error) Error() string { return fmt.Sprintf("%s: %v", e.Reason, e.Err) }

// Unwrap returns the cause, which may be the SDK's error.
func (e *Error) Unwrap() error { return e.Err }
