// Package kafkakit is what the Kafka sink and source share: connecting, errors and the record format.
package kafkakit

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/mistakes"
)

// A Connection has the fields that both Configs do.
type Connection struct {
	Brokers                           []string
	Topic                             string
	TLS                               *tls.Config
	SASLMechanism, Username, Password string
	ClientOptions                     []kgo.Opt
}

var topicName = regexp.MustCompile(`^[\w.-]{1,249}$`)

// Resolve returns the client's options, or all the mistakes.
func (c Connection) Resolve() (options []kgo.Opt, _ error) {
	var wrong mistakes.List
	wrong.If(len(c.Brokers) == 0 || slices.ContainsFunc(c.Brokers, func(b string) bool { return b == "" || strings.ContainsAny(b, "/@, ") }), "Brokers must be a list of one or more, each like host:9092")
	wrong.If(!topicName.MatchString(c.Topic), "Topic is required, and may have only letters, digits, dots, dashes and underscores")
	options = []kgo.Opt{kgo.SeedBrokers(c.Brokers...), kgo.ClientID("couchflow"), kgo.DisableClientMetrics()}
	if c.TLS != nil {
		options = append(options, kgo.DialTLSConfig(c.TLS))
	}
	switch mechanism, login := strings.ToLower(c.SASLMechanism), (scram.Auth{User: c.Username, Pass: c.Password}); {
	case mechanism+c.Username+c.Password == "":
	case c.Username == "" || c.Password == "":
		wrong.Add(errors.New("Username and Password are both needed to log in"))
	case mechanism == "plain":
		options = append(options, kgo.SASL(plain.Auth{User: c.Username, Pass: c.Password}.AsMechanism()))
	case mechanism == "scram-sha-256":
		options = append(options, kgo.SASL(login.AsSha256Mechanism()))
	case mechanism == "scram-sha-512":
		options = append(options, kgo.SASL(login.AsSha512Mechanism()))
	default:
		wrong.Add(errors.New("SASLMechanism must be plain, scram-sha-256 or scram-sha-512"))
	}
	return append(options, c.ClientOptions...), errors.Join(wrong...)
}

// Partitioner places a key as Kafka's own client does.
func Partitioner() kgo.Partitioner { return kgo.StickyKeyPartitioner(nil) }

// Partitions returns how many a topic has. One that is missing is not created.
func Partitions(ctx context.Context, client *kgo.Client, topic string) (int, error) {
	topics, err := kadm.NewClient(client).ListTopics(ctx, topic)
	if err == nil {
		err = topics[topic].Err
	}
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		return 0, couchflow.Fatal(fmt.Errorf("kafka: there is no topic %s; create it, with cleanup.policy=compact", topic))
	}
	return len(topics[topic].Partitions), Failure(topic, err)
}

// Failure names the topic in err, unless that is nil, and classifies it.
func Failure(topic string, err error) error {
	if err == nil {
		return nil
	}
	err = fmt.Errorf("kafka: topic %s: %w", topic, err)
	is := func(codes ...error) bool {
		return slices.ContainsFunc(codes, func(code error) bool { return errors.Is(err, code) })
	}
	_, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case is(kerr.MessageTooLarge, kerr.RecordListTooLarge, kerr.InvalidRecord):
		return couchflow.Reject(err)
	case isUntrusted, is(kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism, kerr.IllegalSaslState, kerr.TopicAuthorizationFailed,
		kerr.GroupAuthorizationFailed, kerr.ClusterAuthorizationFailed, kerr.InvalidTopicException, kerr.InvalidGroupID,
		kerr.InvalidSessionTimeout, kerr.InconsistentGroupProtocol, kerr.UnsupportedVersion):
		return couchflow.Fatal(err)
	}
	return err
}
