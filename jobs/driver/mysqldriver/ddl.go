package mysqldriver

import (
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/sink/mysql"
)

// DDL implements [driver.TableOutput].
func (s *settings) DDL(env driver.Env) (string, error) {
	return mysql.DDL(mysql.Config{
		Mapping: env.Mapping, SoftDelete: env.SoftDelete, Table: s.Table, KeyByOrigin: s.KeyByOrigin,
	})
}
