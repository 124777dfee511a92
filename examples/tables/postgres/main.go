// Postgres copies a database into typed tables in PostgreSQL, which it creates:
//
//	go run ./examples/tables/postgres -source http://admin:secret@localhost:5984/orders \
//		-mapping examples/tables/orders.json -into postgres://user:password@localhost/shop
package main

import (
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/postgres"
)

func main() { load.MainTables(open) }

func open(address string, set *mapping.Set) (load.SQLSink, error) {
	return postgres.New(postgres.Config{URL: address, Mapping: set, CreateTables: true})
}
