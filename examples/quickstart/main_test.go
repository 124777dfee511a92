package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func quickstart(t *testing.T, opts options) (string, error) {
	var out strings.Builder
	err := run(t.Context(), opts, nil, &out)
	return out.String(), err
}

func TestDemonstrationLeavesNothingBehind(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("TMPDIR", dir)
	out, err := quickstart(t, options{})
	require.NoError(t, err)
	require.Regexp(t, `(?s)upsert order:1 .*attachments_external.*/receipt.txt.*\n3 changes written.*upsert order:2 .*shipped.*delete order:3.*\n2 changes written`, out)
	entries, _ := os.ReadDir(dir)
	require.Empty(t, entries)
}

func TestResumesAndStartsOverOnRequest(t *testing.T) {
	db := testenv.FakeCouch(t)
	opts := options{source: db.URL, sqlite: filepath.Join(t.TempDir(), "copy.db")}
	for _, prefix := range []string{"first", "second"} {
		db.Fill(prefix, 20)
		out, err := quickstart(t, opts)
		require.NoError(t, err)
		require.Contains(t, out, "20 changes written to the table documents, 0 dead letters")
	}

	db.Recreate()
	_, err := quickstart(t, opts)
	require.ErrorContains(t, err, "-start-over")
	opts.startOver = true
	_, err = quickstart(t, opts)
	require.NoError(t, err)
}

func TestCopiesAttachmentsOnRequest(t *testing.T) {
	db, directory := testenv.RealCouch(t), t.TempDir()
	db.Put("doc", `"_attachments":{"a.txt":{"content_type":"text/plain","data":"aGk="}}`)
	_, err := quickstart(t, options{source: db.URL, files: directory})
	require.NoError(t, err)
	content, err := os.ReadFile(filepath.Join(directory, "attachments", "doc", "a.txt"))
	require.NoError(t, err)
	require.Equal(t, "hi", string(content))
}

func TestCopies100000DocumentsFromCouchDBToPostgreSQL(t *testing.T) {
	testenv.FullOnly(t)
	db, address := testenv.RealCouch(t), testsql.Postgres(t)
	db.Bulk(testenv.Orders(100_000)...)
	out, err := quickstart(t, options{source: db.URL, postgres: address})
	require.NoError(t, err)
	require.Contains(t, out, "100000 changes written")
	testenv.RequireSame(t, db.Docs(), testenv.Rows(t, testsql.OpenPostgres(t, address)))
}
