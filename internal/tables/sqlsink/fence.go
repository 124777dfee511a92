package sqlsink

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// epochsTable has, for each job and table, the epoch of the latest run under a lease.
const epochsTable = "couchflow_epochs"

// A fence keeps a run that has lost its lease from committing.
type fence struct {
	db     client
	schema *schema
	epochs internalTable
}

func newFence(db client, s *schema) *fence {
	return &fence{db, s, s.newInternalTable(s.name(), epochsTable, "job_table", newColumn("epoch", coltype.Integer, 0))}
}

// rowsOf returns the keys of a job's rows in epochsTable, and the SQL condition that finds those rows.
func (f *fence) rowsOf(job string) (keys []string, condition string) {
	for _, t := range f.schema.tables {
		keys = append(keys, internalKey(job+"\x00"+strings.ToLower(t.Name)))
	}
	slices.Sort(keys)
	keys = slices.Compact(keys)
	return keys, f.epochs.key + " IN ('" + strings.Join(keys, "', '") + "')"
}

func (f *fence) selectKeys(ctx context.Context, tx Tx, condition string) (Rows, error) {
	return tx.Query(ctx, "SELECT "+f.epochs.key+" FROM "+f.epochs.table+" WHERE "+condition)
}

// transact runs work in a transaction. Under a lease, it commits only if no later run has
// started, and keeps a later run from starting until it has committed.
func (f *fence) transact(ctx context.Context, work func(context.Context, Tx) error) error {
	lease := couchflow.EnvFrom(ctx).Lease
	if lease.Epoch == 0 {
		return f.db.Transact(ctx, func(tx Tx) error { return work(ctx, tx) })
	}
	// The wait for a connection that other sinks share is no part of the transaction's time.
	return f.db.quota.use(ctx, func() error { return f.transactUnder(ctx, lease, work) })
}

// transactUnder is transact for a caller that has a lease, and has taken a connection from the quota.
func (f *fence) transactUnder(ctx context.Context, lease couchflow.Lease, work func(context.Context, Tx) error) error {
	// The timeout limits how long the locks of a frozen process block the next run.
	leaseCtx, cancel := context.WithTimeout(ctx, lease.Duration)
	defer cancel()
	keys, condition := f.rowsOf(lease.Job)
	err := f.db.Database.Transact(leaseCtx, func(tx Tx) error {
		if err := work(leaseCtx, tx); err != nil {
			return err
		}
		// This check comes last, since on some servers its lock makes the batches wait for each other.
		held, err := f.selectKeys(leaseCtx, tx, fmt.Sprintf("%s AND %s = %d%s", condition, f.epochs.value, lease.Epoch, f.schema.RowLock))
		if err == nil && len(held) < len(keys) {
			return couchflow.ErrFenced
		}
		return err
	})
	if err != nil && leaseCtx.Err() != nil && ctx.Err() == nil {
		return fmt.Errorf("a transaction may last no longer than the lease, %v; "+
			"if this recurs and no table is locked, write smaller batches or lengthen the lease: %w", lease.Duration, err)
	}
	return err
}

// check fails if epochsTable is missing, and the account may not create it.
func (f *fence) check(ctx context.Context) error {
	exists, err := f.epochs.exists(ctx, f.db)
	if err == nil && !exists {
		err = f.epochs.checkMayCreate(ctx, f.db)
	}
	if err != nil {
		return tableError(epochsTable, fmt.Errorf("a job under a lease needs this table: %w", err))
	}
	return nil
}

// raise records the lease's epoch. Once it returns, no write of an earlier run can commit.
func (f *fence) raise(ctx context.Context, lease couchflow.Lease) error {
	keys, condition := f.rowsOf(lease.Job)
	if err := f.epochs.ensureTable(ctx, f.db); err != nil {
		return tableError(epochsTable, fmt.Errorf("a job under a lease needs this table: %w", err))
	}
	err := f.transact(ctx, func(ctx context.Context, tx Tx) error {
		stored, err := f.selectKeys(ctx, tx, condition)
		if err != nil {
			return err
		}
		for _, key := range keys {
			if slices.ContainsFunc(stored, func(row Row) bool { return row[0].String == key }) {
				continue
			}
			if err := tx.Exec(ctx, f.epochs.insertSQL(key, "0")); err != nil {
				return err
			}
		}
		return tx.Exec(ctx, fmt.Sprintf("UPDATE %s SET %s = %d WHERE %s AND %[2]s < %[3]d", f.epochs.table, f.epochs.value, lease.Epoch, condition))
	})
	return tableError(epochsTable, f.db.retryIfRejected(err))
}
