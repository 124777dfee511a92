package sqlsink

import (
	"context"
	"slices"

	"github.com/couchflow/couchflow"
)

// An idWindow remembers the ids on one page of a table. A child table mostly has the ids of its
// parent in the same order, and a page of the parent costs far less than a lookup of as many ids.
type idWindow struct {
	*reader
	origin string
	ids    map[string]bool
}

// dropStored returns the documents that the window cannot show to be in the table. If it
// lacks any, it moves once, to begin after the first of those.
func (w *idWindow) dropStored(ctx context.Context, docs []listedDoc) ([]listedDoc, error) {
	column := &w.columns[w.DocKey[0]].Type
	keyOf := func(doc listedDoc) Row { return w.docKeyOrNil(&couchflow.Change{ID: doc.id, Origin: w.origin}) }
	isStored := func(doc listedDoc) bool {
		key := keyOf(doc)
		return key != nil && w.ids[column.Normalize(key[0].String)]
	}
	docs = slices.DeleteFunc(docs, isStored)
	if len(docs) == 0 || keyOf(docs[0]) == nil {
		return docs, nil
	}
	rows, err := w.readPage(ctx, w.origin, keyOf(docs[0])[0])
	w.ids = make(map[string]bool, len(rows))
	for _, row := range rows {
		w.ids[column.Normalize(row.values[w.DocKey[0]].String)] = true
	}
	return slices.DeleteFunc(docs, isStored), err
}
