package sqlsink

import (
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
)

// IsEmpty implements [couchflow.EmptyChecker]. A row of any origin counts, since finding
// those of one could take a scan.
func (w *Writer) IsEmpty(ctx context.Context) (bool, error) {
	targets, err := w.existingTargets(ctx)
	if err != nil {
		return false, w.failure(err)
	}
	for _, t := range targets {
		if hasRows, err := w.tableHasRows(ctx, w.db, t); hasRows || err != nil {
			return false, w.failure(err)
		}
	}
	return true, nil
}

// existingTargets returns the tables that exist, parents first, whether or not they fit.
func (w *Writer) existingTargets(ctx context.Context) ([]*target, error) {
	var targets []*target
	for _, t := range w.tables {
		f, err := w.inspect(sqltable.DryRun(ctx), t, nil)
		if err != nil {
			return nil, err
		}
		if f.shape != nil {
			targets = append(targets, f.target)
		}
	}
	return targets, nil
}

func (w *Writer) tableHasRows(ctx context.Context, db selector, t *target) (bool, error) {
	rows, err := db.SelectText(ctx, "SELECT 1 FROM "+t.quoted+w.FirstRowOnly)
	return len(rows) > 0, tableError(t.Name, err)
}

const keptForOtherJobs = "documents that stop matching stay in the tables, since other jobs write the same database there"

// noteOtherJobs sets the warning of a job that starts, if its removals will be skipped.
func (w *Writer) noteOtherJobs(ctx context.Context, owners ownerTable, claims []claim, current map[string]owner) error {
	i := slices.IndexFunc(claims, func(c claim) bool {
		return current[c.key].Origin == c.origin && len(c.otherJobs(current[c.key])) > 0
	})
	if i < 0 || couchflow.EnvFrom(ctx).Unmatched != "" {
		w.otherJobsWarning.Store(nil)
		return nil
	}
	shared := claims[i]
	recorded := current[shared.key]
	occupied, err := w.occupiedTables(ctx, w.db, claims)
	if err != nil {
		return err
	}
	if len(occupied) == 0 && !shared.isRecordedIn(recorded) { // Its first write will forget the other jobs.
		w.otherJobsWarning.Store(nil)
		return nil
	}
	warning := fmt.Sprintf("%s; if the jobs %q are gone, run: %s", keptForOtherJobs, shared.otherJobs(recorded), owners.releaseStatement(shared))
	w.otherJobsWarning.Store(&warning)
	return nil
}

// sparingOtherJobs returns p without the removals of unmatched documents that another job
// may have stored. What this job's filter refuses, that job's filter may select.
func (w *Writer) sparingOtherJobs(ctx context.Context, p *plan, changes []couchflow.Change, limit rowLimit, otherJobs map[string][]string) *plan {
	isSpared := func(c *couchflow.Change) bool { return c.Unmatched && len(otherJobs[c.Origin]) > 0 }
	i := slices.IndexFunc(changes, func(c couchflow.Change) bool { return isSpared(&c) })
	env := couchflow.EnvFrom(ctx)
	if i < 0 || env.Unmatched == couchflow.RemoveUnmatched {
		return p
	}
	if _, hasWarned := w.warnedOfOtherJobs.LoadOrStore(env.Job, true); !hasWarned {
		env.Logger.WarnContext(ctx, keptForOtherJobs,
			"other_jobs", otherJobs[changes[i].Origin], "remedy", "if those jobs are gone, delete the tables' rows from "+ownersTable)
	}
	return w.newPlan(p.targets, changes, limit, isSpared)
}
