package kafka_test

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

func passwordLogin(mechanism string) kafka.Config {
	return kafka.Config{SASLMechanism: mechanism, Username: "app", Password: "hunter2"}
}

func newDistant(t *testing.T, options ...kfake.Opt) *testkafka.Distant {
	return testkafka.NewDistant(t, append(options, kfake.EnableSASL(),
		kfake.Superuser("PLAIN", "app", "hunter2"), kfake.Superuser("SCRAM-SHA-256", "app", "hunter2"))...)
}

// distantSink dials with the cluster's Dial, unless cfg has a dialer that builds on it.
func distantSink(t *testing.T, cluster *testkafka.Distant, seed string, cfg kafka.Config) *kafka.Sink {
	cfg.ClientOptions = append([]kgo.Opt{kgo.Dialer(cluster.Dial)}, cfg.ClientOptions...)
	return newSink(t, &testkafka.Topic{Brokers: []string{seed}, Name: cluster.Topic}, cfg)
}

func requireCleartextRefusal(t *testing.T, err error) {
	t.Helper()
	require.ErrorContains(t, err, "AllowCleartextLogin")
	assert.ErrorContains(t, err, testkafka.DistantHost)
	assert.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}

func TestNoSecretGoesToAnotherMachineInTheClear(t *testing.T) {
	t.Parallel()
	token := func(context.Context) (auth.Credentials, error) { return auth.Credentials{Token: "hunter2"}, nil }
	for name, cfg := range map[string]kafka.Config{
		"a password":               passwordLogin("plain"),
		"a token":                  {Credentials: token},
		"a login in ClientOptions": {ClientOptions: []kgo.Opt{kgo.SASL(plain.Auth{User: "app", Pass: "hunter2"}.AsMechanism())}},
	} {
		t.Run(name, func(t *testing.T) {
			cluster := newDistant(t)
			requireCleartextRefusal(t, distantSink(t, cluster, cluster.Advertised, cfg).Check(t.Context()))
			assert.Zero(t, cluster.Logins.Load())
		})
	}
}

func TestABrokerOnLoopbackCannotSendTheLoginElsewhere(t *testing.T) {
	t.Parallel()
	cluster := newDistant(t)
	sink := distantSink(t, cluster, cluster.Local, passwordLogin("plain"))
	requireCleartextRefusal(t, sink.Start(t.Context(), couchflow.Env{}))
	requireCleartextRefusal(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
	assert.EqualValues(t, 1, cluster.Logins.Load(), "only the connection to loopback has logged in")
}

func TestLoginsThatMayGoToAnotherMachine(t *testing.T) {
	t.Parallel()
	deliver := func(t *testing.T, cluster *testkafka.Distant, cfg kafka.Config) {
		sink := distantSink(t, cluster, cluster.Advertised, cfg)
		require.NoError(t, sink.Check(t.Context()))
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
	}
	t.Run("SCRAM, which sends no password", func(t *testing.T) {
		deliver(t, newDistant(t), passwordLogin("scram-sha-256"))
	})
	t.Run("a password that is allowed", func(t *testing.T) {
		cfg := passwordLogin("plain")
		cfg.AllowCleartextLogin = true
		deliver(t, newDistant(t), cfg)
	})
	t.Run("a password through a dialer with TLS", func(t *testing.T) {
		certified := httptest.NewTLSServer(nil)
		certified.Close()
		trust := certified.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
		trust.ServerName = "127.0.0.1"
		cluster := newDistant(t, kfake.TLS(&tls.Config{Certificates: certified.TLS.Certificates}))
		cfg := passwordLogin("plain")
		cfg.ClientOptions = []kgo.Opt{kgo.Dialer(func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := cluster.Dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return tls.Client(conn, trust), nil
		})}
		deliver(t, cluster, cfg)
	})
}

func TestOptionsThatTheSinkOverridesAreAccepted(t *testing.T) {
	options := []kgo.Opt{kgo.RequiredAcks(kgo.LeaderAck()), kgo.BrokerMaxWriteBytes(1 << 16)}
	sink := newSink(t, testkafka.New(t, 1), kafka.Config{ClientOptions: options, MaxRecordBytes: 1 << 15})
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
}

func TestAPasswordNeedsNoTLSOnLoopback(t *testing.T) {
	topic := testkafka.NewFake(t, 1, kfake.EnableSASL(), kfake.Superuser("PLAIN", "app", "hunter2"))
	sink := newSink(t, topic, passwordLogin("plain"))
	require.NoError(t, sink.Check(t.Context()))
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
}
