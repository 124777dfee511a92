package stream_test

import (
	"context"
	"os"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/stream"
)

func Example() {
	sink, err := stream.New(stream.Config{Writer: os.Stdout})
	if err == nil {
		err = sink.Write(context.Background(), couchflow.Batch{Changes: []couchflow.Change{{Origin: "shop", ID: "order:1", Rev: "1-a", Doc: []byte(`{"total":19.95}`)}}})
	}
	if err != nil {
		panic(err)
	}
	// Output: {"op":"upsert","origin":"shop","id":"order:1","rev":"1-a","seq":"","doc":{"total":19.95}}
}
