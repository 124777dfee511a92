package postgres_test

import (
	"fmt"

	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/postgres"
)

func Example() {
	tables, err := mapping.Parse("orders.json", []byte(`{"tables": [{"name": "orders", "primary_key": "id",
		"columns": {"id": "$._id", "total": {"path": "$.total", "type": "decimal(12,2)"}}}]}`))
	if err != nil {
		panic(err)
	}
	cfg := postgres.Config{URL: "postgres://app@localhost/shop", Mapping: tables, CreateTables: true}
	sink, err := postgres.New(cfg) // For couchflow.WithSink. It connects when the pipeline starts.
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()

	script, err := postgres.DDL(cfg)
	if err != nil {
		panic(err)
	}
	fmt.Print(script)
	// Output:
	// CREATE TABLE "orders" (
	//   "id" text NOT NULL,
	//   "total" numeric(12,2),
	//   PRIMARY KEY ("id")
	// );
}
