package testenv

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"
)

// Proxy puts a handler in front of a server, to watch or spoil its answers. It
// returns address with the proxy as its host.
func Proxy(t testing.TB, address string, handle func(w http.ResponseWriter, r *http.Request, server http.Handler)) string {
	t.Helper()
	u, err := url.Parse(address)
	require.NoError(t, err)
	transport := &http.Transport{DisableCompression: true, DisableKeepAlives: true}
	server := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: u.Scheme, Host: u.Host})
	server.Transport, server.FlushInterval, server.ErrorLog = transport, -1, log.New(io.Discard, "", 0)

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
	u.Scheme, u.Host = "http", proxy.Listener.Addr().String()
	return u.String()
}

// Answer returns the whole body with which the server answers a request.
func Answer(server http.Handler, r *http.Request) []byte {
	recorder := httptest.NewRecorder()
	server.ServeHTTP(recorder, r)
	return recorder.Body.Bytes()
}
