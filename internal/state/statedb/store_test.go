package statedb_test

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestMain(m *testing.M) {
	if args := testenv.ChildArgs(); args != nil {
		hangInSecondMigration(args[0])
	}
	m.Run()
}

const createNotes = "CREATE TABLE IF NOT EXISTS notes (id TEXT PRIMARY KEY)"

func version1() statedb.Schema {
	return statedb.Schema{Name: "test", MainTable: "notes", Migrations: []statedb.Migration{{Postgres: createNotes}}}
}

// version2 has a second migration that fails if it is applied twice.
func version2() statedb.Schema {
	schema := version1()
	schema.Migrations = append(schema.Migrations, statedb.Migration{
		Postgres: "ALTER TABLE notes ADD COLUMN body TEXT; CREATE TABLE tags (id TEXT, at TIMESTAMPTZ DEFAULT now())",
		SQLite:   "ALTER TABLE notes ADD COLUMN body TEXT; CREATE TABLE tags (id TEXT, at TEXT)",
		Func: func(ctx context.Context, tx *sql.Tx) error {
			_, err := tx.ExecContext(ctx, "INSERT INTO tags (id) VALUES ('migrated')")
			return err
		},
	})
	return schema
}

// openAddress opens a PostgreSQL URL or a SQLite file, with a pool of one connection.
func openAddress(address string) (*sql.DB, error) {
	driver := "sqlite"
	options := "?_pragma=busy_timeout(30000)"
	if strings.HasPrefix(address, "postgres://") {
		driver = "pgx"
		options = "&default_query_exec_mode=exec"
	}
	db, err := sql.Open(driver, address+options)
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1)
	return db, nil
}

func open(t *testing.T, address string) *sql.DB {
	db, err := openAddress(address)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

// eachDatabase runs test with the address of an empty database of each kind.
func eachDatabase(t *testing.T, test func(t *testing.T, address string)) {
	t.Parallel()
	for name, newAddress := range map[string]func(testing.TB) string{
		"SQLite":     func(t testing.TB) string { return filepath.Join(t.TempDir(), "state.db") },
		"PostgreSQL": testsql.Postgres,
		"PgBouncer":  testsql.PgBouncer,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newAddress(t))
		})
	}
}

func appliedVersions(t *testing.T, db *sql.DB) []string {
	return testsql.Table(t, db, "SELECT version_id FROM couchflow_test_migrations WHERE version_id > 0")
}

func requireNoTable(t *testing.T, db *sql.DB, table string) {
	t.Helper()
	_, err := db.ExecContext(t.Context(), "SELECT 1 FROM "+table)
	require.True(t, sqlerr.MissingTable(err), "table %s: %v", table, err)
}

func insertNote(t *testing.T, store *statedb.Store, db *sql.DB, id string) error {
	return store.Write(t.Context(), func() error {
		_, err := db.ExecContext(t.Context(), "INSERT INTO notes (id) VALUES ($1)", id)
		return err
	})
}

func TestReplicasThatStartTogetherApplyEachMigrationOnce(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		db := open(t, address)
		if !statedb.IsSQLite(db) {
			name := testsql.Value[string](t, db, "SELECT current_database()")
			testsql.Exec(t, db, "ALTER DATABASE "+name+" SET default_transaction_isolation = 'repeatable read'")
		}
		var replicas sync.WaitGroup
		for range 6 {
			store := statedb.NewStore(open(t, address), version2())
			replicas.Go(func() { assert.NoError(t, store.Migrate(t.Context())) })
		}
		replicas.Wait()
		require.Equal(t, []string{"1", "2"}, appliedVersions(t, db))
		require.Equal(t, []string{"migrated"}, testsql.Table(t, db, "SELECT id FROM tags"))
	})
}

func hangInSecondMigration(address string) {
	db, err := openAddress(address)
	if err != nil {
		testenv.ChildFailed(err)
	}
	schema := version2()
	schema.Migrations[1].Func = func(context.Context, *sql.Tx) error {
		testenv.ChildReady()
		select {}
	}
	testenv.ChildFailed(statedb.NewStore(db, schema).Migrate(context.Background()))
}

func TestAnotherProcessFinishesAfterOneIsKilledInAMigration(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		kill := testenv.StartChild(t, address)
		db := open(t, address)
		done := make(chan error, 1)
		go func() { done <- statedb.NewStore(db, version2()).Migrate(t.Context()) }()
		kill()
		require.NoError(t, <-done)
		require.Equal(t, []string{"1", "2"}, appliedVersions(t, db))
		require.Equal(t, []string{"migrated"}, testsql.Table(t, db, "SELECT id FROM tags"))
	})
}

func TestAFailedMigrationLeavesThePreviousVersion(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		db := open(t, address)
		failure := errors.New("bad record")
		schema := version2()
		schema.Migrations[1].Func = func(context.Context, *sql.Tx) error { return failure }
		err := statedb.NewStore(db, schema).Migrate(t.Context())
		require.ErrorIs(t, err, failure)
		require.ErrorContains(t, err, "migrate to version 2")
		require.Equal(t, []string{"1"}, appliedVersions(t, db))
		requireNoTable(t, db, "tags")
	})
}

func TestUnversionedTablesAreAdopted(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		db := open(t, address)
		testsql.Exec(t, db, createNotes, "INSERT INTO notes VALUES ('old')")
		store := statedb.NewStore(db, version2())
		require.NoError(t, store.Migrate(t.Context()))
		require.Equal(t, []string{"old|~"}, testsql.Table(t, db, "SELECT id, body FROM notes"))

		require.NoError(t, db.Close())
		require.NoError(t, store.Migrate(t.Context()), "a second call needs no query")
	})
}

func TestTablesInALaterSchemaOfTheSearchPathAreAdopted(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	testsql.Exec(t, open(t, address), "CREATE SCHEMA first", createNotes, "INSERT INTO notes VALUES ('old')")
	db := open(t, address+"&search_path=first,public")
	require.NoError(t, statedb.NewStore(db, version2()).Migrate(t.Context()))
	require.Equal(t, []string{"old"}, testsql.Table(t, db, "SELECT id FROM notes"))
	require.Empty(t, testsql.Table(t, db, "SELECT tablename FROM pg_tables WHERE schemaname = 'first'"))
}

func TestALaterVersionIsRefusedUntouched(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		db := open(t, address)
		require.NoError(t, statedb.NewStore(db, version2()).Migrate(t.Context()))
		older := statedb.NewStore(db, version1())
		for _, err := range []error{
			older.Migrate(t.Context()),
			older.Migrate(statedb.DryRun(t.Context())),
			older.Check(t.Context()),
			older.Use(t.Context(), func() error { return nil }),
			insertNote(t, older, db, "a"),
		} {
			require.ErrorContains(t, err, "version 2, but this program knows only up to 1; upgrade")
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		}
		require.Equal(t, []string{"1", "2"}, appliedVersions(t, db))
		require.Empty(t, testsql.Table(t, db, "SELECT id FROM notes"))
	})
}

func TestDryRunCheckAndUseWriteNothing(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		db := open(t, address)
		store := statedb.NewStore(db, version2())
		require.NoError(t, store.Migrate(statedb.DryRun(t.Context())))
		require.NoError(t, store.Check(t.Context()))
		require.NoError(t, store.Use(t.Context(), func() error {
			_, err := db.ExecContext(t.Context(), "SELECT id FROM notes")
			return err
		}))
		requireNoTable(t, db, "notes")
		requireNoTable(t, db, "couchflow_test_migrations")
		if info, err := os.Stat(address); err == nil {
			require.Zero(t, info.Size())
		}

		require.NoError(t, store.Migrate(t.Context()))
		require.Equal(t, []string{"1", "2"}, appliedVersions(t, db))
	})
}

func TestWriteRecreatesDroppedTables(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		db := open(t, address)
		store := statedb.NewStore(db, version1())
		require.NoError(t, insertNote(t, store, db, "a"))
		testsql.Exec(t, db, "DROP TABLE notes")
		require.NoError(t, insertNote(t, store, db, "b"))

		store = statedb.NewStore(db, version2())
		require.NoError(t, store.Migrate(t.Context()))
		testsql.Exec(t, db, "DROP TABLE notes", "DROP TABLE tags", "DROP TABLE couchflow_test_migrations")
		require.NoError(t, insertNote(t, store, db, "c"))
		require.Equal(t, []string{"c|~"}, testsql.Table(t, db, "SELECT id, body FROM notes"))
	})
}

func TestAnAccountThatMayNotCreateTables(t *testing.T) {
	t.Parallel()
	for name, newAddress := range map[string]func(testing.TB) string{"PostgreSQL": testsql.Postgres, "PgBouncer": testsql.PgBouncer} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			address := newAddress(t)
			// The database's default role applies behind a pooler too, to connections opened later.
			direct := strings.Replace(address, hostOf(address), hostOf(testenv.Shared(t, testserver.PostgreSQL)), 1)
			admin := open(t, direct)
			database := testsql.Value[string](t, admin, "SELECT current_database()")
			testsql.Exec(t, admin, "REVOKE CREATE ON SCHEMA public FROM PUBLIC", "ALTER DATABASE "+database+" SET role = pg_monitor")
			db := open(t, address)
			const grant = "GRANT CREATE ON SCHEMA public TO pg_monitor"

			err := statedb.NewStore(db, version1()).Migrate(t.Context())
			require.ErrorContains(t, err, grant)
			require.ErrorContains(t, err, createNotes)
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))

			testsql.Exec(t, admin, createNotes)
			require.ErrorContains(t, statedb.NewStore(db, version1()).Check(t.Context()), "permission denied for table notes")
			testsql.Exec(t, admin, "GRANT SELECT, INSERT, UPDATE, DELETE ON notes TO pg_monitor")
			require.NoError(t, insertNote(t, statedb.NewStore(db, version1()), db, "unversioned"))
			require.ErrorContains(t, statedb.NewStore(db, version2()).Migrate(t.Context()), grant)

			require.NoError(t, statedb.NewStore(admin, version1()).Migrate(t.Context()))
			require.NoError(t, insertNote(t, statedb.NewStore(db, version1()), db, "version 1"))
			require.ErrorContains(t, statedb.NewStore(db, version2()).Migrate(t.Context()), grant)

			require.NoError(t, statedb.NewStore(admin, version2()).Migrate(t.Context()))
			require.NoError(t, insertNote(t, statedb.NewStore(db, version2()), db, "version 2"))
		})
	}
}

// hostOf returns the user, host and port of a PostgreSQL URL.
func hostOf(address string) string { return strings.Split(address, "/")[2] }

func TestAReadOnlyServerIsWaitedFor(t *testing.T) {
	t.Parallel()
	db := open(t, testsql.Postgres(t)+"&default_transaction_read_only=on")
	store := statedb.NewStore(db, version1())
	for _, err := range []error{store.Check(t.Context()), store.Migrate(t.Context())} {
		require.ErrorIs(t, err, sqlerr.ErrReadOnly)
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	}
}

func TestANilHandleIsFatal(t *testing.T) {
	err := statedb.NewStore(nil, version1()).Migrate(t.Context())
	require.ErrorContains(t, err, "the database handle is nil")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}
