package checkpoint

import (
	"context"
	"database/sql"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
)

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
