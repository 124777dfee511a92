// Package testsql gives tests their SQL databases. It links every SQL driver.
package testsql

import (
	"context"
	"database/sql"
	"net/url"
	"testing"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/sink/oracle"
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

// PrivateBehind is [Private] for a kind of server that needs another, whose URL is upstream.
func PrivateBehind(t testing.TB, kind testserver.Kind, upstream string) *testserver.Server {
	t.Helper()
	testenv.RequireInstalled(t, kind)
	server, err := testserver.Start(t.Context(), kind, upstream)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	return server
}

// EmptyDatabase returns the URL of a new database on a server, or on Oracle that
// of a new account. It is dropped when the test ends.
func EmptyDatabase(t testing.TB, server string) string {
	t.Helper()
	u, err := url.Parse(server)
	require.NoError(t, err)
	var admin *sql.DB
	name := testenv.UniqueName()
	create, drop := []string{"CREATE DATABASE " + name}, "DROP DATABASE "+name
	switch u.Scheme {
	case "mysql":
		admin, u.Path = OpenMySQL(t, server, nil), "/"+name
	case "oracle":
		sink, err := oracle.New(oracle.Config{URL: server})
		require.NoError(t, err)
		password := testenv.UniqueName()
		admin, u.User, drop = closing(t, sink.DB()), url.UserPassword(name, password), "DROP USER "+name+" CASCADE"
		create = []string{"CREATE USER " + name + " IDENTIFIED BY " + password, "GRANT CREATE SESSION, CREATE TABLE, UNLIMITED TABLESPACE TO " + name}
	default:
		admin, u.Path, drop = OpenPostgres(t, server), "/"+name, drop+" WITH (FORCE)"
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
	return closing(t, db)
}

// OpenMySQL returns a handle with the driver's defaults, apart from some variables.
func OpenMySQL(t testing.TB, address string, variables map[string]string) *sql.DB {
	t.Helper()
	config, err := testserver.MySQLConfig(address)
	require.NoError(t, err)
	config.Params = variables
	connector, err := mysql.NewConnector(config)
	require.NoError(t, err)
	return closing(t, sql.OpenDB(connector))
}

func closing(t testing.TB, db *sql.DB) *sql.DB {
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}
