package sqlsink_test

import (
	"net/url"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestVersionFollowsWhatIsStoredAndWhere(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		versionOf := func(d *database, o sqlsink.Options) string {
			d.drop("documents")
			return d.started(d.sink(o)).Version()
		}
		dryRun := d.sink(sqlsink.Options{})
		require.NoError(t, dryRun.Start(t.Context(), couchflow.Env{DryRun: true}))
		plain := versionOf(d, sqlsink.Options{})
		require.Equal(t, plain, versionOf(d, sqlsink.Options{Table: "documents", CreateTables: true, AllowMixedOrigins: true}))

		elsewhere := *d
		if d.name == "SQLite" {
			elsewhere.address = filepath.Join(t.TempDir(), "other.db")
		} else {
			require.Equal(t, plain, dryRun.Version())
			elsewhere.address = testsql.EmptyDatabase(t, testenv.Shared(t, d.server))
			proxied := *d
			_, proxied.address = testenv.Through(t, d.address)
			require.Equal(t, plain, versionOf(&proxied, sqlsink.Options{}), "the host does not count")
			u, err := url.Parse(d.address)
			require.NoError(t, err)
			require.NotContains(t, plain, u.Hostname())
		}

		seen := []string{plain, versionOf(&elsewhere, sqlsink.Options{})}
		require.NotEqual(t, seen[0], seen[1])
		for _, o := range []sqlsink.Options{
			{Table: "other"}, {SoftDelete: true}, {KeyByOrigin: true},
			{Mapping: testsql.Mapping(t, keeping), CreateTables: true}, {Mapping: testsql.Mapping(t, surveys), CreateTables: true},
		} {
			version := versionOf(d, o)
			require.NotContains(t, seen, version)
			seen = append(seen, version)
		}
	})
}

func TestServerInstanceIsSteady(t *testing.T) {
	eachEngine(t, func(t *testing.T, d *database) {
		first, err := d.sink(sqlsink.Options{}).ServerInstance(t.Context())
		require.NoError(t, err)
		require.Equal(t, d.name == "SQLite", first == "")
		second, err := d.sink(sqlsink.Options{}).ServerInstance(t.Context())
		require.NoError(t, err)
		require.Equal(t, first, second)
	})
}
