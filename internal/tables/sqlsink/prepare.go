package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// Start creates what may be created, except in a dry run, and makes sure that
// the tables fit and are no other origin's. Under a lease, it then shuts out the job's earlier runs.
func (w *Writer) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	w.meter(ctx).declare()
	err := w.prepare(ctx)
	if err == nil && env.Lease.Epoch != 0 {
		err = tableError(fenceTable, w.raiseFence(ctx, env.Lease))
	}
	return w.failure(err)
}

// Check is Start as a dry run.
func (w *Writer) Check(ctx context.Context) error { return w.failure(w.prepare(sqltable.DryRun(ctx))) }

// PendingDDL returns a script of what CreateTables would run now.
func (w *Writer) PendingDDL(ctx context.Context) (string, error) {
	var all []string
	err := w.eachFit(sqltable.DryRun(ctx), func(f *fit, _ *target) (*fit, error) {
		all = append(all, f.ddl...)
		if w.set != nil {
			return f, nil
		}
		stamps := w.stampRowOf(f.target).counterTable
		exists, err := w.tableExists(sqltable.DryRun(ctx), stamps.internalTable)
		if !exists {
			all = append(all, w.createCounterTable(stamps))
		}
		return f, err
	})
	return script(all), w.failure(err)
}

// eachFit inspects the tables, parents first. visit returns the fit as it leaves it.
func (w *Writer) eachFit(ctx context.Context, visit func(f *fit, parent *target) (*fit, error)) error {
	existing := map[*rowmap.Table]*target{}
	for _, t := range w.tables {
		var parent *target
		if t.ForeignKey != nil {
			parent = existing[t.ForeignKey.Parent]
		}
		f, err := w.inspect(ctx, t, parent)
		if err == nil {
			f, err = visit(f, parent)
		}
		if err != nil {
			return err
		}
		if f.shape != nil && !slices.ContainsFunc(f.pick(t.Key), func(c *Column) bool { return c.Type.Name == "" }) {
			existing[t] = f.target
		}
	}
	return nil
}

func (w *Writer) prepare(ctx context.Context) error {
	if err := w.db.Vet(ctx); err != nil {
		return err
	}
	env := couchflow.EnvFrom(ctx)
	var misfits []error
	var fitting []*target
	err := w.eachFit(ctx, func(f *fit, parent *target) (_ *fit, err error) {
		mends := w.opts.CreateTables || w.set == nil && f.shape == nil
		if mends && !env.DryRun && len(f.faults) == 0 && len(misfits) == 0 {
			if f, err = w.mend(ctx, f, parent); err != nil {
				return nil, err
			}
		}
		if err := w.misfit(ctx, f, !mends); err != nil {
			misfits = append(misfits, err)
		} else if len(f.gaps) == 0 {
			if f.unindexed && !mends {
				env.Logger.WarnContext(ctx, "every write will read a whole table, for want of an index", "table", f.Name, "remedy", f.ddl[0])
			}
			fitting = append(fitting, f.target)
			return f, w.adopt(ctx, f.target)
		}
		return f, nil
	})
	if err != nil {
		return err
	}
	if len(misfits) > 0 {
		return errors.Join(misfits...)
	}
	if !env.DryRun {
		if _, err := w.openOwnerTable(ctx, fitting[0]); err != nil {
			return err
		}
	}
	return w.checkOwners(ctx, fitting)
}

// mend runs a fit's DDL. If another process does so at the same moment, some
// statements fail, so a failure counts only if nothing has changed.
func (w *Writer) mend(ctx context.Context, f *fit, parent *target) (*fit, error) {
	for len(f.ddl) > 0 && len(f.faults) == 0 {
		statement := f.ddl[0]
		refusal := w.db.Define(ctx, statement)
		after, err := w.inspect(ctx, f.Table, parent)
		if err != nil {
			return nil, err
		}
		if f = after; slices.Contains(f.ddl, statement) {
			if refusal == nil {
				refusal = couchflow.Fatal(errors.New("it had no effect"))
			} else if refusal = w.classify(refusal); couchflow.ClassOf(refusal) != couchflow.ClassTransient {
				refusal = couchflow.Fatal(refusal)
			}
			return nil, tableError(f.Name, fmt.Errorf("%w, in: %s", refusal, oneLine(statement)))
		}
		if refusal == nil {
			couchflow.EnvFrom(ctx).Logger.InfoContext(ctx, "changed the schema", "statement", oneLine(statement))
		}
	}
	return f, nil
}

func (w *Writer) adopt(ctx context.Context, t *target) error {
	for _, s := range t.usual() {
		if err := w.db.Probe(ctx, s); err != nil {
			return s.Wrap(err)
		}
	}
	if err := w.ensureStampRow(ctx, t); err != nil {
		return err
	}
	w.targets[t.Index].Store(t)
	return nil
}

// reread takes up changes that were made to a table while the sink was running.
func (w *Writer) reread(ctx context.Context, t *rowmap.Table) (*target, error) {
	f, err := w.inspect(ctx, t, nil)
	if err == nil {
		err = w.misfit(ctx, f, true)
	}
	if err == nil {
		err = w.ensureStampRow(ctx, f.target)
	}
	if err != nil {
		return nil, err
	}
	w.targets[t.Index].Store(f.target)
	return f.target, nil
}
