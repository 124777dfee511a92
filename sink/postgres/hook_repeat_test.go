package postgres_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

// effectsOfReread writes a change as a replay, a backfill or a repair does.
func (s *outboxSink) effectsOfReread(c couchflow.Change) string {
	s.t.Helper()
	s.rereads = map[flow.Revision]bool{{Origin: c.Origin, ID: c.ID, Rev: c.Rev}: true}
	defer clear(s.rereads)
	return s.effectsOf(c)
}

func atSeq(seq string, c couchflow.Change) couchflow.Change {
	c.Seq = seq
	return c
}

func revision(id string, generation int) couchflow.Change {
	return upsert(id, fmt.Sprint(generation), `{}`)
}

func TestInTxGetsNothingTwiceFromASharedSource(t *testing.T) {
	t.Parallel()
	history := []couchflow.Change{revision("a", 1), gone(couchflow.Delete, "a", "2"), revision("a", 3), gone(couchflow.Delete, "a", "4")}
	sink := newOutboxSink(t, postgres.Config{})
	sink.env.Shared = true
	assert.Equal(t, "upsert a 1, delete a 2, upsert a 3", sink.effectsOf(history[:3]...))
	assert.Equal(t, "delete a 4", sink.effectsOf(history...))
	for _, c := range history {
		assert.Empty(t, sink.effectsOf(c))
	}
	assert.Equal(t, "upsert a 3", sink.effectsOf(atSeq("5", history[2])), "a new record is no repeat")
}

func TestInTxGetsNothingTwiceFromARetriedBatchOfEveryChange(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{})
	var changes []couchflow.Change
	for generation := 1; generation <= 9; generation++ {
		changes = append(changes, revision("a", generation))
	}
	changes = append(changes, gone(couchflow.Delete, "a", "10"))
	assert.Contains(t, sink.effectsOf(changes[:9]...), "upsert a 9")
	assert.Equal(t, "delete a 10", sink.effectsOf(changes...), "the batch has grown")
	assert.Empty(t, sink.effectsOf(changes...))
	for _, c := range changes {
		assert.Empty(t, sink.effectsOf(c), "the batch is split")
	}
}

func TestInTxGetsNothingTwiceFromANodeThatIsBehind(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{CreateTables: true, Mapping: testsql.Mapping(t,
		`{"tables": [{"name": "orders", "primary_key": "id", "columns": {"id": "$._id", "n": "$.n"}}]}`)})
	first, second := upsert("a", "1", `{"n":1}`), upsert("a", "2", `{"n":2}`)
	sink.effectsOf(first)
	sink.effectsOf(second)
	assert.Empty(t, sink.effectsOf(atSeq("x", first)))
	assert.Empty(t, sink.effectsOf(atSeq("y", second)))

	assert.Empty(t, sink.effectsOf(atSeq("z", first)))
	assert.Equal(t, "upsert a 3", sink.effectsOf(upsert("a", "3", `{"n":1}`)), "InTx last saw other rows")
}

func TestInTxGetsNothingTwiceAfterAReadAheadOfTheFeed(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{})
	assert.Equal(t, "upsert replayed 3", sink.effectsOfReread(revision("replayed", 3)))
	assert.Empty(t, sink.effectsOf(revision("replayed", 2)))
	assert.Empty(t, sink.effectsOf(revision("replayed", 3)))

	sink.effectsOf(revision("deleted", 1))
	deletion := gone(couchflow.Delete, "deleted", "3")
	assert.Equal(t, "delete deleted 3", sink.effectsOfReread(deletion))
	assert.Empty(t, sink.effectsOf(revision("deleted", 2)))
	assert.Empty(t, sink.effectsOf(deletion))

	sink.effectsOf(revision("backfilled", 1))
	assert.Equal(t, "upsert backfilled 3", sink.effectsOfReread(backfilled(upsert("backfilled", "3", `{"link":"first"}`))))
	assert.Empty(t, sink.effectsOf(revision("backfilled", 2)))
	assert.Empty(t, sink.effectsOf(upsert("backfilled", "3", `{"link":"second"}`)))
	assert.Equal(t, "upsert backfilled 4", sink.effectsOf(revision("backfilled", 4)))
}

func TestInTxFollowsADocumentThatReallyGoesBack(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{})
	for id, goBack := range map[string]func(c couchflow.Change) string{
		"repair": sink.effectsOfReread,
		"reset":  func(c couchflow.Change) string { return sink.effectsOf(backfilled(c)) },
		"conflict": func(c couchflow.Change) string {
			c.Occurrence = "the winner was deleted"
			return sink.effectsOf(c)
		},
	} {
		sink.effectsOf(revision(id, 2))
		sink.effectsOfReread(revision(id, 4))
		assert.Equal(t, "upsert "+id+" 2", goBack(revision(id, 2)))
		assert.Equal(t, "upsert "+id+" 4", sink.effectsOf(revision(id, 4)))
	}
	assert.True(t, sink.Limits().Occurrences, "a filtered feed gives occurrences only on request")

	sink.effectsOfReread(revision("purged", 4))
	assert.Equal(t, "upsert purged 1", sink.effectsOf(revision("purged", 1)))

	sink.effectsOf(revision("deleted and purged", 1), gone(couchflow.Delete, "deleted and purged", "2"))
	assert.Equal(t, "upsert deleted and purged 1", sink.effectsOf(atSeq("3", revision("deleted and purged", 1))))

	sink.effectsOf(revision("restored", 1))
	sink.effectsOf(revision("restored", 4))
	assert.Equal(t, "upsert restored 2", sink.effectsOf(revision("restored", 2)))
}

func TestInTxGetsEachChangeOfASourceWithoutRevisions(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{})
	for _, body := range []string{`{"n":1}`, `{"n":2}`, `{"n":1}`} {
		assert.Equal(t, "upsert a ", sink.effectsOf(upsert("a", "", body)), body)
		assert.Empty(t, sink.effectsOf(upsert("a", "", body)), body)
	}
}

// Only the pipeline can tell the sink that an older revision comes from a repair, and not from a node that is behind.
func TestInTxIsGivenTheRepairOfARevisionThatTheSourceNoLongerHas(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Fill("doc", 1)
	sink := newOutboxSink(t, postgres.Config{})
	p, _ := testsql.Pipeline(t, db.URL, sink)
	require.NoError(t, p.CatchUp(t.Context()))
	loaded := takeOutbox(t, sink.DB())
	require.NotEmpty(t, loaded)

	lost := upsert(testsql.Value[string](t, sink.DB(), "SELECT id FROM documents"), "2-a", `{}`)
	lost.Origin = db.Name
	require.NotEmpty(t, sink.effectsOf(lost))
	_, err := p.Verify(t.Context(), couchflow.VerifyOptions{Repair: true, Force: true})
	require.NoError(t, err)
	require.Equal(t, loaded, takeOutbox(t, sink.DB()))
}
