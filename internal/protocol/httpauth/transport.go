package httpauth

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"sync/atomic"

	"github.com/couchflow/couchflow"
)

// maxRefusalBytes is how much of the body of a 401 is kept.
const maxRefusalBytes = 64 << 10

var errStreamRefused = errors.New("401 Unauthorized: the credentials were renewed, and the upload must start again")

// An Error is the failure of a request for want of usable credentials. It has the
// text and the class of its cause.
type Error struct{ cause error }

func (e *Error) Error() string { return e.cause.Error() }

func (e *Error) Unwrap() error { return e.cause }

// Client returns a copy of client that adds the source's credentials to every
// request, or client itself if source is nil. Redirected requests get the
// credentials too, so client must not follow a redirect to another server.
//
// After a 401 the copy renews the credentials and repeats the request once. It
// returns the 401 if there is nothing else to try. If the request's body is a
// stream, it fails with a transient [*Error], so that the caller sends it again.
func Client(client *http.Client, source Source) *http.Client {
	if source == nil {
		return client
	}
	base := client.Transport
	if base == nil {
		base = http.DefaultTransport
	}
	copied := *client
	copied.Transport = &transport{base: base, source: source}
	return &copied
}

type transport struct {
	base   http.RoundTripper
	source Source

	// renewedForStream is true from the renewal that follows a refused stream until
	// the server accepts an upload. A stream that starts meanwhile is the second try.
	renewedForStream atomic.Bool
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	isSecondStream := t.renewedForStream.Load()
	credentials, err := t.source.Get(req.Context())
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close() // A RoundTripper must, even if it fails.
		}
		return nil, &Error{err}
	}
	resp, err := t.send(req, req.Body, credentials)
	if err != nil || resp.StatusCode != http.StatusUnauthorized || credentials == nil {
		return resp, err
	}

	bufferBody(resp)
	renewed, err := t.source.Renew(req.Context(), credentials)
	if err != nil {
		return nil, &Error{err}
	}
	if renewed == nil {
		return resp, nil
	}
	isUnchanged := renewed.sameAs(credentials)
	if isUnchanged && renewed.Username != "" {
		return resp, nil // A server may lock the account after a few wrong passwords.
	}
	if !hasBody(req) {
		return t.send(req, req.Body, renewed)
	}
	if req.GetBody == nil {
		if isUnchanged || isSecondStream {
			return resp, nil
		}
		t.renewedForStream.Store(true)
		return nil, &Error{couchflow.Transient(errStreamRefused)}
	}
	body, err := req.GetBody()
	if err != nil {
		return nil, err
	}
	return t.send(req, body, renewed)
}

// send sends a copy of req with the given body and credentials.
func (t *transport) send(req *http.Request, body io.ReadCloser, credentials *Credentials) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Body = body
	if credentials != nil {
		credentials.addTo(req)
	}
	resp, err := t.base.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	// Only an upload counts, since a server may let anyone read.
	if hasBody(req) && resp.StatusCode != http.StatusUnauthorized {
		t.renewedForStream.Store(false)
	}
	return resp, nil
}

func hasBody(req *http.Request) bool {
	return req.Body != nil && req.Body != http.NoBody
}

// bufferBody moves the body of resp into memory, which frees its connection for
// the login and for the second try.
func bufferBody(resp *http.Response) {
	if resp.Body == nil { // http.Client allows this of a user's RoundTripper.
		return
	}
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxRefusalBytes)) // The status is enough if the body is cut short.
	_ = resp.Body.Close()
	resp.Body = io.NopCloser(bytes.NewReader(body))
}
