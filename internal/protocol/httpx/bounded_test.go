package httpx_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

func TestOriginsTransportBoundsABurstButHoldsUpNoRequest(t *testing.T) {
	var accepted atomic.Int32
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/hang" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	}))
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			accepted.Add(1)
		}
	}
	server.StartTLS() // A handshake takes longer than a request.
	t.Cleanup(server.Close)
	transport := httpx.NewOriginsTransport(server.Client().Transport.(*http.Transport).TLSClientConfig)
	defer transport.CloseIdleConnections()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	get := func(path string) (*http.Response, error) {
		return transport.RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodGet, server.URL+path, nil))
	}

	var readers sync.WaitGroup
	for range 15 {
		readers.Go(func() {
			for range 50 {
				resp, err := get("/")
				if assert.NoError(t, err) {
					assert.NoError(t, resp.Body.Close())
				}
			}
		})
	}
	readers.Wait()
	require.LessOrEqual(t, accepted.Load(), int32(16))

	for range 20 {
		resp, err := get("/hang")
		require.NoError(t, err)
		t.Cleanup(func() { _ = resp.Body.Close() })
	}
}
