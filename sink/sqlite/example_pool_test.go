package sqlite_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/sqlite"
)

func ExampleSink_OnSamePool() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()

	orders, err := sqlite.New(sqlite.Config{Path: filepath.Join(dir, "shop.db"), Table: "orders"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = orders.Close() }()
	customers, err := orders.OnSamePool(sqlite.Config{Table: "customers"})
	if err != nil {
		panic(err)
	}

	ctx := context.Background()
	fmt.Println(customers.Start(ctx, couchflow.EnvFrom(ctx)), customers.DB() == orders.DB())
	// Output: <nil> true
}
