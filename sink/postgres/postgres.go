// Package postgres writes documents to PostgreSQL, one row for each:
//
//	documents(id text PRIMARY KEY, rev text, doc jsonb, updated_at timestamptz)
//
// The table is created if it is missing. Each batch is one transaction, whose
// commit is synchronous even where the server's default is not. The sink keeps
// no state on a connection, so it works behind PgBouncer in transaction mode.
package postgres

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqlsink"
	"github.com/couchflow/couchflow/internal/sqltable"
)

// A Sink writes to one table. It is safe for concurrent use, and several
// pipelines may share it.
type Sink struct {
	pool      *pgxpool.Pool
	ownsPool  bool
	table     *sqlsink.Documents
	rejectNUL bool

	dbOnce sync.Once
	db     *sql.DB
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
} = (*Sink)(nil)

// New returns a sink for cfg. It does not connect, and reports all the mistakes
// in cfg together.
func New(cfg Config) (*Sink, error) {
	pool, err := cfg.resolve()
	if err != nil {
		return nil, fmt.Errorf("postgres: %w", err)
	}
	dialect := sqlsink.Dialect{
		Name: "postgres", DocType: "jsonb", TimeType: "timestamptz", Now: "now()",
		Rows: "unnest($1::text[], $2::text[], $3::text[], $4::text[]) AS c (origin, id, rev, doc)",
		InexactKey: `SELECT attname::text FROM pg_attribute LEFT JOIN pg_collation c ON c.oid = attcollation
			WHERE attrelid = $1::text::regclass AND $2::text <> '' AND attname IN ('id', 'origin')
			AND (atttypid NOT IN ('text'::regtype, 'varchar'::regtype) OR NOT collisdeterministic)`,
	}
	opts := sqlsink.Options{Schema: cfg.Schema, Table: cfg.Table, SoftDelete: cfg.SoftDelete, KeyByOrigin: cfg.KeyByOrigin}
	return &Sink{pool: pool, ownsPool: cfg.Pool == nil, table: sqlsink.NewDocuments(dialect, opts), rejectNUL: cfg.RejectNUL}, nil
}

// DB returns a handle on the sink's connections, for instance to keep checkpoints
// and dead letters beside the documents. Closing the sink closes it. Behind
// PgBouncer, a Pool of the caller's must not be in pgx's default query mode.
func (s *Sink) DB() *sql.DB {
	s.dbOnce.Do(func() { s.db = stdlib.OpenDBFromPool(s.pool) })
	return s.db
}

// Limits leaves one connection of the pool free for other work.
func (s *Sink) Limits() couchflow.Limits {
	return couchflow.Limits{MaxChanges: 1000, Concurrency: min(max(int(s.pool.Stat().MaxConns())-1, 1), 4)}
}

// Start creates the table if it is missing, except in a dry run, and makes sure
// that the sink can write to it.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	reportNUL(ctx, nil)
	return s.prepare(ctx)
}

// Check connects, and makes sure that the sink can write to the table if that
// exists.
func (s *Sink) Check(ctx context.Context) error { return s.prepare(sqltable.DryRun(ctx)) }

func (s *Sink) prepare(ctx context.Context) error {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return s.table.Wrap(err)
	}
	defer conn.Release()
	if encoding := conn.Conn().PgConn().ParameterStatus("client_encoding"); encoding != "UTF8" {
		return s.table.Wrap(couchflow.Fatal(fmt.Errorf("the connection's client_encoding is %s, which would garble text; set it to UTF8", encoding)))
	}
	return s.table.Prepare(ctx, func(ctx context.Context, statement string, args ...any) (first string, err error) {
		err = conn.QueryRow(ctx, statement, append([]any{pgx.QueryExecModeExec}, args...)...).Scan(&first)
		if errors.Is(err, pgx.ErrNoRows) {
			err = nil
		}
		return first, err
	})
}

// Close closes the connections, unless the pool is the caller's.
func (s *Sink) Close() error {
	err := s.DB().Close()
	if s.ownsPool {
		s.pool.Close()
	}
	return err
}
