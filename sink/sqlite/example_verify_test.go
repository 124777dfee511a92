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

// A verification finds a row that someone has deleted, and a repair brings it back.
func Example_verify() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
	_, _ = orders.Put("order:1", `{"total":19.95}`)
	_, _ = orders.Put("order:2", `{"total":5}`)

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
	if err != nil {
		panic(err)
	}
	if err := pipeline.CatchUp(ctx); err != nil {
		panic(err)
	}
	if _, err := sink.DB().ExecContext(ctx, "DELETE FROM documents WHERE id = 'order:2'"); err != nil {
		panic(err)
	}

	result, err := pipeline.Verify(ctx, couchflow.VerifyOptions{Repair: true})
	if err != nil {
		panic(err)
	}
	fmt.Printf("%d checked, %d missing, %d repaired\n", result.Checked, result.Missing, result.Repaired)
	// Output: 2 checked, 1 missing, 1 repaired
}
