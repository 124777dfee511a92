package webhook_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/testutil/testauth"
	"github.com/couchflow/couchflow/sink/webhook"
)

func TestRevokedTokenIsRenewedAndTheRequestRepeated(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	s := serve(t, func(w http.ResponseWriter, r received) {
		if !issuer.Accepts(r.Request) {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	sink := newSink(t, webhook.Config{URL: s.url, Credentials: issuer.OAuth(t)})
	require.NoError(t, write(t, sink, change("a", couchflow.Upsert)))
	require.NoError(t, write(t, sink, change("b", couchflow.Upsert)))
	require.Equal(t, 1, issuer.Issued())

	issuer.RevokeAll()
	require.NoError(t, write(t, sink, change("c", couchflow.Upsert)))
	require.Equal(t, 2, issuer.Issued())
	refused, repeated := s.all()[2], s.all()[3]
	require.Equal(t, refused.body, repeated.body)
	require.Equal(t, refused.Header.Get("Idempotency-Key"), repeated.Header.Get("Idempotency-Key"))
}

func TestSecond401IsFatal(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, _ received) { w.WriteHeader(http.StatusUnauthorized) })
	sink := newSink(t, webhook.Config{URL: s.url, Credentials: testauth.NewIssuer(t, nil).OAuth(t)})
	err := write(t, sink, change("a", couchflow.Upsert))
	require.ErrorContains(t, err, "401")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	require.Len(t, s.all(), 2)
}

func TestCheckSendsNoToken(t *testing.T) {
	s := serve(t, nil)
	sink := newSink(t, webhook.Config{URL: s.url, Credentials: testauth.NewIssuer(t, nil).OAuth(t)})
	require.NoError(t, sink.Check(t.Context()))
	require.Empty(t, s.all()[0].Header.Get("Authorization"))
}

func TestSilentProviderIsNotBlamedOnTheService(t *testing.T) {
	silent := func(ctx context.Context) (auth.Credentials, error) {
		<-ctx.Done()
		return auth.Credentials{}, ctx.Err()
	}
	sink := newSink(t, webhook.Config{URL: serve(t, nil).url, Credentials: silent, Timeout: time.Millisecond})
	err := write(t, sink, change("a", couchflow.Upsert))
	require.ErrorContains(t, err, "get credentials")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
}
