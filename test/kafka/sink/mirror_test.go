package kafka_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

func TestADocumentThatStopsMatchingGetsANullRecord(t *testing.T) {
	topic, source := testkafka.New(t, 1), testenv.FakeCouch(t)
	onlyPublic := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		if strings.Contains(string(c.Doc), "private") {
			return c, couchflow.ErrUnmatched
		}
		return c, nil
	})
	p, _ := testsql.MemoryPipeline(t, source.URL, newSink(t, topic, kafka.Config{}), couchflow.WithTransformers(onlyPublic))
	source.Put("a", `"kind":"public"`)
	source.Put("never", `"kind":"private"`)
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, 1, topic.Size(), "a first load into an empty topic needs no removal")

	source.Put("a", `"kind":"private"`)
	require.NoError(t, p.CatchUp(t.Context()))
	records := topic.Records()
	require.Len(t, records, 2)
	removal := records[1]
	assert.Equal(t, records[0].Key, removal.Key)
	assert.Nil(t, removal.Value)
	header := string(removal.Headers[0].Value)
	assert.Contains(t, header, `"op":"remove"`)
	assert.Contains(t, header, `"unmatched":true`)
	assert.NotContains(t, header, "private")
}

func TestATopicWhoseRecordsAreGoneIsNotEmpty(t *testing.T) {
	topic := testkafka.NewFake(t, 1)
	sink := newSink(t, topic, kafka.Config{})
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
	require.NoError(t, topic.Fake.DeleteRecords(topic.Name, 0, 1))
	isEmpty, err := sink.IsEmpty(t.Context())
	require.NoError(t, err)
	assert.False(t, isEmpty)
}

func TestAnAccountThatMayNotListOffsetsCannotTellIfTheTopicIsEmpty(t *testing.T) {
	topic := testkafka.NewFake(t, 1)
	topic.Fail(kmsg.ListOffsets, kerr.TopicAuthorizationFailed, -1)
	_, err := newSink(t, topic, kafka.Config{}).IsEmpty(t.Context())
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestErasingWritesANullRecordAndReportsWhatRemains(t *testing.T) {
	topic, source := testkafka.New(t, 1), testenv.FakeCouch(t)
	source.Put("a", `"name":"Jane Doe"`)
	loader, _ := testsql.MemoryPipeline(t, source.URL, newSink(t, topic, kafka.Config{}))
	require.NoError(t, loader.CatchUp(t.Context()))
	stored, err := kafkakit.Decode(topic.Records()[0])
	require.NoError(t, err)

	neverStarted, _ := testsql.MemoryPipeline(t, source.URL, newSink(t, topic, kafka.Config{}))
	occurrences := map[string]bool{}
	for i := 1; i <= 2; i++ {
		erasure, err := neverStarted.Erase(t.Context(), stored.Key())
		require.NoError(t, err)
		report := strings.Join(erasure.Unreachable, "\n")
		assert.Contains(t, report, "until it is compacted")
		assert.Contains(t, report, "the consumers of the Kafka topic "+topic.Name)

		record := topic.Records()[i]
		assert.Nil(t, record.Value)
		removal, err := kafkakit.Decode(record)
		require.NoError(t, err)
		assert.Equal(t, stored.Key(), removal.Key())
		assert.Equal(t, couchflow.Remove, removal.Op)
		assert.False(t, removal.Unmatched, "every worker passes an erasure on")
		occurrences[removal.Occurrence] = true
	}
	assert.Len(t, occurrences, 2, "the second erasure is no repeat of the first")
}
