package mysqldriver

import (
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/sink/mysql"
)

// DDL implements [driver.TableOutput].
func (s *settings) DDL(env driver.Env) (string, error) {
	cfg := mysql.Config{
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
	}
	tables, err := mysql.DDL(cfg)
	if err != nil {
		return "", err
	}
	bookkeeping, err := mysql.BookkeepingDDL(cfg)
	return tables + bookkeeping, err
}
