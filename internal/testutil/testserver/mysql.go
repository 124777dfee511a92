package testserver

import (
	"context"
	"fmt"
	"io"
	"net"
	"os/exec"
	"path/filepath"
)

// MySQL has a root account without a password, and syncs as it would in production.
var MySQL = Kind{
	Name: "MySQL", Variable: "COUCHFLOW_TEST_MYSQL_URL",
	installName: "mysql-9.6.0", install: fromCondaForge("mysql-server=9.6.0"),
	setUp: func(ctx context.Context, s *Server) error {
		s.URL = mysqlURL(s.port)
		return runCommand(s.prepare(exec.CommandContext(ctx, filepath.Join(s.home, "bin", "mysqld"),
			"--no-defaults", "--initialize-insecure", "--datadir="+filepath.Join(s.dir, "data"))))
	},
	command: func(s *Server) *exec.Cmd {
		args := append(mysqlArgs(s), "--mysqlx=OFF", "--skip-log-bin", "--performance-schema=OFF")
		return exec.Command(filepath.Join(s.home, "bin", "mysqld"), args...)
	},
	ready: sendsMySQLGreeting,
}

// MariaDB is set up as MySQL is.
var MariaDB = Kind{
	Name: "MariaDB", Variable: "COUCHFLOW_TEST_MARIADB_URL",
	installName: "mariadb", install: fromDebian("mariadb-server"),
	setUp: func(ctx context.Context, s *Server) error {
		s.URL = mysqlURL(s.port)
		return runCommand(s.prepare(withDebianLibraries(s, exec.CommandContext(ctx, filepath.Join(s.home, "usr/bin/mariadb-install-db"),
			"--no-defaults", "--basedir="+filepath.Join(s.home, "usr"), "--datadir="+filepath.Join(s.dir, "data"),
			"--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"))))
	},
	command: func(s *Server) *exec.Cmd {
		args := append(mysqlArgs(s), "--basedir="+filepath.Join(s.home, "usr"))
		return withDebianLibraries(s, exec.Command(filepath.Join(s.home, "usr/sbin/mariadbd"), args...))
	},
	ready: sendsMySQLGreeting,
}

func mysqlURL(port string) string { return "mysql://root@127.0.0.1:" + port }

func mysqlArgs(s *Server) []string {
	return []string{
		"--no-defaults", "--datadir=" + filepath.Join(s.dir, "data"),
		"--bind-address=127.0.0.1", "--port=" + s.port, "--socket=socket", "--max-connections=500",
	}
}

// sendsMySQLGreeting waits for the server's first packet. The port opens before
// the server has recovered its data, but the greeting comes only afterwards.
func sendsMySQLGreeting(ctx context.Context, s *Server) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", "127.0.0.1:"+s.port)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	deadline, _ := ctx.Deadline()
	if err := conn.SetDeadline(deadline); err != nil {
		return err
	}
	const headerSize, protocolVersion = 4, 10
	var greeting [headerSize + 1]byte
	if _, err := io.ReadFull(conn, greeting[:]); err != nil {
		return err
	}
	if greeting[headerSize] != protocolVersion {
		return fmt.Errorf("the server sent % x, which is not a greeting", greeting)
	}
	return nil
}
