// Oracle copies a database into typed tables in Oracle, which it creates:
//
//	go run ./examples/tables/oracle -source http://admin:secret@localhost:5984/orders \
//		-mapping examples/tables/orders.json -into oracle://user:password@localhost:1521/FREEPDB1
//
// Like its sink, it has never run against an Oracle server.
package main

import (
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/oracle"
)

func main() { load.MainTables(open) }

func open(address string, set *mapping.Set) (load.SQLSink, error) {
	return oracle.New(oracle.Config{URL: address, Mapping: set, CreateTables: true})
}
