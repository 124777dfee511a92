package sqlsink

import (
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
)

// Erase implements [couchflow.Eraser]. It takes no notice of leases, since any process may erase.
func (w *Writer) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	targets, err := w.existingTargets(ctx)
	if err != nil || len(targets) == 0 {
		return couchflow.Erasure{}, w.failure(err)
	}
	claims, unreachable, err := w.erasableClaims(ctx, targets, docs)
	if err != nil {
		return couchflow.Erasure{}, w.failure(err)
	}
	owners := map[*target]Rows{}
	for _, c := range claims {
		owners[c.target] = append(owners[c.target], c.ownersOf(docs)...)
	}
	erasure := couchflow.Erasure{Unreachable: unreachable}
	err = w.db.Transact(ctx, func(tx Tx) (err error) {
		erasure.Rows, err = w.deleteAllRows(ctx, tx, targets, owners)
		return err
	})
	if err != nil {
		return couchflow.Erasure{}, w.failure(err)
	}
	if w.OldRowsNote != "" {
		erasure.Unreachable = append(erasure.Unreachable, w.OldRowsNote)
	}
	return erasure, nil
}

// erasableClaims returns a claim for each origin of docs on each table, unless the table is
// another origin's, whose documents may have the same ids. It describes those that it leaves out.
func (w *Writer) erasableClaims(ctx context.Context, targets []*target, docs []couchflow.Change) (erasable []claim, unreachable []string, _ error) {
	claims := w.newClaims(ctx, targets, originsOf(docs), couchflow.EnvFrom(ctx).SourceInstance)
	current, err := w.peekOwners(ctx, w.ownerTableBeside(targets[0]), claims)
	if err != nil {
		return nil, nil, err
	}
	for _, c := range claims {
		if err := c.target.checkIdentifiesRows(); err != nil {
			return nil, nil, err
		}
		if !c.conflictsWith(current[c.key]) {
			erasable = append(erasable, c)
			continue
		}
		hasRows, err := w.tableHasRows(ctx, w.db, c.target)
		if err != nil {
			return nil, nil, err
		}
		if hasRows {
			unreachable = append(unreachable, fmt.Sprintf("the table %s belongs to another database, %q, and was left alone; if documents of %q were ever written there, delete their rows yourself",
				c.target.Name, current[c.key].Origin, c.origin))
		}
	}
	return erasable, unreachable, nil
}

// checkIdentifiesRows fails unless the table tells the rows of one document from all others.
func (t *target) checkIdentifiesRows() error {
	for _, c := range t.pick(t.Owner) {
		if findColumn(t.shape, c.Name) < 0 || c.Inexact {
			return couchflow.Fatal(tableError(t.Name, fmt.Errorf("nothing was erased, since the column %s is missing or could take two documents for one", c.Name)))
		}
	}
	return nil
}

// ownersOf returns the values that mark the rows of the claimed origin's documents.
func (c claim) ownersOf(docs []couchflow.Change) (owners Rows) {
	for i := range docs {
		if docs[i].Origin != c.origin {
			continue
		}
		// An id that the table cannot hold has no rows there.
		if owner, err := c.target.owner(&docs[i]); owner != nil && err == nil {
			owners = append(owners, owner)
		}
	}
	return owners
}

// deleteAllRows returns how many rows the owners had. It counts them all before it deletes
// any, since a delete may cascade.
func (w *Writer) deleteAllRows(ctx context.Context, tx Tx, targets []*target, owners map[*target]Rows) (count int, _ error) {
	for _, t := range targets {
		lookUp := *t.lookUp
		lookUp.Returns = lookUp.Columns // The table may lack the other columns.
		for rows := range w.pieces(t, step{&lookUp, owners[t]}) {
			found, err := tx.Select(ctx, &lookUp, rows)
			if err != nil {
				return 0, err
			}
			count += len(found)
		}
	}
	for _, t := range slices.Backward(targets) {
		for rows := range w.pieces(t, step{t.deleteOwned, owners[t]}) {
			if err := tx.Exec(ctx, t.deleteOwned, rows); err != nil {
				return 0, err
			}
		}
	}
	return count, nil
}
