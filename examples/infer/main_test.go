package main

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func infer(t *testing.T, args ...string) (out, dir string, err error) {
	dir = t.TempDir()
	t.Setenv("TMPDIR", dir)
	var text strings.Builder
	err = run(t.Context(), args, &text)
	return text.String(), dir, err
}

func TestUnknownDatabaseEndsInTypedTables(t *testing.T) {
	source := testenv.RealCouch(t)
	var wide []string
	for i := range 400 {
		wide = append(wide, fmt.Sprintf(`"field %d":"text"`, i))
	}
	source.Bulk(append(testenv.Orders(300), `{"_id":"untyped"}`, `{"_id":"form","type":"form",`+strings.Join(wide, ",")+`}`,
		`{"_id":"odd","type":"Größe 😀","":1,"a.b":1e300,"select":{"from":[{"where":[{"deep":[{"deeper":[1]}]}]}]},"n":12345678901234567.89}`)...)
	const loaded = "303 changes written, 0 skipped, 0 rejected"

	out, dir, err := infer(t, "-source", source.URL)
	require.NoError(t, err)
	for _, want := range []string{`"customer_address_city": "$.customer.address.city"`, `CREATE TABLE "order_items"`, `"placed_at" TIMESTAMP`, loaded} {
		require.Contains(t, out, want)
	}
	files, _ := filepath.Glob(filepath.Join(dir, "*", "*"))
	require.Len(t, files, 2, "the mapping and the database")

	for _, kind := range []testserver.Kind{testserver.PostgreSQL, testserver.MySQL, testserver.MariaDB} {
		out, _, err := infer(t, "-source", source.URL, "-into", testsql.EmptyDatabase(t, testenv.Shared(t, kind)))
		require.NoError(t, err, kind.Name)
		require.Contains(t, out, loaded)
	}
}

func TestPrintsOnlyOnRequestAndReportsInvalidInput(t *testing.T) {
	source := testenv.FakeCouch(t)
	_, _, err := infer(t, "-source", source.URL)
	require.ErrorContains(t, err, "no document to infer from")

	source.Bulk(testenv.Orders(3)...)
	out, _, err := infer(t, "-source", source.URL, "-ddl", "oracle", "-sample", "2")
	require.NoError(t, err)
	require.Regexp(t, `(?s)"PRICE" NUMBER,.*\nRead the whole database, and kept 2 of 3 documents.\nThe mapping is saved as \S+\n$`, out)

	file := filepath.Join(t.TempDir(), "mine.data")
	_, _, err = infer(t, "-source", source.URL, "-into", file)
	require.NoError(t, err)
	_, _, err = infer(t, "-source", source.URL, "-into", file)
	require.ErrorContains(t, err, "exist already")

	_, _, err = infer(t, "-source", source.URL, "-into", "user:password@tcp(host)/db")
	require.ErrorContains(t, err, "neither a URL with a scheme nor a path")
	_, _, err = infer(t, "-source", source.URL, "-ddl", "db2")
	require.ErrorContains(t, err, "use one of mysql, oracle, postgres, sqlite")
}

func TestWarnsOfFieldsThatLookLikePasswords(t *testing.T) {
	source := testenv.FakeCouch(t)
	source.Put("ann", `"password":"hunter2"`)
	out, _, err := infer(t, "-source", source.URL, "-ddl", "sqlite")
	require.NoError(t, err)
	require.Contains(t, out, `look like passwords: ["$.password"]`)
	require.NotContains(t, out, "hunter2")
}
