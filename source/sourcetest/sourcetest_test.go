package sourcetest_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source"
	"github.com/couchflow/couchflow/source/sourcetest"
)

// A flawedSource is a slice with every optional interface of a database. It is correct, unless it is given a flaw.
type flawedSource struct {
	*source.Slice
	flaw   string
	isDown bool
	writes int
}

var errDown = errors.New("down")

func (s *flawedSource) write(_ context.Context, changes []couchflow.Change) error {
	s.writes++
	for _, c := range changes {
		if err := s.Add(c); err != nil {
			return err
		}
	}
	return nil
}

func (s *flawedSource) Identify(context.Context) (couchflow.Identity, error) {
	if s.flaw == "counts writes in its identity" {
		return couchflow.Identity{Feed: "slice", Instance: strconv.Itoa(s.writes)}, nil
	}
	return couchflow.Identity{Feed: "slice"}, nil
}

func (s *flawedSource) Version() string {
	if s.flaw == "counts writes in its version" {
		return strconv.Itoa(s.writes)
	}
	return "slice"
}

func (s *flawedSource) DiffersOnlyInFilter(feed string) bool {
	return feed == "slice" || s.flaw == "accepts any feed"
}

func (s *flawedSource) CheckWithoutCheckpoint() error {
	if s.flaw == "always wants a checkpoint" {
		return errors.New("no checkpoint")
	}
	return nil
}

func (*flawedSource) Address() string { return "memory/slice" }

func (*flawedSource) CheckComplete() error { return nil }

func (s *flawedSource) Sequence(position string) string {
	if s.flaw == "gives a later sequence" {
		return "11"
	}
	return position
}

func (s *flawedSource) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	switch s.flaw {
	case "ignores the position":
		req.Position, req.Fingerprint = "", ""
	case "resumes one too late":
		if n, err := strconv.Atoi(req.Position); err == nil {
			req.Position, req.Fingerprint = strconv.Itoa(n+1), ""
		}
	case "ignores the page size":
		req.PageBytes = 0
	}
	feed, err := s.Slice.Open(ctx, req)
	if err != nil && s.flaw == "starts over in silence" {
		feed, err = s.Slice.Open(ctx, couchflow.OpenRequest{})
	}
	flawed := &flawedFeed{Feed: feed, source: s, openCtx: ctx}
	if s.flaw == "refreshes without catching up" {
		return &staleFeed{Feed: flawed}, err
	}
	return flawed, err
}

// A staleFeed answers a refresh with an empty page.
type staleFeed struct {
	couchflow.Feed
	isRefreshed bool
}

func (f *staleFeed) Refresh() { f.isRefreshed = true }

func (f *staleFeed) Next(ctx context.Context) (couchflow.Page, error) {
	if f.isRefreshed {
		return couchflow.Page{CaughtUp: true}, nil
	}
	return f.Feed.Next(ctx)
}

type flawedFeed struct {
	couchflow.Feed
	source  *flawedSource
	openCtx context.Context
	last    []couchflow.Change
}

func (f *flawedFeed) Next(ctx context.Context) (couchflow.Page, error) {
	flaw := f.source.flaw
	switch {
	case f.source.isDown && flaw == "halts in an outage":
		return couchflow.Page{}, couchflow.Fatal(errDown)
	case f.source.isDown:
		return couchflow.Page{}, errDown
	case flaw == "keeps the context of Open":
		ctx = f.openCtx
	case flaw == "reuses its pages":
		clear(f.last)
	}
	page, err := f.Feed.Next(ctx)
	f.last = page.Changes
	switch flaw {
	case "halts when cancelled":
		err = couchflow.Fatal(err)
	case "is always caught up":
		page.CaughtUp = true
	case "leaves out deletes":
		page.Changes = slices.DeleteFunc(page.Changes, func(c couchflow.Change) bool { return c.Op == couchflow.Delete })
	case "reverses its pages":
		slices.Reverse(page.Changes)
	}
	for i := range page.Changes {
		spoil(&page.Changes[i], flaw)
	}
	return page, err
}

func spoil(c *couchflow.Change, flaw string) {
	switch {
	case flaw == "rounds numbers":
		var doc any
		_ = json.Unmarshal(c.Doc, &doc)
		c.Doc, _ = json.Marshal(doc)
	case flaw == "unescapes ids":
		c.ID = strings.ReplaceAll(c.ID, "+", " ")
	case flaw == "has another origin than it says":
		c.Origin = "other"
	case flaw == "gives no sequences":
		c.Seq = ""
	case flaw == "gives empty tombstones" && c.Op == couchflow.Delete:
		c.Doc = []byte(`{}`)
	}
}

func (s *flawedSource) Reread(ctx context.Context, failed couchflow.Change) (couchflow.Change, error) {
	if s.isDown && s.flaw != "takes an outage for a removal" {
		return failed, errDown
	}
	if s.isDown {
		failed.ID = "unknown"
	}
	c, err := s.Slice.Reread(ctx, failed)
	switch {
	case s.flaw == "rereads the old revision":
		c.Rev = failed.Rev
	case s.flaw == "fails for an unknown document" && c.Op == couchflow.Remove:
		err = errors.New("not found")
	}
	return c, err
}

func (s *flawedSource) RereadAll(ctx context.Context, docs []couchflow.Reread, maxBytes int) ([]couchflow.Change, error) {
	var changes []couchflow.Change
	for _, doc := range docs {
		c, err := s.Reread(ctx, doc.Seen)
		if err != nil {
			return nil, err
		}
		maxBytes -= len(c.Doc)
		if maxBytes < 0 && (len(changes) > 0 || s.flaw == "rereads nothing that is too large") {
			break
		}
		changes = append(changes, c)
	}
	if s.flaw == "rereads in its own order" {
		slices.Reverse(changes)
	}
	return changes, nil
}

func (s *flawedSource) List(ctx context.Context, req couchflow.ListRequest) (couchflow.Feed, error) {
	switch s.flaw {
	case "lists from the start":
		req.Position = ""
	case "ignores Since":
		req.Since = ""
	}
	listing, err := s.Slice.List(ctx, req)
	return &flawedListing{listing, s}, err
}

type flawedListing struct {
	couchflow.Feed
	source *flawedSource
}

func (l *flawedListing) Next(ctx context.Context) (couchflow.Page, error) {
	page, err := l.Feed.Next(ctx)
	switch flaw := l.source.flaw; {
	case flaw == "ends a cancelled listing" && err != nil:
		return couchflow.Page{CaughtUp: true}, nil //nolint:nilerr // That is the flaw.
	case flaw == "lists twice":
		page.Changes = append(page.Changes, page.Changes...)
	case flaw == "lists a wrong revision" && len(page.Changes) > 0:
		page.Changes[0].Rev = "1-a"
	case flaw == "chases the writes" && l.source.writes > 1:
		page = couchflow.Page{Changes: make([]couchflow.Change, 1000)}
	}
	return page, err
}

// A flawedShare is a flawedSource that keeps its own position.
type flawedShare struct {
	couchflow.Source
	flaw  string
	saved couchflow.Checkpoint
}

func (s *flawedShare) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	req.Position = s.saved.Position
	if s.flaw == "saves what it has only read" {
		s.saved.Position = "10"
	}
	return s.Source.Open(ctx, req)
}

func (*flawedShare) Load(_ context.Context, job string) (couchflow.Checkpoint, error) {
	return couchflow.Checkpoint{}, fmt.Errorf("%s: %w", job, couchflow.ErrNoCheckpoint)
}

func (s *flawedShare) Save(_ context.Context, c couchflow.Checkpoint) error {
	s.saved = c
	return nil
}

func (s *flawedShare) Holds(couchflow.DocKey) bool { return s.flaw != "holds nothing" }

func newTarget() sourcetest.Target {
	s := &flawedSource{Slice: source.FromSlice([]string{}), flaw: testenv.Flaw()}
	return sourcetest.Target{
		Source: s,
		Write:  s.write,
		Recreate: func() couchflow.Source {
			s.Slice = source.FromSlice([]string{})
			return s
		},
		CutOff: func() func() {
			s.isDown = true
			return func() { s.isDown = false }
		},
	}
}

func TestConformance(t *testing.T) {
	sourcetest.Run(t, func(*testing.T) sourcetest.Target { return newTarget() })
}

func TestConformanceOfAShare(t *testing.T) {
	sourcetest.Run(t, func(*testing.T) sourcetest.Target {
		target := newTarget()
		target.Source = &flawedShare{Source: target.Source, flaw: testenv.Flaw()}
		target.Recreate = nil
		return target
	})
}

func TestSuiteFindsFlaws(t *testing.T) {
	testenv.RequireSuiteFindsFlaws(t, "TestConformance", map[string]string{
		"keeps the context of Open":       "an empty source catches up",
		"is always caught up":             "a feed has every document",
		"has another origin than it says": "a feed has every document",
		"reverses its pages":              "a document ends at its latest state",
		"leaves out deletes":              "a document ends at its latest state",
		"gives empty tombstones":          "a feed that has caught up delivers",
		"rounds numbers":                  "ids and values are exact",
		"unescapes ids":                   "ids and values are exact",
		"ignores the position":            "a resumed feed",
		"resumes one too late":            "a feed resumes after any page",
		"ignores the page size":           "a feed keeps its pages",
		"reuses its pages":                "a page is not changed",
		"gives no sequences":              "each change has its own sequence",
		"halts when cancelled":            "a cancelled wait",
		"halts in an outage":              "an outage is transient",
		"starts over in silence":          "a recreated database",

		"counts writes in its identity":     "the identity does not change",
		"counts writes in its version":      "the version is stable",
		"accepts any feed":                  "another keyspace",
		"always wants a checkpoint":         "a source that starts at the beginning",
		"gives a later sequence":            "a feed that is opened at a sequence",
		"refreshes without catching up":     "a refreshed feed",
		"rereads the old revision":          "rereading gives the present state",
		"fails for an unknown document":     "rereading a document that is gone",
		"takes an outage for a removal":     "rereading in an outage",
		"rereads nothing that is too large": "a bulk reread",
		"rereads in its own order":          "a bulk reread",
		"lists twice":                       "a listing has each live document",
		"lists a wrong revision":            "a listing has each live document",
		"lists from the start":              "a listing resumes",
		"ignores Since":                     "a listing since a position",
		"chases the writes":                 "a listing ends when writes outpace it",
		"ends a cancelled listing":          "a listing that is cut short",
	})
	testenv.RequireSuiteFindsFlaws(t, "TestConformanceOfAShare", map[string]string{
		"holds nothing":               "the only reader",
		"saves what it has only read": "a shared source repeats",
	})
}
