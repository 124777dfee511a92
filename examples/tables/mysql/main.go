// Mysql copies a database into typed tables in MySQL or MariaDB, which it creates:
//
//	go run ./examples/tables/mysql -source http://admin:secret@localhost:5984/orders \
//		-mapping examples/tables/orders.json -into mysql://user:password@localhost/shop
package main

import (
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
)

func main() { load.MainTables(open) }

func open(address string, set *mapping.Set) (load.SQLSink, error) {
	return mysql.New(mysql.Config{URL: address, Mapping: set, CreateTables: true})
}
