package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/sink/postgres"
)

// schema has all the service's tables, including the pipeline's checkpoints and dead letters.
const schema = "shop"

// migration stands for the service's own migrations.
const migration = `
CREATE SCHEMA IF NOT EXISTS shop;
CREATE TABLE IF NOT EXISTS shop.outbox (
	id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
	order_id TEXT NOT NULL,
	rev TEXT NOT NULL,
	op TEXT NOT NULL
)`

// newOutbox returns a pipeline that keeps the table shop.orders, on the service's own pool. Among
// replicas of the service, the one with the lease runs it.
func newOutbox(ctx context.Context, pool *pgxpool.Pool, common []couchflow.Option) (*couchflow.Pipeline, error) {
	if _, err := pool.Exec(ctx, migration); err != nil {
		return nil, fmt.Errorf("create the outbox: %w", err)
	}
	table, err := postgres.New(postgres.Config{Pool: pool, Schema: schema, Table: "orders", InTx: addToOutbox})
	if err != nil {
		return nil, err
	}
	checkpoints := checkpoint.NewSQL(table.DB(), checkpoint.InSchema(schema))
	return couchflow.New("outbox", append([]couchflow.Option{
		couchflow.WithTransformers(process.FilterField("type", "order")),
		couchflow.WithSink(table),
		couchflow.WithCheckpoints(checkpoints),
		couchflow.WithLease(checkpoints, 15*time.Second),
		couchflow.WithDLQ(dlq.NewSQL(table.DB(), dlq.InSchema(schema))),
	}, common...)...)
}

// addToOutbox gets only the changes that altered shop.orders, and commits with them.
func addToOutbox(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
	var inserts pgx.Batch
	for _, c := range changes {
		inserts.Queue("INSERT INTO shop.outbox (order_id, rev, op) VALUES ($1, $2, $3)", c.ID, c.Rev, c.Op.String())
	}
	return tx.SendBatch(ctx, &inserts).Close()
}
