package postgresdriver

import (
	"path/filepath"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"postgres", "postgresql"}, Example: "postgres://user@host/database", Parse: parseAddress}
}

func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	u, query, err := blocks.ParseAddress(address)
	if err != nil {
		return driver.Destination{}, err
	}
	// The job may run in another directory, and paths in a URL are not relative to its config.
	fileParams := []string{"sslrootcert", "sslcert", "sslkey", "passfile", "servicefile"}
	for _, name := range fileParams {
		if path := query.Get(name); path != "" && path != "system" {
			absolute, err := filepath.Abs(path)
			if err != nil {
				return driver.Destination{}, err
			}
			query.Set(name, absolute)
		}
	}
	return blocks.ServerDestination(u, query, "PGPASSWORD", "PG", fileParams...)
}
