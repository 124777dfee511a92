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

// A Reply is a store's refusal of a request.
type Reply struct {
	Status int
	Header http.Header
	Code   string
	// Detail is added to the error. The SDK's own text is not, since some of them
	// show the URL, with its signature.
	Detail string
	// Reason, if it is set, overrides the one that Status implies.
	Reason blob.Reason
	// OneObject is set if other objects would not be refused so.
	OneObject bool
	// UploadLost is set if the store no longer has an upload or its parts. That is a
	// server's error which only a new upload can cure.
	UploadLost bool
}

// Error classifies a reply, of which cause is the SDK's error, or nil.
func (r Reply) Error(cause error) error {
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
	err := &blob.Error{Reason: cmp.Or(r.Reason, reasonOfStatus(r.Status)), Status: r.Status, Code: r.Code, Err: errs.WithMessage(cause, text)}
	switch {
	case mayPass(err.Reason):
		return httpx.Transient(&transientReply{error: err, header: r.Header, uploadLost: r.UploadLost}, r.Header)
	case r.OneObject || r.Status == http.StatusRequestEntityTooLarge || r.Status == http.StatusRequestURITooLong:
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

// NoReply classifies an error that is not a Reply. One that is classified
// already, or comes of the caller's cancellation, stays as it is.
func NoReply(ctx context.Context, err error) error {
	if known, ok := errors.AsType[*classified](err); ok {
		return known.error
	} else if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return &blob.Error{Reason: blob.ReasonConnection, Err: httpx.TransportError(err)}
}

func mayPass(r blob.Reason) bool {
	return r == blob.ReasonRateLimit || r == blob.ReasonServerError || r == blob.ReasonConnection
}

// Classify gives the class of its reason to a store's error that has none.
func Classify(err error) error {
	failure, ok := errors.AsType[*blob.Error](err)
	if !ok || mayPass(failure.Reason) {
		return err
	}
	// The first class that is found counts, so the second is only a fallback.
	if couchflow.ClassOf(errors.Join(err, couchflow.Fatal(err))) == couchflow.ClassFatal {
		return couchflow.Fatal(err)
	}
	return err
}

// Existence remembers that a bucket exists, for a store whose 404 does not say
// whether it is about the object. The zero value is ready.
type Existence struct{ known atomic.Bool }

// Confirm fails if check does, unless that is denied: a missing bucket denies nothing.
func (e *Existence) Confirm(check func() error) error {
	if e.known.Load() {
		return nil
	}
	err := check()
	if refusal, ok := errors.AsType[*blob.Error](err); err != nil && (!ok || refusal.Reason != blob.ReasonAccessDenied) {
		return err
	}
	e.known.Store(true)
	return nil
}

// Rejection is for an object that no request was made for.
func Rejection(err error) error {
	return couchflow.Reject(&blob.Error{Reason: blob.ReasonClientError, Err: err})
}

// SetUpError is for a request that no object could make.
func SetUpError(err error) error {
	return couchflow.Fatal(&blob.Error{Reason: blob.ReasonClientError, Err: err})
}

// classified carries a final error through an SDK, which wraps it.
type classified struct{ error }

// A Login judges the attempts to get credentials. Where there are none, a default
// chain ends by failing to reach a metadata service, which passes for a failing
// network only after a first success. The zero value is ready.
type Login struct{ succeeded atomic.Bool }

// Judge returns nil for nil, and else an error for [NoReply] to find. isNamed is
// set if the source of the credentials was chosen, and is not the end of a chain.
func (l *Login) Judge(ctx context.Context, err error, status int, isNamed bool) error {
	_, unanswered := errors.AsType[*url.Error](err)
	switch {
	case err == nil:
		l.succeeded.Store(true)
		return nil
	case ctx.Err() != nil:
		return err
	case httpx.Retryable(status) || status == 0 && (l.succeeded.Load() || isNamed && unanswered):
		return &classified{&blob.Error{Reason: blob.ReasonConnection, Err: fmt.Errorf("get credentials: %w", err)}}
	}
	return &classified{LoginError(err)}
}

// LoginError is for credentials that cannot be had.
func LoginError(err error) error {
	return couchflow.Fatal(&blob.Error{Reason: blob.ReasonAuth, Err: fmt.Errorf("get credentials: %w", err)})
}

// IsLogin reports whether err came from [Login.Judge], and so any reply in it is
// not the store's.
func IsLogin(err error) bool {
	_, ok := errors.AsType[*classified](err)
	return ok
}
