package main

import (
	"fmt"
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

// An engine is one kind of SQL database.
type engine struct {
	ddl  func(set *mapping.Set) (string, error)
	open load.Opener
}

func findEngine(name string) (engine, error) {
	switch name {
	case "postgres", "postgresql":
		return postgresEngine, nil
	case "mysql", "mariadb":
		return mysqlEngine, nil
	case "oracle":
		return oracleEngine, nil
	case "sqlite":
		return sqliteEngine, nil
	}
	return engine{}, fmt.Errorf("the engine %q is not supported; use postgres, mysql, oracle or sqlite", name)
}

var postgresEngine = engine{
	ddl: func(set *mapping.Set) (string, error) {
		return postgres.DDL(postgres.Config{Mapping: set, CreateTables: true})
	},
	open: func(url string, set *mapping.Set) (load.SQLSink, error) {
		return postgres.New(postgres.Config{URL: url, Mapping: set, CreateTables: true})
	},
}

var mysqlEngine = engine{
	ddl: func(set *mapping.Set) (string, error) {
		return mysql.DDL(mysql.Config{Mapping: set, CreateTables: true})
	},
	open: func(url string, set *mapping.Set) (load.SQLSink, error) {
		return mysql.New(mysql.Config{URL: url, Mapping: set, CreateTables: true})
	},
}

var oracleEngine = engine{
	ddl: func(set *mapping.Set) (string, error) {
		return oracle.DDL(oracle.Config{Mapping: set, CreateTables: true})
	},
	open: func(url string, set *mapping.Set) (load.SQLSink, error) {
		return oracle.New(oracle.Config{URL: url, Mapping: set, CreateTables: true})
	},
}

var sqliteEngine = engine{
	ddl: func(set *mapping.Set) (string, error) {
		return sqlite.DDL(sqlite.Config{Mapping: set, CreateTables: true})
	},
	open: func(path string, set *mapping.Set) (load.SQLSink, error) {
		return sqlite.New(sqlite.Config{Path: path, Mapping: set, CreateTables: true})
	},
}
