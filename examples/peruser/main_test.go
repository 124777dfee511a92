package main

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/sqlite"
)

func TestCopiesEachUserAndResumes(t *testing.T) {
	server, prefix := testenv.Shared(t, testserver.CouchDB), testenv.UniqueName()
	newUser := func(name string) *testenv.Couch {
		db := testenv.NewNamedCouch(t, server, prefix+name)
		db.Put("profile", `"name":"`+name+`"`)
		return db
	}
	path := filepath.Join(t.TempDir(), "users.db")
	copyUsers := func(more ...string) (string, error) {
		var out strings.Builder
		err := run(t.Context(), append(more, "-source", server, "-databases", prefix+"*", "-into", path), &out)
		return out.String(), err
	}
	ann, bob := newUser("ann"), newUser("bob")
	out, err := copyUsers()
	require.NoError(t, err)
	require.Equal(t, "2 changes written; databases: 2 current, 0 failing, 0 deleted\n", out)

	newUser("cat")
	ann.Must(http.MethodDelete, "", "")
	bob.Recreate()
	out, err = copyUsers()
	require.ErrorContains(t, err, bob.Name)
	require.Equal(t, "1 changes written; databases: 1 current, 1 failing, 1 deleted\n", out)

	bob.Put("profile", `"name":"robert"`)
	out, err = copyUsers("-reset", bob.Name)
	require.NoError(t, err)
	require.Equal(t, "1 changes written; databases: 2 current, 0 failing, 1 deleted\n", out)

	sink, err := sqlite.New(sqlite.Config{Path: path})
	require.NoError(t, err)
	defer func() { require.NoError(t, sink.Close()) }()
	require.Equal(t, []string{ann.Name + "|ann", bob.Name + "|robert", prefix + "cat|cat"},
		testsql.Table(t, sink.DB(), "SELECT origin, doc->>'name' FROM documents ORDER BY origin"))
}
