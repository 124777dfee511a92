package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
)

// Leaser returns the leaser of a PostgreSQL state. It renews the leases of all of a
// process's jobs together, so that the number of statements does not grow with the jobs.
func (s *Store) Leaser() couchflow.Leaser {
	return &batchingLeaser{Leaser: checkpoint.NewSQL(s.coordination.pool), db: s.coordination}
}

type batchingLeaser struct {
	couchflow.Leaser
	db database

	mu   sync.Mutex
	open *renewalBatch // the batch that renewals can still join, or nil
}

// A renewalBatch is the renewals that one statement carries.
type renewalBatch struct {
	leases  []couchflow.Lease
	done    chan struct{}
	renewed map[couchflow.Lease]bool // by Job and Epoch
	err     error
}

// Renew waits a sixteenth of the lease for other renewals to join. The statement begins
// after the call, so the lease lasts at least as long as the caller believes.
func (l *batchingLeaser) Renew(ctx context.Context, lease couchflow.Lease) error {
	if lease.Duration == 0 { // Another process may be waiting for a lease that is given up.
		return l.Leaser.Renew(ctx, lease)
	}
	batch := l.join(lease)
	select {
	case <-ctx.Done():
		l.leave(batch, lease)
		return ctx.Err()
	case <-batch.done:
	}
	if batch.err == nil && !batch.renewed[couchflow.Lease{Job: lease.Job, Epoch: lease.Epoch}] {
		return couchflow.ErrFenced
	}
	return batch.err
}

func (l *batchingLeaser) join(lease couchflow.Lease) *renewalBatch {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open == nil {
		l.open = &renewalBatch{done: make(chan struct{}), renewed: map[couchflow.Lease]bool{}}
		time.AfterFunc(lease.Duration/16, func() { l.send(lease.Duration / 4) })
	}
	l.open.leases = append(l.open.leases, lease)
	return l.open
}

// leave takes a renewal out of a batch that has not been sent.
func (l *batchingLeaser) leave(batch *renewalBatch, lease couchflow.Lease) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open == batch {
		batch.leases = slices.DeleteFunc(batch.leases, func(other couchflow.Lease) bool { return other == lease })
	}
}

// send closes the open batch, and renews its leases.
func (l *batchingLeaser) send(timeout time.Duration) {
	l.mu.Lock()
	batch := l.open
	l.open = nil
	l.mu.Unlock()
	defer close(batch.done)
	if len(batch.leases) == 0 {
		return
	}

	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	leases, _ := json.Marshal(batch.leases) // Strings and numbers always encode.
	scan := func(rows *sql.Rows) error {
		var lease couchflow.Lease
		err := rows.Scan(&lease.Job, &lease.Epoch)
		batch.renewed[lease] = true
		return err
	}
	batch.err = l.db.query(ctx, scan, `
		UPDATE couchflow_leases SET ends_at = clock_timestamp() + make_interval(secs => "Duration" / 1e9)
		FROM json_to_recordset($1::text::json) AS renewal ("Job" text, "Epoch" bigint, "Duration" float8)
		WHERE job_id = "Job" AND epoch = "Epoch" AND ends_at > clock_timestamp()
		RETURNING job_id, epoch`, string(leases))
}
