package checkpoint

import (
	"context"
	"database/sql"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
)

// SQL keeps checkpoints in the table couchflow_checkpoints of a PostgreSQL or SQLite
// database, and on PostgreSQL leases in couchflow_leases. It creates and upgrades those
// tables, and records their version in couchflow_checkpoint_migrations.
type SQL struct {
	db    *sql.DB
	store *statedb.Store
}

// NewSQL returns a store in db, which stays the caller's to close. The sinks for
// both databases offer their handle as DB.
func NewSQL(db *sql.DB) *SQL {
	const checkpoints = `CREATE TABLE IF NOT EXISTS couchflow_checkpoints
		(job_id TEXT PRIMARY KEY, epoch BIGINT NOT NULL, checkpoint TEXT NOT NULL);`
	const leases = `CREATE TABLE IF NOT EXISTS couchflow_leases
		(job_id TEXT PRIMARY KEY, epoch BIGINT NOT NULL, ends_at TIMESTAMPTZ NOT NULL);`
	schema := statedb.Schema{
		Name:       "checkpoint",
		MainTable:  "couchflow_checkpoints",
		Migrations: []statedb.Migration{{Postgres: checkpoints + "\n" + leases, SQLite: checkpoints}},
	}
	return &SQL{db: db, store: statedb.NewStore(db, schema)}
}

// Start creates or upgrades the tables, except in a dry run.
func (s *SQL) Start(ctx context.Context, env couchflow.Env) error {
	return s.store.Migrate(couchflow.ContextWithEnv(ctx, env))
}

// Check tests the connection, and that the table can be read if it exists.
func (s *SQL) Check(ctx context.Context) error { return s.store.Check(ctx) }

// ServerInstance implements [couchflow.ServerIdentifier]. It returns the time at which a
// PostgreSQL server started, or "" for SQLite.
func (s *SQL) ServerInstance(ctx context.Context) (string, error) {
	if statedb.IsSQLite(s.db) {
		return "", nil
	}
	var startedAt string
	err := s.db.QueryRowContext(ctx, statedb.StartTimeQuery).Scan(&startedAt)
	return startedAt, s.store.Wrap(err)
}

// Load implements [couchflow.CheckpointStore].
func (s *SQL) Load(ctx context.Context, job string) (couchflow.Checkpoint, error) {
	var record sql.NullString
	err := s.store.Use(ctx, func() error {
		return s.db.QueryRowContext(ctx, `SELECT checkpoint FROM couchflow_checkpoints WHERE job_id = $1`, job).Scan(&record)
	})
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return couchflow.Checkpoint{}, err
	}
	if !record.Valid {
		return couchflow.Checkpoint{}, couchflow.ErrNoCheckpoint
	}
	c, err := decode(job, []byte(record.String))
	return c, s.store.Wrap(err)
}

// Save implements [couchflow.CheckpointStore].
func (s *SQL) Save(ctx context.Context, c couchflow.Checkpoint) error {
	record, err := encode(c, nil) // The statement checks the epoch.
	if err != nil {
		return s.store.Wrap(err)
	}
	return s.store.Write(ctx, func() error {
		result, err := s.db.ExecContext(ctx, `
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

var _ couchflow.Leaser = (*SQL)(nil)

// Acquire implements [couchflow.Leaser]. It needs PostgreSQL, whose clock decides when a lease ends.
func (s *SQL) Acquire(ctx context.Context, l couchflow.Lease) (int64, error) {
	if s.db == nil || statedb.IsSQLite(s.db) {
		return 0, s.store.Wrap(couchflow.Fatal(errors.New("a lease needs PostgreSQL")))
	}
	// Replicas poll while they wait for the lease. NOT EXISTS keeps each poll from locking
	// the row, which would write to the WAL.
	var epoch int64
	err := s.store.Write(ctx, func() error {
		return s.db.QueryRowContext(ctx, `
			INSERT INTO couchflow_leases AS old (job_id, epoch, ends_at)
			SELECT $1::text, $2::bigint, clock_timestamp() + make_interval(secs => $3)
			WHERE NOT EXISTS (SELECT FROM couchflow_leases WHERE job_id = $1 AND ends_at > clock_timestamp())
			ON CONFLICT (job_id) DO UPDATE SET epoch = greatest(excluded.epoch, old.epoch + 1), ends_at = excluded.ends_at
			WHERE old.ends_at <= clock_timestamp()
			RETURNING epoch`, l.Job, max(l.Epoch, 1), l.Duration.Seconds()).Scan(&epoch)
	})
	if errors.Is(err, sql.ErrNoRows) {
		return 0, couchflow.ErrLeaseHeld
	}
	return epoch, err
}

// Renew implements [couchflow.Leaser].
func (s *SQL) Renew(ctx context.Context, l couchflow.Lease) error {
	err := s.db.QueryRowContext(ctx, `
		UPDATE couchflow_leases SET ends_at = clock_timestamp() + make_interval(secs => $3)
		WHERE job_id = $1 AND epoch = $2 AND ends_at > clock_timestamp()
		RETURNING epoch`, l.Job, l.Epoch, l.Duration.Seconds()).Scan(&l.Epoch)
	if errors.Is(err, sql.ErrNoRows) {
		err = couchflow.ErrFenced
	}
	return s.store.Wrap(err)
}
