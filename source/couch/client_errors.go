package couch

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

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
	// isForeign is set if the reply is not the server's own, and so says nothing about
	// the database.
	isForeign bool
}

func newStatusError(resp *http.Response) *statusError {
	var body struct {
		Error  string
		Reason json.RawMessage
	}
	_ = json.NewDecoder(io.LimitReader(resp.Body, maxReplyBytes)).Decode(&body) // A proxy may answer with anything.
	err := &statusError{status: resp.StatusCode, server: resp.Header.Get("Server"), code: body.Error}
	_ = json.Unmarshal(body.Reason, &err.reason) // The reason is not always text.

	// A proxy may replace the header, and other services also have a member "error".
	namesProduct := strings.Contains(err.server, "Couch")
	err.isForeign = body.Error == "" || body.Reason == nil && !namesProduct
	if resp.StatusCode/100 == 3 {
		err.isForeign = true
		err.reason = "redirects are not followed; use the address that it points to, " + httpx.RedirectTarget(resp)
	}
	return err
}

func (e *statusError) Error() string {
	text := fmt.Sprintf("%d %s", e.status, http.StatusText(e.status))
	switch {
	case e.reason != "":
		return fmt.Sprintf("%s: %.200s", text, e.reason)
	case e.isForeign:
		return text + ", from a proxy or another service, not from the database server"
	}
	return text
}

// isLockout reports whether the server refuses the account for a while, after too many
// wrong passwords from this address.
func (e *statusError) isLockout() bool {
	return e.status == http.StatusForbidden && strings.Contains(strings.ToLower(e.reason), "temporarily locked")
}

// isAboutDatabase reports whether the reply denies the database itself, and not one of its paths.
func (e *statusError) isAboutDatabase() bool {
	return strings.Contains(e.reason, "Database does not exist") || strings.Contains(e.reason, "access this db")
}

// absenceReason matches what CouchDB and Sync Gateway say of a database or a collection that they do not have.
var absenceReason = regexp.MustCompile(`^(Database does not exist|no such database|keyspace .* not found)`)

// deniesExistence reports whether the reply says that there is no such keyspace.
func (e *statusError) deniesExistence() bool {
	return e.status == http.StatusNotFound && absenceReason.MatchString(e.reason)
}

// serverError returns the reply in err if it came from the database server itself, or else nil.
func serverError(err error) *statusError {
	reply, ok := errors.AsType[*statusError](err)
	if !ok || reply.isForeign {
		return nil
	}
	return reply
}

// hasStatus reports whether the server itself refused a request with the status.
func hasStatus(err error, status int) bool {
	reply := serverError(err)
	return reply != nil && reply.status == status
}

// remedy returns what a person can do about a server that refuses or ignores a request, or "".
func remedy(err error) string {
	reply := serverError(err)
	switch {
	case errors.Is(err, errSilent) && errs.NetworkRemedy(err) == "":
		return "check the scheme, the host, the port and any firewall"
	case reply == nil:
		return ""
	case reply.isLockout():
		return "correct the password, and wait a few minutes"
	case reply.status == http.StatusUnauthorized:
		return "give the right user name and password"
	case reply.status == http.StatusForbidden:
		return "let the account read that database, or use another account"
	case reply.status == http.StatusNotFound && reply.isAboutDatabase():
		return "correct the name of the database"
	}
	return ""
}

// classifyStatus returns the error for a reply that was not a success. The error is never a
// rejection, since no refusal of a source's request is the fault of one document.
func (c *client) classifyStatus(resp *http.Response) error {
	err := newStatusError(resp)
	isNotMember := err.status == http.StatusForbidden && strings.Contains(err.reason, "access this db")
	switch {
	case httpx.Retryable(err.status) || slices.Contains(c.retryStatuses, err.status) && !err.isLockout():
		return httpx.Transient(err, resp.Header)
	case err.isForeign:
		return notFromServer(err)
	case err.isLockout():
		return c.lockout.begin(err)
	case err.status == http.StatusPreconditionFailed && err.code == "nodedown":
		return couchflow.Transient(err)
	case err.status == http.StatusNotFound, isNotMember: // A CouchDB database that was just created has no members.
		return withCause(err, couchflow.ErrSourceMissing)
	}
	return couchflow.Fatal(err)
}

// notFromServer marks err as caused by a reply that is not the server's own.
func notFromServer(err error) error { return withCause(err, couchflow.ErrNotSource) }

// withCause makes err an instance of cause, with that class, and keeps its message.
func withCause(err, cause error) error { return errs.WithMessage(errors.Join(cause, err), err.Error()) }

// transportError classifies a request that got no reply. A wrong certificate is like any
// other reply that is not the server's own: a proxy shows such a certificate while it has no backend.
func transportError(err error) error {
	classified := httpx.TransportError(err)
	if couchflow.ClassOf(classified) == couchflow.ClassFatal && couchflow.ClassOf(err) != couchflow.ClassFatal {
		return notFromServer(classified)
	}
	return classified
}

// The longest wait is above the five minutes for which CouchDB locks an account out.
const (
	firstLockoutWait   = 5 * time.Second
	longestLockoutWait = 6 * time.Minute
)

// A lockout holds back all of a client's requests while the server has locked its account
// out. The wait doubles with each refusal, so it outlasts even a lockout that every
// request starts again.
type lockout struct {
	mu      sync.Mutex
	refusal error
	wait    time.Duration // zero unless the last answer was a refusal
	until   time.Time
}

// begin records the server's refusal, and returns the error for it.
func (l *lockout) begin(refusal error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !time.Now().Before(l.until) { // Otherwise the request was already on its way.
		l.refusal = refusal
		l.wait = min(max(2*l.wait, firstLockoutWait), longestLockoutWait)
		l.until = time.Now().Add(l.wait)
	}
	return l.errorLocked()
}

// check returns an error if no request may be made yet.
func (l *lockout) check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().Before(l.until) {
		return l.errorLocked()
	}
	return nil
}

// end records that the server has accepted a request.
func (l *lockout) end() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wait = 0
}

func (l *lockout) errorLocked() error {
	err := fmt.Errorf("%w; a client at this address has used a wrong password for the account, and the lockout will pass", l.refusal)
	return couchflow.RetryAfter(err, time.Until(l.until))
}
