package sqlsink

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// Write stores the batch in one transaction. If the rows are much larger than the bodies, it
// uses several transactions, so that memory stays bounded. It never splits a document.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	meter := s.newMeter(ctx)
	defer meter.observeSince(time.Now())

	limit := transactionLimit(ctx, b)
	var failed couchflow.BatchError
	for done := 0; done < len(b.Changes); {
		rest := b.Changes[done:]
		p, err := s.writeLeading(ctx, rest, b.SourceInstance, limit)
		if err == nil && p.changeCount == 0 {
			p, err = s.writeLarge(ctx, rest[0], b.SourceInstance)
		}
		if err != nil {
			err = meter.countFailure(len(rest), s.db.wrap(err))
			if done == 0 || couchflow.ClassOf(err) != couchflow.ClassTransient {
				return err
			}
			// Only the rest is retried, or a batch that outlasts its timeout would never end.
			for i := range rest {
				failed.Add(done+i, err)
			}
			break
		}
		meter.countCommit(p)
		for i, cause := range p.failed.Failed {
			failed.Add(done+i, cause)
		}
		done += p.changeCount
	}
	return failed.Err()
}

// transactionLimit returns the limit for a transaction that several documents share.
func transactionLimit(ctx context.Context, b couchflow.Batch) rowLimit {
	bodyBytes := 0
	for i := range b.Changes {
		bodyBytes += len(b.Changes[i].Doc)
	}
	budget := couchflow.EnvFrom(ctx).MemoryBudget
	wanted := max(budget/4, 2*bodyBytes)
	return rowLimit{bytes: min(wanted, rowmap.DocumentLimit(budget, nil))}
}

// writeLarge stores a document whose rows alone exceed the limit of a shared transaction.
// Only one such document is written at a time.
func (s *Sink) writeLarge(ctx context.Context, c couchflow.Change, instance string) (*plan, error) {
	limit, release, err := s.admitLarge(ctx, c)
	if err != nil {
		return nil, err
	}
	defer release()
	return s.writeLeading(ctx, []couchflow.Change{c}, instance, limit)
}

// admitLarge waits until no other large document is in memory, and returns the limit for this one.
func (s *Sink) admitLarge(ctx context.Context, c couchflow.Change) (limit rowLimit, release func(), err error) {
	select {
	case s.largeSlot <- struct{}{}:
	case <-ctx.Done():
		return rowLimit{}, nil, ctx.Err()
	}
	limit = rowLimit{bytes: rowmap.DocumentLimit(couchflow.EnvFrom(ctx).MemoryBudget, c.Doc), rejects: true}
	return limit, func() { <-s.largeSlot }, nil
}

// writeLeading stores in one transaction as many of the changes as limit allows, which may be none.
func (s *Sink) writeLeading(ctx context.Context, changes []couchflow.Change, instance string, limit rowLimit) (*plan, error) {
	if s.progress != nil {
		if err := s.progress.checkStopped(ctx, s.db); err != nil {
			return nil, err
		}
	}
	p, err := s.plan(ctx, changes, limit)
	if err != nil || !p.hasWork() {
		return p, err
	}
	effects, err := s.effectTable(ctx, p.targets)
	if err != nil {
		return nil, err
	}
	changes = changes[:p.changeCount]
	unchanged, err := s.findUnchanged(ctx, p)
	if err != nil {
		return nil, err
	}
	claims := s.ownership.newClaims(ctx, p.targets, originsOf(changes), instance)
	write := func(ctx context.Context, tx Tx) error {
		// Only now, under the lock on their owners, is it known which other jobs write the tables.
		if keep := newKeepRule(ctx, claims); p.removesUnmatched && keep.otherJobs != nil {
			s.ownership.logKeptRows(ctx, keep)
			p = newPlan(s.schema, p.targets, changes, limit, keep, nil)
		}
		p.unchanged = unchanged
		return s.apply(ctx, tx, p, effects)
	}
	err = s.ownership.transact(ctx, claims, write)
	if s.db.isRejection(err) && s.schema.keepsHistory() {
		// Another writer may have just recorded a change of one of the documents, and taken its number.
		err = s.ownership.transact(ctx, claims, write)
	}
	// Some servers report an exhausted serial column as a duplicate key or as a value out
	// of range, which would pass for the fault of every new document.
	if s.db.isRejection(err) {
		if serialErr := s.catalog.checkSerials(ctx); serialErr != nil {
			return nil, serialErr
		}
	}
	return p, err
}

// plan converts changes to rows. If a value does not fit its column, plan reads that
// table again, since someone may have widened the column to take the value.
func (s *Sink) plan(ctx context.Context, changes []couchflow.Change, limit rowLimit) (*plan, error) {
	targets, err := s.catalog.targets(ctx)
	if err != nil {
		return nil, err
	}
	keep := newKeepRule(ctx, nil)
	p := newPlan(s.schema, targets, changes, limit, keep, driftReportFrom(ctx))
	isStale := false
	for cached := range p.tooNarrow {
		reloaded, err := s.catalog.reload(ctx, cached.Table)
		if err != nil {
			return nil, err
		}
		if !reflect.DeepEqual(reloaded.info, cached.info) {
			targets[cached.Index] = reloaded
			isStale = true
		}
	}
	if isStale {
		p = newPlan(s.schema, targets, changes, limit, keep, driftReportFrom(ctx))
	}
	return p, nil
}

// A step is a statement with its rows. A step without rows is not run.
type step struct {
	statement *Statement
	rows      Rows
}

// apply runs a plan's statements, and then the hook unless effects is nil.
func (s *Sink) apply(ctx context.Context, tx Tx, p *plan, effects *effectTable) error {
	hook, err := beginHookCall(ctx, tx, effects, p)
	if err != nil {
		return err
	}
	if err := p.resolveHistory(ctx, tx, hook); err != nil {
		return err
	}
	stampers, err := newStampers(ctx, tx, s.catalog, p)
	if err != nil {
		return err
	}
	for n := range p.rounds {
		steps, err := p.stepsOf(ctx, tx, n)
		if err != nil {
			return err
		}
		for _, step := range steps {
			if len(step.rows) == 0 {
				continue
			}
			if _, err := stampers.withStamp(step.statement).run(ctx, tx, step.rows); err != nil {
				return err
			}
		}
		if err := hook.afterRound(ctx, tx, n); err != nil {
			return err
		}
	}
	// The hook comes before the turn, in which a transaction must wait for no other.
	if err := hook.finish(ctx, tx); err != nil {
		return err
	}
	return stampers.takeTurns(ctx, tx)
}

// stepsOf returns the steps of one round, in order. Deletes go first, since they may free values
// that the new rows need. Children are deleted before their parents, and written after them.
func (p *plan) stepsOf(ctx context.Context, tx Tx, round int) ([]step, error) {
	var removals, writes []step
	deleted := map[*rowmap.Table]deletedRows{}
	for _, t := range p.targets {
		work := p.workWithReplacements(t, round, deleted)
		stored, err := t.selectDocs.run(ctx, tx, work.toRead)
		if err != nil {
			return nil, err
		}
		tableRemovals, tableWrites := t.reconcile(&work, stored, deleted)
		removals = slices.Insert(removals, 0, tableRemovals...)
		writes = append(writes, tableWrites...)
	}
	return append(removals, writes...), nil
}
