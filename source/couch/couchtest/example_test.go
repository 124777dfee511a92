package couchtest_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	server := couchtest.NewServer(couchtest.Config{Kind: couchtest.SyncGateway})
	defer server.Close()
	orders := server.DB("shop")
	_, _ = orders.Put("order:1", `{"channels":["north"]}`)
	_, _ = orders.Put("order:2", `{"channels":["south"]}`)
	orders.SetUser("depot", "secret", "north")

	source, err := couch.New(couch.Config{URL: orders.URL(), Username: "depot", Password: "secret"})
	if err != nil {
		panic(err)
	}
	show := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		for _, c := range b.Changes {
			fmt.Println(c.Origin, c.ID)
		}
		return nil
	})
	pipeline, err := couchflow.New("orders", couchflow.WithSource(source), couchflow.WithSink(show))
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		panic(err)
	}
	// Output: shop order:1
}
