// Package kafkakit is what the Kafka sink and source share: connecting, errors and the record format.
package kafkakit

import (
	"crypto/tls"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
)

// A Connection has the fields that both Configs do.
type Connection struct {
	Brokers                                 []string
	Topic                                   string
	TLS                                     *tls.Config
	SASLMechanism, Username, Password       string
	Credentials                             auth.Provider
	SASLExtensions                          map[string]string
	ClientOptions                           []kgo.Opt
	AllowCleartextLogin, AllowExpiringTopic bool

	// Part is "Sink" or "Source". A job can have both, so messages need it to name a config key.
	Part string
}

var topicName = regexp.MustCompile(`^[\w.-]{1,249}$`)

// Resolve returns the topic, or all the mistakes in c. The advice ends the errors
// about a topic that was deleted, and tells the user how to recover.
func (c Connection) Resolve(advice string) (*Topic, error) {
	var wrong driverutil.List
	wrong.If(len(c.Brokers) == 0 || slices.ContainsFunc(c.Brokers, isMalformedBroker), "Brokers must be a list of one or more, each like host:9092")
	wrong.If(!topicName.MatchString(c.Topic), "Topic is required, and may have only letters, digits, dots, dashes and underscores")
	mechanism, err := c.saslMechanism()
	wrong.Add(err)
	if len(wrong) > 0 {
		return nil, errors.Join(wrong...)
	}

	options := []kgo.Opt{kgo.SeedBrokers(c.Brokers...), kgo.ClientID("couchflow"), kgo.DisableClientMetrics()}
	if mechanism != nil {
		options = append(options, kgo.SASL(mechanism))
	}
	topic := &Topic{name: c.Topic, advice: advice, part: c.Part, allowsExpiry: c.AllowExpiringTopic, mechanism: mechanism, loginOptions: slices.Clone(options)}
	if c.TLS != nil {
		options = append(options, kgo.DialTLSConfig(c.TLS))
	}
	topic.options = slices.Concat(options, c.ClientOptions)

	mayExposeLogin := c.TLS == nil && (mechanism != nil || len(c.ClientOptions) > 0)
	if mayExposeLogin && !c.AllowCleartextLogin {
		topic.guardedDial, err = guardedDialer(topic.options)
		if err != nil {
			return nil, err
		}
	}
	if topic.guardedDial != nil {
		topic.options = append(topic.options, kgo.Dialer(topic.guardedDial))
	}
	return topic, nil
}

func isMalformedBroker(address string) bool {
	return address == "" || strings.ContainsAny(address, "/@, ")
}

// Partitioner places a key as Kafka's own client does.
func Partitioner() kgo.Partitioner { return kgo.StickyKeyPartitioner(nil) }
