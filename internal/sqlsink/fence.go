package sqlsink

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqltype"
)

// fenceTable has, for each job and table, the epoch of the latest run under a lease.
const fenceTable = "couchflow_epochs"

// A fence spells the statements for one run. Its keys are digests, so they need no binding.
type fence struct {
	table, key, epoch string // quoted
	keys              []string
}

func (w *Writer) fenceOf(job string) fence {
	f := fence{table: w.qualified(w.spellings(fenceTable)[0]), key: w.newName("job_table"), epoch: w.newName("epoch")}
	for _, t := range w.tables {
		f.keys = append(f.keys, fmt.Sprintf("%x", sha256.Sum256([]byte(job+"\x00"+strings.ToLower(t.Name)))))
	}
	slices.Sort(f.keys)
	f.keys = slices.Compact(f.keys)
	return f
}

func (f fence) isOurs() string { return f.key + " IN ('" + strings.Join(f.keys, "', '") + "')" }

func (f fence) selectKeys() string {
	return "SELECT " + f.key + " FROM " + f.table + " WHERE " + f.isOurs()
}

// transact is that of the database. Under a lease, it commits only if no later run has
// started, and keeps one from starting until it has committed.
func (w *Writer) transact(ctx context.Context, work func(context.Context, Tx) error) error {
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
		held, err := tx.SelectText(limited, fmt.Sprintf("%s AND %s = %d%s", f.selectKeys(), f.epoch, lease.Epoch, w.RowLock))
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
	if err := w.ensureFence(ctx, f); err != nil {
		return err
	}
	err := w.transact(ctx, func(ctx context.Context, tx Tx) error {
		known, err := tx.SelectText(ctx, f.selectKeys())
		for _, key := range f.keys {
			if err == nil && !slices.ContainsFunc(known, func(row Row) bool { return row[0].String == key }) {
				err = tx.ExecText(ctx, fmt.Sprintf("INSERT INTO %s (%s, %s) VALUES ('%s', 0)", f.table, f.key, f.epoch, key))
			}
		}
		if err != nil {
			return err
		}
		return tx.ExecText(ctx, fmt.Sprintf("UPDATE %s SET %s = %d WHERE %s AND %[2]s < %[3]d", f.table, f.epoch, lease.Epoch, f.isOurs()))
	})
	if err != nil && couchflow.ClassOf(w.classify(err)) == couchflow.ClassRejected { // Another run has inserted the same row, so try again.
		return errors.New(err.Error())
	}
	return err
}

func (w *Writer) ensureFence(ctx context.Context, f fence) error {
	exists := func() (bool, error) {
		shape, err := w.db.Describe(ctx, w.schemaName(), w.spellings(fenceTable)[0])
		return shape != nil, err
	}
	if isThere, err := exists(); isThere || err != nil {
		return err
	}
	create := fmt.Sprintf("CREATE TABLE %s (%s %s NOT NULL PRIMARY KEY, %s %s NOT NULL)%s", f.table,
		f.key, w.TypeName(sqltype.Declared{Kind: sqltype.Text, Size: 2 * sha256.Size}, 1), f.epoch, w.TypeName(sqltype.Declared{Kind: sqltype.Integer}, 0), w.TableOptions)
	refusal := w.db.Define(ctx, create) // Another job may create it at the same moment.
	if isThere, err := exists(); isThere || err != nil || refusal == nil {
		return err
	}
	return fmt.Errorf("a job under a lease needs it: %w, in: %s", refusal, create)
}
