package testenv

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testserver"
)

// A Cluster is three real CouchDB nodes behind nginx, which sends them requests in turn.
type Cluster struct {
	// URL is the proxy's address, with the admin's credentials.
	URL   string
	Nodes [3]*testserver.Server
}

// NewCluster starts a cluster whose nodes the test may stop or crash, or skips the test.
func NewCluster(t testing.TB) *Cluster {
	t.Helper()
	requireInstalled(t, testserver.CouchDB)
	servers, err := testserver.StartCluster(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, servers.Close()) })

	nodes := servers.Nodes
	c := &Cluster{Nodes: nodes}
	c.URL = Nginx(t, "proxy_pass http://backend; proxy_buffering off; proxy_http_version 1.1;", nodes[0].URL, nodes[1].URL, nodes[2].URL)
	c.AwaitAllNodes(t)
	c.server(t, 0).Must(http.MethodPut, "/_users", "")
	return c
}

// server returns one node, for requests whose paths begin at its root.
func (c *Cluster) server(t testing.TB, node int) *Couch {
	return &Couch{AdminURL: c.Nodes[node].URL, t: t}
}

// AwaitAllNodes waits until each node is connected to the other two.
func (c *Cluster) AwaitAllNodes(t testing.TB) {
	t.Helper()
	for node := range c.Nodes {
		Eventually(t, "the nodes are connected", func() bool {
			_, reply, _ := c.server(t, node).Do(http.MethodGet, "/_membership", "")
			return gjson.GetBytes(reply, "all_nodes.#").Int() == 3 && gjson.GetBytes(reply, "cluster_nodes.#").Int() == 3
		})
	}
}

// Resume starts a node that was stopped or crashed.
func (c *Cluster) Resume(t testing.TB, node int) {
	t.Helper()
	require.NoError(t, c.Nodes[node].Resume(t.Context()))
}

// Configure changes a setting of one node, such as "couchdb/maintenance_mode".
func (c *Cluster) Configure(t testing.TB, node int, setting, value string) {
	t.Helper()
	c.server(t, node).Must(http.MethodPut, "/_node/_local/_config/"+setting, `"`+value+`"`)
}

// NewDatabase creates a database with three copies of eight shards, behind the proxy.
func (c *Cluster) NewDatabase(t testing.TB) *Couch {
	t.Helper()
	db := NewCouchWith(t, c.URL, "q=8&n=3")
	for node := range c.Nodes {
		Eventually(t, "each node knows the database", func() bool {
			status, _, _ := c.At(db, node).Do(http.MethodGet, "", "")
			return status == http.StatusOK
		})
	}
	return db
}

// At returns the database as one node serves it, without the proxy.
func (c *Cluster) At(db *Couch, node int) *Couch {
	direct := *db
	direct.URL = c.Nodes[node].URL + "/" + db.Name
	direct.AdminURL = direct.URL
	return &direct
}
