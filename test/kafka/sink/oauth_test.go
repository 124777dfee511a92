package kafka_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/testutil/testauth"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

func acceptAll(string, []string) bool { return true }

func TestARefusedTokenIsReplacedAndASecondRefusalIsFatal(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	trust := certified.Client().Transport.(*http.Transport).TLSClientConfig
	for _, refusal := range []testkafka.Refusal{testkafka.ByChallenge, testkafka.ByError} {
		t.Run(string(refusal), func(t *testing.T) {
			t.Parallel()
			var issued, valid atomic.Int32
			topic := testkafka.NewFake(t, 1, kfake.TLS(&tls.Config{Certificates: certified.TLS.Certificates}))
			topic.CheckTokens(refusal, func(token string, _ []string) bool { return token == fmt.Sprint("hunter", valid.Load()) })
			sink := newSink(t, topic, kafka.Config{TLS: trust, Credentials: func(context.Context) (auth.Credentials, error) {
				return auth.Credentials{Token: fmt.Sprint("hunter", issued.Add(1))}, nil
			}})
			valid.Store(1)
			require.NoError(t, write(t, sink))
			require.NoError(t, write(t, sink))
			require.EqualValues(t, 1, issued.Load(), "all logins share a token")

			valid.Store(2)
			err := write(t, sink)
			require.ErrorContains(t, err, "accepted the next one")
			assert.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
			assert.NotContains(t, err.Error(), "hunter")
			require.NoError(t, write(t, sink))

			valid.Store(0)
			err = write(t, sink)
			requireFatal(t, err, "refused a new token too", "SASL_AUTHENTICATION_FAILED")
			assert.NotContains(t, err.Error(), "hunter")
		})
	}
}

func TestWritesOutliveAnOutageOfTheTokenEndpoint(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	closed := httptest.NewServer(nil)
	closed.Close()
	unreachable, err := auth.OAuth2ClientCredentials(auth.OAuth2Config{TokenURL: closed.URL, ClientID: "id", ClientSecret: "hunter2"})
	require.NoError(t, err)
	var isDown atomic.Bool
	topic := testkafka.NewFake(t, 1)
	topic.CheckTokens(testkafka.ByChallenge, acceptAll)
	sink := newSink(t, topic, kafka.Config{Credentials: func(ctx context.Context) (auth.Credentials, error) {
		if isDown.Load() {
			return unreachable(ctx)
		}
		return auth.Credentials{Token: "hunter2", Expires: time.Now()}, nil // Each login needs a new one.
	}})
	for _, when := range []string{"before the first login", "between two logins"} {
		isDown.Store(true)
		err := write(t, sink)
		require.ErrorContains(t, err, "token endpoint", when)
		assert.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), when)
		assert.NotContains(t, err.Error(), "hunter", when)
		isDown.Store(false)
		require.NoError(t, write(t, sink), when)
	}
}

func TestAProviderThatCannotWorkIsFatal(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	wrongSecret, err := auth.OAuth2ClientCredentials(auth.OAuth2Config{TokenURL: issuer.OAuthURL, ClientID: testauth.ClientID, ClientSecret: "hunter3"})
	require.NoError(t, err)
	topic := testkafka.NewFake(t, 1)
	topic.CheckTokens(testkafka.ByChallenge, acceptAll)
	for want, provider := range map[string]auth.Provider{
		"ClientSecret": wrongSecret,
		"needs a Token": func(context.Context) (auth.Credentials, error) {
			return auth.Credentials{Username: "app", Password: "hunter2"}, nil
		},
		"control characters": func(context.Context) (auth.Credentials, error) {
			return auth.Credentials{Token: "hunter\x01name=value"}, nil
		},
		"panic": func(context.Context) (auth.Credentials, error) { panic("a bug") },
	} {
		sink := newSink(t, topic, kafka.Config{Credentials: provider})
		for _, err := range []error{sink.Check(t.Context()), write(t, sink)} {
			requireFatal(t, err, want)
			assert.NotContains(t, err.Error(), "hunter")
		}
	}
}

func TestInvalidLoginByToken(t *testing.T) {
	tokens := auth.TokenFile("token")
	for want, cfg := range map[string]kafka.Config{
		"needs Credentials":                  {SASLMechanism: "oauthbearer"},
		"SASLMechanism: must be oauthbearer": {SASLMechanism: "plain", Credentials: tokens},
		"cannot be combined":                 {Credentials: tokens, Username: "app"},
		"SASLExtensions: can be used only":   {SASLExtensions: map[string]string{"name": "value"}},
		"names of letters only":              {Credentials: tokens, SASLExtensions: map[string]string{"auth": "value"}},
		"no control characters":              {Credentials: tokens, SASLExtensions: map[string]string{"name": "a\x01b"}},
	} {
		cfg.Brokers, cfg.Topic = []string{"127.0.0.1:1"}, "orders"
		_, err := kafka.New(cfg)
		assert.ErrorContains(t, err, want)
	}
}
