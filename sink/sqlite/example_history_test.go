package sqlite_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source"
)

// A history table keeps a row for each change, in any SQL sink.
func Example_history() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	set, err := mapping.Parse("orders.json", []byte(`{"tables": [{"name": "order_history", "history": true, "columns": {"status": "$.status"}}]}`))
	if err != nil {
		panic(err)
	}
	sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(dir, "shop.db"), Mapping: set, CreateTables: true})
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()

	changes := []couchflow.Change{
		{ID: "order:1", Rev: "1-a", Doc: []byte(`{"status":"placed"}`)},
		{ID: "order:1", Rev: "2-b", Doc: []byte(`{"status":"paid"}`)},
		{ID: "order:1", Rev: "3-c", Op: couchflow.Delete},
	}
	ctx := context.Background()
	for range 2 { // Reading the changes again adds no row.
		pipeline, err := couchflow.New("orders", couchflow.WithSource(source.FromSlice(changes)), couchflow.WithSink(sink))
		if err == nil {
			err = pipeline.CatchUp(ctx)
		}
		if err != nil {
			panic(err)
		}
	}

	var history string
	err = sink.DB().QueryRowContext(ctx, `SELECT group_concat(concat_ws(' ', change_number, doc_id, doc_rev, op, status), char(10) ORDER BY change_number)
		FROM order_history`).Scan(&history)
	if err != nil {
		panic(err)
	}
	fmt.Println(history)
	// Output:
	// 1 order:1 1-a upsert placed
	// 2 order:1 2-b upsert paid
	// 3 order:1 3-c delete
}
