package testserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
)

// PostgreSQL trusts every local connection, and syncs as it would in production.
var PostgreSQL = Kind{
	Name: "PostgreSQL", Variable: "COUCHFLOW_TEST_POSTGRES_URL",
	pin: "postgresql-18.6", install: fromCondaForge("postgresql=18.6"),
	stopWith: syscall.SIGINT, crashWith: syscall.SIGQUIT,
	setUp: func(ctx context.Context, s *Server) error {
		s.URL = postgresURL(s.port)
		return runCommand(s.prepare(exec.CommandContext(ctx, filepath.Join(s.home, "bin", "initdb"),
			"-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")))
	},
	command: func(s *Server) *exec.Cmd {
		return exec.Command(filepath.Join(s.home, "bin", "postgres"), "-D", "data", "-p", s.port,
			"-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories=", "-c", "max_connections=200")
	},
	ready: acceptsLogin,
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
	pin: "pgbouncer", install: fromDebian("pgbouncer"),
	stopWith: syscall.SIGTERM, crashWith: syscall.SIGKILL,
	setUp: func(_ context.Context, s *Server) error {
		upstream, err := pgconn.ParseConfig(s.upstream)
		if err != nil || s.upstream == "" {
			return errors.New("it needs a PostgreSQL server")
		}
		s.URL = postgresURL(s.port)
		login := "user=" + upstream.User
		if upstream.Password != "" {
			login += " password='" + strings.ReplaceAll(upstream.Password, "'", "''") + "'"
		}
		return s.writeFile("pgbouncer.ini", `[databases]
* = host=%s port=%d %s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
`, upstream.Host, upstream.Port, login, s.port)
	},
	command: func(s *Server) *exec.Cmd {
		return withDebianLibraries(s, exec.Command(filepath.Join(s.home, "usr/sbin/pgbouncer"), "pgbouncer.ini"))
	},
	ready: acceptsLogin,
}

// Oracle is in no package, so it is never started: its variable must name a server.
var Oracle = Kind{Name: "Oracle", Variable: "COUCHFLOW_TEST_ORACLE_URL"}

func postgresURL(port string) string {
	return "postgres://postgres@127.0.0.1:" + port + "/postgres?sslmode=disable"
}

func acceptsLogin(ctx context.Context, s *Server) error {
	conn, err := pgconn.Connect(ctx, s.URL)
	if err != nil {
		return err
	}
	return conn.Close(ctx)
}

func acceptsConnections(ctx context.Context, s *Server) error {
	conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", "127.0.0.1:"+s.port)
	if err != nil {
		return err
	}
	return conn.Close()
}

func answersOK(ctx context.Context, url string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("status %s", resp.Status)
	}
	return errors.Join(err, resp.Body.Close())
}
