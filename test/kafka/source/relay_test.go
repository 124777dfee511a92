package kafka_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	sink "github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

// This runs what the examples of sink/kafka and source/kafka show.
func TestADocumentPassesThroughATopicWithTheDefaults(t *testing.T) {
	t.Parallel()
	topic := testkafka.New(t, 3)
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("shop")
	_, err := orders.Put("order:1", `{"total":19.95}`)
	require.NoError(t, err)

	feed, err := couch.New(couch.Config{URL: orders.URL()})
	require.NoError(t, err)
	publisher, err := sink.New(sink.Config{Brokers: topic.Brokers, Topic: topic.Name})
	require.NoError(t, err)
	defer func() { require.NoError(t, publisher.Close()) }()
	reader, err := couchflow.New("reader", couchflow.WithSource(feed), couchflow.WithSink(publisher))
	require.NoError(t, err)
	require.NoError(t, reader.CatchUp(t.Context()))
	require.EqualValues(t, 1, reader.Status().Counts.Written)

	consumer, err := kafka.New(kafka.Config{Brokers: topic.Brokers, Topic: topic.Name})
	require.NoError(t, err)
	var received []couchflow.Change
	collect := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		received = append(received, b.Changes...)
		return nil
	})
	writer, err := couchflow.New(topic.Name, couchflow.WithSource(consumer), couchflow.WithSink(collect))
	require.NoError(t, err)
	require.NoError(t, writer.CatchUp(t.Context()))
	require.Len(t, received, 1)
	require.Equal(t, couchflow.DocKey{Origin: "shop", ID: "order:1"}, received[0].Key())
	require.Contains(t, string(received[0].Doc), `"total":19.95`)
}
