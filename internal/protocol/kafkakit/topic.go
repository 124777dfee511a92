package kafkakit

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// A topic counts as missing once this many replies in a row, lookUpDelay apart, lack
	// it. The client asks the brokers in turn, so one whose metadata lags is outvoted.
	missingReplies = 20
	lookUpDelay    = 250 * time.Millisecond

	// requestTimeout limits a metadata request.
	requestTimeout = 15 * time.Second

	// checkInterval is how often [Topic.CheckIfDue] asks the brokers. It waits for at
	// most dueCheckTimeout, so that one broker that is silent does not hold up the work.
	checkInterval   = 5 * time.Second
	dueCheckTimeout = 2 * time.Second
)

// A Topic is the topic of a sink or a source, and the way to reach it. It remembers
// the id that the topic had when it was first seen, to notice if it is replaced.
// It is safe for concurrent use.
type Topic struct {
	name string
	*access

	// These are as of the last look-up.
	partitions atomic.Int64
	clusterID  atomic.Pointer[string]

	mu        sync.Mutex
	id        [16]byte // zero if the brokers have no topic ids, as before Kafka 2.8
	checkedAt time.Time
}

// An access is what all the topics of one sink have in common. It does not change once it is resolved.
type access struct {
	deletedAdvice string
	mechanism     sasl.Mechanism // nil unless the Config has a login
	options       []kgo.Opt
	// loginOptions are options without TLS and without the user's own.
	loginOptions []kgo.Opt
	// guardedDial is nil unless a connection without TLS would expose the login.
	guardedDial  dialFunc
	component    string // as in [Connection]
	allowsExpiry bool
}

// ClientOptions returns the options for a client of the topic, followed by more.
func (t *Topic) ClientOptions(more ...kgo.Opt) []kgo.Opt { return slices.Concat(t.options, more) }

// Name returns the topic's name.
func (t *Topic) Name() string { return t.name }

// Partitions returns the number of partitions at the last check, or 0 before the first.
func (t *Topic) Partitions() int64 { return t.partitions.Load() }

// ClusterID returns the id of the brokers' cluster at the last check, or "" if none is known.
func (t *Topic) ClusterID() string {
	if id := t.clusterID.Load(); id != nil {
		return *id
	}
	return ""
}

// ID returns the id that the topic had when it was first seen, as Kafka's tools print it.
// It returns "" if no id is known.
func (t *Topic) ID() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.id == [16]byte{} {
		return ""
	}
	return base64.RawURLEncoding.EncodeToString(t.id[:])
}

// Offsets returns the offsets by partition that list gives for the topic, such as
// [kadm.Client.ListEndOffsets]. It fails if list fails for any partition.
func (t *Topic) Offsets(
	ctx context.Context, list func(context.Context, ...string) (kadm.ListedOffsets, error),
) (map[int32]kadm.ListedOffset, error) {
	offsets, err := list(ctx, t.name)
	if err != nil {
		return nil, err
	}
	return offsets[t.name], offsets.Error()
}

// Check makes sure that the topic exists, and is the one that was first seen.
// It never creates the topic.
func (t *Topic) Check(ctx context.Context, client *kgo.Client) error {
	if err := t.refreshToken(ctx); err != nil {
		return t.Wrap(err)
	}
	brokers, err := t.lookUp(ctx, client, requestTimeout)
	for replies := 1; isUnknownTopic(err); replies++ {
		if replies == missingReplies {
			return t.missingError()
		}
		if !flow.Sleep(ctx, lookUpDelay, nil) {
			return t.Wrap(err)
		}
		brokers, err = t.lookUp(ctx, client, requestTimeout)
	}
	if err == nil {
		err = t.checkAdvertised(ctx, brokers)
	}
	return t.classify(ctx, client, err)
}

// CheckIfDue checks the topic every few seconds, and otherwise returns nil at once.
// Brokers that take records and offsets by a topic's name give no other sign that the
// topic was replaced. An outage of the brokers is left for the caller's own work to report.
func (t *Topic) CheckIfDue(ctx context.Context, client *kgo.Client) error {
	if !t.claimCheck() {
		return nil
	}
	err := t.checkQuickly(ctx, client)
	if err != nil {
		t.makeCheckDue() // The next call must not pass unchecked.
	}
	return err
}

func (t *Topic) makeCheckDue() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.checkedAt = time.Time{}
}

func (t *Topic) markChecked() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.checkedAt = time.Now()
}

func (t *Topic) isCheckDue() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Since(t.checkedAt) >= checkInterval
}

// claimCheck reports whether a check is due, to only one of several concurrent callers.
func (t *Topic) claimCheck() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Since(t.checkedAt) < checkInterval {
		return false
	}
	t.checkedAt = time.Now()
	return true
}

func (t *Topic) checkQuickly(ctx context.Context, client *kgo.Client) error {
	if err := t.refreshToken(ctx); err != nil {
		return t.Wrap(err)
	}
	_, err := t.lookUp(ctx, client, dueCheckTimeout)
	if isUnknownTopic(err) || isCleartextRefusal(err) || couchflow.ClassOf(err) == couchflow.ClassFatal {
		return t.Check(ctx, client)
	}
	return nil
}

// refreshToken gets a token if one is due. The client would do that when it next logs
// in, but without the job's logger.
func (t *Topic) refreshToken(ctx context.Context) error {
	mechanism, usesTokens := t.mechanism.(*oauthMechanism)
	if !usesTokens {
		return nil
	}
	_, err := mechanism.tokens.Get(ctx)
	return err
}

// lookUp asks one broker about the topic, bypassing the client's cache, and returns the
// brokers that it advertises. Its error has a class only if the topic was replaced.
func (t *Topic) lookUp(ctx context.Context, client *kgo.Client, timeout time.Duration) ([]kmsg.MetadataResponseBroker, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := metadataRequest(t.name).RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	if len(reply.Topics) != 1 {
		return nil, errNotDescribed
	}
	if err := t.update(reply.Topics[0]); err != nil {
		return nil, err
	}
	t.clusterID.Store(reply.ClusterID)
	return reply.Brokers, nil
}

var errNotDescribed = errors.New("the broker's reply does not describe the topic")

// update takes in what a broker says about the topic. Its error has a class only if the topic was replaced.
func (t *Topic) update(described kmsg.MetadataResponseTopic) error {
	if err := kerr.ErrorForCode(described.ErrorCode); err != nil {
		return err
	}
	t.partitions.Store(int64(len(described.Partitions)))
	return t.compareID(described.TopicID)
}

func metadataRequest(names ...string) *kmsg.MetadataRequest {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = make([]kmsg.MetadataRequestTopic, len(names)) // A nil list would ask for all topics.
	for i := range names {
		req.Topics[i] = kmsg.NewMetadataRequestTopic()
		req.Topics[i].Topic = &names[i]
	}
	req.AllowAutoTopicCreation = false
	return req
}

// compareID remembers the first id, and returns a fatal error for any other.
func (t *Topic) compareID(id [16]byte) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	var none [16]byte
	if t.id == none {
		t.id = id
	}
	if id != none && id != t.id {
		return couchflow.Fatal(fmt.Errorf("it was deleted and created again; %s", t.deletedAdvice))
	}
	return nil
}

func (t *Topic) missingError() error {
	if wasSeen := t.Partitions() > 0; wasSeen {
		return couchflow.Fatal(t.Wrap(fmt.Errorf("it was deleted; create it again, with cleanup.policy=compact; %s", t.deletedAdvice)))
	}
	return couchflow.Fatal(fmt.Errorf("kafka: there is no topic %s; create it, with cleanup.policy=compact. "+
		"If it was deleted, %s", t.name, t.deletedAdvice))
}
