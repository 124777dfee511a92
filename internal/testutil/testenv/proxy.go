package testenv

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"
)

// Proxy puts a handler in front of a server, to inspect or change its replies. It
// returns address with the proxy as its host.
func Proxy(t testing.TB, address string, handle func(w http.ResponseWriter, r *http.Request, server http.Handler)) string {
	t.Helper()
	u := parseURL(t, address)
	transport := &http.Transport{DisableCompression: true, DisableKeepAlives: true}
	reverse := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: u.Scheme, Host: u.Host})
	reverse.Transport = transport
	reverse.FlushInterval = -1
	reverse.ErrorLog = log.New(io.Discard, "", 0)
	server := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// The reply's first bytes close the request's body. If the transport has not read that
		// body to its end by then, it treats the close as a failure and cuts the reply.
		body, err := io.ReadAll(r.Body)
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		reverse.ServeHTTP(w, r)
	})

	proxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(w, r, server) }))
	ctx, endWebSockets := context.WithCancel(context.Background())
	proxy.Config.BaseContext = func(net.Listener) context.Context { return ctx }
	proxy.Start()
	t.Cleanup(func() {
		endWebSockets()
		proxy.CloseClientConnections()
		proxy.Close()
		transport.CloseIdleConnections()
	})
	u.Scheme = "http"
	u.Host = proxy.Listener.Addr().String()
	return u.String()
}

// Answer returns the whole body with which the server answers a request.
func Answer(server http.Handler, r *http.Request) []byte {
	recorder := httptest.NewRecorder()
	server.ServeHTTP(recorder, r)
	return recorder.Body.Bytes()
}
