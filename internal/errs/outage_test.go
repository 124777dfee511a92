package errs_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestClassDecides(t *testing.T) {
	plain := errors.New("no such place")
	for err, want := range map[error]bool{
		plain:                                    false,
		io.EOF:                                   false,
		json.Unmarshal([]byte("{"), new(any)):    false,
		context.DeadlineExceeded:                 true,
		os.ErrDeadlineExceeded:                   true,
		errors.Join(plain, context.Canceled):     true,
		couchflow.Transient(plain):               true,
		couchflow.Fatal(plain):                   true,
		couchflow.Reject(os.ErrDeadlineExceeded): false,
	} {
		require.Equal(t, want, errs.IsOutage(fmt.Errorf("look up: %w", err)), err)
	}
}

func TestErrorsOfRealDatabases(t *testing.T) {
	databases := testsql.Databases()
	databases["MySQL"] = func(t *testing.T) *sql.DB {
		return testsql.OpenMySQL(t, testenv.Shared(t, testserver.MySQL), nil)
	}
	for name, open := range databases {
		t.Run(name, func(t *testing.T) {
			db := open(t)
			lookUp := func(query string) error {
				err := db.QueryRowContext(t.Context(), query).Scan(new(int))
				require.Error(t, err)
				return fmt.Errorf("look up: %w", err)
			}
			require.True(t, errs.IsOutage(lookUp("SELECT n FROM missing_table")))
			require.False(t, errs.IsOutage(lookUp("SELECT n FROM (SELECT 1 AS n) AS numbers WHERE n = 2")), "nothing found")
			require.False(t, errs.IsOutage(lookUp("SELECT CAST('seven' AS char(5))")), "a value of another type")
			require.NoError(t, db.Close())
			require.True(t, errs.IsOutage(lookUp("SELECT 1")))
		})
	}
}

func TestErrorsOfAPostgresPool(t *testing.T) {
	pool, err := pgxpool.New(t.Context(), testsql.Postgres(t))
	require.NoError(t, err)
	defer pool.Close()
	lookUp := func(query string) error {
		err := pool.QueryRow(t.Context(), query).Scan(new(int))
		require.Error(t, err)
		return err
	}
	require.False(t, errs.IsOutage(lookUp("SELECT 1 WHERE false")))
	require.False(t, errs.IsOutage(lookUp("SELECT 'seven'::int")))
	require.True(t, errs.IsOutage(lookUp("SELECT 1 FROM pg_terminate_backend(pg_backend_pid()), pg_sleep(5)")))
	pool.Close()
	require.True(t, errs.IsOutage(lookUp("SELECT 1")))
}
