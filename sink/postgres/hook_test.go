package postgres_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

// createOutbox has no unique key, which would hide a second call.
const createOutbox = "CREATE TABLE outbox (n serial, id text, rev text, op text)"

func writeOutbox(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
	var inserts pgx.Batch
	for _, c := range changes {
		inserts.Queue("INSERT INTO outbox (id, rev, op) VALUES ($1, $2, $3)", c.ID, c.Rev, c.Op.String())
	}
	return tx.SendBatch(ctx, &inserts).Close()
}

// An outboxSink is a started sink whose hook fills the table outbox.
type outboxSink struct {
	*postgres.Sink
	t   *testing.T
	env couchflow.Env
	// rereads has the changes that come from a replay, a backfill or a repair.
	rereads map[flow.Revision]bool
}

func newOutboxSink(t *testing.T, cfg postgres.Config) *outboxSink {
	t.Helper()
	if cfg.URL == "" && cfg.Pool == nil {
		cfg.URL = testsql.Postgres(t)
	}
	if cfg.InTx == nil {
		cfg.InTx = writeOutbox
	}
	sink := startSink(t, cfg)
	testsql.Exec(t, sink.DB(), createOutbox)
	return &outboxSink{Sink: sink, t: t}
}

// effectsOf writes the changes as one batch, and returns what that added to the outbox.
func (s *outboxSink) effectsOf(changes ...couchflow.Change) string {
	s.t.Helper()
	ctx := flow.WithRereads(couchflow.ContextWithEnv(s.t.Context(), s.env), s.rereads)
	err := s.Write(ctx, couchflow.Batch{Changes: changes})
	if partial, ok := errors.AsType[*couchflow.BatchError](err); ok {
		for _, cause := range partial.Failed {
			require.ErrorIs(s.t, cause, couchflow.ErrSkip)
		}
	} else {
		require.NoError(s.t, err)
	}
	return takeOutbox(s.t, s.DB())
}

func takeOutbox(t *testing.T, db *sql.DB) string {
	return testsql.Value[string](t, db, `WITH taken AS (DELETE FROM outbox RETURNING *)
		SELECT coalesce(string_agg(op || ' ' || id || ' ' || rev, ', ' ORDER BY n), '') FROM taken`)
}

func upsert(id, rev, body string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: rev, Seq: rev, Origin: "db", Doc: []byte(body)}
}

func gone(op couchflow.Op, id, rev string) couchflow.Change {
	c := upsert(id, rev, `{}`)
	c.Op = op
	return c
}

var lastResetID atomic.Int64

// backfilled returns the change as a new backfill, or the feed after a reset, delivers it.
func backfilled(c couchflow.Change) couchflow.Change {
	c.ResetID = lastResetID.Add(1)
	return c
}

func TestInTxGetsOnlyTheChangesThatAlterTheDocumentTable(t *testing.T) {
	t.Parallel()
	for name, address := range map[string]func(testing.TB) string{"PostgreSQL": testsql.Postgres, "PgBouncer": testsql.PgBouncer} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sink := newOutboxSink(t, postgres.Config{URL: address(t)})
			a, b := upsert("a", "1", `{"x":1,"y":2}`), upsert("b", "1", `{}`)
			assert.Equal(t, "upsert b 1, upsert a 1", sink.effectsOf(b, a))
			assert.Empty(t, sink.effectsOf(a, b))
			assert.Empty(t, sink.effectsOf(backfilled(upsert("a", "1", `{"y":2, "x":1}`))))
			assert.Equal(t, "upsert a 1", sink.effectsOf(backfilled(upsert("a", "1", `{"x":"looked up"}`)), backfilled(b)))
			assert.Equal(t, "upsert b 2", sink.effectsOf(upsert("b", "2", `{}`), gone(couchflow.Delete, "never stored", "2")))

			ends := []couchflow.Change{gone(couchflow.Delete, "a", "2"), gone(couchflow.Remove, "b", "3")}
			assert.Equal(t, "delete a 2, remove b 3", sink.effectsOf(ends...))
			assert.Empty(t, sink.effectsOf(ends...))
			assert.Zero(t, testsql.Value[int](t, sink.DB(), "SELECT count(*) FROM couchflow_effects"))
		})
	}
}

func TestInTxGetsEachChangeOfADocumentInOneBatch(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{KeyByOrigin: true})
	otherOrigin := upsert("a", "1", `{}`)
	otherOrigin.Origin = "other"
	assert.Equal(t, "upsert a 1, upsert a 2, upsert a 1, delete a 3", sink.effectsOf(
		upsert("a", "1", `{}`), upsert("a", "2", `{}`), upsert("a", "2", `{}`), otherOrigin, gone(couchflow.Delete, "a", "3")))
}

func TestInTxGetsEachSoftDeleteOnce(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{SoftDelete: true})
	a := upsert("a", "1", `{}`)
	sink.effectsOf(a, upsert("b", "1", `{}`))
	ends := []couchflow.Change{gone(couchflow.Remove, "a", "1"), gone(couchflow.Delete, "b", "2"), gone(couchflow.Remove, "never stored", "1")}
	assert.Equal(t, "remove a 1, delete b 2", sink.effectsOf(ends...))
	assert.Empty(t, sink.effectsOf(backfilled(ends[0]), backfilled(ends[1])))
	assert.Equal(t, "upsert a 1", sink.effectsOf(atSeq("later", a)), "the same revision is visible again")
	assert.Equal(t, "delete c 2", sink.effectsOf(gone(couchflow.Delete, "c", "2")), "the tombstone gets a row")
}

func TestInTxSeesChildRowsAndIgnoresUnmappedFields(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{CreateTables: true, Mapping: testsql.Mapping(t, `{"source": {"match": {"field": "type", "value": "order"}}, "tables": [
		{"name": "orders", "primary_key": "id", "columns": {"id": "$._id", "n": "$.n"}},
		{"name": "items", "parent": "orders", "source_array": "$.items", "foreign_key": {"column": "id"}, "columns": {"id": "$._id", "digest": "$"}}]}`)})
	testsql.Exec(t, sink.DB(), "ALTER TABLE items ADD line serial")
	order := func(rev, members string) couchflow.Change { return upsert("a", rev, `{"type":"order",`+members+`}`) }

	assert.Equal(t, "upsert a 1", sink.effectsOf(order("1", `"items":["x","y"]`), upsert("unmatched", "1", `{}`)))
	assert.Empty(t, sink.effectsOf(backfilled(order("1", `"items":["x","y"]`))))
	assert.Empty(t, sink.effectsOf(order("2", `"items":["x","y"],"unmapped":1`)))
	assert.Equal(t, "upsert a 3", sink.effectsOf(order("3", `"items":["x","z"]`)))
	assert.Equal(t, "upsert a 4", sink.effectsOf(order("4", `"items":["x","z","z"]`)))
	assert.Equal(t, "upsert a 5", sink.effectsOf(order("5", `"items":[]`)))
	assert.Equal(t, "upsert a 6", sink.effectsOf(order("6", `"n":""`)), "empty text is not NULL")
	assert.Equal(t, "upsert a 7", sink.effectsOf(upsert("a", "7", `{"type":"other"}`)), "the document loses its rows")
}

func TestInTxIsNotGivenARepeatWhoseValuesDiffer(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{})
	signed := func(signature string) couchflow.Change {
		return upsert("a", "1", `{"url":"/photo?signature=`+signature+`"}`)
	}
	assert.Equal(t, "upsert a 1", sink.effectsOf(signed("first")))
	assert.Empty(t, sink.effectsOf(signed("second")))
	assert.Empty(t, sink.effectsOf(signed("third")))
	assert.Contains(t, testsql.Value[string](t, sink.DB(), "SELECT doc->>'url' FROM documents"), "third")
	assert.Equal(t, "upsert a 1", sink.effectsOf(backfilled(signed("renewed"))))
	assert.Empty(t, sink.effectsOf(signed("fourth")), "the feed repeats the change after the backfill")
}

func TestInTxIsGivenTheRepairOfRowsThatSomeoneChanged(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{})
	a := upsert("a", "1", `{}`)
	sink.effectsOf(a)
	for _, damage := range []string{"UPDATE documents SET doc = '[]'", "TRUNCATE documents"} {
		testsql.Exec(t, sink.DB(), damage)
		assert.Equal(t, "upsert a 1", sink.effectsOf(a), damage)
		assert.Empty(t, sink.effectsOf(a), damage)
	}
}

func TestInTxIsNotGivenADocumentThatTheSinkRejects(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{RejectNUL: true})
	var failed *couchflow.BatchError
	require.ErrorAs(t, sink.Write(t.Context(), batch("bad", `{"a":"\u0000"}`, "good", `{}`)), &failed)
	require.Equal(t, "upsert good 1-a", takeOutbox(t, sink.DB()))
}

func TestAFailedInTxStoresNothing(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	exec := func(tx pgx.Tx, statement string, args ...any) error {
		_, err := tx.Exec(ctx, statement, args...)
		return err
	}
	partial := func(cause error) error { return &couchflow.BatchError{Failed: map[int]error{1: cause}} }
	const transient, rejected, fatal = couchflow.ClassTransient, couchflow.ClassRejected, couchflow.ClassFatal
	var misbehave func(pgx.Tx) error
	sink := newOutboxSink(t, postgres.Config{InTx: func(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
		require.NoError(t, writeOutbox(ctx, tx, changes))
		return misbehave(tx)
	}})
	for _, tt := range []struct {
		name, message string
		class         couchflow.Class
		misbehave     func(pgx.Tx) error
	}{
		{"plain error", "postgres: InTx: busy", transient, func(pgx.Tx) error { return errors.New("busy") }},
		{"bad value", "22P02", rejected, func(tx pgx.Tx) error { return exec(tx, "SELECT $1::text::int", "private") }},
		{"missing table", "42P01", fatal, func(tx pgx.Tx) error { return exec(tx, "TABLE nowhere") }},
		{"own class", "42P01", transient, func(tx pgx.Tx) error { return couchflow.Transient(exec(tx, "TABLE nowhere")) }},
		{"BatchError", "no thanks", rejected, func(pgx.Tx) error { return partial(couchflow.Reject(errors.New("no thanks"))) }},
		{"transient BatchError", "later", transient, func(pgx.Tx) error { return partial(errors.New("later")) }},
		{"empty BatchError", "names no change", fatal, func(pgx.Tx) error { return &couchflow.BatchError{} }},
		{"ErrSkip", "return nil", fatal, func(pgx.Tx) error { return couchflow.ErrSkip }},
		{"ErrSkip in a BatchError", "return nil", fatal, func(pgx.Tx) error { return partial(couchflow.ErrSkip) }},
		{"ignored failure", "a statement had failed", fatal, func(tx pgx.Tx) error { _ = exec(tx, "SELECT 1/0"); return nil }},
		{"Commit", "must not commit", fatal, func(tx pgx.Tx) error { return tx.Commit(ctx) }},
		{"Rollback", "must not commit", fatal, func(tx pgx.Tx) error { _ = tx.Rollback(ctx); return nil }},
		{"ROLLBACK", "must not commit", fatal, func(tx pgx.Tx) error { return exec(tx, "ROLLBACK") }},
		{"another transaction", "must not commit", fatal, func(tx pgx.Tx) error { return exec(tx, "ROLLBACK AND CHAIN") }},
		{"open rows", "without closing", fatal, func(tx pgx.Tx) error {
			_, err := tx.Query(ctx, "SELECT 1") //nolint:sqlclosecheck // That is the mistake.
			return err
		}},
		{"closed connection", "was lost", transient, func(tx pgx.Tx) error { return tx.Conn().Close(ctx) }},
	} {
		misbehave = tt.misbehave
		err := sink.Write(ctx, batch("a", `{}`, "b", `{}`))
		require.ErrorContains(t, err, tt.message, tt.name)
		assert.Equal(t, tt.class, couchflow.ClassOf(err), tt.name)
		assert.NotErrorAs(t, err, new(*couchflow.BatchError), tt.name)
		assert.NotErrorIs(t, err, couchflow.ErrSkip, tt.name)
		assert.NotContains(t, err.Error(), "private", tt.name)
	}
	var kept pgx.Tx
	misbehave = func(tx pgx.Tx) error {
		kept = tx
		panic("in the hook")
	}
	require.Panics(t, func() { _ = sink.Write(ctx, batch("a", `{}`)) })
	require.ErrorIs(t, exec(kept, "SELECT 1"), pgx.ErrTxClosed)
	require.Empty(t, testenv.Rows(t, sink.DB()))

	misbehave = func(tx pgx.Tx) error {
		require.Error(t, pgx.BeginFunc(ctx, tx, func(nested pgx.Tx) error { return exec(nested, "SELECT 1/0") }))
		return nil
	}
	require.NoError(t, sink.Write(ctx, batch("a", `{}`, "b", `{}`)))
	require.Equal(t, "upsert a 1-a, upsert b 1-a", takeOutbox(t, sink.DB()))
}

func waitingSessions(t *testing.T, db *sql.DB) int {
	return testsql.Value[int](t, db, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
}

// A lateCommit is a connection that breaks at the first COMMIT after isArmed is set. It passes
// the COMMIT to send, so that the test decides when the server gets it.
type lateCommit struct {
	net.Conn
	isArmed *atomic.Bool
	send    chan func()
	isCut   atomic.Bool
}

func (c *lateCommit) Write(p []byte) (int, error) {
	if bytes.HasPrefix(p, []byte("Q")) && bytes.Contains(p, []byte("COMMIT")) && c.isArmed.CompareAndSwap(true, false) {
		c.isCut.Store(true)
		commit := bytes.Clone(p)
		c.send <- func() { _, _ = c.Conn.Write(commit) }
	}
	if c.isCut.Load() {
		return 0, errors.New("the connection is broken")
	}
	return c.Conn.Write(p)
}

func (c *lateCommit) Close() error {
	if c.isCut.Load() {
		return nil
	}
	return c.Conn.Close()
}

func TestInTxHappensOnceIfACommitLandsDuringTheRetry(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	config, err := pgxpool.ParseConfig(address)
	require.NoError(t, err)
	var isArmed atomic.Bool
	send := make(chan func(), 1)
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil {
			t.Cleanup(func() { _ = conn.Close() })
		}
		return &lateCommit{Conn: conn, isArmed: &isArmed, send: send}, err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(func() { go pool.Close() }) // It waits for the broken connection, which a later cleanup closes.
	sink, admin := newOutboxSink(t, postgres.Config{Pool: pool}), testsql.OpenPostgres(t, address)
	sink.effectsOf(upsert("first", "1", `{}`))

	isArmed.Store(true)
	b := couchflow.Batch{Changes: []couchflow.Change{upsert("a", "1", `{}`)}}
	require.Error(t, sink.Write(t.Context(), b))
	retried := make(chan error)
	go func() { retried <- sink.Write(t.Context(), b) }()
	testenv.Eventually(t, "the retry waits for the first attempt", func() bool { return waitingSessions(t, admin) == 1 })
	(<-send)()
	require.NoError(t, <-retried)
	require.Equal(t, "upsert a 1", takeOutbox(t, admin))
}

func TestInTxHappensOnceWhenSeveralProcessesWriteTheSameChanges(t *testing.T) {
	t.Parallel()
	cfg := postgres.Config{URL: testsql.Postgres(t), InTx: writeOutbox}
	first := newOutboxSink(t, cfg)
	var writers sync.WaitGroup
	for range 4 {
		sink := startSink(t, cfg)
		writers.Go(func() {
			for i := range 20 {
				assert.NoError(t, sink.Write(t.Context(), batch(fmt.Sprint("a", i), `{}`, fmt.Sprint("b", i), `{}`)))
			}
		})
	}
	writers.Wait()
	require.Equal(t, []string{"40|40"}, testsql.Table(t, first.DB(), "SELECT count(*), count(DISTINCT id) FROM outbox"))
}

func TestTheEffectOfAFencedRunIsRolledBack(t *testing.T) {
	t.Parallel()
	leased := func(epoch int64) couchflow.Env {
		return couchflow.Env{Job: "j", Lease: couchflow.Lease{Job: "j", Epoch: epoch, Duration: time.Minute}}
	}
	address := testsql.Postgres(t)
	successor := newSink(t, postgres.Config{URL: address, InTx: writeOutbox})
	frozen := newOutboxSink(t, postgres.Config{URL: address, InTx: func(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
		return errors.Join(writeOutbox(ctx, tx, changes), successor.Start(t.Context(), leased(2)))
	}})
	require.NoError(t, frozen.Start(t.Context(), leased(1)))

	require.ErrorIs(t, frozen.Write(couchflow.ContextWithEnv(t.Context(), leased(1)), batch("a", `{}`)), couchflow.ErrFenced)
	require.NoError(t, successor.Write(couchflow.ContextWithEnv(t.Context(), leased(2)), batch("a", `{}`)))
	require.Equal(t, "upsert a 1-a", takeOutbox(t, successor.DB()))
}

func TestInTxInAPipeline(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Fill("doc", 40)
	var calls atomic.Int64
	var isFixed atomic.Bool
	sink := newOutboxSink(t, postgres.Config{InTx: func(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
		if err := writeOutbox(ctx, tx, changes); err != nil {
			return err
		}
		if calls.Add(1) == 1 {
			_, err := tx.Exec(ctx, "DO $$ BEGIN RAISE deadlock_detected; END $$")
			return err
		}
		var failed couchflow.BatchError
		for i, c := range changes {
			if c.ID == "doc7" && !isFixed.Load() {
				failed.Add(i, couchflow.Reject(errors.New("not yet")))
			}
		}
		return failed.Err()
	}})
	counts := func() []string {
		return testsql.Table(t, sink.DB(), "SELECT count(*), count(DISTINCT id), (SELECT count(*) FROM documents) FROM outbox")
	}

	dryRun, _ := testsql.Pipeline(t, db.URL, sink, couchflow.WithDryRun())
	require.NoError(t, dryRun.CatchUp(t.Context()))
	require.Zero(t, calls.Load())

	p, queue := testsql.Pipeline(t, db.URL, sink)
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, []string{"39|39|39"}, counts())
	deadLetters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "test"})
	require.NoError(t, err)
	require.Len(t, deadLetters, 1)

	isFixed.Store(true)
	running := testenv.Run(t, p)
	testenv.Eventually(t, "the job follows", func() bool { return p.Status().State == couchflow.StateFollowing })
	_, err = p.Replay(t.Context())
	require.NoError(t, err)
	require.NoError(t, running.Stop())
	require.Equal(t, []string{"40|40|40"}, counts())

	_, err = p.Backfill(t.Context(), couchflow.BackfillOptions{})
	require.NoError(t, err)
	require.NoError(t, p.Reset(t.Context()))
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, []string{"40|40|40"}, counts())

	testsql.Exec(t, sink.DB(), "DELETE FROM documents WHERE id = 'doc3'")
	_, err = p.Verify(t.Context(), couchflow.VerifyOptions{Repair: true})
	require.NoError(t, err)
	require.Equal(t, []string{"41|40|40"}, counts())
}

func TestEraseCallsNoInTxAndForgetsTheDocument(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{})
	a := upsert("a", "1", `{}`)
	sink.effectsOf(a, upsert("b", "1", `{}`))
	erasure, err := sink.Erase(t.Context(), []couchflow.Change{a})
	require.NoError(t, err)
	require.Contains(t, strings.Join(erasure.Unreachable, "\n"), "InTx")
	require.Empty(t, takeOutbox(t, sink.DB()))
	require.Equal(t, 1, testsql.Value[int](t, sink.DB(), "SELECT count(*) FROM couchflow_effects"))
}

func TestTheTableForInTxIsInTheDDLAndIsNotMadeByACheck(t *testing.T) {
	t.Parallel()
	cfg := postgres.Config{URL: testsql.Postgres(t), InTx: writeOutbox}
	sink := newSink(t, cfg)
	withoutHook, err := postgres.DDL(postgres.Config{})
	require.NoError(t, err)
	bookkeeping, err := postgres.BookkeepingDDL(postgres.Config{})
	require.NoError(t, err)
	testsql.Exec(t, sink.DB(), withoutHook, bookkeeping)
	require.NoError(t, sink.Check(t.Context()))

	pending, err := sink.PendingDDL(t.Context())
	require.NoError(t, err)
	require.Contains(t, pending, "couchflow_effects")
	whole, err := postgres.DDL(cfg)
	require.NoError(t, err)
	require.Equal(t, withoutHook+strings.Replace(pending, `"public".`, "", 1), whole)
}

func TestInTxInTheCouch2pgLayout(t *testing.T) {
	t.Parallel()
	sink := newOutboxSink(t, postgres.Config{Layout: postgres.LayoutCouch2pg, SourceName: "couchdb/db"})
	a, b := upsert("a", "1", `{"_id":"a","_rev":"1"}`), upsert("b", "1", `{"_id":"b","_rev":"1"}`)
	assert.Equal(t, "upsert a 1, upsert b 1", sink.effectsOf(a, b))
	assert.Empty(t, sink.effectsOf(a, backfilled(b)))
	ends := []couchflow.Change{gone(couchflow.Delete, "a", "2"), gone(couchflow.Remove, "b", "1"), gone(couchflow.Remove, "never stored", "1")}
	assert.Equal(t, "delete a 2, remove b 1", sink.effectsOf(ends...))
	assert.Empty(t, sink.effectsOf(backfilled(ends[0]), backfilled(ends[1])))
}
