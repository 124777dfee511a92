package testserver

import (
	"context"
	"net/url"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/go-sql-driver/mysql"
)

// MySQL has a root without a password, and syncs as it would in production.
var MySQL = Kind{
	Name: "MySQL", Variable: "COUCHFLOW_TEST_MYSQL_URL",
	pin: "mysql-9.6.0", install: fromCondaForge("mysql-server=9.6.0"),
	stopWith: syscall.SIGTERM, crashWith: syscall.SIGKILL,
	setUp: func(ctx context.Context, s *Server) error {
		s.URL = mysqlURL(s.port)
		return runCommand(s.prepare(exec.CommandContext(ctx, filepath.Join(s.home, "bin", "mysqld"),
			"--no-defaults", "--initialize-insecure", "--datadir="+filepath.Join(s.dir, "data"))))
	},
	command: func(s *Server) *exec.Cmd {
		return exec.Command(filepath.Join(s.home, "bin", "mysqld"), append(mysqlArgs(s), "--mysqlx=OFF", "--skip-log-bin", "--performance-schema=OFF")...)
	},
	ready: acceptsMySQLLogin,
}

// MariaDB is set up as MySQL is.
var MariaDB = Kind{
	Name: "MariaDB", Variable: "COUCHFLOW_TEST_MARIADB_URL",
	pin: "mariadb", install: fromDebian("mariadb-server"),
	stopWith: syscall.SIGTERM, crashWith: syscall.SIGKILL,
	setUp: func(ctx context.Context, s *Server) error {
		s.URL = mysqlURL(s.port)
		return runCommand(s.prepare(withDebianLibraries(s, exec.CommandContext(ctx, filepath.Join(s.home, "usr/bin/mariadb-install-db"),
			"--no-defaults", "--basedir="+filepath.Join(s.home, "usr"), "--datadir="+filepath.Join(s.dir, "data"),
			"--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"))))
	},
	command: func(s *Server) *exec.Cmd {
		return withDebianLibraries(s, exec.Command(filepath.Join(s.home, "usr/sbin/mariadbd"), append(mysqlArgs(s), "--basedir="+filepath.Join(s.home, "usr"))...))
	},
	ready: acceptsMySQLLogin,
}

func mysqlURL(port string) string { return "mysql://root@127.0.0.1:" + port }

func mysqlArgs(s *Server) []string {
	return []string{"--no-defaults", "--datadir=" + filepath.Join(s.dir, "data"), "--bind-address=127.0.0.1", "--port=" + s.port, "--socket=socket"}
}

// MySQLConfig returns the driver's form of a mysql:// URL.
func MySQLConfig(address string) (*mysql.Config, error) {
	u, err := url.Parse(address)
	if err != nil {
		return nil, err
	}
	config := mysql.NewConfig()
	config.Net, config.Addr, config.User, config.DBName = "tcp", u.Host, u.User.Username(), strings.TrimPrefix(u.Path, "/")
	config.Passwd, _ = u.User.Password()
	config.Logger = &mysql.NopLogger{}
	return config, nil
}

func acceptsMySQLLogin(ctx context.Context, s *Server) error {
	config, err := MySQLConfig(s.URL)
	if err != nil {
		return err
	}
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return err
	}
	conn, err := connector.Connect(ctx)
	if err != nil {
		return err
	}
	return conn.Close()
}
