package kafka_test

import (
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/couchflow/couchflow"
	kafkasink "github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/source/kafka"
)

func Example() {
	cluster, err := kfake.NewCluster(kfake.SeedTopics(3, "orders")) // It stands in for the brokers.
	if err != nil {
		panic(err)
	}
	defer cluster.Close()
	topic, err := kafkasink.New(kafkasink.Config{Brokers: cluster.ListenAddrs(), Topic: "orders"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = topic.Close() }()
	_ = topic.Write(context.Background(), couchflow.Batch{Changes: []couchflow.Change{{Origin: "shop", ID: "order:1", Rev: "1-a", Doc: []byte(`{"total":19.95}`)}}})

	// Run this in as many processes as the topic has partitions.
	source, err := kafka.New(kafka.Config{Brokers: cluster.ListenAddrs(), Topic: "orders"})
	if err != nil {
		panic(err)
	}
	show := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		for _, c := range b.Changes {
			fmt.Println(c.Origin, c.ID, string(c.Doc))
		}
		return nil
	})
	pipeline, err := couchflow.New("writer", couchflow.WithSource(source), couchflow.WithSink(show))
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		panic(err)
	}
	// Output: shop order:1 {"total":19.95}
}
