package checkpoint

import (
	"context"
	"database/sql"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/state/statedb"
)

// SQL keeps checkpoints in the table couchflow_checkpoints of a PostgreSQL or SQLite
// database, and on PostgreSQL leases in couchflow_leases. It creates and upgrades those
// tables, and records their version in couchflow_checkpoint_migrations.
//
// A job of many origins also needs the table couchflow_origins, whose version is in
// couchflow_origin_migrations. No other job creates or uses those two.
type SQL struct {
	db        *sql.DB
	store     *statedb.Store
	namespace statedb.Namespace
	// These are the tables as they go into a statement.
	checkpoints, leases, origins string
	// originStore manages the table of origins.
	originStore *statedb.Store
}

// An SQLOption is a setting of [NewSQL].
type SQLOption func(*SQL)

// InSchema keeps the tables in a PostgreSQL schema, which must exist, whatever the connection's
// search path says. The name is taken as it is, with its case. If a job still has a checkpoint
// in the search path's table, it halts with the statement that moves it.
func InSchema(name string) SQLOption {
	return func(s *SQL) { s.namespace = statedb.Namespace(name) }
}

// NewSQL returns a store in db, which stays the caller's to close. The sinks for
// both databases offer their handle as DB.
func NewSQL(db *sql.DB, opts ...SQLOption) *SQL {
	const mainTable = "couchflow_checkpoints"
	s := &SQL{db: db}
	for _, opt := range opts {
		opt(s)
	}
	s.checkpoints = s.namespace.Table(mainTable)
	s.leases = s.namespace.Table("couchflow_leases")
	createCheckpoints := `CREATE TABLE IF NOT EXISTS ` + s.checkpoints + ` (
  job_id TEXT PRIMARY KEY,
  epoch BIGINT NOT NULL,
  checkpoint TEXT NOT NULL
);`
	createLeases := `CREATE TABLE IF NOT EXISTS ` + s.leases + ` (
  job_id TEXT PRIMARY KEY,
  epoch BIGINT NOT NULL,
  ends_at TIMESTAMPTZ NOT NULL
);`
	s.store = statedb.NewStore(db, statedb.Schema{
		Name: "checkpoint", Namespace: s.namespace, MainTable: mainTable,
		Migrations: []statedb.Migration{{Postgres: createCheckpoints + "\n" + createLeases, SQLite: createCheckpoints}},
	})
	s.origins = s.namespace.Table(originTable)
	s.originStore = statedb.NewStore(db, originSchema(s.namespace, mainTable))
	return s
}

// DDL returns a script that creates the tables and records their version, for use in your own
// migrations. It is safe to run twice. It needs no connection, and is for PostgreSQL if the handle is nil.
func (s *SQL) DDL() (string, error) { return s.store.DDL() }

// Start creates or upgrades the tables, except in a dry run. It fails if [InSchema] would hide the job's checkpoint.
func (s *SQL) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	if err := s.store.Migrate(ctx); err != nil {
		return err
	}
	if env.ManyOrigins {
		if err := s.originStore.Migrate(ctx); err != nil {
			return err
		}
	}
	return s.checkLeftBehind(ctx)
}

// Check tests the connection, and that the table can be read or created. Like Start, it fails for a hidden checkpoint.
func (s *SQL) Check(ctx context.Context) error {
	if err := s.store.Check(ctx); err != nil {
		return err
	}
	if couchflow.EnvFrom(ctx).ManyOrigins {
		if err := s.originStore.Check(ctx); err != nil {
			return err
		}
	}
	return s.checkLeftBehind(ctx)
}

func (s *SQL) checkLeftBehind(ctx context.Context) error {
	unreadable, err := s.store.CheckLeftBehind(ctx)
	if len(unreadable) > 0 {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the job has no checkpoint, and the account may not look for one in other schemas; "+
			"if the job has run before, stop it and move its checkpoint and dead letters", "tables", unreadable)
	}
	if err == nil && couchflow.EnvFrom(ctx).ManyOrigins {
		_, err = s.originStore.CheckLeftBehind(ctx)
	}
	return err
}

// ServerInstance implements [couchflow.ServerIdentifier]. It returns the time at which a
// PostgreSQL server started, or "" for SQLite.
func (s *SQL) ServerInstance(ctx context.Context) (string, error) {
	if statedb.IsSQLite(s.db) {
		return "", nil
	}
	var startedAt string
	err := s.store.QueryRow(ctx, statedb.StartTimeQuery).Scan(&startedAt)
	return startedAt, s.store.Wrap(err)
}

// Load implements [couchflow.CheckpointStore].
func (s *SQL) Load(ctx context.Context, job string) (couchflow.Checkpoint, error) {
	var record sql.NullString
	err := s.store.Use(ctx, func() error {
		return s.store.QueryRow(ctx, `SELECT checkpoint FROM `+s.checkpoints+` WHERE job_id = $1`, job).Scan(&record)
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
		result, err := s.store.Exec(ctx, s.saveStatement(), c.Job, c.Epoch, string(record))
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

// saveStatement stores the record $3 for the job $1. It changes no row if a later epoch than $2 has saved.
func (s *SQL) saveStatement() string {
	return `
		INSERT INTO ` + s.checkpoints + ` (job_id, epoch, checkpoint) VALUES ($1, $2, $3)
		ON CONFLICT (job_id) DO UPDATE SET epoch = excluded.epoch, checkpoint = excluded.checkpoint
		WHERE couchflow_checkpoints.epoch <= excluded.epoch`
}

var _ couchflow.Leaser = (*SQL)(nil)

// Acquire implements [couchflow.Leaser]. It needs PostgreSQL, whose clock decides when a lease ends.
// On SQLite its error wraps [errors.ErrUnsupported].
func (s *SQL) Acquire(ctx context.Context, l couchflow.Lease) (int64, error) {
	if s.db == nil || statedb.IsSQLite(s.db) {
		return 0, s.store.Wrap(couchflow.Fatal(errs.WithMessage(errors.ErrUnsupported, "a lease needs PostgreSQL")))
	}
	// Replicas poll while they wait for the lease. NOT EXISTS keeps each poll from locking
	// the row, which would write to the WAL.
	var epoch int64
	err := s.store.Write(ctx, func() error {
		return s.db.QueryRowContext(statedb.WithPurpose(ctx, statedb.ForLease), `
			INSERT INTO `+s.leases+` AS old (job_id, epoch, ends_at)
			SELECT $1::text, $2::bigint, clock_timestamp() + make_interval(secs => $3)
			WHERE NOT EXISTS (SELECT FROM `+s.leases+` WHERE job_id = $1 AND ends_at > clock_timestamp())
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
	err := s.db.QueryRowContext(statedb.WithPurpose(ctx, statedb.ForLease), `
		UPDATE `+s.leases+` SET ends_at = clock_timestamp() + make_interval(secs => $3)
		WHERE job_id = $1 AND epoch = $2 AND ends_at > clock_timestamp()
		RETURNING epoch`, l.Job, l.Epoch, l.Duration.Seconds()).Scan(&l.Epoch)
	if errors.Is(err, sql.ErrNoRows) {
		err = couchflow.ErrFenced
	}
	return s.store.Wrap(err)
}
