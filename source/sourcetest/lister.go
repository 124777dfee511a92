package sourcetest

import (
	"context"
	"fmt"
	"maps"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

// A listable is a subject whose source is a Lister.
type listable struct {
	*subject
	lister couchflow.Lister
}

func (s *subject) listableOrSkip() listable {
	s.T.Helper()
	suite.AsOrSkip[couchflow.Rereader](s.Harness, s.Source)
	return listable{s, suite.AsOrSkip[couchflow.Lister](s.Harness, s.Source)}
}

// tryList reads a listing up to its end or its first error. It calls betweenPages, if that is set,
// after each page but the last.
func (l listable) tryList(ctx context.Context, req couchflow.ListRequest, betweenPages func(couchflow.Page)) ([]couchflow.Page, error) {
	l.T.Helper()
	listing, err := l.lister.List(ctx, req)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err := listing.Close(); err != nil {
			l.T.Errorf("Close of a listing: %v", err)
		}
	}()
	var pages []couchflow.Page
	for {
		page, err := listing.Next(ctx)
		if err != nil {
			return pages, err
		}
		pages = append(pages, page)
		if page.CaughtUp {
			return pages, nil
		}
		if betweenPages != nil {
			betweenPages(page)
		}
		l.Must("wait for the end of a listing", l.Ctx.Err())
	}
}

func (l listable) list(req couchflow.ListRequest) []couchflow.Page {
	l.T.Helper()
	pages, err := l.tryList(l.Ctx, req, nil)
	l.Must("List", err)
	return pages
}

// liveDocs returns the last change of each document that the changes leave alive.
func liveDocs(changes []couchflow.Change) map[string]couchflow.Change {
	live := lastByID(changes)
	maps.DeleteFunc(live, func(_ string, c couchflow.Change) bool { return c.Op != couchflow.Upsert })
	return live
}

// expectListed checks that a listing has each document that the feed's changes leave alive once, and no other.
func (l listable) expectListed(listed, inFeed []couchflow.Change) {
	l.T.Helper()
	unlisted := liveDocs(inFeed)
	for _, c := range listed {
		l.checkKey(c)
		want, ok := unlisted[c.ID]
		switch {
		case !ok:
			l.T.Fatalf("the listing has %.40q twice, or should not have it", c.ID)
		case c.Op != couchflow.Upsert || c.Key() != want.Key() || c.Rev != want.Rev:
			l.T.Fatalf("the listing has a %s of %.40q at %s, and the feed an upsert of %.40q at %s", c.Op, c.Key(), c.Rev, want.Key(), want.Rev)
		case len(c.Doc) > 0:
			l.T.Fatalf("the listing has the body of %.40q", c.ID)
		}
		delete(unlisted, c.ID)
	}
	if len(unlisted) > 0 {
		l.T.Fatalf("the listing has left out %d documents", len(unlisted))
	}
}

// fill writes enough documents for several pages, and returns the changes of the feed.
func (l listable) fill() []couchflow.Change {
	l.T.Helper()
	l.write(numbered("doc", manyDocs)...)
	changes, _ := l.readAll()
	l.expectAllWritten(changes)
	return changes
}

func listsLiveDocuments(s *subject) {
	l := s.listableOrSkip()
	l.expectListed(changesOf(l.list(couchflow.ListRequest{})), nil)
	s.writeHistory()
	s.write(withOddIDs(`"n":1`)...)
	inFeed := l.fill()
	l.expectListed(changesOf(l.list(couchflow.ListRequest{})), inFeed)
	// Without a filter, no document is unmatched.
	l.expectListed(changesOf(l.list(couchflow.ListRequest{Unmatched: true})), inFeed)
}

func resumesListing(s *subject) {
	l := s.listableOrSkip()
	inFeed := l.fill()
	pages := l.list(couchflow.ListRequest{})
	if len(pages) == 1 {
		s.T.Skip("the listing has only one page")
	}
	for _, done := range []int{1, len(pages) / 2, len(pages) - 1} {
		rest := l.list(couchflow.ListRequest{Position: pages[done-1].Position})
		l.expectListed(append(changesOf(pages[:done]), changesOf(rest)...), inFeed)
	}
}

func listsSince(s *subject) {
	l := s.listableOrSkip()
	s.write(numbered("old", 10)...)
	_, r := s.readAll()
	since := r.request.Position
	r.stop()
	s.write(deletion("old1"), upsert("old2", `"n":"updated"`), upsert("new", `"n":1`))
	later := r.catchUp()
	s.expectAllWritten(r.changes())
	l.expectListed(changesOf(l.list(couchflow.ListRequest{Since: since})), later)
}

func listsDuringWrites(s *subject) {
	s.listableOrSkip().expectEndDuringWrites(couchflow.ListRequest{})
}

func listsSinceDuringWrites(s *subject) {
	l := s.listableOrSkip()
	_, r := s.readAll()
	r.close()
	l.expectEndDuringWrites(couchflow.ListRequest{Since: r.request.Position})
}

// expectEndDuringWrites fills the source, and adds two documents for each that a listing gives.
func (l listable) expectEndDuringWrites(req couchflow.ListRequest) {
	before := liveDocs(l.fill())
	listed := 0
	pages, err := l.tryList(l.Ctx, req, func(page couchflow.Page) {
		listed += len(page.Changes)
		if listed > 10*manyDocs {
			l.T.Fatalf("a listing of %d documents has not ended after %d", manyDocs, listed)
		}
		if len(page.Changes) > 0 {
			l.write(numbered(fmt.Sprintf("new%d-", listed), 2*len(page.Changes))...)
		}
	})
	l.Must("List", err)
	for _, c := range changesOf(pages) {
		delete(before, c.ID)
	}
	if len(before) > 0 {
		l.T.Errorf("the listing has left out %d documents that did not change", len(before))
	}
}

func listsUntilCancelled(s *subject) {
	l := s.listableOrSkip()
	inFeed := l.fill()
	ctx, cancel := context.WithCancel(s.Ctx)
	defer cancel()
	pages, err := l.tryList(ctx, couchflow.ListRequest{}, func(couchflow.Page) { cancel() })
	if err == nil {
		l.expectListed(changesOf(pages), inFeed)
	} else {
		s.ExpectTransient("a cancelled listing", err)
	}
}
