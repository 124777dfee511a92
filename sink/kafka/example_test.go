package kafka_test

import (
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	cluster, err := kfake.NewCluster(kfake.SeedTopics(3, "orders")) // It stands in for the brokers.
	if err != nil {
		panic(err)
	}
	defer cluster.Close()
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
	_, _ = orders.Put("order:1", `{"total":19.95}`)
	source, err := couch.New(couch.Config{URL: orders.URL()})
	if err != nil {
		panic(err)
	}
	sink, err := kafka.New(kafka.Config{Brokers: cluster.ListenAddrs(), Topic: "orders"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	pipeline, err := couchflow.New("reader", couchflow.WithSource(source), couchflow.WithSink(sink))
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		panic(err)
	}
	fmt.Println(pipeline.Status().Counts.Written)
	// Output: 1
}
