package testenv

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// A Couch is a database that a test fills over HTTP, on a real server or not.
type Couch struct {
	// URL is for a source to read, and AdminURL for the test to write. Both have
	// their credentials.
	URL, AdminURL string
	Kind          couchtest.Kind
	Name          string
	t             testing.TB
}

// RealCouch returns an empty database on the shared CouchDB, or skips the test.
func RealCouch(t testing.TB) *Couch {
	t.Helper()
	return NewCouch(t, Shared(t, testserver.CouchDB))
}

// FakeCouch returns an empty database on a couchtest server.
func FakeCouch(t testing.TB) *Couch {
	t.Helper()
	return NewCouch(t, fakeServer(t, couchtest.Config{}).URL())
}

func fakeServer(t testing.TB, cfg couchtest.Config) *couchtest.Server {
	cfg.Username, cfg.Password = "admin", "secret"
	server := couchtest.NewServer(cfg)
	t.Cleanup(server.Close)
	return server
}

// FakeCouchOf returns an empty database on a couchtest server of the given shape, with
// that server.
func FakeCouchOf(t testing.TB, cfg couchtest.Config) (*Couch, *couchtest.Server) {
	t.Helper()
	server := fakeServer(t, cfg)
	if cfg.Kind == couchtest.SyncGateway {
		return Gateway{server.URL(), server.AdminURL()}.NewDatabase(t, ""), server
	}
	return NewCouch(t, server.URL()), server
}

// EachCouch runs a test against couchtest and against real CouchDB.
func EachCouch(t *testing.T, test func(*testing.T, *Couch)) {
	t.Helper()
	t.Run("couchtest", func(t *testing.T) { test(t, FakeCouch(t)) })
	t.Run("CouchDB", func(t *testing.T) { test(t, RealCouch(t)) })
}

// EachShardedCouch is like EachCouch, with a database of eight shards.
func EachShardedCouch(t *testing.T, test func(*testing.T, *Couch)) {
	t.Helper()
	t.Run("couchtest", func(t *testing.T) { test(t, NewCouchWith(t, fakeServer(t, couchtest.Config{}).URL(), "q=8")) })
	t.Run("CouchDB", func(t *testing.T) { test(t, RealShardedCouch(t)) })
}

// RealShardedCouch is like RealCouch, with a database of eight shards.
func RealShardedCouch(t testing.TB) *Couch {
	t.Helper()
	return NewCouchWith(t, Shared(t, testserver.CouchDB), "q=8")
}

// NewCouch creates a database on a server.
func NewCouch(t testing.TB, server string) *Couch {
	t.Helper()
	return NewCouchWith(t, server, "")
}

// NewCouchWith creates a database with options, such as "q=8".
func NewCouchWith(t testing.TB, server, options string) *Couch {
	t.Helper()
	return createCouch(t, server, UniqueName(), options)
}

// NewNamedCouch creates a database with the given name, which on a shared server must start with a [UniqueName].
func NewNamedCouch(t testing.TB, server, name string) *Couch {
	t.Helper()
	return createCouch(t, server, name, "")
}

func createCouch(t testing.TB, server, name, options string) *Couch {
	t.Helper()
	c := &Couch{Name: name, Kind: couchtest.CouchDB, t: t}
	c.URL = server + "/" + c.Name
	c.AdminURL = c.URL
	c.Must(http.MethodPut, "?"+options, "")
	t.Cleanup(func() { _, _, _ = c.Do(http.MethodDelete, "", "") }) // The test may have dropped it.
	return c
}

// Do makes a request for a path in the database, such as "/_changes".
func (c *Couch) Do(method, path, body string) (status int, reply []byte, err error) {
	timeout := 2 * time.Minute
	if method == http.MethodDelete { // Sync Gateway has been seen to hang in dropping a database.
		timeout = 15 * time.Second
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, c.AdminURL+path, strings.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	req.Close = true
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Accept", "application/json")
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	reply, err = io.ReadAll(resp.Body)
	return resp.StatusCode, reply, err
}

// Must is like Do, but fails the test unless the request succeeds. It returns the body of the reply.
func (c *Couch) Must(method, path, body string) []byte {
	c.t.Helper()
	status, reply, err := c.Do(method, path, body)
	require.NoError(c.t, err)
	require.Equal(c.t, 2, status/100, "%s %s: %d %s", method, path, status, reply)
	return reply
}

// AddMember lets an account without an admin's rights use a database of real CouchDB,
// and returns the URL for it.
func (c *Couch) AddMember() string {
	c.t.Helper()
	server := Couch{AdminURL: strings.TrimSuffix(c.AdminURL, c.Name), t: c.t}
	account := fmt.Sprintf(`{"type":"user","name":%q,"password":"secret","roles":[]}`, c.Name)
	status, reply, err := server.Do(http.MethodPut, "_users/org.couchdb.user:"+c.Name, account)
	require.NoError(c.t, err)
	require.True(c.t, status/100 == 2 || status == http.StatusConflict, "%d %s", status, reply)
	c.Must(http.MethodPut, "/_security", fmt.Sprintf(`{"members":{"names":[%q]}}`, c.Name))

	address := parseURL(c.t, c.URL)
	address.User = url.UserPassword(c.Name, "secret")
	return address.String()
}

// Recreate drops the database and creates it again.
func (c *Couch) Recreate() {
	c.t.Helper()
	c.Must(http.MethodDelete, "", "")
	Eventually(c.t, "the database is created again", func() bool {
		status, _, err := c.Do(http.MethodPut, "", "")
		require.NoError(c.t, err)
		if status == http.StatusPreconditionFailed { // A busy CouchDB can find a file of the old database.
			_, _, _ = c.Do(http.MethodDelete, "", "")
		}
		return status/100 == 2
	})
}

// Put writes a document with the given members, as JSON text, over its current
// revision, and returns the new revision.
func (c *Couch) Put(id, members string) (rev string) {
	c.t.Helper()
	quoted, _ := json.Marshal(id) // A string always encodes.
	// Only the feed can find any id on any server.
	row := gjson.GetBytes(c.Must(http.MethodPost, "/_changes?filter=_doc_ids", fmt.Sprintf(`{"doc_ids":[%s]}`, quoted)), "results.0")
	if row.Exists() && !row.Get("deleted").Bool() {
		members = fmt.Sprintf(`"_rev":%q,%s`, row.Get("changes.0.rev").Str, members)
	}
	return c.Bulk(fmt.Sprintf(`{"_id":%s,%s}`, quoted, members))[0]
}

// Delete deletes the winning revision of a document.
func (c *Couch) Delete(id string) (rev string) {
	c.t.Helper()
	return c.Put(id, `"_deleted":true`)
}

// Bulk writes whole documents, and returns their revisions.
func (c *Couch) Bulk(docs ...string) (revs []string) {
	c.t.Helper()
	for chunk := range slices.Chunk(docs, 2000) {
		var results []struct{ ID, Rev, Error string }
		require.NoError(c.t, json.Unmarshal(c.Must(http.MethodPost, "/_bulk_docs", bulkBody(true, chunk)), &results))
		for _, result := range results {
			require.Empty(c.t, result.Error, "write %s", result.ID)
			revs = append(revs, result.Rev)
		}
	}
	return revs
}

// Replicate writes documents with the revisions that they have, as conflicts.
func (c *Couch) Replicate(docs ...string) {
	c.t.Helper()
	require.JSONEq(c.t, "[]", string(c.Must(http.MethodPost, "/_bulk_docs", bulkBody(false, docs))))
}

func bulkBody(newEdits bool, docs []string) string {
	return fmt.Sprintf(`{"new_edits":%t,"docs":[%s]}`, newEdits, strings.Join(docs, ","))
}

// Fill writes n documents, named after prefix and their number.
func (c *Couch) Fill(prefix string, n int) {
	c.t.Helper()
	docs := make([]string, n)
	for i := range docs {
		docs[i] = fmt.Sprintf(`{"_id":"%s%d","n":%d}`, prefix, i, i)
	}
	c.Bulk(docs...)
}

// A Doc is a document as a source or a sink holds it.
type Doc struct{ Rev, Body string }

// Docs returns the live documents by id. It reads the feed with encoding/json, so
// it shares no code with what it is compared to.
func (c *Couch) Docs() map[string]Doc {
	c.t.Helper()
	var feed struct {
		Results []struct {
			ID      string
			Deleted bool
			Changes []struct{ Rev string }
			Doc     json.RawMessage
		}
	}
	require.NoError(c.t, json.Unmarshal(c.Must(http.MethodGet, "/_changes?include_docs=true&seq_interval=10000&request_plus=true", ""), &feed))
	docs := map[string]Doc{}
	for _, row := range feed.Results {
		if !row.Deleted && row.ID[0] != '_' {
			docs[row.ID] = Doc{row.Changes[0].Rev, Canonical(c.t, row.Doc)}
		}
	}
	return docs
}
