package sqlsink

import (
	"context"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// Write stores the batch in one transaction. If its rows are much larger than its bodies,
// it takes several, so that memory stays bounded. A document is always in one.
func (w *Writer) Write(ctx context.Context, b couchflow.Batch) error {
	meter := w.meter(ctx)
	began := time.Now()
	defer func() { meter.took(time.Since(began)) }()

	limit := transactionLimit(ctx, b)
	var refused couchflow.BatchError
	for done := 0; done < len(b.Changes); {
		rest := b.Changes[done:]
		p, err := w.writeLeading(ctx, rest, b.SourceInstance, limit)
		if err == nil && p.changes == 0 {
			p, err = w.writeLarge(ctx, rest[0], b.SourceInstance)
		}
		if err != nil {
			err = meter.failed(len(rest), w.failure(err))
			if done == 0 || couchflow.ClassOf(err) != couchflow.ClassTransient {
				return err
			}
			// Were the whole batch repeated, one that outlasts its timeout would never end.
			for i := range rest {
				refused.Add(done+i, err)
			}
			break
		}
		meter.committed(p.changes, p)
		for i, cause := range p.refused.Failed {
			refused.Add(done+i, cause)
		}
		done += p.changes
	}
	return refused.Err()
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

// writeLeading stores in one transaction as many of the changes as limit allows, which may be none.
func (w *Writer) writeLeading(ctx context.Context, changes []couchflow.Change, instance string, limit rowLimit) (*plan, error) {
	p, err := w.plan(ctx, changes, limit)
	if err != nil || !p.hasWork() {
		return p, err
	}
	claims := w.newClaims(ctx, p.targets, originsOf(changes[:p.changes]), instance)
	err = w.transactAsOwner(ctx, claims, func(ctx context.Context, tx Tx, otherJobs map[string][]string) error {
		p = w.sparingOtherJobs(ctx, p, changes[:p.changes], limit, otherJobs)
		return w.apply(ctx, tx, p)
	})
	return p, err
}

// writeLarge stores a document whose rows alone pass the limit of a shared transaction.
// Such documents take turns.
func (w *Writer) writeLarge(ctx context.Context, c couchflow.Change, instance string) (*plan, error) {
	select {
	case w.largeTurn <- struct{}{}:
		defer func() { <-w.largeTurn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	limit := rowLimit{bytes: rowmap.DocumentLimit(couchflow.EnvFrom(ctx).MemoryBudget, c.Doc), rejects: true}
	return w.writeLeading(ctx, []couchflow.Change{c}, instance, limit)
}
