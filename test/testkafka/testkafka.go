// Package testkafka gives tests a topic: on kfake, unless a real cluster is named.
package testkafka

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// Variable may name brokers, with commas between them, that need no login.
const Variable = "COUCHFLOW_TEST_KAFKA_BROKERS"

// A Topic is new and empty. It keeps all its records, so that tests can count them.
type Topic struct {
	Brokers []string
	Name    string
	// SessionTimeout is the shortest that suits the brokers.
	SessionTimeout time.Duration
	// Fake is nil for a real cluster.
	Fake   *kfake.Cluster
	Client *kgo.Client
	t      testing.TB
}

// New returns a topic on the real cluster if [Variable] is set, and otherwise on a fake.
func New(t testing.TB, partitions int32) *Topic {
	brokers := os.Getenv(Variable)
	if brokers == "" {
		return NewFake(t, partitions)
	}
	topic := connect(&Topic{Brokers: strings.Split(brokers, ","), Name: testenv.BucketName(), SessionTimeout: 6 * time.Second, t: t})
	admin := kadm.NewClient(topic.Client)
	_, err := admin.CreateTopic(t.Context(), partitions, -1, map[string]*string{"retention.ms": new("-1")}, topic.Name)
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := admin.DeleteTopic(context.Background(), topic.Name)
		require.NoError(t, err)
	})
	return topic
}

// NewFake returns a topic on a fake cluster, for tests that need faults or logins.
func NewFake(t testing.TB, partitions int32, options ...kfake.Opt) *Topic {
	name := testenv.BucketName()
	cluster, err := kfake.NewCluster(append(options, kfake.GroupMinSessionTimeout(time.Second))...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	require.NoError(t, cluster.CreateTopic(name, partitions, keepingAllRecords()))
	return connect(&Topic{Brokers: cluster.ListenAddrs(), Name: name, SessionTimeout: 3 * time.Second, Fake: cluster, t: t})
}

func keepingAllRecords() map[string]string { return map[string]string{"retention.ms": "-1"} }

func connect(topic *Topic) *Topic {
	var err error
	topic.Client, err = kgo.NewClient(kgo.SeedBrokers(topic.Brokers...), kgo.DefaultProduceTopic(topic.Name), kgo.DisableClientMetrics())
	require.NoError(topic.t, err)
	topic.t.Cleanup(topic.Client.Close)
	return topic
}

// Size returns the number of records.
func (topic *Topic) Size() (count int) {
	ends, err := kadm.NewClient(topic.Client).ListEndOffsets(topic.t.Context(), topic.Name)
	require.NoError(topic.t, err)
	ends.Each(func(end kadm.ListedOffset) { count += int(end.Offset) })
	return count
}

// Records returns all the records of the topic, in order within each partition.
func (topic *Topic) Records() (records []*kgo.Record) {
	t := topic.t
	count := topic.Size()
	reader, err := kgo.NewClient(kgo.SeedBrokers(topic.Brokers...), kgo.ConsumeTopics(topic.Name), kgo.DisableClientMetrics())
	require.NoError(t, err)
	defer reader.Close()
	for len(records) < count {
		fetches := reader.PollFetches(t.Context())
		require.NoError(t, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

// Committed returns the sum of a group's offsets.
func (topic *Topic) Committed(group string) (sum int) {
	offsets, _ := kadm.NewClient(topic.Client).FetchOffsets(topic.t.Context(), group) // A new group may be unknown.
	offsets.Each(func(o kadm.OffsetResponse) { sum += int(max(o.At, 0)) })
	return sum
}

// Members returns how many members a group has, or 0 while it is rebalancing.
func (topic *Topic) Members(group string) int {
	groups, err := kadm.NewClient(topic.Client).DescribeGroups(topic.t.Context(), group)
	if err != nil || groups[group].State != "Stable" {
		return 0
	}
	return len(groups[group].Members)
}
