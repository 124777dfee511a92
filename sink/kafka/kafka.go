// Package kafka publishes changes to a Kafka topic, for source/kafka or for consumers of
// your own. A record's key is the document's origin and id, and its value is the body.
// A delete has no value, so a compacted topic keeps each document's latest state.
//
// A write returns once all replicas that are in sync have it. The format of the records
// is versioned, and described in docs/scaling.md.
package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/kafkakit"
)

// Config says where to publish. It needs Brokers and Topic.
type Config struct {
	// Brokers are such as "host:9092".
	Brokers []string
	// Topic must exist. Adding partitions to it later breaks the order of a document's changes.
	Topic string
	// TLS, if it is set, encrypts the connections.
	TLS *tls.Config
	// SASLMechanism is "plain", "scram-sha-256" or "scram-sha-512", for a login with SASL.
	SASLMechanism      string
	Username, Password string
	// MaxRecordBytes must not be above the topic's max.message.bytes. A larger change is
	// rejected, however well it compresses. The default is 1,000,012.
	MaxRecordBytes int
	// ClientOptions go to the client, for instance for another login. They cannot change how
	// records are placed and acknowledged.
	ClientOptions []kgo.Opt
}

// A Sink writes to one topic. It is safe for concurrent use, and several pipelines may share it.
type Sink struct {
	client *kgo.Client
	topic  string
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
} = (*Sink)(nil)

// New returns a sink for cfg. It does not connect, and reports all the mistakes in cfg together.
func New(cfg Config) (*Sink, error) {
	options, err := kafkakit.Connection{
		Brokers: cfg.Brokers, Topic: cfg.Topic, TLS: cfg.TLS, SASLMechanism: cfg.SASLMechanism, Username: cfg.Username, Password: cfg.Password, ClientOptions: cfg.ClientOptions,
	}.Resolve()
	if cfg.MaxRecordBytes != 0 && (cfg.MaxRecordBytes < 1<<10 || cfg.MaxRecordBytes > 100<<20) {
		err = errors.Join(err, errors.New("MaxRecordBytes must be from 1 KiB to 100 MiB"))
	}
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	// Left to itself, the client would retry for ever and in silence.
	client, err := kgo.NewClient(append(options,
		kgo.RequiredAcks(kgo.AllISRAcks()), kgo.RecordPartitioner(kafkakit.Partitioner()), kgo.ProducerBatchMaxBytes(int32(cmp.Or(cfg.MaxRecordBytes, 1_000_012))),
		kgo.RecordDeliveryTimeout(30*time.Second), kgo.AllowIdempotentProduceCancellation(),
	)...)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	if isOff, _ := client.OptValue(kgo.DisableIdempotentWrite).(bool); isOff {
		client.Close()
		return nil, errors.New("kafka: ClientOptions must leave idempotent writes on, or a retry could reorder a document's changes")
	}
	return &Sink{client, cfg.Topic}, nil
}

// Limits suggests batches of 1,000 changes.
func (*Sink) Limits() couchflow.Limits { return couchflow.Limits{MaxChanges: 1000} }

// Write publishes a record for each change.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	var failed couchflow.BatchError
	records := make([]*kgo.Record, 0, len(b.Changes))
	for i, c := range b.Changes {
		if record, err := kafkakit.Encode(s.topic, c); err != nil {
			failed.Add(i, err)
		} else {
			records = append(records, record)
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	// A broker refuses the records of a partition together, so a rejection is the batch's, to be split.
	if err := s.client.ProduceSync(ctx, records...).FirstErr(); err != nil {
		return kafkakit.Failure(s.topic, err)
	}
	return failed.Err()
}

// Start fails if Check does.
func (s *Sink) Start(ctx context.Context, _ couchflow.Env) error { return s.Check(ctx) }

// Check connects, and makes sure that the topic exists.
func (s *Sink) Check(ctx context.Context) error {
	_, err := kafkakit.Partitions(ctx, s.client, s.topic)
	return err
}

// Close closes the connections.
func (s *Sink) Close() error {
	s.client.Close()
	return nil
}
