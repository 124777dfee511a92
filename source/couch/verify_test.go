package couch_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// A mirror is a follower whose sink is the document table of SQLite.
type mirror struct {
	*follower
	table *sql.DB
}

func newMirror(t *testing.T, cfg couch.Config) *mirror {
	path := filepath.Join(t.TempDir(), "copy.db")
	table, err := sql.Open("sqlite", path+"?_txlock=immediate&_pragma=busy_timeout(30000)&_pragma=journal_mode(wal)")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, table.Close()) })
	return &mirror{follower: follow(t, cfg), table: table}
}

func (m *mirror) pipeline() *couchflow.Pipeline {
	sink, err := sqlite.New(sqlite.Config{DB: m.table})
	require.NoError(m.t, err)
	return m.pipelineTo(sink)
}

func (m *mirror) catchUp() {
	m.t.Helper()
	require.NoError(m.t, m.pipeline().CatchUp(m.t.Context()))
}

func (m *mirror) exec(statement string) {
	m.t.Helper()
	_, err := m.table.ExecContext(m.t.Context(), statement)
	require.NoError(m.t, err)
}

// A tally is the counts of a verification that most tests compare.
type tally struct{ checked, missing, stale, extra int64 }

func (m *mirror) verify(opts couchflow.VerifyOptions) tally {
	m.t.Helper()
	v, err := m.pipeline().Verify(m.t.Context(), opts)
	require.NoError(m.t, err)
	require.Empty(m.t, v.Unchecked)
	return tally{v.Checked, v.Missing, v.Stale, v.Extra}
}

// requireTrueCopy fails the test unless both depths find n documents, and no difference.
func (m *mirror) requireTrueCopy(n int64) {
	m.t.Helper()
	require.Equal(m.t, tally{checked: n}, m.verify(couchflow.VerifyOptions{}))
	require.Equal(m.t, tally{checked: n}, m.verify(couchflow.VerifyOptions{Depth: couchflow.DepthContents}))
}

// awaitVerification waits until a running pipeline has verified its sink because of a doubt.
func awaitVerification(t *testing.T, p *couchflow.Pipeline, doubt couchflow.Doubt) (v *couchflow.Verification) {
	t.Helper()
	testenv.Eventually(t, "it has verified", func() bool {
		require.NotEqual(t, couchflow.StateHalted, p.Status().State, "%v", p.Status().LastError)
		v = p.Status().Copy.LastVerification
		return v != nil && strings.Contains(v.Reason, string(doubt))
	})
	return v
}

func requireDamageIsFoundAndRepaired(t *testing.T, db *testenv.Couch, m *mirror) {
	m.requireTrueCopy(100)
	m.exec(`DELETE FROM documents WHERE id IN ('doc1', 'doc2', 'doc3', 'doc4', 'doc5', 'doc6', 'doc7')`)
	m.exec(`UPDATE documents SET rev = '7-wrong' WHERE id IN ('doc8', 'doc9')`)
	m.exec(`UPDATE documents SET doc = json_set(doc, '$.n', 'edited') WHERE id = 'doc10'`)
	for _, id := range []string{"doc11", "doc12", "doc13"} {
		purge(db, id)
	}
	require.Equal(t, tally{checked: 100, missing: 7, stale: 2, extra: 3}, m.verify(couchflow.VerifyOptions{}))
	require.Equal(t, tally{checked: 100, missing: 7, stale: 3, extra: 3},
		m.verify(couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true, RemoveExtra: true}))
	m.requireTrueCopy(97)
	require.Len(t, testenv.Rows(t, m.table), 97)
}

func TestVerifyFindsAndRepairsDamage(t *testing.T) {
	testenv.FullOnly(t)
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 101)
		db.Delete("doc100")
		m := newMirror(t, couch.Config{URL: db.URL, PageSize: 30})
		m.catchUp()
		requireDamageIsFoundAndRepaired(t, db, m)
		testenv.RequireSame(t, db.Docs(), testenv.Rows(t, m.table))
	}
	testenv.EachShardedCouch(t, test)
	testenv.EachGateway(t, test)
}

func TestDocumentThatAFilterHidesIsNotMissing(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	eachEvenFilter(t, []string{"doc0", "doc2", "doc4", "doc6", "doc8"}, func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		fillHalfEven(db, "doc", 10)
		m := newMirror(t, cfg)
		m.catchUp()
		m.requireTrueCopy(5)
		m.exec(`UPDATE documents SET id = 'doc1' WHERE id = 'doc0'`)
		require.Equal(t, tally{checked: 6, missing: 1, stale: 1}, m.verify(couchflow.VerifyOptions{Repair: true}))
		m.requireTrueCopy(5)
	})
}

func TestDocumentOutsideTheChannelsIsNotMissing(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Grant("a", "b")
		for _, name := range []string{"a", "b", "secret"} {
			db.Put(name, inChannels(name))
		}
		db.Put("both", inChannels("a", "b"))
		db.Grant("a", "b", "late")
		db.Put("in a later channel", inChannels("a", "late"))
		for want, channels := range map[int64][]string{4: nil, 3: {"a"}} {
			m := newMirror(t, couch.Config{URL: db.URL, Channels: channels})
			m.catchUp()
			m.requireTrueCopy(want)
		}
	})
}

func TestDocumentInChannelsThatWereGrantedApartCountsOnce(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, gateway testenv.Gateway) {
		db := gateway.NewEmptyDatabase(t, "")
		db.Grant("a")
		db.Put("both", inChannels("a", "late"))
		db.Grant("a", "late")
		m := newMirror(t, couch.Config{URL: db.URL})
		m.catchUp()
		m.requireTrueCopy(1)
	}
	t.Run("couchtest", func(t *testing.T) { test(t, testenv.FakeGateway(t)) })
	t.Run("Sync Gateway", func(t *testing.T) { test(t, testenv.RealGateway(t)) })
}

func TestDocumentBeforeSinceIsNotMissing(t *testing.T) {
	testenv.FullOnly(t)
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("old", 10)
		mirrors := []*mirror{newMirror(t, couch.Config{URL: db.URL, Since: "now"}), newMirror(t, couch.Config{URL: db.URL, Since: positionNow(t, db)})}
		mirrors[0].catchUp()
		db.Fill("new", 5)
		for _, m := range mirrors {
			m.catchUp()
			m.requireTrueCopy(5)
			m.exec(`DELETE FROM documents WHERE id = 'new1'`)
			require.Equal(t, tally{checked: 5, missing: 1}, m.verify(couchflow.VerifyOptions{}))
		}
	})
}

func TestChangeOfFilterIsBackfilled(t *testing.T) {
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch) {
		filterOf := func(name string) couch.Config {
			if db.Kind == couchtest.SyncGateway {
				return couch.Config{URL: db.URL, Channels: []string{name}}
			}
			return couch.Config{URL: db.URL, Selector: fmt.Appendf(nil, `{"channels":[%q]}`, name)}
		}
		for i := range 20 {
			db.Bulk(fmt.Sprintf(`{"_id":"a%d",%s}`, i, inChannels("a")), fmt.Sprintf(`{"_id":"b%d",%s}`, i, inChannels("b")))
		}
		m := newMirror(t, filterOf("a"))
		m.catchUp()
		m.cfg = filterOf("b")
		testenv.Run(t, m.pipeline())
		want := db.Docs()
		maps.DeleteFunc(want, func(id string, _ testenv.Doc) bool { return id[0] == 'a' })
		testenv.Eventually(t, "the copy has the new filter's documents", func() bool { return maps.Equal(want, testenv.Rows(t, m.table)) })
	}
	testenv.EachShardedCouch(t, test)
	testenv.EachGateway(t, test)
}

func TestPurgeLeadsToAVerification(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 20)
		m := newMirror(t, couch.Config{URL: db.URL, Heartbeat: time.Second})
		m.catchUp()
		m.exec(`DELETE FROM documents WHERE id = 'doc1'`)
		purge(db, "doc2")
		p := m.pipeline()
		testenv.Run(t, p)
		v := awaitVerification(t, p, couchflow.DoubtPurge)
		require.Equal(t, []int64{1, 1, 1}, []int64{v.Missing, v.Extra, v.Repaired})
		require.Len(t, testenv.Rows(t, m.table), 20, "the purged document's only copy stays")
	})
}

// catchUpAfter catches up as if the job had been stopped for the given time.
func (m *mirror) catchUpAfter(absence time.Duration) *couchflow.Pipeline {
	m.t.Helper()
	saved, err := m.store.Load(m.t.Context(), "test")
	require.NoError(m.t, err)
	saved.SavedAt = saved.SavedAt.Add(-absence)
	require.NoError(m.t, m.store.Save(m.t.Context(), saved))
	p := m.pipeline()
	require.NoError(m.t, p.CatchUp(m.t.Context()))
	return p
}

// Sync Gateway's compaction drops a tombstone by purging it, and only Couchbase Server can
// shorten the time for that. So the test purges the tombstones itself.
func TestLongAbsenceFromAGatewayThatDroppedATombstoneLeadsToAVerification(t *testing.T) {
	testenv.FullOnly(t)
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch, channels []string) {
		for _, id := range []string{"kept", "missing", "stale", "recreated", "deleted", "dropped"} {
			db.Put(id, inChannels("a"))
		}
		m := newMirror(t, couch.Config{URL: db.URL, Channels: channels, TombstoneLifetime: time.Hour})
		m.catchUp()
		m.exec(`DELETE FROM documents WHERE id = 'missing'`)
		m.exec(`UPDATE documents SET rev = '7-wrong' WHERE id = 'stale'`)
		db.Delete("deleted")
		for _, id := range []string{"recreated", "dropped"} {
			db.Delete(id)
			purge(db, id)
		}
		db.Put("recreated", inChannels("a")+`,"again":true`)
		require.NotContains(t, string(db.Must(http.MethodGet, "/_changes?request_plus=true", "")), "dropped")
		want := db.Docs()
		want["dropped"] = testenv.Rows(t, m.table)["dropped"] // It may be the only copy.

		p := m.catchUpAfter(2 * time.Hour)
		v := p.Status().Copy.LastVerification
		require.NotNil(t, v)
		require.Equal(t, string(couchflow.DoubtLongAbsence), v.Reason)
		require.Equal(t, []int64{1, 1, 1, 2}, []int64{v.Missing, v.Stale, v.Extra, v.Repaired})
		testenv.RequireSame(t, want, testenv.Rows(t, m.table))
		require.Empty(t, p.Status().Copy.Doubts)
		require.Contains(t, fmt.Sprint(p.Status().Warnings), "1 only in the sink")

		p = m.catchUpAfter(30 * time.Minute)
		require.True(t, v.StartedAt.Equal(p.Status().Copy.LastVerification.StartedAt), "a short absence starts none")
		require.Contains(t, fmt.Sprint(p.Status().Warnings), "1 only in the sink", "the alarm outlasts a restart")
		require.Equal(t, tally{checked: 5, extra: 1}, m.verify(couchflow.VerifyOptions{Repair: true, RemoveExtra: true, Force: true}))
		testenv.RequireSame(t, db.Docs(), testenv.Rows(t, m.table))
	}
	t.Run("every channel", func(t *testing.T) {
		parallelUnlessRealGateway(t)
		testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) { test(t, db, nil) })
	})
	t.Run("one channel", func(t *testing.T) {
		parallelUnlessRealGateway(t)
		testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
			db.Grant("a")
			test(t, db, []string{"a"})
		})
	})
}

func testVerifyOnACluster(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	db.Fill("doc", 100)
	cluster.AwaitCopies(t, db)
	m := newMirror(t, couch.Config{URL: cluster.AddMember(t, db), PageSize: 30})
	m.catchUp()
	requireDamageIsFoundAndRepaired(t, db, m)
}

func TestHotDocumentsUnderAFilterGiveNoFalseReport(t *testing.T) {
	testenv.FullOnly(t)
	parallelUnlessRealGateway(t)
	test := func(t *testing.T, db *testenv.Couch, cfg couch.Config) {
		db.Bulk(fmt.Sprintf(`{"_id":"cold",%s}`, inChannels("a")))
		m := newMirror(t, cfg)
		m.catchUp()
		p := m.pipeline()
		testenv.Run(t, p)
		ctx, stopWriting := context.WithCancel(t.Context())
		var writer errgroup.Group
		defer func() {
			stopWriting()
			require.NoError(t, writer.Wait())
		}()
		writer.Go(func() error { return moveBetweenChannels(ctx, db) })
		testenv.Eventually(t, "the documents are changing", func() bool { return len(testenv.Rows(t, m.table)) > 1 })
		for _, depth := range []couchflow.Depth{couchflow.DepthRevisions, couchflow.DepthContents} {
			v, err := p.Verify(t.Context(), couchflow.VerifyOptions{Depth: depth})
			require.NoError(t, err)
			require.True(t, v.IsClean(), "%+v", v)
		}
	}
	testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
		test(t, db, couch.Config{URL: db.URL, Selector: []byte(`{"channels":["a"]}`)})
	})
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) { test(t, db, couch.Config{URL: db.URL, Channels: []string{"a"}}) })
}

// moveBetweenChannels keeps moving a few documents between the channels a and b, until ctx ends.
func moveBetweenChannels(ctx context.Context, db *testenv.Couch) error {
	var revMembers [5]string
	for n := 0; ctx.Err() == nil; n++ {
		i := n % len(revMembers)
		body := "{" + revMembers[i] + inChannels([]string{"a", "a", "b"}[n%3]) + "}"
		status, reply, err := db.Do(http.MethodPut, fmt.Sprint("/hot", i), body)
		if err != nil || status != http.StatusCreated {
			return errors.Join(err, fmt.Errorf("write: %d %s", status, reply))
		}
		revMembers[i] = fmt.Sprintf(`"_rev":%q,`, gjson.GetBytes(reply, "rev").Str)
	}
	return nil
}

// BenchmarkListing compares the listings of 1 KB documents with the feed that has their bodies.
func BenchmarkListing(b *testing.B) {
	const documents = 30_000
	db := testenv.RealCouch(b)
	db.Bulk(testenv.Orders(documents)...)
	source, err := couch.New(couch.Config{URL: db.URL})
	require.NoError(b, err)
	for name, open := range map[string]func(context.Context) (couchflow.Feed, error){
		"feed with bodies": func(ctx context.Context) (couchflow.Feed, error) { return source.Open(ctx, couchflow.OpenRequest{}) },
		"list by id":       func(ctx context.Context) (couchflow.Feed, error) { return source.List(ctx, couchflow.ListRequest{}) },
		"list by sequence": func(ctx context.Context) (couchflow.Feed, error) {
			return source.List(ctx, couchflow.ListRequest{Since: "0"})
		},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				feed, err := open(b.Context())
				require.NoError(b, err)
				read := 0
				for page := (couchflow.Page{}); !page.CaughtUp; read += len(page.Changes) {
					page, err = feed.Next(b.Context())
					require.NoError(b, err)
				}
				require.NoError(b, feed.Close())
				require.Equal(b, documents, read)
			}
			b.ReportMetric(float64(b.N*documents)/b.Elapsed().Seconds(), "docs/s")
		})
	}
}
