package checkpoint

import (
	"context"
	"database/sql"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
)

var _ couchflow.Leaser = (*SQL)(nil)

// Acquire implements [couchflow.Leaser], on PostgreSQL only: by its clock, in the table couchflow_leases.
func (s *SQL) Acquire(ctx context.Context, l couchflow.Lease) (epoch int64, _ error) {
	if s.leases.DB == nil || sqltable.IsSQLite(s.leases.DB) {
		return 0, s.leases.Wrap(couchflow.Fatal(errors.New("a lease needs PostgreSQL")))
	}
	// The first condition spares the row a lock, and so the log a write, for each poll of a standby.
	err := s.leases.Write(ctx, func() error {
		return s.leases.DB.QueryRowContext(ctx, `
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
	err := s.leases.DB.QueryRowContext(ctx, `
		UPDATE couchflow_leases SET ends_at = clock_timestamp() + make_interval(secs => $3)
		WHERE job_id = $1 AND epoch = $2 AND ends_at > clock_timestamp()
		RETURNING epoch`, l.Job, l.Epoch, l.Duration.Seconds()).Scan(&l.Epoch)
	if errors.Is(err, sql.ErrNoRows) {
		err = couchflow.ErrFenced
	}
	return s.leases.Wrap(err)
}
