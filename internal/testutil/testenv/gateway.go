package testenv

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// A Gateway is the two addresses of a Sync Gateway, real or not.
type Gateway struct{ Public, Admin string }

// RealGateway returns the shared Sync Gateway, or skips the test.
func RealGateway(t testing.TB) Gateway {
	t.Helper()
	public, admin := os.Getenv(testserver.SyncGateway.Variable), os.Getenv(testserver.GatewayAdminVariable)
	if public == "" {
		t.Skipf("needs Sync Gateway: set %s to its program, and run make test", testserver.GatewayProgramVariable)
	}
	require.NotEmpty(t, admin, "%s must be set too", testserver.GatewayAdminVariable)
	return Gateway{strings.TrimRight(public, "/"), strings.TrimRight(admin, "/")}
}

// FakeGateway returns a couchtest server.
func FakeGateway(t testing.TB) Gateway {
	server := fakeServer(t, couchtest.Config{Kind: couchtest.SyncGateway})
	return Gateway{server.URL(), server.AdminURL()}
}

// EachGateway runs a test against couchtest and against real Sync Gateway, with
// a user who may read every channel.
func EachGateway(t *testing.T, test func(*testing.T, *Couch)) {
	t.Helper()
	t.Run("couchtest as Sync Gateway", func(t *testing.T) { test(t, FakeGateway(t).NewDatabase(t, "")) })
	t.Run("Sync Gateway", func(t *testing.T) { test(t, RealGateway(t).NewDatabase(t, "")) })
}

// FakeEdge returns an empty database on couchtest's Edge Server.
func FakeEdge(t testing.TB) *Couch {
	db, _ := FakeCouchOf(t, couchtest.Config{Kind: couchtest.EdgeServer})
	db.Kind = couchtest.EdgeServer
	return db
}

// NewDatabase creates a database on a bucket of its own, with further members of
// its configuration, and the user alice, whose credentials are in its URL.
func (g Gateway) NewDatabase(t testing.TB, config string) *Couch {
	t.Helper()
	c := g.NewEmptyDatabase(t, config)
	c.Grant("*")
	return c
}

// NewEmptyDatabase is like NewDatabase, but the user alice does not exist until Grant is called.
func (g Gateway) NewEmptyDatabase(t testing.TB, config string) *Couch {
	t.Helper()
	u := parseURL(t, g.Public)
	c := &Couch{Name: UniqueName(), Kind: couchtest.SyncGateway, t: t}
	u.User = url.UserPassword("alice", "secret")
	u.Path = "/" + c.Name
	c.URL = u.String()
	c.AdminURL = g.Admin + "/" + c.Name
	c.Must(http.MethodPut, "/", fmt.Sprintf(`{"bucket":%q%s}`, c.Name, config))
	t.Cleanup(func() { _, _, _ = c.Do(http.MethodDelete, "/", "") })
	return c
}

// Grant sets the channels that alice may read.
func (c *Couch) Grant(channels ...string) {
	c.t.Helper()
	list, _ := json.Marshal(append([]string{}, channels...)) // Strings always encode.
	c.Must(http.MethodPut, "/_user/alice", fmt.Sprintf(`{"password":"secret","admin_channels":%s}`, list))
}

// In returns a collection of the database, given as "scope.collection".
func (c *Couch) In(collection string) *Couch {
	in := *c
	in.URL += "." + collection
	in.AdminURL += "." + collection
	in.Name += "." + collection
	return &in
}
