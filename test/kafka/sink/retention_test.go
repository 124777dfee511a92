package kafka_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

func TestATopicThatDropsLatestRecordsRaisesAnAlarm(t *testing.T) {
	t.Parallel()
	for _, tt := range []struct {
		name      string
		settings  map[string]string
		isAllowed bool
		refusal   *kerr.Error
		alarm     string
	}{
		{name: "Kafka's defaults", alarm: "retention.ms=604800000"},
		{name: "a limit on size", settings: map[string]string{"retention.ms": "-1", "retention.bytes": "1000000"}, alarm: "retention.bytes=1000000"},
		{name: "both policies", settings: map[string]string{"cleanup.policy": "compact,delete"}, alarm: "retention.ms=604800000"},
		{name: "compaction alone", settings: map[string]string{"cleanup.policy": "compact", "retention.bytes": "1000000"}},
		{name: "no limits", settings: map[string]string{"retention.ms": "-1"}},
		{name: "the longest time", settings: map[string]string{"retention.ms": "9223372036854775807"}},
		{name: "expiry is allowed", isAllowed: true},
		{name: "the account may not read the settings", refusal: kerr.TopicAuthorizationFailed},
		{name: "the brokers do not give the settings", refusal: kerr.InvalidRequest},
	} {
		t.Run(tt.name, func(t *testing.T) {
			topic, source := testkafka.NewFake(t, 1), testenv.FakeCouch(t)
			topic.RecreateWith(1, tt.settings)
			if tt.refusal != nil {
				topic.Fail(kmsg.DescribeConfigs, tt.refusal, -1)
			}
			source.Fill("doc", 3)
			p, _ := testsql.MemoryPipeline(t, source.URL, newSink(t, topic, kafka.Config{AllowExpiringTopic: tt.isAllowed}))

			checkErr := p.Check(t.Context())
			testenv.Run(t, p)
			testenv.Eventually(t, "the documents are written", func() bool { return p.Status().Counts.Written == 3 })
			warnings := p.Status().Warnings
			if tt.alarm == "" {
				assert.NoError(t, checkErr)
				assert.Empty(t, warnings)
				return
			}
			assert.ErrorContains(t, checkErr, tt.alarm)
			require.Len(t, warnings, 1)
			assert.Contains(t, warnings[0], tt.alarm)
			assert.Contains(t, warnings[0], "AllowExpiringTopic")
		})
	}
}

func TestTheAlarmEndsAtTheNextStartOnceTheTopicIsCompacted(t *testing.T) {
	topic := testkafka.NewFake(t, 1)
	topic.RecreateWith(1, nil)
	sink := newSink(t, topic, kafka.Config{})
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	require.Len(t, sink.Warnings(), 1)

	compact := []kadm.AlterConfig{{Name: "cleanup.policy", Value: new("compact")}}
	_, err := kadm.NewClient(topic.Client).AlterTopicConfigs(t.Context(), compact, topic.Name)
	require.NoError(t, err)
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	assert.Empty(t, sink.Warnings())
}

func TestAddedPartitionsRaiseAnAlarmAtEveryStart(t *testing.T) {
	topic, source := testkafka.NewFake(t, 2), testenv.FakeCouch(t)
	source.Fill("doc", 3)
	p, _ := testsql.MemoryPipeline(t, source.URL, newSink(t, topic, kafka.Config{}))
	require.NoError(t, p.CatchUp(t.Context()))
	require.Empty(t, p.Status().Warnings)

	_, err := kadm.NewClient(topic.Client).CreatePartitions(t.Context(), 3, topic.Name)
	require.NoError(t, err)
	for range 2 {
		require.NoError(t, p.CatchUp(t.Context()))
		require.Len(t, p.Status().Warnings, 1)
		require.Contains(t, p.Status().Warnings[0], "had 2 partitions and now has 5 partitions")
	}
}
