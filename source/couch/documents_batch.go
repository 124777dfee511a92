package couch

import "github.com/couchflow/couchflow"

// A documentBatch collects the present states of distinct documents, which may arrive in any order.
// Once their bodies add up to maxBytes, it gives up the documents at its end, but never the first.
type documentBatch struct {
	docs      []batchedDocument
	indexByID map[string]int
	maxBytes  int
	heldBytes int
}

// A batchedDocument is one document of a [documentBatch].
type batchedDocument struct {
	// seen is an earlier change of the document.
	seen couchflow.Change
	// present is the document's state before the filter is applied. It is nil until it has been
	// read, and if there is no such document.
	present *couchflow.Change
}

func (d batchedDocument) size() int {
	if d.present == nil {
		return 0
	}
	return len(d.present.Doc)
}

func newDocumentBatch(maxBytes int) *documentBatch {
	return &documentBatch{indexByID: map[string]int{}, maxBytes: maxBytes}
}

func (b *documentBatch) add(seen couchflow.Change) {
	b.indexByID[seen.ID] = len(b.docs)
	b.docs = append(b.docs, batchedDocument{seen: seen})
}

func (b *documentBatch) has(id string) bool {
	_, found := b.indexByID[id]
	return found
}

// unread returns the ids of the documents that have no state yet.
func (b *documentBatch) unread() (ids []string) {
	for _, doc := range b.docs {
		if doc.present == nil {
			ids = append(ids, doc.seen.ID)
		}
	}
	return ids
}

// put sets the present state of a document, unless the batch does not have that document.
func (b *documentBatch) put(id string, present *couchflow.Change) {
	i, found := b.indexByID[id]
	if !found {
		return
	}
	b.heldBytes -= b.docs[i].size()
	b.docs[i].present = present
	b.heldBytes += b.docs[i].size()
	for last := len(b.docs) - 1; last > 0 && b.heldBytes-b.docs[last].size() >= b.maxBytes; last-- {
		b.heldBytes -= b.docs[last].size()
		delete(b.indexByID, b.docs[last].seen.ID)
		b.docs[last] = batchedDocument{}
		b.docs = b.docs[:last]
	}
}
