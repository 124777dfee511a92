package oracle_test

import (
	"fmt"

	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/oracle"
)

func Example() {
	tables, err := mapping.Parse("orders.json", []byte(`{"tables": [{"name": "orders", "primary_key": "id",
		"columns": {"id": "$._id", "total": {"path": "$.total", "type": "decimal(12,2)"}}}]}`))
	if err != nil {
		panic(err)
	}
	cfg := oracle.Config{URL: "oracle://app:secret@localhost:1521/shop", Mapping: tables, CreateTables: true}
	sink, err := oracle.New(cfg) // For couchflow.WithSink. It connects when the pipeline starts.
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()

	script, err := oracle.DDL(cfg)
	if err != nil {
		panic(err)
	}
	fmt.Print(script)
	// Output:
	// CREATE TABLE "ORDERS" (
	//   "ID" VARCHAR2(4000 BYTE) NOT NULL,
	//   "TOTAL" NUMBER(12,2),
	//   PRIMARY KEY ("ID")
	// );
}
