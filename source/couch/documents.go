package couch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A documentReader reads documents outside of the feed: the bodies that rows lack, and the
// present state of a document. Its results are changes, with the filter applied.
type documentReader struct {
	db       *database
	filter   *filter
	search   *searcher
	channels *channelChecker
	decoder  *changeDecoder
	// meanBytes is the mean size of the bodies in the last batch, or zero.
	meanBytes atomic.Int64
}

// A readPurpose says why the present state of a document is read.
type readPurpose int

const (
	// forFeed completes a row that the feed has just given, under the present filter.
	forFeed readPurpose = iota
	// forReplay is for a change of any age. No later row will correct a wrong answer.
	forReplay
	// forListing is like forReplay, for an entry that a listing has just given.
	forListing
)

// current returns the change that the feed would give at present for the document of seen,
// which is a row of the feed. It returns nil if the server is sure that there is no such document.
func (r *documentReader) current(ctx context.Context, seen couchflow.Change) (*couchflow.Change, error) {
	batch := newDocumentBatch(1)
	batch.add(seen)
	if err := r.readBatch(ctx, batch); err != nil || batch.docs[0].present == nil {
		return nil, err
	}
	c, err := r.asInFeed(ctx, *batch.docs[0].present, seen, forFeed)
	return &c, err
}

// batchSize returns how many documents to ask for at once, for their bodies to add up to maxBytes.
func (r *documentReader) batchSize(maxBytes int) int {
	fitting := firstLimit
	if mean := int(r.meanBytes.Load()); mean > 0 {
		fitting = max(maxBytes/mean, 0) + 1
	}
	return min(fitting, r.db.cfg.FetchSize)
}

// readBatch reads the present state of the batch's documents.
func (r *documentReader) readBatch(ctx context.Context, batch *documentBatch) error {
	if err := r.db.dialect().current(r, ctx, batch); err != nil {
		return err
	}
	r.meanBytes.Store(int64(batch.heldBytes/len(batch.docs) + 1))
	return nil
}

// asInFeed returns the change that the feed would give for present, the state of the document of seen.
func (r *documentReader) asInFeed(ctx context.Context, present, seen couchflow.Change, purpose readPurpose) (couchflow.Change, error) {
	c, err := r.applyFilter(ctx, present, seen, purpose)
	if err != nil {
		return c, err
	}
	err = r.setOccurrence(ctx, &c, seen)
	return c, err
}

// applyFilter returns c, the present state of the document of seen, as the filtered feed would give it.
func (r *documentReader) applyFilter(ctx context.Context, c, seen couchflow.Change, purpose readPurpose) (couchflow.Change, error) {
	switch {
	case c.Op == couchflow.Remove && c.Rev == "":
		return r.decoder.newRemove(c.ID, seen.Rev), nil
	case c.Op == couchflow.Delete && r.filter.searches() && !isErasure(seen):
		return r.filterTombstone(ctx, c)
	case c.Op != couchflow.Upsert:
		return c, nil
	case purpose != forReplay && c.Rev == seen.Rev && seen.Op == couchflow.Upsert: // The revision has just passed the filter.
		return c, nil
	case purpose == forListing && c.Rev == seen.Rev && seen.Unmatched:
		return asUnmatched(c), nil
	}
	passes, err := r.passesFilter(ctx, c, purpose)
	if purpose != forFeed && errors.Is(err, errOtherRevision) {
		later, laterErr := r.filterLaterRevision(ctx, c)
		if later != nil {
			return *later, nil
		}
		return c, cmp.Or(laterErr, err)
	}
	if err != nil || passes {
		return c, err
	}
	return asUnmatched(c), nil
}

// filterTombstone returns a Delete that keeps its body only if the filter passes the body.
func (r *documentReader) filterTombstone(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	stub := withStubBody(c, couchflow.Delete)
	if len(c.Doc) <= len(stub.Doc) { // The body has no other member.
		return stub, nil
	}
	passes, err := r.search.matches(ctx, c)
	if err != nil || !passes {
		return stub, err
	}
	return c, nil
}

func (r *documentReader) passesFilter(ctx context.Context, c couchflow.Change, purpose readPurpose) (bool, error) {
	switch {
	case !r.filter.allowsID(c.ID):
		return false, nil
	case r.filter.limitsChannels() && purpose == forFeed:
		return r.channels.isStillInChannels(ctx, c)
	case r.filter.limitsChannels():
		return r.channels.isInChannels(ctx, c)
	case r.filter.searches():
		return r.search.matches(ctx, c)
	}
	return true, nil
}

// currentFromQuorum finds the present state of documents on CouchDB.
func (r *documentReader) currentFromQuorum(ctx context.Context, batch *documentBatch) error {
	seenByID := make(map[string]couchflow.Change, len(batch.docs))
	for _, doc := range batch.docs {
		seenByID[doc.seen.ID] = doc.seen
	}
	mayBeBehind := func(id string, tree revisionTree) bool {
		seen := seenByID[id]
		return tree.lacks(seen.Rev) || len(tree) == 0 && !isErasure(seen)
	}
	return r.db.eachCurrentTree(ctx, batch.unread(), mayBeBehind, func(id string, tree revisionTree) { batch.put(id, r.changeOfTree(tree)) })
}

// changeOfTree returns the change of a document's winning revision, or nil if the tree is empty.
func (r *documentReader) changeOfTree(tree revisionTree) *couchflow.Change {
	if len(tree) == 0 {
		return nil
	}
	c, _ := r.decoder.fromBody(tree.winnerWith("_conflicts"))
	c.Occurrence = occurrenceOfLeaves(c.Rev, tree.revs())
	c.IsNew = len(tree) == 1 && isFirstRevision(&c)
	return &c
}

// currentFromGateway finds the present state of documents on Sync Gateway. That server writes a
// body in one way in the feed, and in another in _bulk_get, so the first request is the one from
// which the source's feed gets its bodies.
func (r *documentReader) currentFromGateway(ctx context.Context, batch *documentBatch) error {
	if r.db.cfg.feedHasBodies(r.db.dialect()) {
		if err := r.liveFromFeed(ctx, batch); err != nil {
			return err
		}
	}
	// The feed treats a document that fails to load as one that does not exist, and _bulk_get does not.
	failureByID, err := r.liveFromBulkGet(ctx, batch)
	if err != nil {
		return err
	}
	for _, id := range batch.unread() {
		if !batch.has(id) {
			break
		}
		c, err := r.currentAfterFailure(ctx, id, failureByID[id])
		if err != nil {
			return err
		}
		batch.put(id, c)
	}
	return r.addGatewayConflicts(ctx, batch)
}

// liveFromFeed puts into the batch each document for which Sync Gateway's feed has a live body.
func (r *documentReader) liveFromFeed(ctx context.Context, batch *documentBatch) error {
	req := r.db.docIDsRequest(batch.unread()...)
	req.query.Set("include_docs", "true")
	_, err := r.db.client.eachRow(ctx, req, func(row *row) error {
		if c, ok := r.decoder.fromBody(row.doc); ok && c.Op == couchflow.Upsert && c.ID == row.id {
			c.Occurrence = occurrenceOfSequence(row.sequence())
			batch.put(c.ID, &c)
		}
		return nil
	})
	return err
}

// liveFromBulkGet puts into the batch each of its unread documents for which Sync Gateway's
// _bulk_get has a body. It returns the server's answers for the other documents, by id.
func (r *documentReader) liveFromBulkGet(ctx context.Context, batch *documentBatch) (map[string]string, error) {
	ids := batch.unread()
	if len(ids) == 0 {
		return nil, nil
	}
	return r.readFromBulkGet(ctx, changesWithIDs(ids), func(c couchflow.Change) { batch.put(c.ID, &c) })
}

// readFromBulkGet calls found for each body that Sync Gateway's _bulk_get gives. It returns the
// server's answers for the other documents, by id.
func (r *documentReader) readFromBulkGet(ctx context.Context, wanted []couchflow.Change, found func(couchflow.Change)) (map[string]string, error) {
	failureByID := map[string]string{}
	err := r.fetchAsMultipart(ctx, wanted, func(answer string) bool {
		if c, ok := r.decoder.fromBody(answer); ok {
			found(c)
		} else {
			failureByID[gjson.Get(answer, "id").Str] = answer
		}
		return true
	})
	return failureByID, err
}

// isAboutInvalidID reports whether a failure in Sync Gateway's _bulk_get says that no document can have the id.
func isAboutInvalidID(failure string) bool {
	return gjson.Get(failure, "status").Int() == http.StatusBadRequest && strings.Contains(gjson.Get(failure, "reason").Str, "Invalid doc ID")
}

// loadError returns nil if a failure in Sync Gateway's _bulk_get says that the document is missing,
// deleted or hidden from the account. failure is empty if the reply has left the document out.
func loadError(id, failure string) error {
	status := gjson.Get(failure, "status").Int()
	switch {
	case failure == "":
		return fmt.Errorf("couch: the server's reply says nothing of %q", id)
	case status == http.StatusForbidden, status == http.StatusNotFound, isAboutInvalidID(failure):
		return nil
	}
	return fmt.Errorf("couch: the server could not load the body of %q: status %d: %.200s", id, status, gjson.Get(failure, "reason").Str)
}

// currentAfterFailure finds the state of a document for which Sync Gateway's _bulk_get gave failure, and no body.
func (r *documentReader) currentAfterFailure(ctx context.Context, id, failure string) (*couchflow.Change, error) {
	if err := loadError(id, failure); err != nil || isAboutInvalidID(failure) {
		return nil, err
	}
	// The statuses 403 and 404 can also mean that the document is deleted, which the feed can tell.
	c, err := r.currentFromFeed(ctx, id)
	if c == nil && gjson.Get(failure, "status").Int() == http.StatusForbidden {
		c = new(r.decoder.newRemove(id, ""))
	}
	return c, err
}

// currentFromFeed asks the feed for one document. Unlike a plain read, the feed gives the
// revision of a tombstone.
func (r *documentReader) currentFromFeed(ctx context.Context, id string) (c *couchflow.Change, err error) {
	req := r.db.docIDsRequest(id)
	req.query.Set("include_docs", "true")
	_, err = r.db.client.eachRow(ctx, req, func(row *row) error {
		if row.id != id {
			return nil
		}
		c = new(r.decoder.fromRow(row, true))
		if c.Doc == nil {
			return fmt.Errorf("the server could not load the body of %q", id)
		}
		return nil
	})
	return c, err
}

// currentFromGet finds the present state of documents on Edge Server.
func (r *documentReader) currentFromGet(ctx context.Context, batch *documentBatch) error {
	for i := 0; i < len(batch.docs); i++ { // The batch can shrink.
		seen := batch.docs[i].seen
		doc, err := r.db.readWithGet(ctx, seen.ID, seen.Rev)
		if err != nil {
			return err
		}
		if c, hasBody := r.decoder.fromBody(doc); hasBody {
			batch.put(seen.ID, &c)
		}
	}
	return nil
}

// getDocument returns a document's body, or "" if there is no such document or revision. An empty
// rev asks for the present revision.
func (db *database) getDocument(ctx context.Context, id, rev string) (string, error) {
	r := getRequest(db.path(db.dialect().documentPath(id)))
	if rev != "" {
		r.query.Set("rev", rev)
	}
	reply, err := db.client.read(ctx, r, maxRowBytes)
	doc := strings.TrimSpace(rawjson.TextOf(reply))
	switch {
	case hasStatus(err, http.StatusNotFound):
		return "", nil
	case err == nil && gjson.Get(doc, "_id").Str != id: // Servers differ in how they unescape a path.
		return "", db.client.wrap(r, errors.New("the server answered with another document"))
	}
	return doc, err
}
