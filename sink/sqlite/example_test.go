package sqlite_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/sqlite"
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
	sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(dir, "shop.db")})
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	pipeline, err := couchflow.New("orders", couchflow.WithSource(source), couchflow.WithSink(sink))
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		panic(err)
	}
	var total string
	err = sink.DB().QueryRowContext(context.Background(), "SELECT doc -> 'total' FROM documents WHERE id = 'order:1'").Scan(&total)
	fmt.Println(total, err)
	// Output: 19.95 <nil>
}
