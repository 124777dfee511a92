package couch_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	server := couchtest.NewServer(couchtest.Config{Username: "app", Password: "secret"})
	defer server.Close()
	_, _ = server.DB("shop").Put("order:1", `{"type":"order"}`)
	_, _ = server.DB("shop").Put("visit:1", `{"type":"visit"}`)

	source, err := couch.New(couch.Config{URL: server.URL(), Database: "shop", Selector: []byte(`{"type":"order"}`)})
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
