package httpx_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// slowStart is a source whose first Open fails with err, and whose second halts.
type slowStart struct{ err error }

func (s *slowStart) Open(context.Context, couchflow.OpenRequest) (couchflow.Feed, error) {
	err := s.err
	s.err = couchflow.Fatal(errors.New("enough"))
	return nil, err
}

func TestRetryAfterSetsTheDelay(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"120": 2 * time.Minute, "Sat, 01 Jan 2000 00:00:45 GMT": 45 * time.Second, "999999": time.Hour, "": 0, "-5": 0, "soon": 0,
	} {
		synctest.Test(t, func(t *testing.T) {
			source := &slowStart{httpx.Transient(errors.New("busy"), http.Header{"Retry-After": {value}})}
			p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil })))
			require.NoError(t, err)
			began := time.Now()
			require.ErrorContains(t, p.Run(t.Context()), "enough")
			require.Equal(t, want, time.Since(began).Truncate(time.Second), value)
		})
	}
}

func TestUntrustedCertificateIsFatalAndTheQueryIsLeftOut(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	_, err := (&http.Client{Transport: httpx.NewTransport(nil, 1)}).Get(server.URL + "?token=hunter2") //nolint:bodyclose // It fails.
	err = httpx.TransportError(err)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	require.NotContains(t, err.Error(), "hunter2")
}
