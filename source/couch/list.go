package couch

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"

	"github.com/couchflow/couchflow"
)

// List implements [couchflow.Lister]. On Sync Gateway it lists what the account can read.
//
// Where it must read the feed, its Backlog also counts tombstones and the documents that the filter
// hides. A listing that is resumed, or has over 100,000 documents, can then repeat a document that has
// not changed: after the loss of a node, or if two of its channels were granted at different times.
func (s *Source) List(ctx context.Context, req couchflow.ListRequest) (couchflow.Feed, error) {
	release := s.db.client.keepConnections()
	defer release()
	at, err := parseListPosition(req.Position)
	if err != nil {
		return nil, err
	}
	state, err := s.db.state(ctx)
	if err != nil {
		return nil, err
	}
	pages, err := s.openListing(ctx, req, at, state)
	if err != nil {
		return nil, err
	}
	return &listing{pageLister: pages, releaseConnections: s.db.client.keepConnections()}, nil
}

// openListing chooses between _all_docs, which has each document once and no tombstones, and the feed.
func (s *Source) openListing(ctx context.Context, req couchflow.ListRequest, at listPosition, state databaseState) (pageLister, error) {
	rules := listRules{src: s, wantsUnmatched: req.Unmatched}
	at.Since = cmp.Or(at.Since, parsePosition(req.Since).since)
	// In a cluster _all_docs answers from any copy, even one that is still being filled.
	canListByID := s.db.dialect().hasAllDocs && state.copies <= 1 && !rules.needsServerFilter()
	if at.AfterID != "" || at.Since == "" && canListByID {
		var byID *idListing
		blocked, err := s.db.tryOptional(ctx, func() (err error) {
			byID, err = openIDListing(ctx, rules, at.AfterID)
			return err
		})
		if blocked == nil || at.AfterID != "" {
			return byID, cmp.Or(blocked, err)
		}
	}
	return openFeedListing(ctx, rules, at.Since, state)
}

// A pageLister reads the pages of one listing.
type pageLister interface {
	Next(ctx context.Context) (couchflow.Page, error)
}

// A listing keeps the client's connections open between the pages of its pageLister.
type listing struct {
	pageLister
	releaseConnections func()
}

func (l *listing) Close() error {
	l.releaseConnections()
	return nil
}

// A listPosition is where a listing resumes. At most one of its fields is set.
type listPosition struct {
	// AfterID is the last id that was read from _all_docs.
	AfterID string `json:"after_id,omitempty"`
	// Since is a sequence of the feed.
	Since string `json:"since,omitempty"`
}

func parseListPosition(text string) (p listPosition, err error) {
	if text == "" {
		return p, nil
	}
	if err := json.Unmarshal([]byte(text), &p); err != nil {
		return p, couchflow.Fatal(fmt.Errorf("couch: %.50q is not the position of a listing: %w", text, err))
	}
	return p, nil
}

func (p listPosition) String() string {
	text, _ := json.Marshal(p) // Strings always encode.
	return string(text)
}

// listRules say which documents a listing has, and in what form.
type listRules struct {
	src *Source
	// wantsUnmatched is [couchflow.ListRequest.Unmatched].
	wantsUnmatched bool
}

// needsServerFilter reports whether the listing has the server apply the filter. A listing that
// wants every document can apply a list of ids itself.
func (r listRules) needsServerFilter() bool {
	filter := r.src.filter
	if r.wantsUnmatched {
		return filter.searches() || filter.limitsChannels()
	}
	return filter.runsOnServer(r.src.db.dialect())
}

// appendListed appends the entry for c, if the listing has one. If c is an Upsert, it must have
// passed the part of the filter that the server applies.
func (r listRules) appendListed(entries []couchflow.Change, c couchflow.Change) []couchflow.Change {
	if c.Op == couchflow.Delete {
		return entries
	}
	if c.Unmatched || !r.src.filter.allowsID(c.ID) {
		if !r.wantsUnmatched {
			return entries
		}
		c.Op = couchflow.Remove
		c.Unmatched = true
	}
	c.Doc = nil
	c.Seq = ""
	return append(entries, c)
}
