package httpx

import (
	"crypto/tls"
	"io"
	"net/http"
	"sync"
)

// originConnections covers the requests that a source of many origins makes at once.
const originConnections = 16

// A Transport makes requests over connections that it keeps open.
type Transport interface {
	http.RoundTripper
	CloseIdleConnections()
}

// A boundedTransport has at most as many connections as slots, unless more requests than that are under way. An
// [http.Transport] without a limit opens more in a burst, since a dial goes on after its request has got another
// connection. With a limit, requests that hang would hold up the others. So those without a slot use overflow.
type boundedTransport struct {
	slots             chan struct{}
	limited, overflow *http.Transport
}

// NewOriginsTransport returns the transport of a source of many origins. It cannot upgrade to a WebSocket.
func NewOriginsTransport(config *tls.Config) Transport {
	t := &boundedTransport{
		slots: make(chan struct{}, originConnections), limited: NewSourceTransport(config), overflow: NewSourceTransport(config),
	}
	t.limited.MaxConnsPerHost = originConnections
	return t
}

func (t *boundedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	select {
	case t.slots <- struct{}{}:
	default:
		return t.overflow.RoundTrip(req)
	}
	release := sync.OnceFunc(func() { <-t.slots })
	resp, err := t.limited.RoundTrip(req)
	if err != nil {
		release()
		return nil, err
	}
	resp.Body = ReleaseOnClose(resp.Body, release)
	return resp, nil
}

func (t *boundedTransport) CloseIdleConnections() {
	t.limited.CloseIdleConnections()
	t.overflow.CloseIdleConnections()
}

// ReleaseOnClose returns a body that calls release after each Close.
func ReleaseOnClose(body io.ReadCloser, release func()) io.ReadCloser {
	return releasingBody{body, release}
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b releasingBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}
