package sqlsink

import (
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// deletedRows has the documents that lose rows in a table which is otherwise updated in place.
// The value is true if such a row is inserted again under the same key.
type deletedRows map[couchflow.DocKey]bool

// reconcile returns the steps that update the stored rows which remain, delete the other stored
// rows and insert the new rows. stored is what selectDocs found. deleted has the entries of the
// table's parents, and may gain one for this table.
func (t *target) reconcile(w *tableWork, stored Rows, deleted map[*rowmap.Table]deletedRows) (removals, writes []step) {
	// replaced has the documents whose rows are all deleted and inserted again, by fingerprint.
	oldRows, replaced := t.convertStored(stored)
	for i, document := range w.readDocuments {
		if t.losesParentRow(document, deleted) {
			replaced[t.docKeyFingerprint(w.toRead[i])] = true
		}
	}
	if len(replaced) > 0 {
		oldRows = slices.DeleteFunc(oldRows, func(row Row) bool { return replaced[t.fingerprint(row, t.DocKey)] })
	}

	remains := make(map[string]bool, len(oldRows))
	for _, row := range oldRows {
		remains[t.fingerprint(row, t.identity)] = false
	}
	updatedTombstones, insertedTombstones := t.partition(w.tombstones, remains)
	updated, inserted := t.partition(w.rows, remains)
	stale := slices.DeleteFunc(oldRows, func(row Row) bool { return remains[t.fingerprint(row, t.identity)] })

	toDelete := w.toDelete
	if len(stale) > 0 || len(replaced) > 0 {
		deleted[t.Table] = deletedRows{}
		losers := t.documentsLosingRows(stale, inserted)
		for i, docKey := range w.toRead {
			fingerprint := t.docKeyFingerprint(docKey)
			if replaced[fingerprint] {
				toDelete = append(toDelete, docKey)
				losers[fingerprint] = true
			}
			if isReinserted, losesRows := losers[fingerprint]; losesRows {
				deleted[t.Table][w.readDocuments[i]] = isReinserted
			}
		}
	}
	for i, row := range stale {
		stale[i] = pick(row, t.rowKey)
	}
	removals = []step{{t.deleteDocs, toDelete}, {t.deleteRows, stale}}
	for op, docKeys := range w.toSoftDelete {
		if len(docKeys) > 0 {
			softDelete := *t.softDelete
			softDelete.Op = couchflow.Op(op)
			removals = append(removals, step{&softDelete, docKeys})
		}
	}
	writes = []step{{t.upsertTombstone, updatedTombstones}, {t.insertTombstone, insertedTombstones}, {t.upsert, updated}, {t.insert, inserted}}
	return removals, writes
}

// convertStored turns the results of selectDocs into rows of the table's full width. A row that
// the sink could not have written cannot be deleted by its key either, so its document is
// returned in replaced.
func (t *target) convertStored(stored Rows) (rows Rows, replaced map[string]bool) {
	replaced = map[string]bool{}
	for _, found := range stored {
		row := make(Row, len(t.columns))
		isAddressable := true
		for n, i := range t.identity {
			var err error
			row[i] = found[n]
			if row[i].Valid {
				row[i].String, err = t.columns[i].Type.ConvertStored(found[n].String)
			}
			if err != nil || !row[i].Valid && n < len(t.rowKey) {
				isAddressable = false
			}
		}
		rows = append(rows, row)
		if !isAddressable {
			replaced[t.fingerprint(row, t.DocKey)] = true
		}
	}
	return rows, replaced
}

// losesParentRow reports whether rows of the document that remain could refer to a parent row that
// is being deleted. Under a foreign key, rows that refer to a key which is gone for good do not remain.
func (t *target) losesParentRow(document couchflow.DocKey, deleted map[*rowmap.Table]deletedRows) bool {
	return slices.ContainsFunc(t.Parents, func(parent *rowmap.Table) bool {
		isReinserted, losesRows := deleted[parent][document]
		return isReinserted || losesRows && t.ForeignKey == nil
	})
}

// partition separates the rows whose identity is in remains from the new rows. It sets
// remains to true for the former.
func (t *target) partition(rows Rows, remains map[string]bool) (existing, added Rows) {
	if t.InPlace && !t.readsFirst { // Any of the rows may be stored, and the upsert inserts the others.
		return rows, nil
	}
	if len(remains) == 0 {
		return nil, rows
	}
	for _, row := range rows {
		identity := t.fingerprint(row, t.identity)
		if _, isStored := remains[identity]; isStored {
			existing = append(existing, row)
			remains[identity] = true
		} else {
			added = append(added, row)
		}
	}
	return existing, added
}

// documentsLosingRows returns the [deletedRows] for the stale rows, by the documents' fingerprints.
func (t *target) documentsLosingRows(stale, inserted Rows) map[string]bool {
	losers := map[string]bool{}
	staleKeys := map[string]bool{}
	for _, row := range stale {
		losers[t.fingerprint(row, t.DocKey)] = false
		staleKeys[t.fingerprint(row, t.rowKey)] = true
	}
	for _, row := range inserted {
		if len(stale) > 0 && staleKeys[t.fingerprint(row, t.rowKey)] {
			losers[t.fingerprint(row, t.DocKey)] = true
		}
	}
	return losers
}

// docKeyFingerprint returns the fingerprint that a document's rows have in the DocKey columns.
func (t *target) docKeyFingerprint(docKey Row) string {
	row := make(Row, len(t.columns))
	for n, i := range t.DocKey {
		row[i] = docKey[n]
	}
	return t.fingerprint(row, t.DocKey)
}
