package checkpoint

import (
	"context"
	"database/sql"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// SQL keeps checkpoints in the table couchflow_checkpoints of a PostgreSQL or
// SQLite database, and creates it if it is missing.
type SQL struct {
	table, leases sqltable.Table
}

// NewSQL returns a store in db, which stays the caller's to close. The sinks for
// both databases offer their handle as DB.
func NewSQL(db *sql.DB) *SQL {
	return &SQL{
		table: sqltable.Table{
			DB: db, Owner: "checkpoint", Name: "couchflow_checkpoints",
			Columns: "job_id TEXT PRIMARY KEY, epoch BIGINT NOT NULL, checkpoint TEXT NOT NULL",
		},
		leases: sqltable.Table{
			DB: db, Owner: "checkpoint", Name: "couchflow_leases",
			Columns: "job_id TEXT PRIMARY KEY, epoch BIGINT NOT NULL, ends_at TIMESTAMPTZ NOT NULL",
		},
	}
}

// Start creates the table, except in a dry run.
func (s *SQL) Start(ctx context.Context, env couchflow.Env) error {
	return s.table.Ensure(couchflow.ContextWithEnv(ctx, env))
}

// Check tests the connection, and that the table can be read if it exists.
func (s *SQL) Check(ctx context.Context) error { return s.table.Check(ctx) }

// ServerInstance implements [couchflow.ServerIdentifier], by the time at which a
// PostgreSQL server started. For SQLite it is empty.
func (s *SQL) ServerInstance(ctx context.Context) (instance string, err error) {
	if sqltable.IsSQLite(s.table.DB) {
		return "", nil
	}
	err = s.table.DB.QueryRowContext(ctx, `SELECT extract(epoch FROM pg_postmaster_start_time())::text`).Scan(&instance)
	return instance, s.table.Wrap(err)
}

// Load implements [couchflow.CheckpointStore].
func (s *SQL) Load(ctx context.Context, job string) (couchflow.Checkpoint, error) {
	var record string
	err := s.table.DB.QueryRowContext(ctx, `SELECT checkpoint FROM couchflow_checkpoints WHERE job_id = $1`, job).Scan(&record)
	if errors.Is(err, sql.ErrNoRows) || sqlerr.MissingTable(err) {
		return couchflow.Checkpoint{}, couchflow.ErrNoCheckpoint
	} else if err != nil {
		return couchflow.Checkpoint{}, s.table.Wrap(err)
	}
	c, err := decode(job, append([]byte{}, record...))
	return c, s.table.Wrap(err)
}

// Save implements [couchflow.CheckpointStore].
func (s *SQL) Save(ctx context.Context, c couchflow.Checkpoint) error {
	return s.table.Write(ctx, func() error {
		record, err := encode(c)
		if err != nil {
			return err
		}
		result, err := s.table.DB.ExecContext(ctx, `
			INSERT INTO couchflow_checkpoints (job_id, epoch, checkpoint) VALUES ($1, $2, $3)
			ON CONFLICT (job_id) DO UPDATE SET epoch = excluded.epoch, checkpoint = excluded.checkpoint
			WHERE couchflow_checkpoints.epoch <= excluded.epoch`, c.Job, c.Epoch, string(record))
		if err != nil {
			return err
		}
		rows, err := result.RowsAffected()
		if err == nil && rows == 0 {
			return couchflow.ErrFenced
		}
		return err
	})
}
