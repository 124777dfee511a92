package testsoak_test

import (
	"database/sql"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

var (
	clusterDocuments = flag.Int("documents", 20_000, "the documents in the cluster before the worker starts")
	fileEvery        = flag.Int("file-every", 10, "one in this many of those documents has an attachment")
)

// clusterConfig leaves every timeout and retry at its default. The second job takes the
// documents whose ids end in an even digit.
const clusterConfig = `{
	"state": {"url": %[2]q},
	"gateway": {"url": %[1]q},
	"pipelines": [
		{"name": "all", "output": {"mode": "postgres", "url": %[2]q},
			"attachments": {"enabled": true, "destination": {"type": "s3", "s3": {%[4]s, "key_prefix": "all"}}}},
		{"name": "even", "output": {"mode": "postgres", "url": %[3]q},
			"changes_feed": {"selector": {"_id": {"$regex": "[02468]$"}}, "limit": 100},
			"attachments": {"enabled": true, "destination": {"type": "s3", "s3": {%[4]s, "key_prefix": "even"}}}}
	]
}`

func TestWorkerCopiesAClusterWhileItsNodesFail(t *testing.T) {
	testenv.FullOnly(t)
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux, to freeze a node")
	}
	cluster := testenv.NewCluster(t)
	source := cluster.NewDatabase(t)
	postgres := testenv.Shared(t, testserver.PostgreSQL)
	allURL, evenURL := testsql.EmptyDatabase(t, postgres), testsql.EmptyDatabase(t, postgres)
	store := &fixture{t: t, bucket: minio.NewBucketAt(t, testenv.Shared(t, testserver.MinIO)), verified: map[string]string{}}
	writes := newWriter(t, source, rand.New(rand.NewPCG(*seed, 2)))
	writes.load(*clusterDocuments, *fileEvery)

	config := fmt.Appendf(nil, clusterConfig, cluster.AddMember(t, source), allURL, evenURL, s3Keys(store.bucket, store.bucket.Config.Endpoint))
	w := startWorker(t, config, 2)
	testenv.Eventually(t, "both jobs are reading", func() bool {
		return gjson.Get(w.get("/api/jobs"), "jobs.#(state.counts.read>0)#|#").Int() == 2
	})
	stopWriting := writes.start()
	c := &chaos{t: t, worker: w, random: rand.New(rand.NewPCG(*seed, 1)), done: map[string]int{}}
	faults := c.nodeFaults(cluster)
	for n := 0; n < max(len(faults), *faultCount); n++ {
		c.inject(faults, n)
	}
	stopWriting()
	cluster.AwaitCopies(t, source)

	all, even := testsql.OpenPostgres(t, allURL), testsql.OpenPostgres(t, evenURL)
	feed := gjson.GetBytes(source.Must(http.MethodGet, "/_changes?include_docs=true&seq_interval=100000", ""), "results").Array()
	summary := w.awaitNoDifference(func() (string, []string) {
		objects := store.objects()
		allSummary, allDifferences := compareCopy(t, feed, all, objects, "0123456789")
		evenSummary, evenDifferences := compareCopy(t, feed, even, objects, "02468")
		return allSummary + " without the filter, and " + evenSummary + " with it", append(allDifferences, evenDifferences...)
	})
	require.NotRegexp(t, "was reset|rolled back|was not copied", w.logs.String())
	t.Logf("after the faults %v and %d live writes: %s", c.done, writes.count, summary)
	w.requireCleanVerifications()
	w.stop()
}

// load writes documents before the worker starts.
func (w *writer) load(count, fileEvery int) {
	docs := make([]string, count)
	for i := range docs {
		doc := members([]byte(w.orders[i%len(w.orders)]))
		doc["_id"] = fmt.Sprint("loaded-", i)
		if i%fileEvery == 0 {
			w.withFile(doc, 1+w.random.IntN(4000))
		}
		text, err := json.Marshal(doc)
		require.NoError(w.t, err)
		docs[i] = string(text)
	}
	w.db.Bulk(docs...)
}

// nodeFaults do not wait for a node that returns to catch up, so the next fault may find that node behind.
func (c *chaos) nodeFaults(cluster *testenv.Cluster) (faults []fault) {
	for i, node := range cluster.Nodes {
		away := func(leave func()) func() {
			return func() {
				leave()
				c.pause(1000, 3000)
				cluster.Resume(c.t, i)
				c.pause(500, 2000)
			}
		}
		freeze := func() {
			require.NoError(c.t, node.Freeze())
			c.pause(1000, 12_000) // Some freezes are long enough for the other nodes to drop this node.
			require.NoError(c.t, node.Thaw())
		}
		faults = append(faults, fault{"kill", away(node.Crash)}, fault{"stop", away(node.Stop)}, fault{"freeze", freeze})
	}
	return faults
}

// compareCopy compares a table and its linked files with the documents whose ids end in one of some digits.
func compareCopy(t *testing.T, feed []gjson.Result, table *sql.DB, objects snapshot, digits string) (summary string, differences []string) {
	wantRows, wantFiles := snapshot{}, snapshot{}
	for _, row := range feed {
		id, doc := row.Get("id").Str, row.Get("doc")
		if row.Get("deleted").Bool() || !strings.Contains(digits, id[len(id)-1:]) {
			continue
		}
		wantRows[id] = without(doc.Raw)
		for name, sum := range doc.Get("files").Map() {
			wantFiles[id+"/"+name] = sum.Str
		}
	}
	require.NotEmpty(t, wantFiles)

	rows, files := snapshot{}, snapshot{}
	for id, row := range testenv.Rows(t, table) {
		rows[id] = without(row.Body, linksField)
		doc := gjson.Parse(row.Body)
		for name := range doc.Get("files").Map() {
			files[id+"/"+name] = objects[linkedKey(doc, name)]
		}
	}
	differences = append(diff("PostgreSQL", wantRows, rows), diff("S3", wantFiles, files)...)
	return fmt.Sprintf("%d documents and %d files are as in the source", len(wantRows), len(wantFiles)), differences
}
