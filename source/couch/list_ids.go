package couch

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// An idListing lists CouchDB's documents from _all_docs, in the order of their ids.
type idListing struct {
	rules   listRules
	afterID string // the last id that was read
	// lastID was the last id when the listing was opened. The listing ends there, or a slow
	// reader would never get to the end of a database whose new ids keep rising.
	lastID string
}

func openIDListing(ctx context.Context, rules listRules, afterID string) (*idListing, error) {
	db := rules.src.db
	r := db.allDocsRequest(1)
	r.query.Set("descending", "true")
	rows, _, err := db.client.readRows(ctx, r)
	if err != nil {
		return nil, err
	}
	l := &idListing{rules: rules, afterID: afterID}
	if len(rows) > 0 {
		l.lastID = strings.Clone(rows[0].id)
	}
	return l, nil
}

func (db *database) allDocsRequest(limit int) request {
	r := getRequest(db.path("_all_docs"))
	r.query.Set("limit", strconv.Itoa(limit))
	r.query.Set("buffer_response", "true")
	r.noCache = true
	return r
}

func (l *idListing) Next(ctx context.Context) (couchflow.Page, error) {
	src := l.rules.src
	// A page starts with the last document of the page before, unless that has been deleted.
	limit := src.cfg.PageSize + 1
	r := src.db.allDocsRequest(limit)
	if l.afterID != "" {
		r.query.Set("startkey", rawjson.Quote(l.afterID))
	}
	var page couchflow.Page
	rows := 0
	reachedID := l.afterID
	end, err := src.db.client.eachRow(ctx, r, func(doc *row) error {
		rows++
		if doc.id == l.afterID {
			return nil
		}
		c := src.decoder.newChange(doc.id)
		c.Rev = strings.Clone(gjson.Get(doc.value, "rev").Str)
		page.Changes = l.rules.appendListed(page.Changes, c)
		reachedID = c.ID
		return nil
	})
	if err != nil {
		return couchflow.Page{}, err
	}
	if end.TotalRows == nil {
		return couchflow.Page{}, src.db.client.wrap(r, errors.New("the response has no total_rows"))
	}
	if end.Offset != nil {
		page.Backlog = max(*end.TotalRows-*end.Offset-int64(rows), 0)
		page.BacklogKnown = true
	}
	page.CaughtUp = reachedID >= l.lastID
	if rows < limit && !page.CaughtUp && page.Backlog > 0 {
		return couchflow.Page{}, src.db.client.wrap(r, cutShortError(rows, page.Backlog))
	}
	if rows < limit || page.CaughtUp {
		markAsLast(&page)
	}
	l.afterID = reachedID
	page.Position = listPosition{AfterID: reachedID}.String()
	return page, nil
}

// markAsLast makes page the last of its listing.
func markAsLast(page *couchflow.Page) {
	page.CaughtUp = true
	page.Backlog = 0
	page.BacklogKnown = true
}

// cutShortError describes a page that is not full, although the server has more rows.
func cutShortError(rows int, left int64) error {
	return fmt.Errorf("the listing was cut short: a page ended after %d rows, with %d left", rows, left)
}
