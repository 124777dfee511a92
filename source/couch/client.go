package couch

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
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

// maxReplyBytes limits the size of a reply that holds no document.
const maxReplyBytes = 1 << 20

// A client makes the HTTP requests to one server, and classifies their failures.
type client struct {
	address       string
	session       *session        // nil unless cookies are used
	credentials   httpauth.Source // nil if there are none
	authenticated *http.Client    // adds the credentials, and renews them
	anonymous     *http.Client    // adds no credentials
	ownTransport  httpx.Transport // nil if the user supplied a client
	idleTimeout   time.Duration   // how long the server may be silent
	retryStatuses []int
	sendsPassword bool         // every request has the same password
	readsOrigins  bool         // the client is that of a [MultiSource]
	slots         requestSlots // nil unless readsOrigins
	downloadSlots requestSlots
	lockout       lockout
	users         atomic.Int32 // see keepConnections
}

func newClient(address string, db *database) *client {
	cfg := db.cfg
	c := &client{address: address, idleTimeout: 3 * cfg.Heartbeat, retryStatuses: slices.Clone(cfg.RetryStatuses)}
	base := cfg.Client
	if base == nil {
		c.ownTransport = httpx.NewSourceTransport(cfg.TLS)
		base = &http.Client{Transport: c.ownTransport}
	}
	c.credentials = cfg.login().Source()
	if cfg.Session || cfg.SessionCookie != "" {
		c.session = newSession(db)
		c.credentials = c.session
	}
	c.sendsPassword = cfg.Username != "" && c.session == nil
	c.anonymous = newAnonymousClient(base)
	c.authenticated = httpauth.Client(c.anonymous, c.credentials)
	return c
}

func newAnonymousClient(base *http.Client) *http.Client {
	return httpx.WithoutRedirects(httpx.WithTraceContext(base))
}

// shareAmongOrigins makes c the client of a [MultiSource], whose server is db.
func (c *client) shareAmongOrigins(db *database) {
	c.readsOrigins = true
	c.slots = make(requestSlots, sharedRequests)
	c.downloadSlots = make(requestSlots, sharedDownloads)
	if c.ownTransport != nil {
		c.ownTransport = httpx.NewOriginsTransport(db.cfg.TLS)
		c.anonymous = newAnonymousClient(&http.Client{Transport: c.ownTransport})
	}
	credentials := c.credentials
	if credentials != nil {
		credentials = carefulRenewer{credentials, db}
	}
	c.authenticated = httpauth.Client(c.anonymous, credentials)
}

// keepConnections keeps the client's own connections open until release is called. Each
// request and each feed calls it, so no connection outlives a run, even one that is still dialling.
func (c *client) keepConnections() (release func()) {
	c.users.Add(1)
	return sync.OnceFunc(func() {
		if c.users.Add(-1) == 0 && c.ownTransport != nil {
			c.ownTransport.CloseIdleConnections()
		}
	})
}

type request struct {
	method          string
	path            string // escaped, from the server's root
	query           url.Values
	body            any           // sent as JSON unless nil
	accept          string        // the default is JSON
	acceptEncoding  string        // if set, the reply is not decompressed
	idleTimeout     time.Duration // the default is the client's
	searchTimeout   time.Duration // if set, how long the response may go on without a row
	closeConnection bool          // the connection must not be used again
	noCache         bool          // a proxy must not answer from its cache
	skipsQueue      bool          // the request takes none of the client's slots
	isDownload      bool          // the reply has attachments
	// roundTrip, if set, makes the request in place of the HTTP client.
	roundTrip func(*http.Request) (*http.Response, error)
}

func getRequest(path string) request {
	return request{method: http.MethodGet, path: path, query: url.Values{}}
}

func postRequest(path string, body any) request {
	return request{method: http.MethodPost, path: path, query: url.Values{}, body: body}
}

// wrap adds the request's method and address to err.
func (c *client) wrap(r request, err error) error {
	return fmt.Errorf("couch: %s %s%s: %w", r.method, c.address, r.path, err)
}

// do returns a successful response. Reading its body fails if the server falls silent.
func (c *client) do(ctx context.Context, r request) (*http.Response, error) {
	if err := c.lockout.check(); err != nil {
		return nil, c.wrap(r, err)
	}
	resp, err := c.sendInTurn(ctx, r)
	if err != nil {
		return nil, c.wrap(r, err)
	}
	c.lockout.end()
	c.session.keepCookie(resp)
	return resp, nil
}

// send is the part of do that a login needs too.
func (c *client) send(ctx context.Context, r request) (success *http.Response, err error) {
	watch := newWatchdog(ctx, cmp.Or(r.idleTimeout, c.idleTimeout), c.keepConnections())
	defer func() {
		if success == nil { // Also after a panic in the user's Token, Credentials or Client.
			watch.release()
		}
	}()
	watch.arm()
	req, err := c.newRequest(watch.ctx, r)
	if err != nil {
		return nil, watch.disarm(err)
	}
	if r.roundTrip == nil {
		r.roundTrip = c.authenticated.Do
	}
	resp, err := r.roundTrip(req)
	err = watch.disarm(transportError(err))
	if err != nil {
		return nil, err
	}
	resp.Body = &watchedBody{ReadCloser: resp.Body, watchdog: watch}
	if resp.StatusCode >= 300 {
		defer func() { _ = resp.Body.Close() }()
		return nil, c.classifyStatus(resp)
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
	req.URL.RawQuery = r.query.Encode()
	req.Close = r.closeConnection
	req.Header.Set("Accept", cmp.Or(r.accept, "application/json"))
	req.Header.Set("User-Agent", "couchflow")
	if r.noCache {
		req.Header.Set("Cache-Control", "no-cache")
	}
	if r.acceptEncoding != "" {
		req.Header.Set("Accept-Encoding", r.acceptEncoding)
	}
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	return req, nil
}

// consume makes a request, and passes a successful response to read. It closes the body.
func (c *client) consume(ctx context.Context, r request, read func(*http.Response) error) error {
	resp, err := c.do(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if err := read(resp); err != nil {
		return c.wrap(r, err)
	}
	return nil
}

// read makes a request and returns the whole reply, which may have up to limit bytes.
func (c *client) read(ctx context.Context, r request, limit int) (reply []byte, err error) {
	err = c.consume(ctx, r, func(resp *http.Response) error {
		reply, err = readAtMost(resp.Body, limit)
		return err
	})
	return reply, err
}

// readJSON makes a request and decodes the reply into out.
func (c *client) readJSON(ctx context.Context, r request, out any) error {
	reply, err := c.read(ctx, r, maxReplyBytes)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(reply, out); err != nil {
		err = fmt.Errorf("the reply is not what a database would send: %w", err)
		if !bytes.HasPrefix(bytes.TrimSpace(reply), []byte("{")) && len(reply) > 0 {
			err = notFromServer(err) // The reply is another service's, and was not just cut short.
		}
		return c.wrap(r, err)
	}
	return nil
}

// readList is [client.readJSON] for a reply that is an array. One that is cut short is a transient failure.
func (c *client) readList(ctx context.Context, r request, out any) error {
	reply, err := c.read(ctx, r, maxReplyBytes)
	switch {
	case err != nil:
		return err
	case len(reply) > 0 && !bytes.HasPrefix(bytes.TrimSpace(reply), []byte("[")):
		return c.wrap(r, notFromServer(errors.New("the reply is not a list")))
	}
	if err := json.Unmarshal(reply, out); err != nil {
		return c.wrap(r, fmt.Errorf("the list is incomplete: %w", err))
	}
	return nil
}

// errStopRows is what the callback of [client.eachRow] returns to end the response early.
var errStopRows = errors.New("enough rows")

// eachRow makes a request whose reply is a list of results, and calls yield for each result.
// It returns the trailer after the results, which is zero if yield has ended the response early.
func (c *client) eachRow(ctx context.Context, r request, yield func(*row) error) (trailer, error) {
	checkAndYield := func(r *row) error {
		if err := r.check(); err != nil {
			return err
		}
		return yield(r)
	}
	var end *trailer
	err := c.consume(ctx, r, func(resp *http.Response) (err error) {
		results := newResponse(resp.Body, pollBytes, maxPollBytes)
		results.searchTimeout = r.searchTimeout
		for end == nil && err == nil {
			end, err = results.read(checkAndYield)
		}
		return err
	})
	switch {
	case errors.Is(err, errStopRows):
		return trailer{}, nil
	case err != nil:
		return trailer{}, err
	}
	return *end, nil
}

// readRows is eachRow for a reply with few rows, and returns them all.
func (c *client) readRows(ctx context.Context, r request) (rows []row, end trailer, err error) {
	end, err = c.eachRow(ctx, r, func(next *row) error {
		rows = append(rows, *next)
		return nil
	})
	return rows, end, err
}

// eachBody makes a request whose reply is multipart, and calls found as [eachPart] does.
func (c *client) eachBody(ctx context.Context, r request, found func(doc string) bool) error {
	r.accept = "multipart/mixed"
	return c.consume(ctx, r, func(resp *http.Response) error {
		return eachPart(resp.Header.Get("Content-Type"), resp.Body, found)
	})
}

// readBody is eachBody for a reply that has one document.
func (c *client) readBody(ctx context.Context, r request) (doc string, err error) {
	err = c.eachBody(ctx, r, func(part string) bool {
		doc = part
		return true
	})
	return doc, err
}

func readAtMost(r io.Reader, limit int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if len(data) > limit {
		return nil, tooLargeError(limit)
	}
	return data, err
}

func tooLargeError(limit int) error {
	return couchflow.Fatal(fmt.Errorf("a row or reply is larger than the limit of %d MiB", limit>>20))
}
