package statedb_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
)

func TestTablesFromTheDDLTakeLaterMigrations(t *testing.T) {
	eachDatabase(t, func(t *testing.T, address string) {
		db := open(t, address)
		first, second := version1(), version1()
		if !statedb.IsSQLite(db) {
			first.Namespace = `Odd "name".x`
			second.Namespace = first.Namespace
			_, err := db.ExecContext(t.Context(), `CREATE SCHEMA "Odd ""name"".x"`)
			require.NoError(t, err)
		}
		notes := first.Namespace.Table("notes")
		first.Migrations = []statedb.Migration{{Postgres: "CREATE TABLE " + notes + " (id TEXT)"}} // It fails if it is run again.
		second.Migrations = []statedb.Migration{first.Migrations[0], {Postgres: "ALTER TABLE " + notes + " ADD body TEXT"}}
		script, err := statedb.NewStore(db, first).DDL()
		require.NoError(t, err)
		_, err = db.ExecContext(t.Context(), script)
		require.NoError(t, err)

		require.NoError(t, statedb.NewStore(db, first).Migrate(t.Context()))
		require.NoError(t, statedb.NewStore(db, second).Migrate(t.Context()))
		_, err = db.ExecContext(t.Context(), "SELECT id, body FROM "+notes)
		require.NoError(t, err)
	})
}

func TestSQLiteRefusesANamespace(t *testing.T) {
	schema := version1()
	schema.Namespace = "sync"
	err := statedb.NewStore(open(t, t.TempDir()+"/state.db"), schema).Migrate(t.Context())
	require.ErrorContains(t, err, "InSchema needs PostgreSQL")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}
