package kafkakit

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow"
)

// fatalCodes are the error codes that only a person can cure, with what to do where
// the code's own text does not say. Any other code is transient, unless the sink or
// the source knows better from the request that it made.
//
// Some codes that the client does not retry are transient on purpose. POLICY_VIOLATION
// is how some hosted brokers throttle, GROUP_MAX_SIZE_REACHED passes when a member
// leaves, and UNKNOWN_SERVER_ERROR says nothing about its cause.
var fatalCodes = map[*kerr.Error]string{
	kerr.SaslAuthenticationFailed:           "",
	kerr.UnsupportedSaslMechanism:           "choose a SASL mechanism that the brokers have enabled",
	kerr.IllegalSaslState:                   "check that the brokers expect SASL on this port",
	kerr.TopicAuthorizationFailed:           "allow the account to describe the topic, and to write or read it",
	kerr.GroupAuthorizationFailed:           "allow the account to read the consumer group",
	kerr.ClusterAuthorizationFailed:         "allow the account idempotent writes on the cluster",
	kerr.TransactionalIDAuthorizationFailed: "",

	kerr.InvalidTopicException: "",
	kerr.InvalidRequest:        "",
	kerr.UnsupportedVersion:    "",
	kerr.InvalidRequiredAcks:   "",
	kerr.InvalidFetchSize:      "",

	// The sink has its own advice for these two codes, so this advice is for the source.
	kerr.UnsupportedCompressionType:  "set the topic's compression.type to one that the brokers can serve",
	kerr.UnsupportedForMessageFormat: "set the topic's message.format.version to 0.11 or later",

	kerr.InvalidGroupID:            "",
	kerr.InvalidSessionTimeout:     "set the session timeout between the brokers' group.min.session.timeout.ms and group.max.session.timeout.ms",
	kerr.InconsistentGroupProtocol: "name a consumer group that no other kind of consumer uses",
	kerr.FencedInstanceID:          "give each worker its own instance id",
	kerr.OffsetMetadataTooLarge:    "raise the brokers' offset.metadata.max.bytes",
	kerr.InvalidCommitOffsetSize:   "raise max.message.bytes of the topic __consumer_offsets",
}

// Failure names the topic in an error of client, and classifies it. It returns nil
// for nil. It asks the brokers if that is the only way to tell whether err can pass.
func (t *Topic) Failure(ctx context.Context, client *kgo.Client, err error) error {
	if isUnknownTopic(err) {
		checkErr := t.Check(ctx, client)
		if couchflow.ClassOf(checkErr) == couchflow.ClassFatal {
			return checkErr
		}
	}
	return t.classify(ctx, client, err)
}

// isUnknownTopic reports whether a broker does not know the topic. Either the topic
// was deleted, or that broker's metadata lags.
func isUnknownTopic(err error) bool {
	return errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.UnknownTopicID) || errors.Is(err, kerr.InconsistentTopicID)
}

func (t *Topic) classify(ctx context.Context, client *kgo.Client, err error) error {
	if err == nil {
		return nil
	}
	if tokenErr, ok := errors.AsType[*tokenError](err); ok {
		return t.Wrap(tokenErr.cause) // The provider has classified it.
	}
	if refusal, ok := errors.AsType[*cleartextError](err); ok {
		return t.Wrap(t.refusedCleartext(ctx, refusal))
	}
	if t.mechanism != nil && errors.Is(err, kerr.SaslAuthenticationFailed) {
		return t.Wrap(t.refusedLogin(ctx, client))
	}
	if _, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err); isUntrusted {
		return couchflow.Fatal(t.Wrap(err))
	}
	code, _ := errors.AsType[*kerr.Error](err)
	advice, isFatal := fatalCodes[code]
	switch {
	case !isFatal:
		return t.Wrap(err)
	case advice == "":
		return couchflow.Fatal(t.Wrap(err))
	}
	return couchflow.Fatal(t.Wrap(fmt.Errorf("%s: %w", advice, err)))
}

// Wrap names the topic in err, and keeps its class.
func (t *Topic) Wrap(err error) error { return fmt.Errorf("kafka: topic %s: %w", t.name, err) }
