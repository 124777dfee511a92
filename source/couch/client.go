package couch

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/httpx"
)

// maxReplyBytes bounds the replies that are read whole, none of which holds a
// document.
const maxReplyBytes = 1 << 20

// A client makes the requests to one server, and classifies their failures.
type client struct {
	server             string
	username, password string
	http               *http.Client
	own                *http.Transport // nil if the user brought a client
	patience           time.Duration   // how long the server may be silent
	feeds              atomic.Int32
}

func newClient(server string, cfg Config) *client {
	c := &client{server: server, username: cfg.Username, password: cfg.Password, http: cfg.Client, patience: 3 * cfg.Heartbeat}
	if c.http == nil {
		c.own = httpx.NewTransport(nil, 16)
		c.http = &http.Client{Transport: c.own}
	}
	c.http = httpx.WithoutRedirects(c.http)
	return c
}

// keepAlive lets the client's own connections be reused until release is called.
// Without it each is closed after one request, so none outlives a run.
func (c *client) keepAlive() (release func()) {
	c.feeds.Add(1)
	return sync.OnceFunc(func() {
		if c.feeds.Add(-1) == 0 && c.own != nil {
			c.own.CloseIdleConnections()
		}
	})
}

type request struct {
	method string
	path   string // escaped, from the server's root
	query  url.Values
	body   any // sent as JSON unless nil
}

// A statusError is a reply that was not a success.
type statusError struct {
	status int
	Code   string `json:"error"`
	Reason string `json:"reason"`
}

func (e *statusError) Error() string {
	text := fmt.Sprintf("%d %s", e.status, http.StatusText(e.status))
	if e.Reason != "" {
		text += fmt.Sprintf(": %.200s", e.Reason)
	}
	return text
}

func hasStatus(err error, status int) bool {
	refusal, ok := errors.AsType[*statusError](err)
	return ok && refusal.status == status
}

func (c *client) wrap(r request, err error) error {
	return fmt.Errorf("couch: %s %s%s: %w", r.method, c.server, r.path, err)
}

// do returns a successful response, whose body fails if the server falls silent.
func (c *client) do(ctx context.Context, r request) (*http.Response, error) {
	dog := newWatchdog(ctx, c.patience)
	resp, err := c.send(dog, r)
	if err != nil {
		dog.release()
		return nil, c.wrap(r, err)
	}
	resp.Body = &watchedBody{ReadCloser: resp.Body, dog: dog}
	if resp.StatusCode/100 != 2 {
		defer func() { _ = resp.Body.Close() }()
		return nil, c.wrap(r, refusal(resp))
	}
	return resp, nil
}

func (c *client) send(dog *watchdog, r request) (resp *http.Response, err error) {
	var body io.Reader
	if r.body != nil {
		encoded, err := json.Marshal(r.body)
		if err != nil {
			return nil, couchflow.Fatal(err)
		}
		body = bytes.NewReader(encoded)
	}
	req, err := http.NewRequestWithContext(dog.ctx, r.method, c.server+r.path, body)
	if err != nil {
		return nil, couchflow.Fatal(err)
	}
	req.Close = c.own != nil && c.feeds.Load() == 0
	req.URL.RawQuery = r.query.Encode()
	req.Header.Set("Accept", "application/json")
	req.Header.Set("User-Agent", "couchflow")
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	if c.username != "" {
		req.SetBasicAuth(c.username, c.password)
	}
	dog.arm()
	resp, err = c.http.Do(req)
	return resp, dog.disarm(httpx.TransportError(err))
}

// refusal classifies a reply that was not a success. Nothing that a source is
// refused is the fault of one document.
func refusal(resp *http.Response) error {
	err := &statusError{status: resp.StatusCode}
	_ = json.NewDecoder(io.LimitReader(resp.Body, maxReplyBytes)).Decode(err) // A proxy may answer with HTML.
	switch {
	case httpx.Retryable(resp.StatusCode):
		return httpx.Transient(err, resp.Header)
	case resp.StatusCode/100 == 3:
		err.Reason = "redirects are not followed; use the address that it points to, " + httpx.RedirectTarget(resp)
	}
	return couchflow.Fatal(err)
}

// call makes a request and decodes the reply into out.
func (c *client) call(ctx context.Context, r request, out any) error {
	resp, err := c.do(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	reply, err := io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	if err != nil {
		return c.wrap(r, err)
	}
	if err := json.Unmarshal(reply, out); err != nil {
		err = fmt.Errorf("the reply (%s) is not what a database would send: %w", resp.Header.Get("Content-Type"), err)
		if !bytes.HasPrefix(bytes.TrimSpace(reply), []byte("{")) && len(reply) > 0 {
			err = couchflow.Fatal(err) // Another service, not a reply that was cut.
		}
		return c.wrap(r, err)
	}
	return nil
}
