package couch_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"go.uber.org/goleak"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// parallelUnlessRealGateway is t.Parallel for a test that has a case on real Sync Gateway. That
// server can hang when two databases are created at once, so such tests then run in turn.
func parallelUnlessRealGateway(t *testing.T) {
	if os.Getenv(testserver.SyncGateway.Variable) == "" {
		t.Parallel()
	}
}

// fullOnlyOnRealCouch leaves a slow case on real CouchDB to the full run. The
// case on couchtest always runs.
func fullOnlyOnRealCouch(t *testing.T) {
	if strings.Contains(t.Name(), "/CouchDB") {
		testenv.FullOnly(t)
	}
}

// A follower builds pipelines that share a sink and a checkpoint.
type follower struct {
	testenv.Recorder
	t     *testing.T
	cfg   couch.Config
	store *checkpoint.Memory
}

// A testStore outlives the pipelines of a test, as a durable one would.
type testStore struct{ *checkpoint.Memory }

func (testStore) IsVolatile() bool { return false }

func follow(t *testing.T, cfg couch.Config) *follower {
	return &follower{t: t, cfg: cfg, store: checkpoint.NewMemory()}
}

func newSource(t *testing.T, cfg couch.Config) *couch.Source {
	t.Helper()
	source, err := couch.New(cfg)
	require.NoError(t, err)
	return source
}

var quickRetries = couchflow.WithPolicy(couchflow.StageSource, couchflow.Policy{MinBackoff: time.Millisecond, MaxBackoff: 50 * time.Millisecond})

func (f *follower) pipelineTo(sink couchflow.Sink, opts ...couchflow.Option) *couchflow.Pipeline {
	f.t.Helper()
	p, err := couchflow.New("test", append([]couchflow.Option{
		couchflow.WithSource(newSource(f.t, f.cfg)), couchflow.WithSink(sink),
		couchflow.WithCheckpoints(testStore{f.store}), couchflow.WithCheckpointInterval(0), quickRetries,
	}, opts...)...)
	require.NoError(f.t, err)
	return p
}

func (f *follower) pipeline(opts ...couchflow.Option) *couchflow.Pipeline {
	f.t.Helper()
	return f.pipelineTo(f, opts...)
}

func (f *follower) catchUp(opts ...couchflow.Option) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), 90*time.Second)
	defer cancel()
	p := f.pipeline(opts...)
	require.NoError(f.t, p.CatchUp(ctx), "last error: %v", p.Status().LastError)
}

// live starts a pipeline, and waits until it follows the feed.
func (f *follower) live(opts ...couchflow.Option) (*couchflow.Pipeline, *testenv.Running) {
	f.t.Helper()
	p := f.pipeline(opts...)
	running := testenv.Run(f.t, p)
	testenv.Eventually(f.t, "it follows", func() bool { s := p.Status(); return s.State == couchflow.StateFollowing && s.Position != "" })
	return p, running
}

func (f *follower) await(id, rev string) couchflow.Change {
	f.t.Helper()
	testenv.Eventually(f.t, id+" arrives at "+rev, func() bool { return f.Last(id).Rev == rev })
	return f.Last(id)
}

func TestCatchUpThenFollow(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 1500)
		f := follow(t, couch.Config{URL: db.URL})
		p, running := f.live()

		rev := db.Put("doc1", `"n":"new"`)
		require.Equal(t, couchflow.Change{
			ID: "doc1", Rev: rev, Seq: f.await("doc1", rev).Seq, Origin: db.Name, Keyspace: couchflow.Keyspace{Database: db.Name},
			Doc: f.Last("doc1").Doc, Occurrence: f.Last("doc1").Occurrence,
		}, f.Last("doc1"))
		require.Equal(t, fmt.Sprintf(`["doc1",%q,"new"]`, rev), gjson.GetBytes(f.Last("doc1").Doc, "[_id,_rev,n]").Raw)
		require.NotEmpty(t, f.Last("doc1").Seq)

		rev = db.Delete("doc2")
		deleted := f.await("doc2", rev)
		require.Equal(t, couchflow.Delete, deleted.Op)
		require.Equal(t, fmt.Sprintf(`["doc2",%q,true]`, rev), gjson.GetBytes(deleted.Doc, "[_id,_rev,_deleted]").Raw)

		require.NoError(t, running.Stop())
		require.NoError(t, p.Status().LastError)
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
		f.catchUp()
		require.Len(t, f.Changes(), 1502, "nothing is repeated after a clean stop")
	})
}

func TestBodiesArriveByteForByteUnderIDsThatNoPathCanHold(t *testing.T) {
	parallelUnlessRealGateway(t)
	const member = `"tricky":"}],\"seq\":\\"`
	test := func(t *testing.T, db *testenv.Couch) {
		db.Put(".", member)
		db.Put("..", member)
		for _, idsOnly := range []bool{false, true} {
			f := follow(t, couch.Config{URL: db.URL, Origin: "clinic", IDsOnly: idsOnly})
			f.catchUp()
			testenv.RequireSame(t, db.Docs(), f.Docs(t))
			require.Equal(t, "clinic", f.Last("..").Origin)
			require.Contains(t, string(f.Last("..").Doc), member)
		}
	}
	testenv.EachCouch(t, test)
	testenv.EachGateway(t, test)
}

func TestDesignDocumentsAreLeftOutByDefault(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Bulk(`{"_id":"_design/app"}`)
		f := follow(t, couch.Config{URL: db.URL})
		f.catchUp()
		require.Empty(t, f.Changes())
		saved, err := f.store.Load(t.Context(), "test")
		require.NoError(t, err)
		require.True(t, strings.HasPrefix(saved.Position, "1-"), "the checkpoint passes it")

		f.cfg.IncludeDesignDocs = true
		p := f.pipeline()
		require.NoError(t, p.CatchUp(t.Context()))
		require.NotEmpty(t, p.Status().Copy.NeedsBackfill)
		_, err = p.Backfill(t.Context(), couchflow.BackfillOptions{})
		require.NoError(t, err)
		require.Contains(t, f.Docs(t), "_design/app")
	})
}

func TestAttachmentStubs(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("photo", `"_attachments":{"a/b.bin":{"content_type":"image/png","data":"aGVsbG8="}}`)
		db.Put("decoy", `"nested":{"_attachments":{"x":{}}}`)
		f := follow(t, couch.Config{URL: db.URL})
		f.catchUp()
		require.Equal(t, []couchflow.Attachment{{Name: "a/b.bin", ContentType: "image/png", Digest: "md5-XUFAKrxLKna5cZ2REBfFkg==", Length: 5, RevPos: 1}}, f.Last("photo").Attachments)
		require.Empty(t, f.Last("decoy").Attachments)
	})
}

func TestDeletingTheConflictWinnerPromotesALowerRevision(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Replicate(`{"_id":"a","_rev":"5-aa","branch":"winner"}`, `{"_id":"a","_rev":"3-bb","branch":"loser"}`)
		f := follow(t, couch.Config{URL: db.URL})
		f.live()
		f.await("a", "5-aa")
		db.Delete("a")
		promoted := f.await("a", "3-bb")
		require.Equal(t, couchflow.Upsert, promoted.Op)
		require.Contains(t, string(promoted.Doc), "loser")
	})
}

func TestSinceNowYieldsToTheSavedPosition(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("before", `"n":1`)
		f := follow(t, couch.Config{URL: db.URL, Since: "now"})
		f.catchUp()
		require.Empty(t, f.Changes())

		db.Put("while stopped", `"n":2`)
		f.catchUp()
		require.Len(t, f.Changes(), 1)
		require.Contains(t, f.Docs(t), "while stopped")
	})
}

func TestSourceRebuiltWhileStopped(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		fullOnlyOnRealCouch(t)
		db.Fill("old", 5000)
		f := follow(t, couch.Config{URL: db.URL})
		f.catchUp()
		db.Recreate()
		db.Fill("new", 3)
		require.ErrorIs(t, f.pipeline().Run(t.Context()), couchflow.ErrSourceReset)

		f.cfg.Since = "now"
		f.catchUp(couchflow.WithStartOver())
		require.Len(t, f.Changes(), 5003)
	})
}

func TestSourceRebuiltWhileFollowing(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("old", 50)
		// The proxy hides the moment without a database, which is another error.
		gap := make(chan struct{}, 1)
		url := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			gap <- struct{}{}
			answer := testenv.Answer(server, r)
			<-gap
			_, _ = w.Write(answer)
		})
		rebuild := func(prefix string, n int) {
			gap <- struct{}{}
			db.Recreate()
			db.Fill(prefix, n)
			<-gap
		}
		f := follow(t, couch.Config{URL: url, Heartbeat: 300 * time.Millisecond})
		_, running := f.live()
		rebuild("second", 10)
		require.ErrorIs(t, running.Wait(), couchflow.ErrSourceReset)
		require.Len(t, f.Changes(), 50)

		p, _ := f.live(couchflow.WithStartOver())
		testenv.Eventually(t, "the second is read", func() bool { return strings.HasPrefix(p.Status().Position, "10-") })
		rebuild("third", 3)
		testenv.Eventually(t, "the third is read", func() bool { return len(f.Changes()) == 63 })
	})
}

func TestDatabaseDeletedWhileFollowingHalts(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		_, running := follow(t, couch.Config{URL: db.URL, Heartbeat: time.Second}).live()
		db.Must(http.MethodDelete, "", "")
		require.ErrorContains(t, running.Wait(), "404 Not Found: Database does not exist")
	})
}

func TestReplayRereadsTheDocument(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachServer(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("gone", `"n":1`)
		live, gone := db.Put("a+b/c", `"n":1`), []any{couchflow.Delete, db.Delete("gone")}
		if db.Kind == couchtest.EdgeServer { // It cannot tell deleted from purged.
			gone = []any{couchflow.Remove, "1-old"}
		}
		f, queue := follow(t, couch.Config{URL: db.URL}), dlq.NewMemory()
		f.catchUp()
		saved, err := f.store.Load(t.Context(), "test")
		require.NoError(t, err)
		for _, key := range []couchflow.DocKey{{Origin: db.Name, ID: "a+b/c"}, {Origin: db.Name, ID: "gone"}, {Origin: db.Name, ID: "purged"}, {Origin: "other", ID: "x"}} {
			require.NoError(t, queue.Put(t.Context(), []couchflow.DeadLetter{{Job: "test", Lineage: saved.Lineage, Change: couchflow.Change{ID: key.ID, Origin: key.Origin, Rev: "1-old"}}}))
		}
		f.catchUp(couchflow.WithDLQ(queue))

		require.Len(t, f.Changes(), 5)
		for id, want := range map[string][]any{"a+b/c": {couchflow.Upsert, live}, "gone": gone, "purged": {couchflow.Remove, "1-old"}} {
			require.Equal(t, want, []any{f.Last(id).Op, f.Last(id).Rev})
		}
		require.JSONEq(t, `{"_id":"purged","_rev":"1-old","_removed":true}`, string(f.Last("purged").Doc))
		left, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "test"})
		require.NoError(t, err)
		require.Len(t, left, 1)
		require.Contains(t, left[0].Cause, `came from "other"`)
	})
}

func TestRefusalsAreFatalAndKeepTheSecret(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		require.NoError(t, newSource(t, couch.Config{URL: db.URL}).Check(t.Context()))
		for want, cfg := range map[string]couch.Config{
			"401 Unauthorized":        {URL: db.URL, Username: "nobody", Password: "hunter2"},
			"Database does not exist": {URL: db.URL + "_missing"},
			"Malformed sequence":      {URL: db.URL, Since: "yesterday"},
		} {
			p := follow(t, cfg).pipeline()
			for _, err := range []error{p.Check(t.Context()), p.Run(t.Context())} {
				require.ErrorContains(t, err, want)
				require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
				require.NotContains(t, err.Error(), "hunter2")
				require.NotContains(t, err.Error(), "secret")
			}
		}
	})
}

func TestCancelDuringAnIdlePoll(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		polling := make(chan struct{}, 1)
		url := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.URL.Query().Get("feed") == "longpoll" {
				polling <- struct{}{}
				<-r.Context().Done()
				return
			}
			server.ServeHTTP(w, r)
		})
		_, running := follow(t, couch.Config{URL: url, Heartbeat: time.Hour}).live()
		<-polling
		require.NoError(t, running.Stop()) // TestMain finds any goroutine that is left.
	})
}
