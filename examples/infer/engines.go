package main

import (
	"strings"

	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/oracle"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// engineOf returns the SQL engine of an -into address, which is its URL scheme. An address
// without a scheme is a SQLite file, unless it looks like another driver's connection string.
func engineOf(address string) string {
	if scheme, _, isURL := strings.Cut(address, "://"); isURL {
		return scheme
	}
	if strings.ContainsAny(address, "@=") {
		return ""
	}
	return "sqlite"
}

var engines = []string{"postgres", "postgresql", "mysql", "mariadb", "oracle", "sqlite"}

// ddl returns the statements that create the tables of set.
func ddl(engine string, set *mapping.Set) (string, error) {
	switch engine {
	case "postgres", "postgresql":
		return postgres.DDL(postgres.Config{Mapping: set, CreateTables: true})
	case "mysql", "mariadb":
		return mysql.DDL(mysql.Config{Mapping: set, CreateTables: true})
	case "oracle":
		return oracle.DDL(oracle.Config{Mapping: set, CreateTables: true})
	}
	return sqlite.DDL(sqlite.Config{Mapping: set, CreateTables: true})
}

// openSink returns a sink that creates and fills the tables of set.
func openSink(engine, address string, set *mapping.Set) (load.SQLSink, error) {
	switch engine {
	case "postgres", "postgresql":
		return postgres.New(postgres.Config{URL: address, Mapping: set, CreateTables: true})
	case "mysql", "mariadb":
		return mysql.New(mysql.Config{URL: address, Mapping: set, CreateTables: true})
	case "oracle":
		return oracle.New(oracle.Config{URL: address, Mapping: set, CreateTables: true})
	}
	return sqlite.New(sqlite.Config{Path: address, Mapping: set, CreateTables: true})
}
