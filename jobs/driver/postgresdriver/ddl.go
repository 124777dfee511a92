package postgresdriver

import (
	"strings"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/sink/postgres"
)

// DDL implements [driver.TableOutput].
func (s *settings) DDL(env driver.Env) (string, error) {
	cfg := postgres.Config{
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
		Schema: s.Schema, Layout: postgres.Layout(strings.ToLower(s.Layout)), SourceName: s.SourceName,
	}
	tables, err := postgres.DDL(cfg)
	if err != nil {
		return "", err
	}
	bookkeeping, err := postgres.BookkeepingDDL(cfg)
	return tables + bookkeeping, err
}
