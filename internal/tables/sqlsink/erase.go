package sqlsink

import (
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
)

// erase ignores leases, since any process may erase.
func (s *Sink) erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	if s.progress != nil {
		if err := s.progress.checkSource(ctx); err != nil {
			return couchflow.Erasure{}, err
		}
	}
	targets, err := s.catalog.existingTargets(ctx)
	if err != nil || len(targets) == 0 {
		return couchflow.Erasure{}, err
	}
	docKeys, unreachable, err := s.erasableKeys(ctx, targets, docs)
	if err != nil {
		return couchflow.Erasure{}, err
	}
	effects, err := s.effectTable(ctx, targets)
	if err != nil {
		return couchflow.Erasure{}, err
	}
	if effects != nil {
		unreachable = append(unreachable, "whatever InTx wrote about the documents stays, since an erasure does not call it")
	}
	if s.schema.opts.Couch2pg {
		t := targets[0]
		docKeys[t] = t.includeRowsWithoutSource(docKeys[t])
	}
	erasure := couchflow.Erasure{Unreachable: unreachable}
	err = s.db.Transact(ctx, func(tx Tx) (err error) {
		if err := effects.forget(ctx, tx, docs); err != nil {
			return err
		}
		erasure.Rows, err = deleteAllRows(ctx, tx, targets, docKeys)
		return err
	})
	if err != nil {
		return couchflow.Erasure{}, err
	}
	if note := s.schema.ErasureNote; note != "" {
		erasure.Unreachable = append(erasure.Unreachable, note)
	}
	return erasure, nil
}

// erasableKeys returns the documents' keys in each table. It leaves out a table that belongs to
// another database, whose documents may have the same ids, and returns a note about each such table.
func (s *Sink) erasableKeys(ctx context.Context, targets []*target, docs []couchflow.Change) (map[*target]Rows, []string, error) {
	claims := s.ownership.newClaims(ctx, targets, originsOf(docs), couchflow.EnvFrom(ctx).SourceInstance)
	if err := newOwnerTable(s.db, s.schema, targets[0]).peek(ctx, claims); err != nil {
		return nil, nil, err
	}
	byOrigin := map[string][]couchflow.Change{}
	for _, doc := range docs {
		byOrigin[doc.Origin] = append(byOrigin[doc.Origin], doc)
	}
	docKeys := map[*target]Rows{}
	var unreachable []string
	for _, c := range claims {
		t := c.target
		if err := t.checkIdentifiesRows(); err != nil {
			return nil, nil, err
		}
		if !c.conflicts() {
			docKeys[t] = append(docKeys[t], t.docKeysOf(byOrigin[c.origin])...)
			continue
		}
		hasRows, err := s.schema.tableHasRows(ctx, s.db, t)
		if err != nil {
			return nil, nil, err
		}
		if hasRows {
			unreachable = append(unreachable, fmt.Sprintf("the table %s belongs to another database, %q, and was left alone; "+
				"if documents of %q were ever written there, delete their rows yourself", t.Name, c.owner.Origin, c.origin))
		}
	}
	return docKeys, unreachable, nil
}

// checkIdentifiesRows fails unless the table tells the rows of one document from all other rows.
func (t *target) checkIdentifiesRows() error {
	for _, c := range t.columnsAt(t.DocKey) {
		if !t.has(c.Name) || c.Inexact {
			err := fmt.Errorf("nothing was erased, since the column %s is missing or could take two documents for one", c.Name)
			return couchflow.Fatal(tableError(t.Name, err))
		}
	}
	return nil
}

// docKeysOf returns the keys that the documents have in the table.
func (t *target) docKeysOf(docs []couchflow.Change) (keys Rows) {
	for i := range docs {
		if key := t.docKeyOrNil(&docs[i]); key != nil {
			keys = append(keys, key)
		}
	}
	return keys
}

// deleteAllRows deletes the documents' rows, and returns how many there were. It counts all
// the rows before it deletes any, since a delete may cascade.
func deleteAllRows(ctx context.Context, tx Tx, targets []*target, docKeys map[*target]Rows) (int, error) {
	count := 0
	for _, t := range targets {
		selectKeys := *t.selectDocs
		selectKeys.Returns = selectKeys.Columns // The table may lack the other columns.
		found, err := selectKeys.run(ctx, tx, docKeys[t])
		if err != nil {
			return 0, err
		}
		count += len(found)
	}
	for _, t := range slices.Backward(targets) {
		if _, err := t.deleteDocs.run(ctx, tx, docKeys[t]); err != nil {
			return 0, err
		}
	}
	return count, nil
}
