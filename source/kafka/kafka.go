// Package kafka reads the changes that sink/kafka has published, in a consumer group. The
// processes that run a job share the topic's partitions, and so its documents.
//
// An offset is committed only once every change before it is done. When a process joins
// or leaves, each finishes or gives up what it has read before any goes on, so a document's
// changes stay in order. Nothing can fence a process that freezes: when it wakes, a write
// that it had begun may still land.
package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/kafkakit"
)

// Config says what to read. It needs Brokers and Topic.
type Config struct {
	// Brokers are such as "host:9092".
	Brokers []string
	Topic   string
	// Group is by default the job's id. A new one starts at the beginning of the topic, as
	// does a dry run, which joins none.
	Group string
	// TLS, if it is set, encrypts the connections.
	TLS *tls.Config
	// SASLMechanism is "plain", "scram-sha-256" or "scram-sha-512", for a login with SASL.
	SASLMechanism      string
	Username, Password string
	// SessionTimeout is how long a silent process keeps its partitions. The default is 15
	// seconds, and brokers usually want at least 6. A third of it is the time to finish what
	// was read when they move.
	SessionTimeout time.Duration
	// ClientOptions go to the client, for instance for another login. They must not change how the
	// group is joined and its offsets are committed.
	ClientOptions []kgo.Opt
}

// A Source is one member of a group, and so serves one pipeline at a time.
type Source struct {
	cfg     Config
	options []kgo.Opt
	open    atomic.Pointer[feed]
}

var _ interface {
	couchflow.Source
	couchflow.SharedSource
	couchflow.Identifier
	couchflow.Checker
} = (*Source)(nil)

// New returns a source for cfg. It does not connect, and reports all the mistakes in cfg together.
func New(cfg Config) (*Source, error) {
	options, err := kafkakit.Connection{
		Brokers: cfg.Brokers, Topic: cfg.Topic, TLS: cfg.TLS, SASLMechanism: cfg.SASLMechanism, Username: cfg.Username, Password: cfg.Password, ClientOptions: cfg.ClientOptions,
	}.Resolve()
	if cfg.SessionTimeout = cmp.Or(cfg.SessionTimeout, 15*time.Second); cfg.SessionTimeout < time.Second {
		err = errors.Join(err, errors.New("SessionTimeout must be at least a second"))
	}
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	return &Source{cfg: cfg, options: options}, nil
}

// Check connects, and makes sure that the topic exists. It does not join the group.
func (s *Source) Check(ctx context.Context) error {
	client, err := kgo.NewClient(s.options...)
	if err != nil {
		return couchflow.Fatal(fmt.Errorf("kafka: %w", err))
	}
	defer client.Close()
	_, err = kafkakit.Partitions(ctx, client, s.cfg.Topic)
	return err
}

// Identify implements [couchflow.Identifier].
func (s *Source) Identify(context.Context) (couchflow.Identity, error) {
	return couchflow.Identity{Feed: "kafka topic " + s.cfg.Topic, Server: "kafka", Database: s.cfg.Topic}, nil
}

// Open joins the group, whose offsets decide where the feed starts. Closing it leaves the group.
func (s *Source) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	if err := s.Check(ctx); err != nil {
		return nil, err
	}
	f := newFeed(s, req)
	if !s.open.CompareAndSwap(nil, f) {
		return nil, couchflow.Fatal(errors.New("kafka: the source is in use; give each pipeline its own"))
	}
	if err := f.connect(couchflow.EnvFrom(ctx)); err != nil {
		s.open.Store(nil)
		return nil, couchflow.Fatal(fmt.Errorf("kafka: %w", err))
	}
	return f, nil
}

// Load returns [couchflow.ErrNoCheckpoint], since the group keeps the offsets.
func (*Source) Load(context.Context, string) (couchflow.Checkpoint, error) {
	return couchflow.Checkpoint{}, couchflow.ErrNoCheckpoint
}

// Save commits the offsets of a position, unless its partitions have moved since.
func (s *Source) Save(ctx context.Context, c couchflow.Checkpoint) error {
	if f := s.open.Load(); f != nil && c.Position != "" {
		return f.commit(ctx, c.Position)
	}
	return nil
}

// Holds implements [couchflow.SharedSource].
func (s *Source) Holds(key couchflow.DocKey) bool {
	f := s.open.Load()
	return f != nil && f.holds(key)
}
