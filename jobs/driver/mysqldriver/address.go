package mysqldriver

import (
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"mysql", "mariadb"}, Example: "mysql://user@host/database", Parse: parseAddress}
}

func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	u, query, err := blocks.ParseAddress(address)
	if err != nil {
		return driver.Destination{}, err
	}
	return blocks.ServerDestination(u, query, "MYSQL_PWD", "MYSQL_",
		"allowCleartextPasswords", "allowNativePasswords", "allowOldPasswords", "serverPubKey", "ssl-key")
}
