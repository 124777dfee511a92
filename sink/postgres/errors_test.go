package postgres_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

func TestClassifyServesASinkOfTheUsersOwn(t *testing.T) {
	t.Parallel()
	pool := openPool(t, testsql.Postgres(t), 1, nil)
	_, err := pool.Exec(t.Context(), `CREATE TABLE own (name text UNIQUE CHECK (name <> 'private!'), age smallint, doc jsonb, words tsvector, born date);
		INSERT INTO own (name) VALUES ('private')`)
	require.NoError(t, err)
	for _, tt := range []struct {
		column string
		value  any
	}{
		{"name", "private\x00"}, {"name", "private"}, {"name", "private!"}, {"age", "private"}, {"age", 987654}, {"age", []string{"private"}},
		{"doc", `{"private":"\u0000"}`}, {"doc", `{private`}, {"words", "'private"}, {"born", "private"},
	} {
		_, cause := pool.Exec(t.Context(), "INSERT INTO own ("+tt.column+") VALUES ($1)", tt.value)
		err := postgres.Classify(fmt.Errorf("store: %w", cause))
		assert.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err), err)
		assert.NotRegexp(t, "private|987654", err.Error())
		assert.ErrorIs(t, err, cause)
	}

	_, cause := pool.Exec(t.Context(), "TABLE nowhere")
	assert.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(postgres.Classify(cause)))
	assert.ErrorAs(t, postgres.Classify(cause), new(*pgconn.PgError))
	for _, settled := range []error{nil, context.Canceled, couchflow.Transient(cause), couchflow.Reject(cause)} {
		assert.Equal(t, settled, postgres.Classify(settled))
	}
}
