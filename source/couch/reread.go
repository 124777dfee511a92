package couch

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
)

// Reread returns the present state of a document, or a Remove if the database
// no longer knows it, the user cannot see it, or the filter hides it. Only in the last
// case is the Remove Unmatched. In a CouchDB cluster Reread reads from a quorum. If the answer
// lacks the document, or is older than failed.Rev, Reread fails transiently until every copy answers.
//
// A tombstone that the filter does not pass loses its body, unless failed is a Remove without
// a revision. [couchflow.Pipeline.Erase] passes such a change, to learn what the source still holds.
func (s *Source) Reread(ctx context.Context, failed couchflow.Change) (couchflow.Change, error) {
	changes, err := s.RereadAll(ctx, []couchflow.Reread{{Seen: failed}}, 1)
	if err != nil {
		return failed, err
	}
	return changes[0], nil
}

// RereadAll implements [couchflow.BulkRereader]. It asks for up to [Config.FetchSize] documents at
// once. It stops before a document that it fails to read, and fails only if that is the first.
func (s *Source) RereadAll(ctx context.Context, docs []couchflow.Reread, maxBytes int) ([]couchflow.Change, error) {
	release := s.db.client.keepConnections()
	defer release()
	changes := make([]couchflow.Change, 0, len(docs))
	for len(changes) < len(docs) && (maxBytes > 0 || len(changes) == 0) {
		batch, err := s.rereadBatch(ctx, docs[len(changes):], maxBytes)
		changes = append(changes, batch...)
		if err != nil && len(changes) == 0 {
			return nil, err
		}
		if err != nil {
			break
		}
		for _, c := range batch {
			maxBytes -= len(c.Doc)
		}
	}
	return changes, nil
}

// rereadBatch reads as many of the leading documents as suit one request. With an error, it returns
// the changes before the document that has failed.
func (s *Source) rereadBatch(ctx context.Context, docs []couchflow.Reread, maxBytes int) ([]couchflow.Change, error) {
	if origin := docs[0].Seen.Origin; origin != s.cfg.Origin {
		return nil, couchflow.Reject(fmt.Errorf("couch: the document came from %q, and this source is %q", origin, s.cfg.Origin))
	}
	if _, err := s.db.connect(ctx); err != nil {
		return nil, err
	}
	batch := newDocumentBatch(maxBytes)
	for _, doc := range docs[:min(len(docs), s.documents.batchSize(maxBytes))] {
		if doc.Seen.Origin != s.cfg.Origin || batch.has(doc.Seen.ID) {
			break
		}
		batch.add(doc.Seen)
	}
	if err := s.documents.readBatch(ctx, batch); err != nil {
		return nil, err
	}
	changes := make([]couchflow.Change, 0, len(batch.docs))
	for i, doc := range batch.docs {
		c, err := s.rereadResult(ctx, docs[i], doc.present)
		if err != nil {
			return changes, err
		}
		changes = append(changes, c)
	}
	return changes, nil
}

// rereadResult returns the change for a document whose unfiltered state is present, or nil if it is gone.
func (s *Source) rereadResult(ctx context.Context, doc couchflow.Reread, present *couchflow.Change) (couchflow.Change, error) {
	seen := doc.Seen
	if present == nil {
		present = new(s.decoder.newRemove(seen.ID, seen.Rev))
	}
	purpose := forReplay
	if doc.IsListed {
		purpose = forListing
	}
	c, err := s.documents.asInFeed(ctx, *present, seen, purpose)
	if err != nil {
		return c, err
	}
	c.Seq = seen.Seq
	return c, checkDepth(c.Doc)
}

// isErasure reports whether seen comes from [couchflow.Pipeline.Erase].
func isErasure(seen couchflow.Change) bool { return seen.Op == couchflow.Remove && seen.Rev == "" }
