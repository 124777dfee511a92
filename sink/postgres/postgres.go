// Package postgres writes documents to PostgreSQL: into the tables of a mapping,
// or else one row for each, in
//
//	documents(id text PRIMARY KEY, rev text, doc jsonb, updated_at timestamptz)
//
// Each batch is one transaction, whose commit is synchronous even where the
// server's default is not. The sink keeps no state on a connection, so it works
// behind PgBouncer in transaction mode. Batches commit in the order of updated_at,
// for which the sink keeps the table couchflow_stamps. In couchflow_owners it records
// whose documents each table holds, and it refuses those of another database.
package postgres

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// A Sink writes to one database. It is safe for concurrent use, and several
// pipelines may share it.
type Sink struct {
	pool     *pgxpool.Pool
	ownsPool bool
	writer   *sqlsink.Writer

	dbOnce sync.Once
	db     *sql.DB
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
	couchflow.LinkChecker
	couchflow.Mirror
	couchflow.EmptyChecker
	couchflow.Eraser
	couchflow.Warner
} = (*Sink)(nil)

// New returns a sink for cfg. It does not connect, and reports all the mistakes
// in cfg together.
func New(cfg Config) (*Sink, error) {
	pool, poolErr := cfg.pool()
	writer, err := sqlsink.New(dialect(), newDatabase(pool), cfg.options())
	if err = errors.Join(poolErr, err); err != nil {
		if pool != nil && cfg.Pool == nil {
			pool.Close()
		}
		return nil, fmt.Errorf("postgres: %w", err)
	}
	return &Sink{pool: pool, ownsPool: cfg.Pool == nil, writer: writer}, nil
}

// DB returns a handle on the sink's connections, for instance to keep checkpoints
// and dead letters beside the documents. Closing the sink closes it. Behind
// PgBouncer, a Pool of the caller's must not be in pgx's default query mode.
func (s *Sink) DB() *sql.DB {
	s.dbOnce.Do(func() { s.db = stdlib.OpenDBFromPool(s.pool) })
	return s.db
}

// Limits leaves one connection of the pool free for other work.
func (s *Sink) Limits() couchflow.Limits { return sqlsink.Limits(int(s.pool.Stat().MaxConns())) }

// CheckLinks fails unless every mapping has a column for the links to attachments.
func (s *Sink) CheckLinks(q couchflow.LinkQuery) error { return s.writer.CheckLinks(q) }

// Write stores the batch. Each document is written in one transaction, and usually all are.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error { return s.writer.Write(ctx, b) }

// Start creates what it may, except in a dry run, and makes sure that the tables fit.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error { return s.writer.Start(ctx, env) }

// Check connects, and fails on a standby or if Start would find a table unfit.
func (s *Sink) Check(ctx context.Context) error { return s.writer.Check(ctx) }

// Mirrors returns true, so a pipeline removes the documents that stop matching its filters.
func (s *Sink) Mirrors() bool { return true }

// IsEmpty reports whether none of the sink's tables has a row.
func (s *Sink) IsEmpty(ctx context.Context) (bool, error) { return s.writer.IsEmpty(ctx) }

// Erase deletes every row of the documents in one transaction, whatever on_delete or SoftDelete say.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	return s.writer.Erase(ctx, docs)
}

// Warnings reports an account that cannot record who owns the tables.
func (s *Sink) Warnings() []string { return s.writer.Warnings() }

// PendingDDL returns the statements that CreateTables would run now, as a script.
func (s *Sink) PendingDDL(ctx context.Context) (string, error) { return s.writer.PendingDDL(ctx) }

// DDL returns a script that creates the tables of cfg in an empty database. It
// ignores where cfg says to connect.
func DDL(cfg Config) (string, error) { return sqlsink.DDL(dialect(), cfg.options()) }

// Close closes the connections, unless the pool is the caller's.
func (s *Sink) Close() error {
	err := s.DB().Close()
	if s.ownsPool {
		s.pool.Close()
	}
	return err
}
