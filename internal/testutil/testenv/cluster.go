package testenv

import (
	"fmt"
	"maps"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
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
	RequireInstalled(t, testserver.CouchDB)
	servers, err := testserver.StartCluster(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, servers.Close()) })

	nodes := servers.Nodes
	c := &Cluster{Nodes: nodes}
	c.URL = Nginx(t, "proxy_pass http://backend; proxy_buffering off; proxy_http_version 1.1;", nodes[0].URL, nodes[1].URL, nodes[2].URL)
	for _, name := range []string{"node2@127.0.0.1", "node3@127.0.0.1"} {
		c.Root(t, 0).Must(http.MethodPut, "/_node/_local/_nodes/"+name, "{}")
	}
	c.AwaitAllNodes(t)
	c.Root(t, 0).Must(http.MethodPut, "/_users", "")
	return c
}

// Root returns one node, for requests whose paths begin at its root.
func (c *Cluster) Root(t testing.TB, node int) *Couch {
	return &Couch{AdminURL: c.Nodes[node].URL, t: t}
}

// AwaitAllNodes waits until each node is connected to the other two.
func (c *Cluster) AwaitAllNodes(t testing.TB) {
	t.Helper()
	for node := range c.Nodes {
		Eventually(t, "the nodes are connected", func() bool {
			_, reply, _ := c.Root(t, node).Do(http.MethodGet, "/_membership", "")
			return gjson.GetBytes(reply, "all_nodes.#").Int() == 3 && gjson.GetBytes(reply, "cluster_nodes.#").Int() == 3
		})
	}
}

// AwaitCopies waits until all nodes run, and their copies of each shard have the same revisions.
func (c *Cluster) AwaitCopies(t testing.TB, db *Couch) {
	t.Helper()
	c.AwaitAllNodes(t)
	Eventually(t, "the copies are equal", func() bool {
		first := c.revisionsAt(t, db, 0)
		if first != nil && maps.Equal(first, c.revisionsAt(t, db, 1)) && maps.Equal(first, c.revisionsAt(t, db, 2)) {
			return true
		}
		// A node that missed its turn to copy a shard would wait for the next write.
		_, _, _ = c.At(db, 0).Do(http.MethodPost, "/_sync_shards", "")
		return false
	})
}

// revisionsAt returns the leaves of each document in one node's own copies, or nil.
func (c *Cluster) revisionsAt(t testing.TB, db *Couch, node int) map[string]string {
	_, info, _ := c.At(db, node).Do(http.MethodGet, "", "")
	ends, ok := couchseq.Parse(gjson.GetBytes(info, "update_seq").Str)
	if !ok {
		return nil
	}
	for i, shard := range ends {
		ends[i] = couchseq.Shard{Copy: couchseq.Copy{Range: shard.Range, Node: fmt.Sprintf("node%d@127.0.0.1", node+1)}}
	}
	_, feed, _ := c.At(db, node).Do(http.MethodGet, "/_changes?style=all_docs&seq_interval=100000&since="+ends.String(), "")
	if !gjson.GetBytes(feed, "last_seq").Exists() {
		t.Logf("node %d cannot list its copies yet: %.100s", node, feed)
		return nil
	}
	revisions := map[string]string{}
	for _, row := range gjson.GetBytes(feed, "results").Array() {
		revisions[row.Get("id").Str] = row.Get("changes").Raw
	}
	return revisions
}

// Resume starts a node that was stopped or crashed.
func (c *Cluster) Resume(t testing.TB, node int) {
	t.Helper()
	require.NoError(t, c.Nodes[node].Resume(t.Context()))
}

// Configure changes a setting of one node, such as "couchdb/maintenance_mode".
func (c *Cluster) Configure(t testing.TB, node int, setting, value string) {
	t.Helper()
	c.Root(t, node).Must(http.MethodPut, "/_node/_local/_config/"+setting, `"`+value+`"`)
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

// AddMember is [Couch.AddMember] for a database of the cluster, and waits until every node admits the member.
func (c *Cluster) AddMember(t testing.TB, db *Couch) string {
	t.Helper()
	var memberURL string
	for node := range c.Nodes {
		// CouchDB answers once most copies of each shard have the security object, and may leave out the rest.
		Eventually(t, "each node admits the member", func() bool {
			memberURL = db.AddMember()
			address := parseURL(t, c.At(db, node).URL)
			address.User = parseURL(t, memberURL).User
			member := Couch{AdminURL: address.String(), t: t}
			status, _, _ := member.Do(http.MethodGet, "", "")
			return status == http.StatusOK
		})
	}
	return memberURL
}

// At returns the database as one node serves it, without the proxy.
func (c *Cluster) At(db *Couch, node int) *Couch {
	direct := *db
	direct.URL = c.Nodes[node].URL + "/" + db.Name
	direct.AdminURL = direct.URL
	return &direct
}
