package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Reread returns the present state of a document, or a Remove if the database
// no longer knows it, the user cannot see it, or the filter hides it. Only in the last
// case is the Remove Unmatched. In a CouchDB cluster Reread reads from a quorum, and fails
// transiently while the answer is older than failed.Rev, which may be empty.
//
// A tombstone that the filter does not pass loses its body, unless failed is a Remove without
// a revision. [couchflow.Pipeline.Erase] passes such a change, to learn what the source still holds.
func (s *Source) Reread(ctx context.Context, failed couchflow.Change) (couchflow.Change, error) {
	if failed.Origin != s.cfg.Origin {
		return failed, couchflow.Reject(fmt.Errorf("couch: the document came from %q, and this source is %q", failed.Origin, s.cfg.Origin))
	}
	if _, err := s.db.connect(ctx); err != nil {
		return failed, err
	}
	c, err := s.documents.current(ctx, failed, forReplay)
	if err != nil {
		return failed, err
	}
	if c == nil {
		c = new(s.decoder.newRemove(failed.ID, failed.Rev))
		c.Occurrence = failed.Occurrence
	}
	c.Seq = failed.Seq
	return *c, checkDepth(c.Doc)
}

// A documentReader reads documents outside of the feed: the bodies that rows lack, and the
// present state of a document. Its results are changes, with the filter applied.
type documentReader struct {
	db       *database
	filter   *filter
	search   *searcher
	channels *channelChecker
	decoder  *changeDecoder
}

// A readPurpose says why the present state of a document is read.
type readPurpose int

const (
	// forFeed completes a row that the feed has just given, under the present filter.
	forFeed readPurpose = iota
	// forReplay is for a change of any age. No later row will correct a wrong answer.
	forReplay
)

// current returns the change that the feed would give at present for the document of seen,
// which is an earlier change. It returns nil if the server is sure that there is no such document.
func (r *documentReader) current(ctx context.Context, seen couchflow.Change, purpose readPurpose) (*couchflow.Change, error) {
	unfiltered, err := r.db.dialect().current(r, ctx, seen)
	if unfiltered == nil || err != nil {
		return nil, err
	}
	c, err := r.applyFilter(ctx, *unfiltered, seen, purpose)
	if err != nil {
		return nil, err
	}
	if err := r.setOccurrence(ctx, &c, seen); err != nil {
		return nil, err
	}
	return &c, nil
}

// applyFilter returns c, the present state of the document of seen, as the filtered feed would give it.
func (r *documentReader) applyFilter(ctx context.Context, c, seen couchflow.Change, purpose readPurpose) (couchflow.Change, error) {
	isErasure := seen.Op == couchflow.Remove && seen.Rev == ""
	switch {
	case c.Op == couchflow.Remove && c.Rev == "":
		return r.decoder.newRemove(c.ID, seen.Rev), nil
	case c.Op == couchflow.Delete && r.filter.searches() && !isErasure:
		return r.filterTombstone(ctx, c)
	case c.Op != couchflow.Upsert:
		return c, nil
	case purpose == forFeed && c.Rev == seen.Rev && seen.Op == couchflow.Upsert: // The revision has just passed the filter.
		return c, nil
	}
	passes, err := r.passesFilter(ctx, c, purpose)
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

// currentFromQuorum finds the present state of a document on CouchDB.
func (r *documentReader) currentFromQuorum(ctx context.Context, seen couchflow.Change) (*couchflow.Change, error) {
	tree, err := r.db.readTreeAfter(ctx, seen.ID, seen.Rev)
	if err != nil || len(tree) == 0 {
		return nil, err
	}
	var members []string
	if r.db.cfg.AllLeaves {
		members = []string{"_conflicts"}
	}
	c, _ := r.decoder.fromBody(tree.winnerWith(members...))
	c.Occurrence = occurrenceOfLeaves(c.Rev, tree.revs())
	return &c, nil
}

// currentFromGateway finds the present state of a document on Sync Gateway. It does not start
// with the feed, which treats a document that fails to load as one that does not exist.
func (r *documentReader) currentFromGateway(ctx context.Context, seen couchflow.Change) (*couchflow.Change, error) {
	answer, err := r.db.client.readBody(ctx, r.db.bulkGetRequest(couchflow.Change{ID: seen.ID}))
	if err != nil {
		return nil, err
	}
	if c, ok := r.decoder.fromBody(answer); ok && c.ID == seen.ID {
		return &c, nil
	}
	status := gjson.Get(answer, "status").Int()
	if status != http.StatusForbidden && status != http.StatusNotFound {
		return nil, fmt.Errorf("couch: the server could not load the body of %q: status %d: %.200s", seen.ID, status, gjson.Get(answer, "reason").Str)
	}
	// Both statuses can also mean that the document is deleted, which the feed can tell.
	c, err := r.currentFromFeed(ctx, seen.ID)
	if c == nil && status == http.StatusForbidden {
		c = new(r.decoder.newRemove(seen.ID, ""))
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

// currentFromGet finds the present state of a document on Edge Server.
func (r *documentReader) currentFromGet(ctx context.Context, seen couchflow.Change) (*couchflow.Change, error) {
	doc, err := r.db.readWithGet(ctx, seen.ID, seen.Rev)
	c, hasBody := r.decoder.fromBody(doc)
	if err != nil || !hasBody {
		return nil, err
	}
	return &c, nil
}

// getDocument returns a document's body, or "" if there is no such document or revision.
func (db *database) getDocument(ctx context.Context, id string, query url.Values) (string, error) {
	r := getRequest(db.path(db.dialect().documentPath(id)))
	r.query = query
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
