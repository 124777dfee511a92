package postgres_test

import (
	"context"
	"database/sql"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

// newRole creates an account without any rights in the database, and returns its name and URL.
func newRole(t *testing.T, address string) (name, roleAddress string) {
	name = testenv.UniqueName()
	admin := testsql.OpenPostgres(t, address)
	testsql.Exec(t, admin, "CREATE ROLE "+name+" LOGIN PASSWORD 'secret'", "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
	t.Cleanup(func() {
		_, err := admin.ExecContext(context.Background(), "DROP OWNED BY "+name+" CASCADE; DROP ROLE "+name)
		require.NoError(t, err)
	})
	u, err := url.Parse(address)
	require.NoError(t, err)
	u.User = url.UserPassword(name, "secret")
	return name, u.String()
}

// A schemaJob is a job under a lease whose state is in a schema. Its sink rejects NUL.
type schemaJob struct {
	*couchflow.Pipeline
	queue *dlq.SQL
	logs  *testenv.Buffer
}

func newSchemaJob(t *testing.T, db *testenv.Couch, cfg postgres.Config, stateSchema string) schemaJob {
	cfg.RejectNUL = true
	sink := newSink(t, cfg)
	source, err := couch.New(couch.Config{URL: db.URL})
	require.NoError(t, err)
	store := checkpoint.NewSQL(sink.DB(), checkpoint.InSchema(stateSchema))
	job := schemaJob{queue: dlq.NewSQL(sink.DB(), dlq.InSchema(stateSchema)), logs: &testenv.Buffer{}}
	job.Pipeline, err = couchflow.New("it's", couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithCheckpoints(store),
		couchflow.WithLease(store, time.Minute), couchflow.WithDLQ(job.queue), couchflow.WithLogger(slog.New(slog.NewTextHandler(job.logs, nil))))
	require.NoError(t, err)
	return job
}

func (j schemaJob) requireCatchUp(t *testing.T, read, deadLetters int) {
	t.Helper()
	require.NoError(t, j.CatchUp(t.Context()))
	require.EqualValues(t, read, j.Status().Counts.Read)
	listed, err := j.queue.List(t.Context(), couchflow.DLQQuery{Job: "it's"})
	require.NoError(t, err)
	require.Len(t, listed, deadLetters)
}

func goodAndBadDocument(t *testing.T) *testenv.Couch {
	db := testenv.FakeCouch(t)
	db.Bulk(`{"_id":"good"}`, `{"_id":"bad","text":"\u0000"}`)
	return db
}

func TestARoleThatOwnsOnlyItsSchema(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	role, roleAddress := newRole(t, address)
	testsql.Exec(t, admin, "REVOKE ALL ON SCHEMA public FROM PUBLIC")
	for _, schema := range []string{"sync", `My "odd".schema; %s $1 ? 'é\`, "$user"} {
		testsql.Exec(t, admin, "CREATE SCHEMA "+pgx.Identifier{schema}.Sanitize()+" AUTHORIZATION "+role)
		db := goodAndBadDocument(t)
		cfg := postgres.Config{URL: roleAddress, Schema: schema, InTx: func(context.Context, pgx.Tx, []couchflow.Change) error { return nil }}
		job := newSchemaJob(t, db, cfg, schema)
		require.NoError(t, job.Check(t.Context()))
		job.requireCatchUp(t, 2, 1)
		require.Empty(t, job.Status().Warnings)

		db.Put("bad", `"text":"fixed"`)
		newSchemaJob(t, db, cfg, schema).requireCatchUp(t, 1, 0)
		require.Equal(t, 11, testsql.Value[int](t, admin, "SELECT count(*) FROM pg_tables WHERE schemaname = $1", schema))
	}
}

func TestCheckFindsAStateSchemaThatCannotBeUsed(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	role, roleAddress := newRole(t, address)
	db := testsql.OpenPostgres(t, roleAddress)
	for schema, want := range map[string]string{
		"":                      "GRANT CREATE ON SCHEMA public TO " + role,
		"nowhere":               `schema "nowhere" does not exist`,
		"a\x00":                 "holds NUL",
		strings.Repeat("s", 64): "longer than 63 bytes",
	} {
		store, queue := checkpoint.NewSQL(db, checkpoint.InSchema(schema)), dlq.NewSQL(db, dlq.InSchema(schema))
		for _, err := range []error{store.Check(t.Context()), queue.Check(t.Context()), store.Start(t.Context(), couchflow.Env{})} {
			require.ErrorContains(t, err, want)
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		}
	}
}

func TestStateTablesFromTheDDLNeedNoRightToCreate(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	role, roleAddress := newRole(t, address)
	checkpoints, err := checkpoint.NewSQL(nil, checkpoint.InSchema("state")).DDL()
	require.NoError(t, err)
	deadLetters, err := dlq.NewSQL(nil, dlq.InSchema("state")).DDL()
	require.NoError(t, err)
	testsql.Exec(t, admin, "CREATE SCHEMA sync AUTHORIZATION "+role, "CREATE SCHEMA state", checkpoints, deadLetters, checkpoints, deadLetters,
		"GRANT USAGE ON SCHEMA state TO "+role, "GRANT SELECT, INSERT, UPDATE, DELETE ON state.couchflow_checkpoints, state.couchflow_leases, "+
			"state.couchflow_dead_letters, state.couchflow_dead_letter_epochs TO "+role)

	job := newSchemaJob(t, goodAndBadDocument(t), postgres.Config{URL: roleAddress, Schema: "sync"}, "state")
	require.NoError(t, job.Check(t.Context()))
	job.requireCatchUp(t, 2, 1)
}

func TestAnAccountWithoutCreateRunsOnTheTablesOfTheDDL(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	role, roleAddress := newRole(t, address)
	cfg := postgres.Config{URL: roleAddress}
	tables, err := postgres.DDL(cfg)
	require.NoError(t, err)
	bookkeeping, err := postgres.BookkeepingDDL(cfg)
	require.NoError(t, err)
	grant := "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO " + role
	testsql.Exec(t, admin, "CREATE SCHEMA state AUTHORIZATION "+role, tables, bookkeeping, grant)

	job := newSchemaJob(t, goodAndBadDocument(t), cfg, "state")
	require.NoError(t, job.Check(t.Context()))
	job.requireCatchUp(t, 2, 1)
	require.Equal(t, 1, testsql.Value[int](t, admin, "SELECT count(*) FROM couchflow_owners"))
	secondSink, err := postgres.DDL(postgres.Config{Table: "second"})
	require.NoError(t, err)
	testsql.Exec(t, admin, secondSink, bookkeeping)

	testsql.Exec(t, admin, "DROP TABLE couchflow_epochs")
	require.ErrorContains(t, job.Check(t.Context()), `run: CREATE TABLE "couchflow_epochs"`)
	require.NoError(t, newSink(t, cfg).Check(t.Context()), "there is no lease")
	withHook := newSink(t, postgres.Config{URL: roleAddress, InTx: writeOutbox})
	require.ErrorContains(t, withHook.Check(t.Context()), "couchflow_effects")

	pending, err := newSink(t, cfg).PendingDDL(t.Context())
	require.NoError(t, err)
	require.Empty(t, pending, "there is no lease")
	underLease := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Lease: couchflow.Lease{Duration: time.Minute}})
	pending, err = newSink(t, cfg).PendingDDL(underLease)
	require.NoError(t, err)
	testsql.Exec(t, admin, pending, grant)
	require.NoError(t, job.Check(t.Context()))
}

// runRemedy runs the statement with which err ends.
func runRemedy(t *testing.T, db *sql.DB, err error) {
	t.Helper()
	require.Error(t, err)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	_, statement, found := strings.Cut(err.Error(), "run: ")
	require.True(t, found, err)
	statement, _, _ = strings.Cut(statement, "\n")
	testsql.Exec(t, db, statement)
}

func TestAJobHaltsUntilItsStateIsMovedToTheSchema(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]string{"outside the search path": "", "first in the search path": "&search_path=state,public"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			address, db := testsql.Postgres(t), goodAndBadDocument(t)
			admin := testsql.OpenPostgres(t, address)
			cfg := postgres.Config{URL: address + options, Schema: "public"}
			newSchemaJob(t, db, cfg, "").requireCatchUp(t, 2, 1)
			testsql.Exec(t, admin, "CREATE SCHEMA state")

			moved := newSchemaJob(t, db, cfg, "state")
			err := moved.Check(t.Context())
			require.ErrorContains(t, err, "public.couchflow_checkpoints")
			require.ErrorContains(t, err, "public.couchflow_dead_letters")
			runRemedy(t, admin, moved.CatchUp(t.Context()))
			runRemedy(t, admin, moved.CatchUp(t.Context()))
			moved.requireCatchUp(t, 0, 1)
		})
	}
}

func TestStateInAnotherSchemaIsLogged(t *testing.T) {
	t.Parallel()
	address, db := testsql.Postgres(t), goodAndBadDocument(t)
	role, roleAddress := newRole(t, address)
	testsql.Exec(t, testsql.OpenPostgres(t, address), "CREATE SCHEMA a", "CREATE SCHEMA b", "CREATE SCHEMA c AUTHORIZATION "+role)
	logsOf := func(address, schema string) string {
		job := newSchemaJob(t, db, postgres.Config{URL: address, Schema: schema}, schema)
		require.NoError(t, job.CatchUp(t.Context()))
		return job.logs.String()
	}
	require.NotContains(t, logsOf(address, "a"), "schema has")
	require.Regexp(t, `(?s)table=a.couchflow_checkpoints.*table=a.couchflow_dead_letters|table=a.couchflow_dead_letters.*table=a.couchflow_checkpoints`, logsOf(address, "b"))
	require.NotContains(t, logsOf(address, "b"), "schema has")
	require.Regexp(t, `may not look for one.*a.couchflow_checkpoints`, logsOf(roleAddress, "c"))
}
