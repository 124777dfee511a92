package testserver

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// PostgreSQL trusts every local connection, and syncs as it would in production.
var PostgreSQL = Kind{
	Name: "PostgreSQL", Variable: "COUCHFLOW_TEST_POSTGRES_URL",
	installName: "postgresql-18.6", install: fromCondaForge("postgresql=18.6"),
	stopWith: syscall.SIGINT, crashWith: syscall.SIGQUIT,
	setUp: func(ctx context.Context, s *Server) error {
		s.URL = postgresURL(s.port)
		return runCommand(s.prepare(exec.CommandContext(ctx, filepath.Join(s.home, "bin", "initdb"),
			"-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")))
	},
	command: func(s *Server) *exec.Cmd {
		return exec.Command(filepath.Join(s.home, "bin", "postgres"), "-D", "data", "-p", s.port,
			"-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories=", "-c", "max_connections=500")
	},
	ready: func(ctx context.Context, s *Server) error {
		return runCommand(exec.CommandContext(ctx, filepath.Join(s.home, "bin", "pg_isready"), "--dbname="+s.URL))
	},
}

// PostgreSQLStandby follows the PostgreSQL server that is its upstream, until it is promoted.
var PostgreSQLStandby = func() Kind {
	kind := PostgreSQL
	kind.setUp = func(ctx context.Context, s *Server) error {
		s.URL = postgresURL(s.port)
		return runCommand(s.prepare(exec.CommandContext(ctx, filepath.Join(s.home, "bin", "pg_basebackup"),
			"-D", "data", "--dbname="+s.upstream, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")))
	}
	return kind
}()

// PgBouncer pools by transaction, on few connections so that clients share them.
// Its upstream is a PostgreSQL server.
var PgBouncer = Kind{
	Name: "PgBouncer", Variable: "COUCHFLOW_TEST_PGBOUNCER_URL",
	installName: "pgbouncer", install: fromDebian("pgbouncer"),
	setUp: func(_ context.Context, s *Server) error {
		upstream, err := url.Parse(s.upstream)
		if err != nil || upstream.Host == "" {
			return errors.New("PgBouncer needs the postgres:// URL of a server to pool")
		}
		s.URL = postgresURL(s.port)
		login := "user=" + cmp.Or(upstream.User.Username(), "postgres")
		if password, _ := upstream.User.Password(); password != "" {
			login += " password='" + strings.ReplaceAll(password, "'", "''") + "'"
		}
		return s.writeFile("pgbouncer.ini", `[databases]
* = host=%s port=%s %s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
max_client_conn = 500
server_round_robin = 1
`, upstream.Hostname(), cmp.Or(upstream.Port(), "5432"), login, s.port)
	},
	command: func(s *Server) *exec.Cmd {
		return withDebianLibraries(s, exec.Command(filepath.Join(s.home, "usr/sbin/pgbouncer"), "pgbouncer.ini"))
	},
	ready: acceptsConnections,
}

func postgresURL(port string) string {
	return "postgres://postgres@127.0.0.1:" + port + "/postgres?sslmode=disable"
}
