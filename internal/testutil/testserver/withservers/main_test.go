package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

func TestMissingServerIsReportedAndFailsCI(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	t.Setenv("COUCHFLOW_TEST_CACHE", t.TempDir())
	t.Setenv(testserver.CouchDB.Variable, "")
	for _, kind := range []testserver.Kind{testserver.PostgreSQL, testserver.PgBouncer, testserver.MySQL, testserver.MariaDB, testserver.MinIO, testserver.Azurite} {
		t.Setenv(kind.Variable, "given")
	}
	t.Setenv(testserver.GatewayProgramVariable, "")
	for _, ci := range []string{"", "true"} {
		t.Setenv("CI", ci)
		var log strings.Builder
		err := run(t.Context(), []string{os.Args[0], "-test.list=^$"}, &log)
		require.Equal(t, ci == "true", err != nil, err)
		require.Contains(t, log.String(), "LEFT OUT: the tests that need CouchDB. Set COUCHFLOW_TEST_COUCHDB_URL")
		require.Contains(t, log.String(), "put micromamba on the PATH")
		require.Contains(t, log.String(), "PostgreSQL: using COUCHFLOW_TEST_POSTGRES_URL")
	}
}
