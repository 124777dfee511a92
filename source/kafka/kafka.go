// Package kafka reads the changes that sink/kafka has published, in a consumer group. The
// processes that run a job share the topic's partitions, and so its documents.
//
// An offset is committed only once every change before it is done. When a process joins
// or leaves, every process delivers or drops what it has read before any process continues,
// so a document's changes stay in order. Nothing can fence a process that freezes: when it
// wakes, a write that it had begun may still land.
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
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
)

// Config says what to read. It needs Brokers and Topic.
type Config struct {
	// Brokers are addresses such as "host:9092".
	Brokers []string
	// Topic must exist.
	Topic string
	// Group is the consumer group, by default the job's id. A new group starts at the
	// beginning of the topic. So does a dry run, which joins no group.
	Group string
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
	// SessionTimeout is how long a silent process keeps its partitions. The default is 15
	// seconds, and brokers usually want at least 6. When partitions move, the pipeline
	// gets a third of this time to deliver what it has read.
	SessionTimeout time.Duration
	// ClientOptions go to the client, for instance for another login. They must not change how the
	// group is joined and its offsets are committed.
	ClientOptions []kgo.Opt
}

// A Source is one member of a group, and so serves one pipeline at a time.
//
// If the topic is deleted, or deleted and created again, the source fails with a fatal error.
// A new Source reads the new topic from its beginning.
type Source struct {
	cfg    Config
	topic  *kafkakit.Topic
	member atomic.Pointer[member] // nil unless a feed is open
}

var _ interface {
	couchflow.Source
	couchflow.SharedSource
	couchflow.ShareChecker
	couchflow.Identifier
	couchflow.Checker
} = (*Source)(nil)

// deletedTopicAdvice ends the errors about a topic that was deleted.
const deletedTopicAdvice = "the changes that were still unread are gone, so reset the checkpoint of the job that publishes to it, " +
	"and then restart this job (in Go, with a new Source), which reads the new topic from its beginning"

// New returns a source for cfg. It does not connect, and reports all the invalid fields of cfg together.
func New(cfg Config) (*Source, error) {
	var v driverutil.Validator
	topic := kafkakit.Connection{
		Brokers: cfg.Brokers, Topic: cfg.Topic, TLS: cfg.TLS, ClientOptions: cfg.ClientOptions,
		SASLMechanism: cfg.SASLMechanism, Username: cfg.Username, Password: cfg.Password,
		Credentials: cfg.Credentials, SASLExtensions: cfg.SASLExtensions,
		AllowCleartextLogin: cfg.AllowCleartextLogin, AllowExpiringTopic: cfg.AllowExpiringTopic, Component: "Source",
	}.Resolve(&v, deletedTopicAdvice)
	cfg.SessionTimeout = cmp.Or(cfg.SessionTimeout, 15*time.Second)
	v.Refuse(cfg.SessionTimeout < time.Second, "SessionTimeout", "must be at least a second")
	if err := v.Err("kafka"); err != nil {
		return nil, err
	}
	return &Source{cfg: cfg, topic: topic}, nil
}

// Check connects, and makes sure that the topic exists, has not been replaced, and keeps
// the latest record of each document. It does not join the group.
func (s *Source) Check(ctx context.Context) error { return kafkakit.FailOnWarnings(s.inspect(ctx)) }

// inspect inspects the topic with a client that is in no group.
func (s *Source) inspect(ctx context.Context) (warnings []string, err error) {
	client, err := kgo.NewClient(s.topic.ClientOptions()...)
	if err != nil {
		return nil, couchflow.Fatal(fmt.Errorf("kafka: %w", err))
	}
	defer client.Close()
	return s.topic.Inspect(ctx, client)
}

// Identify implements [couchflow.Identifier].
func (s *Source) Identify(context.Context) (couchflow.Identity, error) {
	return couchflow.Identity{Feed: "kafka topic " + s.cfg.Topic, Server: "kafka", Database: s.cfg.Topic}, nil
}

// Open joins the group, whose offsets decide where the feed starts. Closing it leaves the group.
func (s *Source) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	warnings, err := s.inspect(ctx)
	if err != nil {
		return nil, err
	}
	env := couchflow.EnvFrom(ctx)
	m := &member{
		topic:          s.topic,
		sessionTimeout: s.cfg.SessionTimeout,
		logger:         env.Logger,
		handOver:       req.HandOver,
		wasAssigned:    flow.NewSignal(),
	}
	if !s.member.CompareAndSwap(nil, m) {
		return nil, couchflow.Fatal(errors.New("kafka: the source is in use; give each pipeline its own"))
	}
	f := &feed{
		member:    m,
		topic:     s.topic,
		pageBytes: cmp.Or(req.PageBytes, 4<<20),
		warnings:  warnings,
		onClose:   func() { s.member.Store(nil) },
	}
	if err := m.connect(f.clientOptions(), cmp.Or(s.cfg.Group, env.Job), env.DryRun); err != nil {
		s.member.Store(nil)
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
	if m := s.member.Load(); m != nil && c.Position != "" {
		return m.commit(ctx, c.Position)
	}
	return nil
}

// Holds implements [couchflow.SharedSource].
func (s *Source) Holds(key couchflow.DocKey) bool {
	m := s.member.Load()
	return m != nil && m.holds(key)
}

// CheckShare fails while the group's coordinator has not confirmed this member lately.
func (s *Source) CheckShare() error {
	if m := s.member.Load(); m == nil || !time.Now().Before(m.confirmedUntil()) {
		return errors.New("kafka: the group's coordinator has not answered lately, so the partitions may have moved to another worker")
	}
	return nil
}
