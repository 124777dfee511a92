package sqlsink

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
)

// epochsTable has, for each job and table, the epoch of the latest run under a lease.
const epochsTable = "couchflow_epochs"

// A fence keeps a run that has lost its lease from committing.
type fence struct {
	db     client
	schema *schema
}

// epochRows are the rows of one job in epochsTable.
type epochRows struct {
	counterTable
	keys []string
}

func (f fence) rowsOf(job string) epochRows {
	table := counterTable{f.schema.newInternalTable(f.schema.name(), epochsTable, "job_table", "epoch")}
	var keys []string
	for _, t := range f.schema.tables {
		keys = append(keys, internalKey(job+"\x00"+strings.ToLower(t.Name)))
	}
	slices.Sort(keys)
	return epochRows{table, slices.Compact(keys)}
}

func (r epochRows) condition() string { return r.key + " IN ('" + strings.Join(r.keys, "', '") + "')" }

func (r epochRows) selectSQL() string {
	return "SELECT " + r.key + " FROM " + r.table + " WHERE " + r.condition()
}

// transact runs work in a transaction. Under a lease, it commits only if no later run has
// started, and keeps a later run from starting until it has committed.
func (f fence) transact(ctx context.Context, work func(context.Context, Tx) error) error {
	lease := couchflow.EnvFrom(ctx).Lease
	if lease.Epoch == 0 {
		return f.db.Transact(ctx, func(tx Tx) error { return work(ctx, tx) })
	}
	// The timeout limits how long the locks of a frozen process block the next run.
	leaseCtx, cancel := context.WithTimeout(ctx, lease.Duration)
	defer cancel()
	rows := f.rowsOf(lease.Job)
	err := f.db.Transact(leaseCtx, func(tx Tx) error {
		if err := work(leaseCtx, tx); err != nil {
			return err
		}
		// This check comes last, since on some servers its lock makes the batches wait for each other.
		held, err := tx.QuerySQL(leaseCtx, fmt.Sprintf("%s AND %s = %d%s", rows.selectSQL(), rows.value, lease.Epoch, f.schema.RowLock))
		if err == nil && len(held) < len(rows.keys) {
			return couchflow.ErrFenced
		}
		return err
	})
	if err != nil && leaseCtx.Err() != nil && ctx.Err() == nil {
		return fmt.Errorf("a transaction may last no longer than the lease, %v; "+
			"if this recurs, write smaller batches or lengthen the lease: %w", lease.Duration, err)
	}
	return err
}

// raise records the lease's epoch. Once it returns, no write of an earlier run can commit.
func (f fence) raise(ctx context.Context, lease couchflow.Lease) error {
	rows := f.rowsOf(lease.Job)
	if err := f.db.ensureTable(ctx, rows.internalTable, rows.createSQL()); err != nil {
		return tableError(epochsTable, fmt.Errorf("a job under a lease needs this table: %w", err))
	}
	err := f.transact(ctx, func(ctx context.Context, tx Tx) error {
		stored, err := tx.QuerySQL(ctx, rows.selectSQL())
		if err != nil {
			return err
		}
		for _, key := range rows.keys {
			if slices.ContainsFunc(stored, func(row Row) bool { return row[0].String == key }) {
				continue
			}
			if err := tx.ExecSQL(ctx, rows.insertSQL(key, 0)); err != nil {
				return err
			}
		}
		return tx.ExecSQL(ctx, fmt.Sprintf("UPDATE %s SET %s = %d WHERE %s AND %[2]s < %[3]d", rows.table, rows.value, lease.Epoch, rows.condition()))
	})
	return tableError(epochsTable, f.db.retryIfRejected(err))
}
