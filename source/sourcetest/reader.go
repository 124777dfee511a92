package sourcetest

import (
	"context"
	"encoding/json"
	"errors"
	"time"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

const defaultPageBytes = 4 << 20

// A reader follows the source's feed as a pipeline would, and checks each page.
type reader struct {
	s *subject
	// request has the position of the last page.
	request couchflow.OpenRequest
	feed    couchflow.Feed // nil while it is closed
	pages   []couchflow.Page
}

// newReader returns a reader that opens its feed when it is first read.
func (s *subject) newReader(req couchflow.OpenRequest) *reader {
	if req.PageBytes == 0 {
		req.PageBytes = defaultPageBytes
	}
	req.HandOver = func(time.Duration) {} // The source has only one reader.
	r := &reader{s: s, request: req}
	s.T.Cleanup(r.close)
	return r
}

// readAll returns the changes up to the end of the feed, and the reader, which is still open.
func (s *subject) readAll() ([]couchflow.Change, *reader) {
	s.T.Helper()
	r := s.newReader(couchflow.OpenRequest{})
	return r.catchUp(), r
}

func (r *reader) open(ctx context.Context) error {
	if r.feed != nil {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // The feed must outlive this context.
	feed, err := r.s.Source.Open(ctx, r.request)
	if err == nil {
		r.feed = feed
	}
	return err
}

func (r *reader) close() {
	r.s.T.Helper()
	if r.feed == nil {
		return
	}
	if err := r.feed.Close(); err != nil {
		r.s.T.Errorf("Close: %v", err)
	}
	r.feed = nil
}

// stop ends a run. The next read resumes after the last page.
func (r *reader) stop() {
	r.s.T.Helper()
	store, keepsPosition := optional.As[couchflow.CheckpointStore](r.s.Source)
	if !keepsPosition {
		r.close()
		return
	}
	r.s.Must("Save", store.Save(r.s.Ctx, couchflow.Checkpoint{Job: job, Position: r.request.Position, Fingerprint: r.request.Fingerprint, Epoch: 1}))
	r.close()
	saved, err := store.Load(r.s.Ctx, job)
	if !errors.Is(err, couchflow.ErrNoCheckpoint) {
		r.s.Must("Load", err)
	}
	r.request.Position = saved.Position
	r.request.Fingerprint = saved.Fingerprint
}

// tryNext reads a page. After an error it closes the feed, unless the source is shared.
func (r *reader) tryNext(ctx context.Context) (couchflow.Page, error) {
	r.s.T.Helper()
	if err := r.open(ctx); err != nil {
		return couchflow.Page{}, err
	}
	page, err := r.feed.Next(ctx)
	if err != nil {
		if !r.s.isShared() {
			_ = r.feed.Close() // A pipeline only logs this error.
			r.feed = nil
		}
		return couchflow.Page{}, err
	}
	r.s.checkPage(page)
	r.pages = append(r.pages, page)
	if page.Position != "" {
		r.request.Position = page.Position
		r.request.Fingerprint = page.Fingerprint
	}
	return page, nil
}

func (r *reader) next() couchflow.Page {
	r.s.T.Helper()
	page, err := r.tryNext(r.s.Ctx)
	r.s.Must("read the feed", errors.Join(err, r.s.Ctx.Err()))
	return page
}

// catchUp returns the changes up to the next page that has CaughtUp set.
func (r *reader) catchUp() []couchflow.Change {
	r.s.T.Helper()
	var changes []couchflow.Change
	for {
		page := r.next()
		changes = append(changes, page.Changes...)
		if page.CaughtUp {
			return changes
		}
	}
}

// hasRead reports whether the last change that was read of c's document has the same Op as c.
func (r *reader) hasRead(c couchflow.Change) bool {
	last, ok := lastByID(r.changes())[c.ID]
	return ok && last.Op == c.Op
}

// await reads until it has read each of the changes. It allows for transient failures.
func (r *reader) await(changes ...couchflow.Change) {
	r.s.T.Helper()
	for _, c := range changes {
		for !r.hasRead(c) {
			r.s.MustRecover("read the feed", r.readPage)
			r.s.Must("wait for a change", r.s.Ctx.Err())
		}
	}
}

// readPage is tryNext for a caller that wants only the error.
func (r *reader) readPage(ctx context.Context) error {
	r.s.T.Helper()
	_, err := r.tryNext(ctx)
	return err
}

// changes returns all that the reader has read.
func (r *reader) changes() []couchflow.Change { return changesOf(r.pages) }

func changesOf(pages []couchflow.Page) []couchflow.Change {
	var changes []couchflow.Change
	for _, page := range pages {
		changes = append(changes, page.Changes...)
	}
	return changes
}

func (s *subject) isShared() bool {
	_, ok := optional.As[couchflow.SharedSource](s.Source)
	return ok
}

func (s *subject) checkPage(page couchflow.Page) {
	s.T.Helper()
	if !utf8.ValidString(page.Position) || !utf8.ValidString(page.Fingerprint) {
		s.T.Fatalf("the position %.40q or its fingerprint is not UTF-8, so no store could keep it", page.Position)
	}
	for i, err := range page.Rejected {
		s.T.Fatalf("the source has rejected change %d of a page: %v", i, err)
	}
	for _, c := range page.Changes {
		s.checkChange(c)
	}
}

// checkChange checks what holds for each change that has a body.
func (s *subject) checkChange(c couchflow.Change) {
	s.T.Helper()
	s.checkKey(c)
	if !json.Valid(c.Doc) {
		s.T.Fatalf("the body of the %s of %.40q is not JSON: %.100q", c.Op, c.ID, c.Doc)
	}
	if c.Op == couchflow.Upsert {
		return
	}
	if members := s.Parse(c.Doc); members["_id"] != c.ID || members["_rev"] != c.Rev {
		s.T.Fatalf("the body of the %s of %.40q should have its _id and _rev, and is %.100s", c.Op, c.ID, c.Doc)
	}
}

func (s *subject) checkKey(c couchflow.Change) {
	s.T.Helper()
	if c.ID == "" || c.Origin == "" {
		s.T.Fatalf("a change has the id %.40q and the origin %q, and needs both", c.ID, c.Origin)
	}
	if single, ok := optional.As[couchflow.SingleOrigin](s.Source); ok {
		if origin, keyspace := single.Origin(); c.Origin != origin || c.Keyspace != keyspace {
			s.T.Fatalf("a change is from %q in %q, and Origin returns %q in %q", c.Origin, c.Keyspace, origin, keyspace)
		}
	}
}
