package blobkit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A Reply is a store's error response to a request.
type Reply struct {
	Status int
	Header http.Header
	Code   string
	// Detail is added to the error. The SDK's own text is not, since some SDKs
	// show the URL, with its signature.
	Detail string
	// Reason, if it is set, overrides the one that Status implies.
	Reason blob.Reason
	// IsObjectSpecific is set if the request would succeed for other objects.
	IsObjectSpecific bool
	// UploadLost is set if the store no longer has an upload or its parts. That is a
	// server error, and only a new upload can cure it.
	UploadLost bool
}

// Classify returns the reply as a classified [*blob.Error]. cause is the SDK's error, or nil.
func (r Reply) Classify(cause error) error {
	text := strconv.Itoa(r.Status) + " " + cmp.Or(r.Code, http.StatusText(r.Status))
	if detail, _, _ := strings.Cut(strings.TrimSpace(r.Detail), "\n"); detail != "" {
		text += ": " + detail[:min(len(detail), 300)]
	}
	if r.Status == http.StatusRequestEntityTooLarge && r.Code == "" {
		text += " (if a proxy is in front of the store, raise its limit on a request's body, such as nginx's client_max_body_size)"
	}
	if r.UploadLost {
		r.Reason = blob.ReasonServerError
	}
	reason := cmp.Or(r.Reason, reasonOfStatus(r.Status))
	err := &blob.Error{Reason: reason, Status: r.Status, Code: r.Code, Err: errs.WithMessage(cause, text)}
	switch {
	case isTransient(err.Reason):
		return httpx.Transient(&transientReply{error: err, header: r.Header, uploadLost: r.UploadLost}, r.Header)
	case r.IsObjectSpecific || r.Status == http.StatusRequestEntityTooLarge || r.Status == http.StatusRequestURITooLong:
		return couchflow.Reject(err)
	}
	return couchflow.Fatal(err)
}

func reasonOfStatus(status int) blob.Reason {
	switch {
	case status == http.StatusUnauthorized:
		return blob.ReasonAuth
	case status == http.StatusForbidden:
		return blob.ReasonAccessDenied
	case status == http.StatusNotFound:
		return blob.ReasonNoBucket
	case status == http.StatusTooManyRequests:
		return blob.ReasonRateLimit
	case status == http.StatusRequestTimeout:
		return blob.ReasonConnection
	case httpx.Retryable(status), status/100 == 2: // The reply was cut short, or is an error all the same.
		return blob.ReasonServerError
	}
	return blob.ReasonClientError
}

// ClassifyNoReply classifies the error of a request that the store did not answer. A login error
// keeps its class, and the caller's cancellation is returned as such.
func ClassifyNoReply(ctx context.Context, err error) error {
	if known, ok := errors.AsType[*loginFailure](err); ok {
		return known.error
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return &blob.Error{Reason: blob.ReasonConnection, Err: httpx.TransportError(err)}
}

func isTransient(r blob.Reason) bool {
	return r == blob.ReasonRateLimit || r == blob.ReasonServerError || r == blob.ReasonConnection
}

// Classify marks a store's error as fatal if its reason is not transient, unless it has a class already.
func Classify(err error) error {
	if failure, ok := errors.AsType[*blob.Error](err); !ok || isTransient(failure.Reason) {
		return err
	}
	// The first class that is found counts, so the second is only a fallback.
	if couchflow.ClassOf(errors.Join(err, couchflow.Fatal(err))) == couchflow.ClassFatal {
		return couchflow.Fatal(err)
	}
	return err
}

// ReasonOf returns the reason of a store's error, or "" for any other error.
func ReasonOf(err error) blob.Reason {
	if failure, ok := errors.AsType[*blob.Error](err); ok {
		return failure.Reason
	}
	return ""
}

// RejectObject returns an error that rejects one object, without a request having been made.
func RejectObject(err error) error {
	return couchflow.Reject(&blob.Error{Reason: blob.ReasonClientError, Err: err})
}

// ConfigError returns a fatal error for settings with which every object would fail.
func ConfigError(err error) error {
	return couchflow.Fatal(&blob.Error{Reason: blob.ReasonClientError, Err: err})
}

// A loginFailure carries the result of [LoginTracker.Classify] through an SDK, which wraps it.
type loginFailure struct{ error }

// A LoginTracker classifies the errors of getting credentials. If there are none, an SDK's default
// chain ends by failing to reach a metadata service. That counts as a network failure only
// after a first success. The zero value is ready.
type LoginTracker struct{ succeeded atomic.Bool }

// Classify returns nil for nil, and otherwise an error for [ClassifyNoReply] to find. status is the
// HTTP status of the token service, or 0. isExplicit is false if the provider is only
// the end of a default chain.
func (l *LoginTracker) Classify(ctx context.Context, err error, status int, isExplicit bool) error {
	_, unanswered := errors.AsType[*url.Error](err)
	switch {
	case err == nil:
		l.succeeded.Store(true)
		return nil
	case ctx.Err() != nil:
		return err
	case httpx.Retryable(status) || status == 0 && (l.succeeded.Load() || isExplicit && unanswered):
		return &loginFailure{&blob.Error{Reason: blob.ReasonConnection, Err: fmt.Errorf("get credentials: %w", err)}}
	}
	return &loginFailure{LoginError(err)}
}

// LoginError returns a fatal error for credentials that cannot be obtained.
func LoginError(err error) error {
	return couchflow.Fatal(&blob.Error{Reason: blob.ReasonAuth, Err: fmt.Errorf("get credentials: %w", err)})
}

// IsLoginError reports whether err came from getting credentials. Any HTTP response in it is
// then not the store's.
func IsLoginError(err error) bool {
	_, ok := errors.AsType[*loginFailure](err)
	return ok
}
