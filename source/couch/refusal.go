package couch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A statusError is a reply that was not a success.
type statusError struct {
	status int
	// server is the reply's Server header.
	server string
	// code and reason are the server's name for the error, and its explanation.
	code, reason string
	// foreign is set if the reply is not the server's own, and so says nothing about
	// the database.
	foreign bool
}

func newStatusError(resp *http.Response) *statusError {
	var body struct {
		Error  string
		Reason json.RawMessage
	}
	_ = json.NewDecoder(io.LimitReader(resp.Body, maxReplyBytes)).Decode(&body) // A proxy may answer with anything.
	err := &statusError{status: resp.StatusCode, server: resp.Header.Get("Server"), code: body.Error}
	_ = json.Unmarshal(body.Reason, &err.reason) // It is not always text.

	// A proxy may replace the header, and other services also have a member "error".
	namesProduct := strings.Contains(err.server, "Couch")
	err.foreign = body.Error == "" || body.Reason == nil && !namesProduct
	if resp.StatusCode/100 == 3 {
		err.foreign = true
		err.reason = "redirects are not followed; use the address that it points to, " + httpx.RedirectTarget(resp)
	}
	return err
}

func (e *statusError) Error() string {
	text := fmt.Sprintf("%d %s", e.status, http.StatusText(e.status))
	switch {
	case e.reason != "":
		return fmt.Sprintf("%s: %.200s", text, e.reason)
	case e.foreign:
		return text + ", from a proxy or another service, not from the database server"
	}
	return text
}

// isLockout reports whether the server refuses the account for a while, after too many
// wrong passwords from this address.
func (e *statusError) isLockout() bool {
	return e.status == http.StatusForbidden && strings.Contains(strings.ToLower(e.reason), "temporarily locked")
}

// isMissingSource reports whether the database, or its filter, is not there for this
// account. A CouchDB database that was just created has no members.
func (e *statusError) isMissingSource() bool {
	isNotMember := e.status == http.StatusForbidden && strings.Contains(e.reason, "access this db")
	return e.status == http.StatusNotFound || isNotMember
}

// isAboutDatabase reports whether the reply denies the database itself, and not one of its paths.
func (e *statusError) isAboutDatabase() bool {
	return strings.Contains(e.reason, "Database does not exist") || strings.Contains(e.reason, "access this db")
}

// ownRefusal returns the server's own refusal in err, or nil.
func ownRefusal(err error) *statusError {
	refused, ok := errors.AsType[*statusError](err)
	if !ok || refused.foreign {
		return nil
	}
	return refused
}

// hasStatus reports whether the server itself refused a request with the status.
func hasStatus(err error, status int) bool {
	refused := ownRefusal(err)
	return refused != nil && refused.status == status
}

// refusal classifies a reply that was not a success. Nothing that a source is
// refused is the fault of one document.
func (c *client) refusal(resp *http.Response) error {
	err := newStatusError(resp)
	switch {
	case httpx.Retryable(err.status) || slices.Contains(c.retried, err.status) && !err.isLockout():
		return httpx.Transient(err, resp.Header)
	case err.foreign:
		return notFromServer(err)
	case err.isLockout():
		return c.lockout.begin(err)
	case err.status == http.StatusPreconditionFailed && err.code == "nodedown":
		return couchflow.Transient(err)
	case err.isMissingSource():
		return withCause(err, couchflow.ErrSourceMissing)
	}
	return couchflow.Fatal(err)
}

// notFromServer marks err as caused by a reply that is not the server's own.
func notFromServer(err error) error { return withCause(err, couchflow.ErrNotSource) }

// withCause makes err an instance of cause, with that class, and keeps its message.
func withCause(err, cause error) error { return errs.WithMessage(errors.Join(cause, err), err.Error()) }

// transportError classifies a request that got no reply. A wrong certificate is like any
// other reply that is not the server's own: a proxy shows one while it has no backend.
func transportError(err error) error {
	classified := httpx.TransportError(err)
	if couchflow.ClassOf(classified) == couchflow.ClassFatal && couchflow.ClassOf(err) != couchflow.ClassFatal {
		return notFromServer(classified)
	}
	return classified
}

// tryOptional makes requests that a deployment may not allow. A proxy may pass only GET or
// only some paths, and a hosted server may refuse what it does not have. If they are refused
// before and after a request that works, it returns that refusal as blocked.
func (s *Source) tryOptional(ctx context.Context, try func() error) (blocked, err error) {
	isRefused := func(err error) bool {
		refused, ok := errors.AsType[*statusError](err)
		return ok && couchflow.ClassOf(err) == couchflow.ClassFatal && refused.status/100 == 4 && !refused.isAboutDatabase()
	}
	if err := try(); !isRefused(err) {
		return nil, err
	}
	if _, err := s.state(ctx); err != nil {
		return nil, err
	}
	err = try()
	if isRefused(err) {
		return err, nil
	}
	return nil, err
}
