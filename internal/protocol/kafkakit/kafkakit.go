// Package kafkakit holds what the Kafka sink and source share: connecting, errors and the record format.
package kafkakit

import (
	"crypto/tls"
	"regexp"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
)

// A Connection holds the fields that the sink's Config and the source's have in common.
type Connection struct {
	Brokers                                 []string
	Topic                                   string
	TLS                                     *tls.Config
	SASLMechanism, Username, Password       string
	Credentials                             auth.Provider
	SASLExtensions                          map[string]string
	ClientOptions                           []kgo.Opt
	AllowCleartextLogin, AllowExpiringTopic bool

	// Component is "Sink" or "Source". A job can have both, so messages need it to name a config key.
	Component string
}

var topicName = regexp.MustCompile(`^[\w.-]{1,249}$`)

// Resolve returns the topic. If c is invalid, it records the errors in v and returns nil.
// deletedAdvice ends the errors about a topic that was deleted, and says how to recover.
func (c Connection) Resolve(v *driverutil.Validator, deletedAdvice string) *Topic {
	v.Refuse(len(c.Brokers) == 0 || slices.ContainsFunc(c.Brokers, isMalformedBroker),
		"Brokers", "must be a list of one or more addresses such as host:9092")
	v.Refuse(!topicName.MatchString(c.Topic), "Topic", "is required, and may have only letters, digits, dots, dashes and underscores")
	mechanism := c.saslMechanism(v)
	if v.Err("kafka") != nil {
		return nil
	}

	options := []kgo.Opt{kgo.SeedBrokers(c.Brokers...), kgo.ClientID("couchflow"), kgo.DisableClientMetrics()}
	if mechanism != nil {
		options = append(options, kgo.SASL(mechanism))
	}
	topic := &Topic{name: c.Topic, access: &access{
		deletedAdvice: deletedAdvice,
		component:     c.Component,
		allowsExpiry:  c.AllowExpiringTopic,
		mechanism:     mechanism,
		loginOptions:  slices.Clone(options),
	}}
	if c.TLS != nil {
		options = append(options, kgo.DialTLSConfig(c.TLS))
	}
	topic.options = slices.Concat(options, c.ClientOptions)

	mayExposeLogin := c.TLS == nil && (mechanism != nil || len(c.ClientOptions) > 0)
	if mayExposeLogin && !c.AllowCleartextLogin {
		dial, err := guardedDialer(topic.options)
		v.Join(err)
		if dial != nil {
			topic.guardedDial = dial
			topic.options = append(topic.options, kgo.Dialer(dial))
		}
	}
	return topic
}

func isMalformedBroker(address string) bool {
	return address == "" || strings.ContainsAny(address, "/@, ")
}

// Partitioner returns a partitioner that assigns keys as Kafka's Java client does.
func Partitioner() kgo.Partitioner { return kgo.StickyKeyPartitioner(nil) }
