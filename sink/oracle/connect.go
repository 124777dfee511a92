package oracle

import (
	"database/sql/driver"
	"errors"
	"fmt"
	"net"

	ora "github.com/sijms/go-ora/v2"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

func newConnector(address string) (driver.Connector, error) {
	u, err := sqlsink.ParseURL(address)
	if err != nil {
		return nil, err
	} else if u.Scheme != "oracle" {
		return nil, errors.New("the URL must be like oracle://user:password@host:1521/service")
	}
	if u.Host != "" && u.Port() == "" {
		u.Host = net.JoinHostPort(u.Hostname(), "1521")
		address = u.String()
	}
	config, err := ora.ParseConfig(address)
	if err != nil {
		return nil, fmt.Errorf("the URL cannot be used: %w", err)
	}
	inner := ora.NewConnector(address).(*ora.OracleConnector)
	inner.Dialer(dialer{timeout: config.ConnectTimeout})
	return connector{inner}, nil
}
