package kafka_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/source/couch"
)

func Example() {
	source, err := couch.New(couch.Config{URL: "http://localhost:5984/orders"})
	if err != nil {
		panic(err)
	}
	sink, err := kafka.New(kafka.Config{Brokers: []string{"localhost:9092"}, Topic: "orders"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	pipeline, err := couchflow.New("reader", couchflow.WithSource(source), couchflow.WithSink(sink))
	if err != nil {
		panic(err)
	}
	if err := pipeline.CatchUp(context.Background()); err != nil {
		panic(err)
	}
	fmt.Println(pipeline.Status().Counts.Written)
}
