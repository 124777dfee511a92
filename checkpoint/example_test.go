package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
	_, _ = orders.Put("order:1", `{"total":19.95}`)
	source, err := couch.New(couch.Config{URL: orders.URL()})
	if err != nil {
		panic(err)
	}

	// Each pipeline stands for a new process, which goes on where the last one stopped.
	for range 2 {
		store := checkpoint.NewFile(filepath.Join(dir, "checkpoints.json"))
		discard := couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil })
		pipeline, err := couchflow.New("orders", couchflow.WithSource(source), couchflow.WithSink(discard), couchflow.WithCheckpoints(store))
		if err != nil {
			panic(err)
		}
		err = errors.Join(pipeline.CatchUp(context.Background()), store.Close())
		fmt.Println(pipeline.Status().Counts.Read, err)
	}
	// Output:
	// 1 <nil>
	// 0 <nil>
}
