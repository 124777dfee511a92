package sqlsink

import (
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A loss names the documents of which a table deletes rows that it could have
// updated. The value is true if such a row comes back under its key.
type loss map[couchflow.DocKey]bool

// reconcile updates the stored rows that remain, deletes the others and inserts
// the new ones. It adds the table's loss to those of its parents.
func (t *target) reconcile(w *work, stored Rows, losses map[*rowmap.Table]loss) (removals, writes []step) {
	known, replaced := t.readBack(stored)
	for i, document := range w.documents {
		if t.losesParent(document, losses) {
			replaced[t.ownerPrint(w.current[i])] = true
		}
	}
	if len(replaced) > 0 {
		known = slices.DeleteFunc(known, func(row Row) bool { return replaced[t.fingerprint(row, t.Owner)] })
	}

	remains := make(map[string]bool, len(known))
	for _, row := range known {
		remains[t.fingerprint(row, t.identity)] = false
	}
	buried, newlyBuried := t.sort(w.tombstones, remains)
	updated, inserted := t.sort(w.rows, remains)
	stale := slices.DeleteFunc(known, func(row Row) bool { return remains[t.fingerprint(row, t.identity)] })

	deleted, lost := w.deleted, t.lostByOwner(stale, inserted)
	losses[t.Table] = loss{}
	for i := 0; i < len(w.current) && len(lost)+len(replaced) > 0; i++ {
		owner := t.ownerPrint(w.current[i])
		if replaced[owner] {
			deleted, lost[owner] = append(deleted, w.current[i]), true
		}
		if comesBack, loses := lost[owner]; loses {
			losses[t.Table][w.documents[i]] = comesBack
		}
	}
	for i, row := range stale {
		stale[i] = valuesAt(row, t.address)
	}
	return []step{{t.deleteOwned, deleted}, {t.deleteAt, stale}, {t.mark, w.marked}},
		[]step{{t.bury, buried}, {t.insertBuried, newlyBuried}, {t.upsert, updated}, {t.insert, inserted}}
}

// readBack spreads looked-up rows over the table's columns. One that the writer
// could not have written cannot be addressed either, so all the rows of its owner
// are to be replaced.
func (t *target) readBack(stored Rows) (rows Rows, replaced map[string]bool) {
	replaced = map[string]bool{}
	for _, found := range stored {
		row, readable := make(Row, len(t.columns)), true
		for n, i := range t.identity {
			var err error
			if row[i] = found[n]; row[i].Valid {
				row[i].String, err = t.columns[i].Type.Reread(found[n].String)
			}
			readable = readable && err == nil && (row[i].Valid || n >= len(t.address))
		}
		if rows = append(rows, row); !readable {
			replaced[t.fingerprint(row, t.Owner)] = true
		}
	}
	return rows, replaced
}

// losesParent reports whether rows that remain could refer to one that is being
// deleted. Those that refer to a key which is gone for good do not remain.
func (t *target) losesParent(document couchflow.DocKey, losses map[*rowmap.Table]loss) bool {
	return slices.ContainsFunc(t.Parents, func(parent *rowmap.Table) bool {
		comesBack, loses := losses[parent][document]
		return comesBack || loses && t.ForeignKey == nil
	})
}

// sort tells the rows that are stored from the new ones, and notes that they remain.
func (t *target) sort(rows Rows, remains map[string]bool) (stored, fresh Rows) {
	if len(remains) == 0 {
		return nil, rows
	}
	for _, row := range rows {
		identity := t.fingerprint(row, t.identity)
		if _, isStored := remains[identity]; isStored {
			stored, remains[identity] = append(stored, row), true
		} else {
			fresh = append(fresh, row)
		}
	}
	return stored, fresh
}

// lostByOwner is a loss by the fingerprints of owners.
func (t *target) lostByOwner(stale, inserted Rows) map[string]bool {
	lost, addresses := map[string]bool{}, map[string]bool{}
	for _, row := range stale {
		lost[t.fingerprint(row, t.Owner)], addresses[t.fingerprint(row, t.address)] = false, true
	}
	for i := 0; i < len(inserted) && len(stale) > 0; i++ {
		if addresses[t.fingerprint(inserted[i], t.address)] {
			lost[t.fingerprint(inserted[i], t.Owner)] = true
		}
	}
	return lost
}

// ownerPrint returns the fingerprint that the rows of an owner have for Owner.
func (t *target) ownerPrint(owner Row) string {
	row := make(Row, len(t.columns))
	for n, i := range t.Owner {
		row[i] = owner[n]
	}
	return t.fingerprint(row, t.Owner)
}

func valuesAt(row Row, columns []int) Row {
	values := make(Row, len(columns))
	for n, i := range columns {
		values[n] = row[i]
	}
	return values
}
