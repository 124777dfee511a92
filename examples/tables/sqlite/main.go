// Sqlite copies a database into typed tables in SQLite, which it creates:
//
//	go run ./examples/tables/sqlite -source http://admin:secret@localhost:5984/orders \
//		-mapping examples/tables/orders.json -into shop.db
package main

import (
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/sqlite"
)

func main() { load.MainTables(open) }

func open(address string, set *mapping.Set) (load.SQLSink, error) {
	return sqlite.New(sqlite.Config{Path: address, Mapping: set, CreateTables: true})
}
