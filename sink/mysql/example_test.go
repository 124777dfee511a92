package mysql_test

import (
	"fmt"

	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
)

func Example() {
	tables, err := mapping.Parse("orders.json", []byte(`{"tables": [{"name": "orders", "primary_key": "id",
		"columns": {"id": "$._id", "total": {"path": "$.total", "type": "decimal(12,2)"}}}]}`))
	if err != nil {
		panic(err)
	}
	cfg := mysql.Config{URL: "mysql://app@localhost/shop", Mapping: tables, CreateTables: true}
	sink, err := mysql.New(cfg) // For couchflow.WithSink. It connects when the pipeline starts.
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()

	script, err := mysql.DDL(cfg)
	if err != nil {
		panic(err)
	}
	fmt.Print(script)
	// Output:
	// CREATE TABLE `orders` (
	//   `id` VARCHAR(750) CHARACTER SET utf8mb4 /*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */ NOT NULL,
	//   `total` DECIMAL(12,2),
	//   PRIMARY KEY (`id`)
	// ) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
}
