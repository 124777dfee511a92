package errs

import (
	"context"
	"errors"
	"net"
	"strings"
)

// WithRemedies appends to each of the failures that err joins what remedy returns for it, unless that is "".
func WithRemedies(err error, remedy func(error) string) error {
	var failures []error
	for _, failure := range Split(err) {
		if advice := remedy(failure); advice != "" {
			failure = WithMessage(failure, strings.TrimSuffix(failure.Error(), ".")+"; "+advice)
		}
		failures = append(failures, failure)
	}
	if len(failures) == 1 {
		return failures[0]
	}
	return errors.Join(failures...)
}

// Split returns the errors that [errors.Join] has joined in err, at any depth. An error
// with a message of its own stays whole. Split returns nil for nil.
func Split(err error) []error {
	if err == nil {
		return nil
	}
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok || errors.Join(joined.Unwrap()...).Error() != err.Error() {
		return []error{err}
	}
	var parts []error
	for _, part := range joined.Unwrap() {
		parts = append(parts, Split(part)...)
	}
	return parts
}

// NetworkRemedy returns what a person can do about a server that cannot be reached, or "" for any other error.
func NetworkRemedy(err error) string {
	_, isUnresolved := errors.AsType[*net.DNSError](err)
	connection, isFromConnection := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, context.Canceled):
		return ""
	case isUnresolved:
		return "correct the host name"
	case anyInTree(err, isTimeout):
		return "the server did not answer in time, so check the scheme, the host, the port and any firewall"
	case isFromConnection && connection.Op == "dial":
		return "start the server, or correct the host and the port"
	}
	return ""
}
