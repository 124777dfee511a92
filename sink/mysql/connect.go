package mysql

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// driverConfig returns the settings of the sink's own connections.
func driverConfig(address, caFile string) (*mysql.Config, error) {
	config, err := parseAddress(address)
	if err != nil {
		return nil, err
	}
	if config.DBName == "" {
		return nil, errors.New("the URL names no database")
	}
	if err := configureTLS(config, caFile); err != nil {
		return nil, err
	}
	if config.Params == nil {
		config.Params = map[string]string{}
	}
	// Outside strict mode the server cuts and rounds values in silence.
	config.Params["sql_mode"] = "'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION'"
	config.Params["time_zone"] = "'+00:00'"
	config.Timeout = cmp.Or(config.Timeout, 15*time.Second)
	config.MaxAllowedPacket = 0 // The server's.
	config.InterpolateParams = false
	config.RejectReadOnly = false // It would hide the server's reason behind "bad connection".
	config.Logger = &mysql.NopLogger{}
	return config, nil
}

func parseAddress(address string) (*mysql.Config, error) {
	scheme, _, _ := strings.Cut(address, "://")
	if scheme != "mysql" && scheme != "mariadb" {
		config, err := mysql.ParseDSN(address)
		if err != nil || config.Net != "tcp" && config.Net != "tcp6" && config.Net != "unix" || strings.HasPrefix(config.Passwd, "//") {
			// The driver's error could show a part of the password.
			return nil, errors.New("the URL is neither like mysql://user:password@host/database nor like user:password@tcp(host)/database")
		}
		return config, nil
	}
	u, err := sqlsink.ParseURL(address)
	if err != nil {
		return nil, err
	}
	// The driver needs the host while it reads the parameters, to verify TLS.
	host := net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "3306"))
	config, err := mysql.ParseDSN("tcp(" + host + ")/?" + u.Query().Encode())
	if err != nil {
		return nil, fmt.Errorf("the URL cannot be used: %w", err)
	}
	config.User, config.DBName = u.User.Username(), strings.TrimPrefix(u.Path, "/")
	config.Passwd, _ = u.User.Password()
	return config, nil
}
