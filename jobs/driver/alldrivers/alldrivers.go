// Package alldrivers has every driver of this module, and so links every SDK.
package alldrivers

import (
	"io"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/azuredriver"
	"github.com/couchflow/couchflow/jobs/driver/filedriver"
	"github.com/couchflow/couchflow/jobs/driver/gcsdriver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/jobs/driver/kafkadriver"
	"github.com/couchflow/couchflow/jobs/driver/mysqldriver"
	"github.com/couchflow/couchflow/jobs/driver/oracledriver"
	"github.com/couchflow/couchflow/jobs/driver/postgresdriver"
	"github.com/couchflow/couchflow/jobs/driver/s3driver"
	"github.com/couchflow/couchflow/jobs/driver/sqlitedriver"
	"github.com/couchflow/couchflow/jobs/driver/stdoutdriver"
)

// New returns the drivers. The output mode stdout writes to the given writer.
func New(stdout io.Writer) []driver.Driver {
	return []driver.Driver{
		postgresdriver.New(), mysqldriver.New(), oracledriver.New(), sqlitedriver.New(),
		s3driver.New(), gcsdriver.New(), azuredriver.New(), filedriver.New(), httpdriver.New(), kafkadriver.New(), stdoutdriver.New(stdout),
	}
}
