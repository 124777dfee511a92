package sqlsink

import (
	"context"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A replacement is the new rows of a document in a table whose rows are deleted and inserted again.
// That would give unchanged rows a new stamp, so a schema that stamps such a table first compares
// the replacements of all its tables with the stored rows.
type replacement struct {
	document couchflow.DocKey
	docKey   Row
	rows     Rows
}

type tableAndDocument struct {
	table    int
	document couchflow.DocKey
}

// findUnchanged returns the value for [plan.unchanged]. It runs before the transaction,
// since a comparison may need a connection of its own.
func (s *Sink) findUnchanged(ctx context.Context, p *plan) (map[tableAndDocument]bool, error) {
	unchanged := map[tableAndDocument]bool{}
	for _, t := range p.targets {
		replacements := p.rounds[0][t.Index].replacements
		if len(replacements) == 0 {
			continue
		}
		isSame, err := s.compareReplacements(ctx, p.targets, t, replacements)
		if err != nil {
			return nil, err
		}
		for i, r := range replacements {
			unchanged[tableAndDocument{t.Index, r.document}] = isSame[i]
		}
	}
	return unchanged, nil
}

// compareReplacements reports, for each replacement, whether t has exactly its rows already.
func (s *Sink) compareReplacements(ctx context.Context, targets []*target, t *target, replacements []replacement) ([]bool, error) {
	docKeys := make(Rows, len(replacements))
	planned := make([]Rows, len(replacements))
	for i, r := range replacements {
		docKeys[i] = r.docKey
		for _, row := range r.rows {
			planned[i] = append(planned[i], slices.Clone(row)) // Normalizing changes the values.
		}
	}
	if err := normalizeOnServer(ctx, s.db, t, planned); err != nil {
		return nil, err
	}
	wanted := make([]*rowSet, len(replacements))
	for i, rows := range planned {
		wanted[i] = newRowSet(t, rows, false)
	}

	reader := newReader(s.db, targets, t, couchflow.DepthContents)
	if t.updatedAt != nil {
		reader.addStamp()
	}
	isSame := slices.Repeat([]bool{true}, len(replacements))
	err := reader.readDocuments(ctx, docKeys, func(i int, row storedRow) {
		isSame[i] = isSame[i] && !row.isSoftDeleted && !row.lacksStamp && wanted[i].remove(row.values)
	})
	for i := range isSame {
		isSame[i] = isSame[i] && wanted[i].count == 0
	}
	return isSame, err
}

// workWithReplacements returns a round's work for t, with the replacements that are needed. Unchanged
// rows are replaced too if their parent rows are. deleted is as for [target.reconcile].
func (p *plan) workWithReplacements(t *target, round int, deleted map[*rowmap.Table]deletedRows) tableWork {
	work := p.rounds[round][t.Index]
	for _, r := range work.replacements {
		if round == 0 && p.unchanged[tableAndDocument{t.Index, r.document}] && !t.losesParentRow(r.document, deleted) {
			continue
		}
		work.toDelete = append(work.toDelete, r.docKey)
		work.rows = append(work.rows, r.rows...)
		if deleted[t.Table] == nil {
			deleted[t.Table] = deletedRows{}
		}
		deleted[t.Table][r.document] = true
	}
	return work
}
