package couch

import (
	"context"
	"errors"
	"strconv"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// Asking the filter about a revision takes several requests, so a document that changes all the
// time would never get an answer. Such a document is near the end of the feed, and one read of
// the filtered feed from there gives a later revision together with the filter's verdict.

// errOtherRevision reports that the filter was to be asked about one revision, and the server has another.
var errOtherRevision = errors.New("the server has another revision")

// filterLaterRevision returns a later state of c's document, with the filter applied. It returns
// nil if the server has no later revision, as when the copy that answers is behind.
func (r *documentReader) filterLaterRevision(ctx context.Context, c couchflow.Change) (*couchflow.Change, error) {
	current, end, err := r.db.currentRow(ctx, c.ID)
	generationRead, _ := splitRev(c.Rev)
	generationNow, _ := splitRev(current.rev())
	if err != nil || generationNow <= generationRead {
		return nil, err
	}
	var match *couchflow.Change
	keepMatch := func(found *row) {
		if found.id == c.ID {
			match = new(r.decoder.fromRow(found, true))
		}
	}
	if r.db.dialect().hasShards {
		err = r.readShardsFromRow(ctx, current, end, keepMatch)
	} else {
		err = r.readChannelsFromRow(ctx, current, keepMatch)
	}
	switch {
	case err != nil, match != nil && match.Doc == nil:
		return nil, err
	case match != nil:
		return match, nil
	}
	c.Rev = current.rev()
	return new(asUnmatched(c)), nil
}

// readShardsFromRow reads CouchDB's filtered feed from the row first, in the copies that gave that row.
func (r *documentReader) readShardsFromRow(ctx context.Context, first *row, end trailer, yield func(*row)) error {
	start, isKnownFormat := startBeforeRow(first, end)
	if !isKnownFormat {
		return errOtherRevision
	}
	query := pageQuery{since: start.String(), limit: r.db.cfg.PageSize, isFiltered: true, withBodies: true}
	lastSeq, err := r.search.readToEnd(ctx, query, yield)
	reached, _ := couchseq.Parse(lastSeq)
	if err == nil && !hasAllCopies(reached, start) {
		return errCopyChanged
	}
	return err
}

// readChannelsFromRow reads the live documents of Sync Gateway's filtered feed from the row first.
// It reads them twice, since an error inside the server also ends a page.
func (r *documentReader) readChannelsFromRow(ctx context.Context, first *row, yield func(*row)) error {
	before := strconv.FormatUint(parseGatewaySequence(first.sequence()).seq-1, 10)
	if err := r.db.awaitCache(ctx, before); err != nil {
		return err
	}
	query := pageQuery{since: before, limit: r.db.cfg.PageSize, isFiltered: true, withBodies: true, activeOnly: true}
	if _, err := r.search.readToEnd(ctx, query, yield); err != nil {
		return err
	}
	_, err := r.search.readToEnd(ctx, query, yield)
	return err
}
