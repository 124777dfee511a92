package couch

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// maxReplyBytes bounds the replies that hold no document.
const maxReplyBytes = 1 << 20

// A client makes the requests to one server, and classifies their failures.
type client struct {
	address   string
	session   *session        // nil unless cookies are used
	http      *http.Client    // adds the credentials, and renews them
	anonymous *http.Client    // adds no credentials
	own       *http.Transport // nil if the user brought a client
	patience  time.Duration   // how long the server may be silent
	retried   []int
	// sendsPassword is set if every request has the same password.
	sendsPassword bool
	lockout       lockout
	users         atomic.Int32
}

func newClient(address string, cfg Config) *client {
	c := &client{address: address, patience: 3 * cfg.Heartbeat, retried: slices.Clone(cfg.RetryStatuses)}
	base := cfg.Client
	if base == nil {
		c.own = httpx.NewTransport(cfg.TLS, 48)
		c.own.ReadBufferSize = 16 << 10 // Its replies are large, unlike those to a sink.
		base = &http.Client{Transport: c.own}
	}
	credentials := cfg.login().Source()
	if cfg.Session || cfg.SessionCookie != "" {
		c.session = newSession(c, cfg)
		credentials = c.session
	}
	c.sendsPassword = cfg.Username != "" && c.session == nil
	c.anonymous = httpx.WithoutRedirects(httpx.WithTraceContext(base))
	c.http = httpauth.Client(c.anonymous, credentials)
	return c
}

// keepAlive keeps the client's own connections until release is called. Each
// request and each feed does, so none outlives a run, even one still dialling.
func (c *client) keepAlive() (release func()) {
	c.users.Add(1)
	return sync.OnceFunc(func() {
		if c.users.Add(-1) == 0 && c.own != nil {
			c.own.CloseIdleConnections()
		}
	})
}

type request struct {
	method   string
	path     string // escaped, from the server's root
	query    url.Values
	body     any           // sent as JSON unless nil
	accept   string        // the default is JSON
	encoding string        // an Accept-Encoding, with which the reply is not decompressed
	patience time.Duration // the default is the client's
	last     bool          // the connection is not to be used again
	// isProbe is set if the same request is made again and again, to see whether its answer changes.
	isProbe bool
	// searchLimit, if set, is how long the response may go on without a row.
	searchLimit time.Duration
	// exchange, if set, makes the request in place of the HTTP client.
	exchange func(*http.Request) (*http.Response, error)
}

func (c *client) wrap(r request, err error) error {
	return fmt.Errorf("couch: %s %s%s: %w", r.method, c.address, r.path, err)
}

// do returns a successful response, whose body fails if the server falls silent.
func (c *client) do(ctx context.Context, r request) (*http.Response, error) {
	if err := c.lockout.check(); err != nil {
		return nil, c.wrap(r, err)
	}
	resp, err := c.send(ctx, r)
	if err != nil {
		return nil, err
	}
	c.lockout.end()
	c.session.keepCookie(resp)
	return resp, nil
}

func (c *client) send(ctx context.Context, r request) (sent *http.Response, err error) {
	dog := newWatchdog(ctx, cmp.Or(r.patience, c.patience), c.keepAlive())
	defer func() {
		if sent == nil { // Also after a panic in the user's Token, Credentials or Client.
			dog.release()
		}
		if err != nil {
			err = c.wrap(r, err)
		}
	}()
	dog.arm()
	req, err := c.newRequest(dog.ctx, r)
	if err != nil {
		return nil, dog.disarm(err)
	}
	if r.exchange == nil {
		r.exchange = c.http.Do
	}
	resp, err := r.exchange(req)
	if err = dog.disarm(transportError(err)); err != nil {
		return nil, err
	}
	resp.Body = &watchedBody{ReadCloser: resp.Body, dog: dog}
	if resp.StatusCode >= 300 {
		defer func() { _ = resp.Body.Close() }()
		return nil, c.refusal(resp)
	}
	return resp, nil
}

func (c *client) newRequest(ctx context.Context, r request) (*http.Request, error) {
	var body io.Reader
	if r.body != nil {
		encoded, err := json.Marshal(r.body)
		if err != nil {
			return nil, couchflow.Fatal(err)
		}
		body = bytes.NewReader(encoded)
	}
	req, err := http.NewRequestWithContext(ctx, r.method, c.address+r.path, body)
	if err != nil {
		return nil, couchflow.Fatal(err)
	}
	req.URL.RawQuery, req.Close = r.query.Encode(), r.last
	req.Header.Set("Accept", cmp.Or(r.accept, "application/json"))
	req.Header.Set("User-Agent", "couchflow")
	if r.isProbe {
		req.Header.Set("Cache-Control", "no-cache")
	}
	if r.encoding != "" {
		req.Header.Set("Accept-Encoding", r.encoding)
	}
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	return req, nil
}

// read makes a request and returns the whole reply.
func (c *client) read(ctx context.Context, r request, limit int) ([]byte, error) {
	resp, err := c.do(ctx, r)
	if err != nil {
		return nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	reply, err := readAtMost(resp.Body, limit)
	if err != nil {
		return nil, c.wrap(r, err)
	}
	return reply, nil
}

func readAtMost(r io.Reader, limit int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if len(data) > limit {
		return nil, tooLarge(limit)
	}
	return data, err
}

func tooLarge(limit int) error {
	return couchflow.Fatal(fmt.Errorf("a row or reply is larger than the limit of %d MiB", limit>>20))
}

// call makes a request and decodes the reply into out.
func (c *client) call(ctx context.Context, r request, out any) error {
	reply, err := c.read(ctx, r, maxReplyBytes)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(reply, out); err != nil {
		err = fmt.Errorf("the reply is not what a database would send: %w", err)
		if !bytes.HasPrefix(bytes.TrimSpace(reply), []byte("{")) && len(reply) > 0 {
			err = notFromServer(err) // Another service, not a reply that was cut.
		}
		return c.wrap(r, err)
	}
	return nil
}
