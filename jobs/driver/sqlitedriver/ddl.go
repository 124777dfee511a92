package sqlitedriver

import (
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// DDL implements [driver.TableOutput].
func (s *settings) DDL(env driver.Env) (string, error) {
	cfg := sqlite.Config{
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
	}
	tables, err := sqlite.DDL(cfg)
	if err != nil {
		return "", err
	}
	bookkeeping, err := sqlite.BookkeepingDDL(cfg)
	return tables + bookkeeping, err
}
