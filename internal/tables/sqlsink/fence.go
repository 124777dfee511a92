package sqlsink

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
)

// fenceTable has, for each job and table, the epoch of the latest run under a lease.
const fenceTable = "couchflow_epochs"

// A fence spells the statements for one run.
type fence struct {
	counterTable
	keys []string
}

func (w *Writer) fenceOf(job string) fence {
	f := fence{counterTable: w.newCounterTable(w.schemaName(), fenceTable, "job_table", "epoch")}
	for _, t := range w.tables {
		f.keys = append(f.keys, counterKey(job+"\x00"+strings.ToLower(t.Name)))
	}
	slices.Sort(f.keys)
	f.keys = slices.Compact(f.keys)
	return f
}

func (f fence) isOurs() string { return f.key + " IN ('" + strings.Join(f.keys, "', '") + "')" }

func (f fence) selectKeys() string {
	return "SELECT " + f.key + " FROM " + f.table + " WHERE " + f.isOurs()
}

// transact runs work in a transaction, and commits it if work succeeds.
func (w *Writer) transact(ctx context.Context, work func(context.Context, Tx) error) error {
	return w.blameUsedUpSerial(ctx, w.transactFenced(ctx, work))
}

// transactFenced is the database's Transact. Under a lease, it commits only if no later run
// has started, and keeps one from starting until it has committed.
func (w *Writer) transactFenced(ctx context.Context, work func(context.Context, Tx) error) error {
	lease := couchflow.EnvFrom(ctx).Lease
	if lease.Epoch == 0 {
		return w.db.Transact(ctx, func(tx Tx) error { return work(ctx, tx) })
	}
	// With this limit, the locks of a process that freezes hold up the next one only so long.
	limited, cancel := context.WithTimeout(ctx, lease.Duration)
	defer cancel()
	f := w.fenceOf(lease.Job)
	err := w.db.Transact(limited, func(tx Tx) error {
		if err := work(limited, tx); err != nil {
			return err
		}
		// It comes last, since on some servers the lock makes the batches take turns.
		held, err := tx.SelectText(limited, fmt.Sprintf("%s AND %s = %d%s", f.selectKeys(), f.value, lease.Epoch, w.RowLock))
		if err == nil && len(held) < len(f.keys) {
			return couchflow.ErrFenced
		}
		return err
	})
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		return fmt.Errorf("a transaction may last no longer than the lease, %v; if this recurs, write smaller batches or lengthen the lease: %w", lease.Duration, err)
	}
	return err
}

// raiseFence returns once no write of an earlier run can commit.
func (w *Writer) raiseFence(ctx context.Context, lease couchflow.Lease) error {
	f := w.fenceOf(lease.Job)
	if err := w.ensureCounterTable(ctx, f.counterTable); err != nil {
		return fmt.Errorf("a job under a lease needs it: %w", err)
	}
	err := w.transactFenced(ctx, func(ctx context.Context, tx Tx) error {
		known, err := tx.SelectText(ctx, f.selectKeys())
		for _, key := range f.keys {
			if err == nil && !slices.ContainsFunc(known, func(row Row) bool { return row[0].String == key }) {
				err = tx.ExecText(ctx, f.insert(key, 0))
			}
		}
		if err != nil {
			return err
		}
		return tx.ExecText(ctx, fmt.Sprintf("UPDATE %s SET %s = %d WHERE %s AND %[2]s < %[3]d", f.table, f.value, lease.Epoch, f.isOurs()))
	})
	return w.retryIfRejected(err)
}
