// Package kafka publishes changes to a Kafka topic, for source/kafka or for consumers of
// your own. A record's key is the document's origin and id, and its value is the body.
// A delete has no value, so a compacted topic keeps each document's latest state.
//
// A write returns once all replicas that are in sync have it. The format of the records
// is versioned, and described in docs/compatibility.md.
package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
)

// Config says where to publish. It needs Brokers and Topic.
type Config struct {
	// Brokers are addresses such as "host:9092".
	Brokers []string
	// Topic must exist. Adding partitions to it later breaks the order of a document's changes.
	//
	// With {origin}, as in "couch.{origin}", each origin has a topic of its own. A character that Kafka
	// does not allow, and X, become X and two hex digits, so the topic of a/b is couch.aX2Fb.
	Topic string
	// TLS, if it is set, encrypts the connections.
	TLS *tls.Config
	// SASLMechanism is "plain", "scram-sha-256" or "scram-sha-512" for a login with Username
	// and Password, or "oauthbearer" for a login with Credentials.
	SASLMechanism      string
	Username, Password string
	// Credentials supplies the tokens for a login with OAUTHBEARER, and implies that mechanism.
	Credentials auth.Provider
	// SASLExtensions are sent with each token. Some hosted brokers need them.
	SASLExtensions map[string]string
	// AllowCleartextLogin lets a PLAIN password or a token go without TLS to a broker on
	// another machine. By default that is a fatal error, and neither is sent.
	AllowCleartextLogin bool
	// AllowExpiringTopic accepts a topic whose retention deletes the latest records of
	// documents. By default such a topic fails Check, and is a warning in the status.
	AllowExpiringTopic bool
	// Compression is "none", "gzip", "snappy", "lz4" or "zstd". The default is snappy.
	Compression string
	// MaxRecordBytes must not be above the topic's max.message.bytes. A larger change is
	// rejected, however well it compresses. The default is 1,000,012.
	MaxRecordBytes int
	// ClientOptions go to the client, for instance for another login. They cannot change how
	// records are placed and acknowledged.
	ClientOptions []kgo.Opt
}

// A Sink writes to one topic, or to one for each origin. It is safe for concurrent use, and several
// pipelines may share it.
//
// If the topic is deleted, or deleted and created again, the sink fails with a fatal error,
// since the topic has lost the earlier documents. Reset the pipeline's checkpoint, and use a
// new Sink. With {origin} it notices that only while it runs, and a job with many origins
// halts only the origin whose topic is missing or new.
type Sink struct {
	producer *producer
	// byOrigin is nil unless the Config's Topic has {origin}. Then topic is its template.
	byOrigin    *kafkakit.Topics
	topic       *kafkakit.Topic
	compression string
	warnings    atomic.Pointer[[]string] // found by the last Start
}

// codecs are the choices for [Config.Compression].
var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
	couchflow.Mirror
	couchflow.EmptyChecker
	couchflow.Eraser
	couchflow.Warner
	couchflow.DestinationIdentifier
	couchflow.StateHolder
	couchflow.Versioner
} = (*Sink)(nil)

// New returns a sink for cfg. It does not connect, and reports all the invalid fields of cfg together.
func New(cfg Config) (*Sink, error) {
	var v driverutil.Validator
	connection := kafkakit.Connection{
		Brokers: cfg.Brokers, Topic: cfg.Topic, TLS: cfg.TLS, ClientOptions: cfg.ClientOptions,
		SASLMechanism: cfg.SASLMechanism, Username: cfg.Username, Password: cfg.Password,
		Credentials: cfg.Credentials, SASLExtensions: cfg.SASLExtensions,
		AllowCleartextLogin: cfg.AllowCleartextLogin, AllowExpiringTopic: cfg.AllowExpiringTopic, Component: "Sink",
	}
	var topic *kafkakit.Topic
	var byOrigin *kafkakit.Topics
	if strings.Contains(cfg.Topic, kafkakit.OriginPlaceholder) {
		byOrigin = connection.ResolveTopics(&v, deletedTopicAdvice)
	} else {
		topic = connection.Resolve(&v, deletedTopicAdvice)
	}
	maxRecordBytes := cmp.Or(cfg.MaxRecordBytes, 1_000_012)
	v.Refuse(maxRecordBytes < 1<<10 || maxRecordBytes > 100<<20, "MaxRecordBytes", "must be from 1 KiB to 100 MiB")
	compression := strings.ToLower(cfg.Compression)
	codec, hasCodec := codecs[compression]
	v.Refuse(compression != "" && !hasCodec, "Compression", "must be none, gzip, snappy, lz4 or zstd")
	if err := v.Err("kafka"); err != nil {
		return nil, err
	}
	if byOrigin != nil {
		topic = byOrigin.Template()
	}
	options := topic.ClientOptions(
		kgo.RequiredAcks(kgo.AllISRAcks()),
		kgo.RecordPartitioner(kafkakit.Partitioner()),
		kgo.ProducerBatchMaxBytes(int32(maxRecordBytes)),
		// Left to itself, the client would retry for ever and in silence.
		kgo.RecordDeliveryTimeout(30*time.Second),
		kgo.AllowIdempotentProduceCancellation(),
	)
	if hasCodec { // Otherwise ClientOptions or the client's default decides.
		options = append(options, kgo.ProducerBatchCompression(codec))
	}
	producer, err := newProducer(options)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	if isOff, _ := producer.client().OptValue(kgo.DisableIdempotentWrite).(bool); isOff {
		producer.close()
		v.Add("ClientOptions", errors.New("must leave idempotent writes on, or a retry could reorder a document's changes"))
		return nil, v.Err("kafka")
	}
	return &Sink{producer: producer, byOrigin: byOrigin, topic: topic, compression: compression}, nil
}

// Limits suggests batches of 1,000 changes.
func (*Sink) Limits() couchflow.Limits { return couchflow.Limits{MaxChanges: 1000} }

// Write publishes a record for each change.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	topics := make([]string, len(b.Changes))
	for i, c := range b.Changes {
		topics[i] = s.topicFor(c.Origin)
	}
	topicErrs, err := s.checkIfDue(ctx, topics)
	if err != nil {
		return err
	}
	var failed couchflow.BatchError
	records := make([]*kgo.Record, 0, len(b.Changes))
	for i, c := range b.Changes {
		if err := topicErrs[topics[i]]; err != nil {
			failed.Add(i, err)
			continue
		}
		c.Occurrence = occurrenceOf(c)
		record, err := kafkakit.Encode(topics[i], c)
		if err != nil {
			failed.Add(i, err)
			continue
		}
		records = append(records, record)
	}
	if err := s.producer.send(ctx, records); err != nil {
		return s.writeError(ctx, topics, err)
	}
	return failed.Err()
}

func (s *Sink) topicFor(origin string) string {
	if s.byOrigin != nil {
		return s.byOrigin.NameFor(origin)
	}
	return s.topic.Name()
}

// checkIfDue returns the failures of single topics by their names, or else an error about them all.
func (s *Sink) checkIfDue(ctx context.Context, topics []string) (map[string]error, error) {
	if s.byOrigin != nil {
		return s.byOrigin.CheckIfDue(ctx, s.producer.client(), topics)
	}
	return nil, s.topic.CheckIfDue(ctx, s.producer.client())
}

func (s *Sink) inspect(ctx context.Context) (warnings []string, err error) {
	if s.byOrigin != nil {
		return s.byOrigin.Inspect(ctx, s.producer.client())
	}
	return s.topic.Inspect(ctx, s.producer.client())
}

// occurrenceOf returns an occurrence that is new after a reset and in a backfill, so that a
// consumer does not take the record for a repeat.
func occurrenceOf(c couchflow.Change) string {
	// Without a revision or an occurrence, consumers tell changes apart by their sequences and bodies.
	if c.ResetID == 0 || c.Rev == "" && c.Occurrence == "" {
		return c.Occurrence
	}
	return fmt.Sprintf("%s@%d", c.Occurrence, c.ResetID)
}

// Start fails if Check does, except that the topic's retention is only a warning.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error {
	if s.byOrigin != nil {
		ctx = couchflow.ContextWithEnv(ctx, env)
	}
	warnings, err := s.inspect(ctx)
	if err != nil {
		return err
	}
	s.warnings.Store(&warnings)
	return nil
}

// Warnings returns a warning if Start has found that the topic deletes the latest records of documents.
func (s *Sink) Warnings() []string {
	if warnings := s.warnings.Load(); warnings != nil {
		return slices.Clone(*warnings)
	}
	return nil
}

// Check connects, and makes sure that the topic exists, has not been replaced, and keeps
// the latest record of each document. A job with many origins finds a missing topic only when it writes there.
func (s *Sink) Check(ctx context.Context) error {
	return kafkakit.FailOnWarnings(s.inspect(ctx))
}

// Destination names the topic, with its id if the brokers have topic ids.
func (s *Sink) Destination() couchflow.Destination {
	destination := couchflow.Destination{Name: "the Kafka topic " + s.topic.Name(), Instance: s.topic.ID()}
	if partitions := s.topic.Partitions(); partitions > 0 {
		destination.Layout = fmt.Sprint(partitions, " partitions")
	}
	return destination
}

// Version implements [couchflow.Versioner]. It names the topic and the id of its cluster, and not
// the brokers, whose addresses change while the topic stays.
func (s *Sink) Version() string {
	return fmt.Sprintf("kafka %q %q", s.topic.ClusterID(), s.topic.Name())
}

// Close closes the connections.
func (s *Sink) Close() error {
	s.producer.close()
	return nil
}
