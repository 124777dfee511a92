package couch

import (
	"context"
	"fmt"
	"net/http"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
)

// Reread returns the present state of a document, or a Remove if the database
// no longer knows it, the user cannot see it, or the filter hides it. Only the last
// is Unmatched. In a CouchDB cluster it reads from a quorum, and fails transiently
// while the answer is older than failed.Rev, which may be empty.
//
// A tombstone that the filter does not pass loses its body, unless failed is a Remove
// without a revision. [couchflow.Pipeline.Erase] asks so, to learn what the source still holds.
func (s *Source) Reread(ctx context.Context, failed couchflow.Change) (couchflow.Change, error) {
	if failed.Origin != s.cfg.Origin {
		return failed, couchflow.Reject(fmt.Errorf("couch: the document came from %q, and this source is %q", failed.Origin, s.cfg.Origin))
	}
	if _, err := s.connect(ctx); err != nil {
		return failed, err
	}
	c, err := s.current(ctx, failed, forReplay)
	if err != nil {
		return failed, err
	}
	if c == nil {
		c = new(s.removal(failed.ID, failed.Rev))
		c.Occurrence = failed.Occurrence
	}
	c.Seq = failed.Seq
	return *c, checkDepth(c.Doc)
}

func (s *Source) removal(id, rev string) couchflow.Change {
	c := s.newChange(id)
	c.Rev = rev
	return withStub(c, couchflow.Remove)
}

// A purpose says why the present state of a document is read.
type purpose int

const (
	// forFeed completes a row that the feed has just given, under the present filter.
	forFeed purpose = iota
	// forReplay is for a change of any age. No later row will correct a wrong answer.
	forReplay
)

// current returns what the feed would now say of the document that it once gave
// as seen, or nil if the server is sure that there is no such document.
func (s *Source) current(ctx context.Context, seen couchflow.Change, why purpose) (*couchflow.Change, error) {
	c, err := s.currentUnderFilter(ctx, seen, why)
	if c == nil || err != nil {
		return nil, err
	}
	if err := s.setOccurrence(ctx, c, seen); err != nil {
		return nil, err
	}
	return c, nil
}

func (s *Source) currentUnderFilter(ctx context.Context, seen couchflow.Change, why purpose) (*couchflow.Change, error) {
	c, err := s.dialect.Load().current(s, ctx, seen)
	switch {
	case c == nil || err != nil:
		return nil, err
	case c.Op == couchflow.Remove && c.Rev == "":
		return new(s.removal(c.ID, seen.Rev)), nil
	case c.Op == couchflow.Delete && s.filter.searches() && !isErasure(seen):
		return s.tombstoneUnderFilter(ctx, *c)
	case c.Op != couchflow.Upsert:
		return c, nil
	case why == forFeed && c.Rev == seen.Rev && seen.Op == couchflow.Upsert: // It has just passed the filter.
		return c, nil
	}
	passes, err := s.passesFilter(ctx, *c, why)
	if err != nil {
		return nil, err
	}
	if !passes {
		return new(unmatched(*c)), nil
	}
	return c, nil
}

func isErasure(c couchflow.Change) bool { return c.Op == couchflow.Remove && c.Rev == "" }

// tombstoneUnderFilter leaves a tombstone its body only if the filter passes that.
func (s *Source) tombstoneUnderFilter(ctx context.Context, c couchflow.Change) (*couchflow.Change, error) {
	bare := withStub(c, couchflow.Delete)
	if len(c.Doc) <= len(bare.Doc) { // It has no other member.
		return &bare, nil
	}
	passes, err := s.matchesOnServer(ctx, c)
	if err != nil {
		return nil, err
	}
	if passes {
		return &c, nil
	}
	return &bare, nil
}

func (s *Source) passesFilter(ctx context.Context, c couchflow.Change, why purpose) (bool, error) {
	switch {
	case !s.filter.admits(c.ID):
		return false, nil
	case s.filter.limitsChannels() && why == forFeed:
		return s.isStillInChannels(ctx, c)
	case s.filter.limitsChannels():
		return s.isInChannels(ctx, c)
	case s.filter.searches():
		return s.matchesOnServer(ctx, c)
	}
	return true, nil
}

// currentFromGateway does not start with the feed, which here takes a document
// that it fails to load for one that does not exist.
func (s *Source) currentFromGateway(ctx context.Context, seen couchflow.Change) (*couchflow.Change, error) {
	var answer string
	err := s.fetchAsMultipart(ctx, []couchflow.Change{{ID: seen.ID}}, func(doc string) bool {
		answer = doc
		return true
	})
	if err != nil {
		return nil, err
	}
	if c, ok := s.changeOfBody(answer); ok && c.ID == seen.ID {
		return &c, nil
	}
	status := gjson.Get(answer, "status").Int()
	if status != http.StatusForbidden && status != http.StatusNotFound {
		return nil, fmt.Errorf("couch: the server could not load the body of %q: status %d: %.200s", seen.ID, status, gjson.Get(answer, "reason").Str)
	}
	// Both statuses can also mean deleted, which the feed can tell.
	c, err := s.currentFromFeed(ctx, seen.ID)
	if c == nil && status == http.StatusForbidden {
		c = new(s.removal(seen.ID, ""))
	}
	return c, err
}

// currentFromFeed asks the feed for one document. Unlike a plain read, that
// gives the revision of a tombstone.
func (s *Source) currentFromFeed(ctx context.Context, id string) (c *couchflow.Change, _ error) {
	r := s.rowsOf(id)
	r.query.Set("include_docs", "true")
	_, err := s.eachRow(ctx, r, func(r *row) error {
		if r.id != id {
			return nil
		}
		c = new(s.changeOf(r, true))
		if c.Doc == nil {
			return fmt.Errorf("the server could not load the body of %q", id)
		}
		return nil
	})
	return c, err
}

func (s *Source) currentFromGet(ctx context.Context, seen couchflow.Change) (*couchflow.Change, error) {
	doc, err := s.getDocument(ctx, seen.ID, nil)
	if c, ok := s.changeOfBody(doc); ok || err != nil {
		return &c, err
	}
	_, err = s.state(ctx) // A missing keyspace gives the same status as a missing document.
	return nil, err
}
