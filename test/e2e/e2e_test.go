// Package e2e_test runs whole pipelines between real servers, and breaks them.
package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
)

func TestMain(m *testing.M) {
	if args := testenv.ChildArgs(); args != nil {
		testenv.ChildFailed(followForever(args[0], args[1], args[2]))
	}
	m.Run()
}

type closableSink interface {
	testsql.SQLSink
	Close() error
}

func openSink(destination string) (closableSink, error) {
	if strings.HasPrefix(destination, "postgres") {
		return postgres.New(postgres.Config{URL: destination})
	}
	return sqlite.New(sqlite.Config{Path: destination})
}

func mustOpenSink(t *testing.T, destination string) closableSink {
	sink, err := openSink(destination)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

// newEagerPipeline returns a pipeline that writes small batches and saves its checkpoint as often as
// it can, which gives a kill the most chances to lose something.
func newEagerPipeline(source string, sink couchflow.Sink, store couchflow.CheckpointStore, opts ...couchflow.Option) (*couchflow.Pipeline, error) {
	src, err := couch.New(couch.Config{URL: source, PageSize: 100})
	if err != nil {
		return nil, err
	}
	return couchflow.New("test", append([]couchflow.Option{
		couchflow.WithSource(src), couchflow.WithSink(sink), couchflow.WithCheckpoints(store),
		couchflow.WithCheckpointInterval(0), couchflow.WithLimits(couchflow.Limits{MaxChanges: 20}),
	}, opts...)...)
}

func followForever(source, destination, state string) error {
	sink, err := openSink(destination)
	if err != nil {
		return err
	}
	ready := sync.OnceFunc(testenv.ChildReady)
	p, err := newEagerPipeline(source, sink, checkpoint.NewFile(state), couchflow.WithAfterWrite(func(context.Context, couchflow.Change) error {
		ready()
		return nil
	}))
	if err != nil {
		return err
	}
	return p.Run(context.Background())
}

// churn creates, updates and deletes documents until stop is called. Most are
// written only once, so that a lost change is not fixed by a later one.
func churn(t *testing.T, db *testenv.Couch) (stop func()) {
	var stopped atomic.Bool
	var writer sync.WaitGroup
	writer.Go(func() {
		random, revs, created := rand.New(rand.NewPCG(7, 7)), map[string]string{}, 0
		for !stopped.Load() {
			docs := map[string]string{}
			for range 10 {
				id := fmt.Sprint("live", random.IntN(created+1))
				if rev := revs[id]; rev != "" && random.IntN(2) == 0 {
					docs[id] = fmt.Sprintf(`{"_id":%q,"_rev":%q,"n":%d,"_deleted":%t}`, id, rev, random.Int32(), random.IntN(3) == 0)
				} else {
					created++
					id = fmt.Sprint("live", created)
					docs[id] = fmt.Sprintf(`{"_id":%q}`, id)
				}
			}
			var body []string
			for _, doc := range docs {
				body = append(body, doc)
			}
			_, reply, err := db.Do(http.MethodPost, "/_bulk_docs", `{"docs":[`+strings.Join(body, ",")+`]}`)
			if err != nil {
				t.Error(err)
				return
			}
			for _, result := range gjson.ParseBytes(reply).Array() {
				id := result.Get("id").Str
				revs[id] = result.Get("rev").Str
				if strings.Contains(docs[id], "true") {
					delete(revs, id)
				}
			}
		}
	})
	stop = func() { stopped.Store(true); writer.Wait() }
	t.Cleanup(stop)
	return stop
}

func TestSIGKILLUnderLiveWritesLosesNothing(t *testing.T) {
	testenv.FullOnly(t)
	for name, destination := range map[string]func(testing.TB) string{
		"PostgreSQL": testsql.Postgres,
		"SQLite":     func(t testing.TB) string { return filepath.Join(t.TempDir(), "copy.db") },
	} {
		t.Run(name, func(t *testing.T) {
			db, address, state := testenv.RealCouch(t), destination(t), filepath.Join(t.TempDir(), "state.json")
			db.Fill("doc", 5000)
			stopWriting := churn(t, db)
			random, positions := rand.New(rand.NewPCG(1, 1)), map[string]bool{}
			for range 25 {
				kill := testenv.StartChild(t, db.URL, address, state)
				<-time.After(time.Duration(random.IntN(250)) * time.Millisecond) // The kill comes at a random moment.
				kill()
				saved, err := checkpoint.NewFile(state).Load(t.Context(), "test")
				require.NoError(t, err)
				positions[saved.Position] = true
			}
			stopWriting()
			require.Greater(t, len(positions), 5, "the children must get somewhere for this to prove anything")

			sink, store := mustOpenSink(t, address), checkpoint.NewFile(state)
			p, err := newEagerPipeline(db.URL, sink, store)
			require.NoError(t, err)
			require.NoError(t, errors.Join(p.CatchUp(t.Context()), store.Close()))
			testenv.RequireSame(t, db.Docs(), testenv.Rows(t, sink.DB()))
		})
	}
}

func TestConnectionDiesInsideTheSecondOfThreeBatches(t *testing.T) {
	t.Parallel()
	db, sink, store := testenv.RealCouch(t), mustOpenSink(t, testsql.Postgres(t)), checkpoint.NewMemory()
	db.Fill("doc", 30)
	testsql.Exec(t, sink.DB(),
		"CREATE TABLE documents (id text PRIMARY KEY, rev text, doc jsonb, updated_at timestamptz)",
		"CREATE SEQUENCE inserts",
		`CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			IF nextval('inserts') = 15 THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF; RETURN NEW; END $$`,
		"CREATE TRIGGER die BEFORE INSERT ON documents FOR EACH ROW EXECUTE FUNCTION die()")
	run := func() error {
		source, err := couch.New(couch.Config{URL: db.URL, PageSize: 10})
		require.NoError(t, err)
		p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithCheckpoints(store),
			couchflow.WithLimits(couchflow.Limits{MaxChanges: 10, Concurrency: 1}), couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MaxAttempts: 1}))
		require.NoError(t, err)
		return p.CatchUp(t.Context())
	}

	err := run()
	require.ErrorContains(t, err, "57P01")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	saved, err := store.Load(t.Context(), "test")
	require.NoError(t, err)
	require.True(t, strings.HasPrefix(saved.Position, "10-"), saved.Position)
	require.Len(t, testenv.Rows(t, sink.DB()), 10)

	require.NoError(t, run())
	testenv.RequireSame(t, db.Docs(), testenv.Rows(t, sink.DB()))
}

func TestCrashesOfPostgreSQLLoseNothingAndDeadLetterNothing(t *testing.T) {
	testenv.FullOnly(t)
	db, server, queue := testenv.RealCouch(t), testenv.Private(t, testserver.PostgreSQL), dlq.NewMemory()
	// A crash would take the last commits with it, if the sink left this as it is.
	sink := mustOpenSink(t, server.URL+"&synchronous_commit=off")
	p, err := newEagerPipeline(db.URL, sink, checkpoint.NewMemory(), couchflow.WithDLQ(queue),
		couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MaxBackoff: 100 * time.Millisecond}))
	require.NoError(t, err)
	running, stopWriting := testenv.Run(t, p), churn(t, db)
	for range 3 {
		before := p.Status().Counts.Written
		testenv.Eventually(t, "it writes", func() bool {
			s := p.Status()
			return s.Counts.Written > before+200 && s.State != couchflow.StateRetrying
		})
		server.Crash()
		testenv.Eventually(t, "the outage shows", func() bool { return p.Status().State == couchflow.StateRetrying })
		require.NoError(t, server.Resume(t.Context()))
	}
	stopWriting()
	require.NoError(t, running.Stop())
	require.NoError(t, p.CatchUp(t.Context()))
	require.Zero(t, p.Status().Counts.DeadLettered)
	testenv.RequireSame(t, db.Docs(), testenv.Rows(t, testsql.OpenPostgres(t, server.URL)))
}

func TestDeadLetterIsReplayedOnceTheTableIsFixed(t *testing.T) {
	t.Parallel()
	db, sink := testenv.RealCouch(t), mustOpenSink(t, testsql.Postgres(t))
	testsql.Exec(t, sink.DB(), "CREATE TABLE documents (id text PRIMARY KEY, rev text, doc jsonb CONSTRAINT small CHECK ((doc->>'n')::numeric < 100), updated_at timestamptz)")
	db.Put("big", `"n":9007199254740993`)
	db.Put("fixed", `"n":500`)
	p, _ := testsql.Pipeline(t, db.URL, sink)
	testenv.Run(t, p)
	testenv.Eventually(t, "both are dead letters", func() bool { return p.Status().DeadLetters == 2 })
	db.Put("fixed", `"n":5`)
	testenv.Eventually(t, "the later revision closes its entry", func() bool { return p.Status().DeadLetters == 1 })

	testsql.Exec(t, sink.DB(), "ALTER TABLE documents DROP CONSTRAINT small")
	result, err := p.Replay(t.Context())
	require.NoError(t, err)
	require.Equal(t, couchflow.ReplayResult{Resolved: 1}, result)
	testenv.RequireSame(t, db.Docs(), testenv.Rows(t, sink.DB()))
}
