// Package testenv gives tests their servers, databases and other fixtures.
package testenv

import (
	"context"
	"crypto/rand"
	"database/sql"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testserver"
)

// Shared returns the URL of the server that all tests share, or skips the test.
func Shared(t testing.TB, kind testserver.Kind) string {
	t.Helper()
	address := os.Getenv(kind.Variable)
	if address == "" {
		t.Skipf("needs %s: run make test, or set %s", kind.Name, kind.Variable)
	}
	return strings.TrimRight(address, "/")
}

// Private starts a server that the test may stop or crash, or skips the test.
func Private(t testing.TB, kind testserver.Kind) *testserver.Server {
	t.Helper()
	if Shared(t, kind); !kind.Installed() {
		t.Skipf("needs a %s that it can restart: run make test without %s", kind.Name, kind.Variable)
	}
	server, err := testserver.Start(t.Context(), kind, "")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	return server
}

func uniqueName() string { return "couchflow_test_" + strings.ToLower(rand.Text()[:12]) }

// Postgres returns the URL of an empty database on the shared server.
func Postgres(t testing.TB) string {
	t.Helper()
	return emptyDatabase(t, Shared(t, testserver.PostgreSQL))
}

// PgBouncer returns the URL of an empty database behind the shared pooler.
func PgBouncer(t testing.TB) string {
	t.Helper()
	return emptyDatabase(t, Shared(t, testserver.PgBouncer))
}

func emptyDatabase(t testing.TB, server string) string {
	admin, name := OpenPostgres(t, server), uniqueName()
	_, err := admin.ExecContext(t.Context(), "CREATE DATABASE "+name)
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := admin.ExecContext(context.Background(), "DROP DATABASE "+name+" WITH (FORCE)")
		require.NoError(t, err)
	})
	u, err := url.Parse(server)
	require.NoError(t, err)
	u.Path = "/" + name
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
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

// Eventually waits until condition holds. The deadline only ends a test that has
// failed, so it is long.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	deadline := time.After(90 * time.Second)
	for poll := time.Tick(5 * time.Millisecond); !condition(); {
		select {
		case <-poll:
		case <-deadline:
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}
