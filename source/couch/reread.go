package couch

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
)

// Reread returns the present state of a document, or a Remove if the database
// no longer knows it, the user cannot see it, or the filter hides it.
func (s *Source) Reread(ctx context.Context, failed couchflow.Change) (couchflow.Change, error) {
	if failed.Origin != s.cfg.Origin {
		return failed, couchflow.Reject(fmt.Errorf("couch: the document came from %q, and this source is %q", failed.Origin, s.cfg.Origin))
	}
	if _, err := s.connect(ctx); err != nil {
		return failed, err
	}
	c, err := s.current(ctx, failed)
	if err != nil {
		return failed, err
	}
	if c == nil {
		c = new(s.removal(failed.ID, failed.Rev))
	}
	c.Seq = failed.Seq
	return *c, checkDepth(c.Doc)
}

func (s *Source) removal(id, rev string) couchflow.Change {
	c := s.newChange(id)
	c.Rev = rev
	return withStub(c, couchflow.Remove)
}

// current returns what the feed would now say of the document that it once gave
// as seen, or nil if the server is sure that there is no such document.
func (s *Source) current(ctx context.Context, seen couchflow.Change) (*couchflow.Change, error) {
	c, err := s.dialect.Load().current(s, ctx, seen.ID)
	if c == nil || err != nil {
		return nil, err
	}
	if c.Op == couchflow.Remove && c.Rev == "" {
		return new(s.removal(c.ID, seen.Rev)), nil
	}
	if c.Op != couchflow.Upsert {
		return c, nil
	}
	// A revision that the feed gave as live has passed the filter.
	if c.Rev == seen.Rev && seen.Op == couchflow.Upsert && s.cfg.Filter != "" {
		return c, nil
	}
	if passes, err := s.passesFilter(ctx, c.ID); !passes {
		return new(s.removal(c.ID, c.Rev)), err
	}
	return c, nil
}

// passesFilter leaves channels alone, as the feed does: a document that has left
// them is still delivered while the user can read it.
func (s *Source) passesFilter(ctx context.Context, id string) (passes bool, err error) {
	switch {
	case !s.filter.admits(id):
		return false, nil
	case s.filter.selector != nil && !isDesignDoc(id):
		var result struct{ Docs []struct{} }
		query := map[string]any{"selector": map[string]any{"$and": []any{map[string]string{"_id": id}, s.filter.selector}}, "fields": []string{"_id"}, "limit": 1}
		err = s.client.call(ctx, request{method: http.MethodPost, path: s.path("_find"), body: query}, &result)
		return len(result.Docs) > 0, err
	case s.filter.selector == nil && s.cfg.Filter == "":
		return true, nil
	}
	// Only the feed can run a filter function.
	r := get(s.path("_changes"))
	r.query = url.Values{}
	keepTalking(r.query)
	s.filter.apply(&r)
	err = s.eachRow(ctx, r, func(r *row) error {
		if passes = r.id == id; passes {
			return errEnough
		}
		return nil
	})
	return passes, err
}

// currentFromFeed asks the feed for one document. Unlike a plain read, that
// gives the revision of a tombstone, and needs no id in the path.
func (s *Source) currentFromFeed(ctx context.Context, id string) (c *couchflow.Change, err error) {
	r := request{
		method: http.MethodPost,
		path:   s.path("_changes"),
		query:  url.Values{"filter": {"_doc_ids"}, "include_docs": {"true"}, "conflicts": {strconv.FormatBool(s.cfg.AllLeaves)}},
		body:   map[string][]string{"doc_ids": {id}},
	}
	err = s.eachRow(ctx, r, func(r *row) error {
		if r.id != id {
			return nil
		}
		if c = new(s.changeOf(r, true)); c.Doc == nil {
			return fmt.Errorf("the server could not load the body of %q", id)
		}
		return nil
	})
	return c, err
}

// currentFromBulkGet does not start with the feed, which here takes a document
// that it fails to load for one that does not exist.
func (s *Source) currentFromBulkGet(ctx context.Context, id string) (*couchflow.Change, error) {
	var answer string
	if err := s.fetchAsMultipart(ctx, []couchflow.Change{{ID: id}}, func(doc string) bool { answer = doc; return true }); err != nil {
		return nil, err
	}
	if c, ok := s.changeOfBody(answer); ok && c.ID == id {
		return &c, nil
	}
	status := gjson.Get(answer, "status").Int()
	if status != http.StatusForbidden && status != http.StatusNotFound {
		return nil, fmt.Errorf("couch: the server could not load the body of %q: status %d: %.200s", id, status, gjson.Get(answer, "reason").Str)
	}
	// Both can also mean deleted, which the feed can tell.
	c, err := s.currentFromFeed(ctx, id)
	if c == nil && status == http.StatusForbidden {
		c = new(s.removal(id, ""))
	}
	return c, err
}

func (s *Source) currentFromGet(ctx context.Context, id string) (*couchflow.Change, error) {
	doc, err := s.getDocument(ctx, id, nil)
	if c, ok := s.changeOfBody(doc); ok || err != nil {
		return &c, err
	}
	_, err = s.state(ctx) // A missing keyspace gives the same status as a missing document.
	return nil, err
}
