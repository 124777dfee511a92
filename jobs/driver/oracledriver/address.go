package oracledriver

import (
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"oracle"}, Example: "oracle://user@host/service", Parse: parseAddress}
}

func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	u, query, err := blocks.ParseAddress(address)
	if err != nil {
		return driver.Destination{}, err
	}
	return blocks.ServerDestination(u, query, "ORACLE_PASSWORD", "ORACLE_", "SID", "sid")
}
