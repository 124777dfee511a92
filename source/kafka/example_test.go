package kafka_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/kafka"
)

// Run this in as many processes as the topic has partitions.
func Example() {
	source, err := kafka.New(kafka.Config{Brokers: []string{"localhost:9092"}, Topic: "orders"})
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
	if err != nil {
		panic(err)
	}
	if err := pipeline.CatchUp(context.Background()); err != nil {
		panic(err)
	}
}
