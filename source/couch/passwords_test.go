package couch_test

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

const (
	accountID      = "org.couchdb.user:ada"
	accountMembers = `"type":"user","name":"ada","roles":[],"password_change_required":true`
	hashMembers    = `"password_scheme":"pbkdf2","iterations":10,"pbkdf2_prf":"sha","derived_key":"5ec4e7","salt":"5ec4e7",` +
		`"password_sha":"5ec4e7","totp":{"key":"5ec4e7"},"local":[{"passwordHash":"5ec4e7","s\u0061lt":"5ec4e7","n":1.10}]`
)

// usersDatabase returns a database of real CouchDB that is named PREFIX/_users.
func usersDatabase(t *testing.T) *testenv.Couch {
	db := testenv.RealCouch(t)
	users := *db
	suffix := url.PathEscape("/_users")
	users.Name, users.URL, users.AdminURL = db.Name+"/_users", db.URL+suffix, db.AdminURL+suffix
	users.Must(http.MethodPut, "", "")
	t.Cleanup(func() { users.Must(http.MethodDelete, "", "") })
	return &users
}

func TestAccountsLoseTheirPasswordHashes(t *testing.T) {
	t.Parallel()
	db := usersDatabase(t)
	db.Put(accountID, accountMembers+","+hashMembers)
	db.Bulk(`{"_id":"org.couchdb.user:gone","_deleted":true,"type":"user","name":"gone",` + hashMembers + "}")
	for _, cfg := range []couch.Config{{}, {IDsOnly: true}, {Selector: []byte(`{"type":"user"}`)}, {IncludePasswordHashes: true}} {
		cfg.URL = db.URL
		f := follow(t, cfg)
		f.catchUp(removeUnmatched)
		require.Len(t, f.Changes(), 2)
		for _, delivered := range f.Changes() {
			again, err := newSource(t, cfg).Reread(t.Context(), delivered)
			require.NoError(t, err)
			for _, c := range []couchflow.Change{delivered, again} {
				require.Equal(t, cfg.IncludePasswordHashes, strings.Contains(string(c.Doc), "5ec4e7"), "%s", c.Doc)
			}
		}
		if !cfg.IncludePasswordHashes {
			account := f.Last(accountID)
			require.JSONEq(t, `{"_id":"`+accountID+`","_rev":"`+account.Rev+`",`+accountMembers+`,"local":[{"n":1.1}]}`, string(account.Doc))
		}
	}
}

func TestOtherDatabasesKeepMembersNamedLikeHashes(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Put("recipe", `"salt":"a pinch"`)
	f := follow(t, couch.Config{URL: db.URL})
	f.catchUp()
	require.Contains(t, string(f.Last("recipe").Doc), "a pinch")
}

func TestWriteBackKeepsAnAccountsPassword(t *testing.T) {
	t.Parallel()
	db := usersDatabase(t)
	db.Put(accountID, accountMembers+`,"password":"hunter2","_attachments":{"password.txt":{"content_type":"image/png","data":"aGVsbG8="}}`)
	const hash = "[derived_key,salt,iterations,password_scheme]"
	before := gjson.GetBytes(db.Must(http.MethodGet, "/"+accountID, ""), hash)
	require.Len(t, before.Array(), 4)

	store, err := fileblob.New(fileblob.Config{Root: t.TempDir()})
	require.NoError(t, err)
	f := follow(t, couch.Config{URL: db.URL})
	cfg := attach.Config{Source: newSource(t, f.cfg), Store: store}
	cfg.WriteBack.Actions = []attach.Action{attach.UpdateDoc, attach.DeleteAttachments}
	handler, err := attach.New(cfg)
	require.NoError(t, err)
	f.catchUp(couchflow.WithAttachments(handler))

	after := db.Must(http.MethodGet, "/"+accountID, "")
	require.False(t, gjson.GetBytes(after, "_attachments").Exists(), "the write-back has run")
	require.Equal(t, before.Raw, gjson.GetBytes(after, hash).Raw)
	for _, c := range f.Changes() {
		require.NotContains(t, string(c.Doc), "derived_key")
	}
}

func TestHidingPasswordHashesChangesTheVersion(t *testing.T) {
	version := func(database string, includesHashes bool) string {
		source, err := couch.New(couch.Config{URL: "http://localhost:5984/" + database, IncludePasswordHashes: includesHashes})
		require.NoError(t, err)
		return source.Version()
	}
	require.NotEqual(t, version("_users", true), version("_users", false))
	require.Equal(t, version("orders", true), version("orders", false))
}
