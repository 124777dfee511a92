package object_test

import (
	"context"
	"fmt"
	"io/fs"
	"os"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/sink/object"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	store, err := fileblob.New(fileblob.Config{Root: dir}) // Or a cloud's.
	if err != nil {
		panic(err)
	}
	sink, err := object.New(object.Config{Store: store, Key: "{origin}/{doc_id}.json"})
	if err != nil {
		panic(err)
	}
	err = sink.Write(context.Background(), couchflow.Batch{Changes: []couchflow.Change{{Origin: "shop", ID: "order-1", Rev: "1-a", Doc: []byte(`{"total":19.95}`)}}})
	names, _ := fs.Glob(os.DirFS(dir), "*/*")
	fmt.Println(names, err)
	// Output: [shop/order-1.json] <nil>
}
