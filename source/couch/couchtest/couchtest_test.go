package couchtest_test

import (
	"net/http"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// TestAnswersLikeCouchDB covers what the source's tests, which also run against
// both servers, do not reach.
func TestAnswersLikeCouchDB(t *testing.T) {
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		rev := db.Put("a b", `"n":1`)
		for _, tt := range []struct {
			method, path, body string
			status             int
			field, want        string
		}{
			{"PUT", "", "", 412, "error", "file_exists"},
			{"GET", "/a+b", "", 200, "_id", "a b"},
			{"GET", "/missing", "", 404, "reason", "missing"},
			{"PUT", "/a%20b", `{}`, 409, "error", "conflict"},
			{"PUT", "/a%20b", `{"_rev":"1-00000000000000000000000000000000"}`, 409, "error", "conflict"},
			{"PUT", "/_x", `{}`, 400, "error", "illegal_docid"},
			{"PUT", "/x", `{"_x":1}`, 400, "error", "doc_validation"},
			{"PUT", "/x", `[]`, 400, "error", "bad_request"},
			{"PUT", "/_design/app", `{}`, 201, "id", "_design/app"},
			{"POST", "/_bulk_docs", `{"docs":[{"_id":"a b"}]}`, 201, "0.error", "conflict"},
			{"DELETE", "/a%20b?rev=" + rev, "", 200, "ok", "true"},
			{"DELETE", "/a%20b?rev=" + rev, "", 404, "reason", "deleted"},
			{"PUT", "/a%20b", `{}`, 201, "ok", "true"},
			{"PUT", "/_local/x", `{"n":1}`, 201, "rev", "0-1"},
			{"PUT", "/_local/x", `{"_rev":"0-7"}`, 201, "rev", "0-8"},
			{"GET", "/_local/y", "", 404, "reason", "missing"},
			{"GET", "/_changes?since=", "", 400, "error", "bad_request"},
			{"GET", "/_changes?since=7", "", 400, "error", "bad_request"},
			{"GET", "/_changes?feed=websocket", "", 400, "error", "bad_request"},
			{"GET", "/_changes?filter=app/none", "", 404, "error", "not_found"},
			{"GET", "/_changes?limit=0", "", 200, "[results.#,pending]", "[0,2]"},
			{"GET", "/_changes?limit=1", "", 200, "[results.#,pending]", "[1,1]"},
			{"GET", "/_changes?since=now", "", 200, "results.#", "0"},
			{"GET", "/_changes?seq_interval=5&limit=9", "", 200, "results.#.seq", "[null,null]"},
			{"GET", "/_changes?since=now&feed=longpoll&timeout=1", "", 200, "pending", "0"},
		} {
			status, reply, err := db.Do(tt.method, tt.path, tt.body)
			require.NoError(t, err)
			require.Equal(t, []any{tt.status, tt.want}, []any{status, gjson.GetBytes(reply, tt.field).String()}, "%s %s: %s", tt.method, tt.path, reply)
		}

		old := gjson.GetBytes(db.Must(http.MethodGet, "/_changes", ""), "last_seq").Str
		db.Recreate()
		db.Fill("new", 1)
		require.EqualValues(t, 1, gjson.GetBytes(db.Must(http.MethodGet, "/_changes?since="+old, ""), "results.#").Int(),
			"the sequence of another database replays from the beginning")
	})
}

func TestGoAPI(t *testing.T) {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	db := server.DB("a/b")
	require.Same(t, db, server.DB("a/b"))

	for i, body := range []any{`{"n": 1}`, []byte(`{"n":1}`), map[string]int{"n": 1}} {
		rev, err := db.Put("x", body)
		require.NoError(t, err)
		require.Regexp(t, regexp.MustCompile(`^`+string(rune('1'+i))+`-[0-9a-f]{32}$`), rev)
		doc, err := db.Get("x")
		require.NoError(t, err)
		require.JSONEq(t, `{"_id":"x","_rev":"`+rev+`","n":1}`, string(doc))
	}
	_, err := db.Put("x", "not JSON")
	require.ErrorContains(t, err, "must be a JSON object")
	_, err = db.Delete("x")
	require.NoError(t, err)
	_, err = db.Delete("x")
	require.ErrorContains(t, err, "deleted")
}
