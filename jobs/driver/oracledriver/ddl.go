package oracledriver

import (
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/sink/oracle"
)

// DDL implements [driver.TableOutput].
func (s *settings) DDL(env driver.Env) (string, error) {
	cfg := oracle.Config{
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
		Schema: s.Schema,
	}
	tables, err := oracle.DDL(cfg)
	if err != nil {
		return "", err
	}
	bookkeeping, err := oracle.BookkeepingDDL(cfg)
	return tables + bookkeeping, err
}
