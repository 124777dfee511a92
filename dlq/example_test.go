package dlq_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
	_, _ = orders.Put("order:1", `{"total":19.95}`)
	source, err := couch.New(couch.Config{URL: orders.URL()})
	if err != nil {
		panic(err)
	}
	refuse := couchflow.SinkFunc(func(context.Context, couchflow.Batch) error {
		return couchflow.Reject(errors.New("the order has no customer"))
	})
	queue := dlq.NewMemory() // A service uses NewSQL or NewFile.
	pipeline, err := couchflow.New("orders", couchflow.WithSource(source), couchflow.WithSink(refuse), couchflow.WithDLQ(queue))
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		panic(err)
	}
	deadLetters, err := queue.List(context.Background(), couchflow.DLQQuery{Job: "orders"})
	fmt.Println(deadLetters[0].Change.ID, deadLetters[0].Cause, err)
	// Output: order:1 the order has no customer <nil>
}
