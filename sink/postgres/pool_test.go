package postgres_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

func TestWaitForASharedConnectionIsNotLimitedByTheLease(t *testing.T) {
	t.Parallel()
	const lease = time.Second
	owner, err := postgres.New(postgres.Config{URL: testsql.Postgres(t) + "&pool_max_conns=2"})
	require.NoError(t, err)
	defer func() { require.NoError(t, owner.Close()) }()
	waiter, err := owner.OnSamePool(postgres.Config{Table: "waiter"})
	require.NoError(t, err)
	require.Equal(t, owner.Limits(), waiter.Limits())
	env := couchflow.EnvFrom(t.Context())
	env.Lease = couchflow.Lease{Job: "waiter", Epoch: 1, Duration: lease}
	require.NoError(t, waiter.Start(t.Context(), env))

	holding, done := make(chan struct{}), make(chan error)
	hold := func(context.Context, pgx.Tx, []couchflow.Change) error {
		holding <- struct{}{}
		<-time.After(lease * 3 / 2) // The delay is the fault.
		return nil
	}
	var holders []*postgres.Sink
	for _, table := range []string{"first", "second"} {
		holder, err := owner.OnSamePool(postgres.Config{Table: table, InTx: hold})
		require.NoError(t, err)
		require.NoError(t, holder.Start(t.Context(), couchflow.EnvFrom(t.Context())))
		holders = append(holders, holder)
	}
	batch := testsql.Batch(`{"_id":"a","_rev":"1-a"}`)
	leased := couchflow.ContextWithEnv(t.Context(), env)
	require.NoError(t, waiter.Write(leased, batch)) // The next write then needs nothing but its transaction.
	for _, holder := range holders {
		go func() { done <- holder.Write(t.Context(), batch) }()
		<-holding
	}
	require.NoError(t, waiter.Write(leased, testsql.Batch(`{"_id":"b","_rev":"1-b"}`)))
	require.NoError(t, <-done)
	require.NoError(t, <-done)
}
