package couch

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

	"github.com/couchflow/couchflow"
)

// Reread returns the present state of a document, or a Remove if the database
// no longer knows it.
func (s *Source) Reread(ctx context.Context, failed couchflow.Change) (couchflow.Change, error) {
	if failed.Origin != s.cfg.Origin {
		return failed, couchflow.Reject(fmt.Errorf("couch: the document came from %q, and this source is %q", failed.Origin, s.cfg.Origin))
	}
	c, found, err := s.current(ctx, failed.ID)
	if err != nil || found {
		return c, err
	}
	c = couchflow.Change{ID: failed.ID, Rev: failed.Rev, Op: couchflow.Remove, Origin: s.cfg.Origin, Keyspace: s.keyspace}
	c.Doc = stub(c)
	return c, nil
}

// current asks the feed for one document. Unlike a plain read, that gives the
// revision of a tombstone, and needs no id in the path.
func (s *Source) current(ctx context.Context, id string) (_ couchflow.Change, found bool, err error) {
	r := request{
		method: http.MethodPost,
		path:   s.path("_changes"),
		query:  url.Values{"filter": {"_doc_ids"}, "include_docs": {"true"}},
		body:   map[string][]string{"doc_ids": {id}},
	}
	resp, err := s.client.do(ctx, r)
	if err != nil {
		return couchflow.Change{}, false, err
	}
	defer func() { _ = resp.Body.Close() }()

	response, changes := newResults(resp.Body, pollBytes, maxRowBytes), s.newPageBuilder(1)
	for end := (*ending)(nil); end == nil; {
		if end, err = response.read(changes.add); err != nil {
			return couchflow.Change{}, false, s.client.wrap(r, err)
		}
	}
	for _, c := range changes.page.Changes {
		switch {
		case c.ID != id:
		case c.Doc == nil:
			return c, false, s.client.wrap(r, fmt.Errorf("the server could not load the body of %q", id))
		default:
			return c, true, nil
		}
	}
	return couchflow.Change{}, false, nil
}

// fillBodies fetches the bodies that the feed left out. A change without one is
// never dropped, and never taken for a delete.
func (s *Source) fillBodies(ctx context.Context, page *couchflow.Page, bodiless []int) error {
	for _, i := range bodiless {
		c := &page.Changes[i]
		fetched, found, err := s.current(ctx, c.ID)
		if err != nil {
			return err
		}
		if !found {
			return fmt.Errorf("couch: the feed lists %q, but the server has no body for it", c.ID)
		}
		fetched.Seq = c.Seq
		*c = fetched
		page.Bytes += len(c.Doc)
	}
	return nil
}
