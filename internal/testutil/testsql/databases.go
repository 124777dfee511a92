// Package testsql gives tests their SQL databases. It links the drivers of PostgreSQL,
// MySQL and SQLite. A test that uses Oracle imports sink/oracle for its driver.
package testsql

import (
	"cmp"
	"context"
	"database/sql"
	"io"
	"net"
	"net/url"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

// Postgres returns the URL of an empty database on the shared server.
func Postgres(t testing.TB) string {
	t.Helper()
	return EmptyDatabase(t, testenv.Shared(t, testserver.PostgreSQL))
}

// PgBouncer returns the URL of an empty database behind the shared pooler.
func PgBouncer(t testing.TB) string {
	t.Helper()
	return EmptyDatabase(t, testenv.Shared(t, testserver.PgBouncer))
}

// PrivateBehind is like [testenv.Private], for a pooler or a standby of the server at upstream.
func PrivateBehind(t testing.TB, kind testserver.Kind, upstream string) *testserver.Server {
	t.Helper()
	testenv.RequireInstalled(t, kind)
	server, err := testserver.Start(t.Context(), kind, upstream)
	require.NoError(t, err)
	return closeAtEnd(t, server)
}

// EmptyDatabase returns the URL of a new database on a server, or on Oracle the URL
// of a new account. The database or account is dropped when the test ends.
func EmptyDatabase(t testing.TB, server string) string {
	t.Helper()
	u, err := url.Parse(server)
	require.NoError(t, err)
	var admin *sql.DB
	name := testenv.UniqueName()
	create := []string{"CREATE DATABASE " + name}
	drop := "DROP DATABASE " + name
	switch u.Scheme {
	case "mysql":
		admin = OpenMySQL(t, server, nil)
		u.Path = "/" + name
	case "oracle":
		u.Host = net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "1521"))
		admin, err = sql.Open("oracle", u.String())
		require.NoError(t, err)
		closeAtEnd(t, admin)
		password := testenv.UniqueName()
		u.User = url.UserPassword(name, password)
		create = []string{"CREATE USER " + name + " IDENTIFIED BY " + password, "GRANT CREATE SESSION, CREATE TABLE, UNLIMITED TABLESPACE TO " + name}
		drop = "DROP USER " + name + " CASCADE"
	default:
		admin = OpenPostgres(t, server)
		u.Path = "/" + name
		drop += " WITH (FORCE)"
	}
	admin.SetMaxIdleConns(0) // The test may restart the server.
	Exec(t, admin, create...)
	t.Cleanup(func() {
		_, err := admin.ExecContext(context.Background(), drop)
		require.NoError(t, err)
	})
	return u.String()
}

// OpenPostgres returns a handle that works through a pooler too.
func OpenPostgres(t testing.TB, address string) *sql.DB {
	t.Helper()
	u, err := url.Parse(address)
	require.NoError(t, err)
	query := u.Query()
	query.Set("default_query_exec_mode", "exec")
	u.RawQuery = query.Encode()
	db, err := sql.Open("pgx", u.String())
	require.NoError(t, err)
	return closeAtEnd(t, db)
}

// OpenMySQL returns a handle with the driver's defaults and the given session variables.
func OpenMySQL(t testing.TB, address string, variables map[string]string) *sql.DB {
	t.Helper()
	u, err := url.Parse(address)
	require.NoError(t, err)
	config := mysql.NewConfig()
	config.Addr = u.Host
	config.User = u.User.Username()
	config.Passwd, _ = u.User.Password()
	config.DBName = strings.TrimPrefix(u.Path, "/")
	config.Logger = &mysql.NopLogger{}
	config.Params = variables
	connector, err := mysql.NewConnector(config)
	require.NoError(t, err)
	return closeAtEnd(t, sql.OpenDB(connector))
}

func closeAtEnd[T io.Closer](t testing.TB, resource T) T {
	t.Cleanup(func() { require.NoError(t, resource.Close()) })
	return resource
}
