package couchflow_test

import (
	"context"
	"fmt"
	"log"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
	_, _ = orders.Put("order:1", `{"total":19.95}`)
	_, _ = orders.Put("order:2", `{"total":5}`)
	_, _ = orders.Delete("order:2")

	source, err := couch.New(couch.Config{URL: orders.URL()})
	if err != nil {
		log.Print(err)
		return
	}
	pipeline, err := couchflow.New("orders",
		couchflow.WithSource(source),
		couchflow.WithSink(couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
			for _, c := range b.Changes {
				fmt.Println(c.Op, c.ID)
			}
			return nil
		})),
	)
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		log.Print(err)
	}
	// Output:
	// upsert order:1
	// delete order:2
}
