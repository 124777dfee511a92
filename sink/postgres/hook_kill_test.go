package postgres_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

func TestMain(m *testing.M) {
	if args := testenv.ChildArgs(); args != nil {
		testenv.ChildFailed(followWithOutbox(args[0], args[1]))
	}
	m.Run()
}

// newOutboxPipeline returns a pipeline with small batches, which saves its checkpoint rarely.
func newOutboxPipeline(sourceURL string, sink *postgres.Sink) (*couchflow.Pipeline, error) {
	source, err := couch.New(couch.Config{URL: sourceURL})
	if err != nil {
		return nil, err
	}
	return couchflow.New("outbox", couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithLimits(couchflow.Limits{MaxChanges: 10}),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())), couchflow.WithCheckpointInterval(2*time.Second))
}

func followWithOutbox(sourceURL, sinkURL string) error {
	sink, err := postgres.New(postgres.Config{URL: sinkURL, InTx: func(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
		if err := writeOutbox(ctx, tx, changes); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, "SELECT pg_sleep(0.01)") // Many kills then fall between the insert and its commit.
		return err
	}})
	if err != nil {
		return err
	}
	p, err := newOutboxPipeline(sourceURL, sink)
	if err != nil {
		return err
	}
	testenv.ChildReady()
	return p.Run(context.Background())
}

// recordWrites has the server itself list the revisions that reach the document table, and count the repeats.
const recordWrites = `
	CREATE TABLE written (id text, rev text, operation text);
	CREATE FUNCTION record_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		INSERT INTO written VALUES (coalesce(NEW.id, OLD.id), coalesce(NEW.rev, OLD.rev), TG_OP);
		RETURN coalesce(NEW, OLD);
	END $$;
	CREATE TRIGGER record_write BEFORE INSERT OR DELETE ON documents FOR EACH ROW EXECUTE FUNCTION record_write()`

func TestEachEffectHappensOnceThroughKills(t *testing.T) {
	t.Parallel()
	kills := 15
	if testing.Short() {
		kills = 4
	}
	db, address := testenv.RealShardedCouch(t), testsql.Postgres(t)
	sink := newOutboxSink(t, postgres.Config{URL: address})
	testsql.Exec(t, sink.DB(), recordWrites)
	count := func(query string) int { return testsql.Value[int](t, sink.DB(), "SELECT count(*) FROM "+query) }

	random := rand.New(rand.NewPCG(1, 2))
	revs := map[int]string{}
	editSome := func() {
		numbers := random.Perm(300)[:20]
		docs := make([]string, len(numbers))
		isDeleted := map[int]bool{}
		for i, n := range numbers {
			docs[i] = fmt.Sprintf(`{"_id":"doc%d"}`, n)
			if rev := revs[n]; rev != "" {
				isDeleted[n] = random.IntN(5) == 0
				docs[i] = fmt.Sprintf(`{"_id":"doc%d","_rev":%q,"_deleted":%t}`, n, rev, isDeleted[n])
			}
		}
		for i, rev := range db.Bulk(docs...) {
			revs[numbers[i]] = rev
			if isDeleted[numbers[i]] {
				delete(revs, numbers[i])
			}
		}
	}
	for range kills {
		goal := count("outbox") + 20 + random.IntN(100)
		kill := testenv.StartChild(t, db.URL, address)
		testenv.Eventually(t, "the child has had new effects", func() bool {
			editSome()
			return count("outbox") >= goal
		})
		kill()
	}
	last, err := newOutboxPipeline(db.URL, sink.Sink)
	require.NoError(t, err)
	require.NoError(t, last.CatchUp(t.Context()))

	const upserts, stored = "(SELECT id, rev FROM outbox WHERE op = 'upsert')", "(SELECT id, rev FROM written WHERE operation = 'INSERT')"
	repeats := count(stored+" s") - count("(SELECT DISTINCT * FROM "+stored+" s) d")
	t.Logf("%d kills, %d effects, %d repeated writes", kills, count("outbox"), repeats)
	require.Positive(t, repeats, "no kill made the feed repeat a change")
	require.Equal(t, db.Docs(), testenv.Rows(t, sink.DB()))
	require.Zero(t, count("(SELECT FROM outbox GROUP BY id, rev HAVING count(*) > 1) d"), "revisions with several effects")
	require.Zero(t, count("("+stored+" EXCEPT "+upserts+") d"), "stored revisions without an effect")
	require.Zero(t, count("("+upserts+" EXCEPT "+stored+") d"), "effects of revisions that were not stored")
	require.Equal(t, testsql.Table(t, sink.DB(), "SELECT id FROM written WHERE operation = 'DELETE'"),
		testsql.Table(t, sink.DB(), "SELECT id FROM outbox WHERE op = 'delete'"))
}
