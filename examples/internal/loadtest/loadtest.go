// Package loadtest tries an example of examples/tables as its user would.
package loadtest

import (
	"database/sql"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// Run prints the DDL, copies orders into the empty database at address, and resumes.
func Run(t *testing.T, open load.Opener, address string) {
	source := testenv.FakeCouch(t)
	state := t.TempDir()
	run := func(more ...string) (string, error) {
		var out strings.Builder
		args := append([]string{"-source", source.URL, "-mapping", "../orders.json", "-into", address, "-state", state}, more...)
		err := load.Tables(t.Context(), open, args, &out)
		return out.String(), err
	}
	out, err := run("-print-ddl")
	require.NoError(t, err)
	require.Equal(t, 4, strings.Count(out, "CREATE TABLE"), "two of the mapping, and two that the sink keeps for itself")

	source.Bulk(append(testenv.Orders(50), `{"_id":"memo"}`, `{"_id":"bad","type":"order","items":[{"quantity":1.7}]}`)...)
	out, err = run()
	require.ErrorContains(t, err, "some documents were rejected")
	require.Equal(t, "50 changes written, 1 skipped, 1 rejected\n", out)

	source.Put("bad", `"type":"order","items":[{"quantity":2}]`)
	_, err = run()
	require.NoError(t, err)
	sink, err := open(address, nil)
	require.NoError(t, err)
	defer func() { require.NoError(t, sink.Close()) }()
	require.Equal(t, 51, testsql.Value[int](t, sink.(interface{ DB() *sql.DB }).DB(), "SELECT count(DISTINCT order_id) FROM order_items"))
}
