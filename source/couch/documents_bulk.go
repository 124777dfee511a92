package couch

import (
	"context"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// fillBodies fetches bodies that the feed left out, until they add up to pageBytes. It returns
// how many of the page's first changes have a body. A change without a body is never dropped,
// and never taken for a delete.
func (r *documentReader) fillBodies(ctx context.Context, b *pageBuilder, pageBytes int) (ready int, err error) {
	changes := b.page.Changes
	fetchedBytes := 0
	lacksBody := func(c couchflow.Change) bool { return c.Doc == nil }
	replace := func(i int, c couchflow.Change) (wantsMore bool) {
		c.Seq = changes[i].Seq
		changes[i] = c
		fetchedBytes += len(c.Doc)
		return fetchedBytes < pageBytes
	}
	first := slices.IndexFunc(changes, lacksBody)
	switch {
	case first < 0:
		return len(changes), nil
	case r.db.cfg.AllLeaves: // The row's revision need not be the winner, so a bulk read is of no use.
		b.bulkFetched = len(changes)
	case first >= b.bulkFetched: // Otherwise the page still holds bodies from the last bulk read.
		b.bulkFetched, err = r.fetchInBulk(ctx, changes, replace)
		if err != nil {
			return 0, err
		}
	}
	// Whatever the reason that a revision did not come, the document's present state can replace it.
	for i := first; i < b.bulkFetched && (i == first || fetchedBytes < pageBytes); i++ {
		if !lacksBody(changes[i]) {
			continue
		}
		c, err := r.current(ctx, changes[i])
		if err != nil {
			return 0, err
		}
		if c == nil {
			return 0, fmt.Errorf("couch: the feed lists %q, but the server has no body for it", changes[i].ID)
		}
		replace(i, *c)
	}
	if ready := slices.IndexFunc(changes, lacksBody); ready >= 0 {
		return ready, nil
	}
	return len(changes), nil
}

// fetchInBulk asks for the first changes that lack a body. It passes each result to replace, for
// as long as replace returns true. It returns the index up to which the server has answered.
func (r *documentReader) fetchInBulk(ctx context.Context, changes []couchflow.Change, replace func(int, couchflow.Change) bool) (int, error) {
	var answered int
	var indexes []int
	var wanted []couchflow.Change
	for i := 0; i < len(changes) && len(wanted) < r.db.cfg.FetchSize; i++ {
		if changes[i].Doc != nil {
			continue
		}
		answered = i + 1
		if changes[i].Op == couchflow.Upsert || changes[i].Unmatched { // A Remove that is in doubt needs the present state instead.
			indexes = append(indexes, i)
			wanted = append(wanted, changes[i])
		}
	}
	if len(wanted) == 0 {
		return answered, nil
	}
	err := r.db.dialect().fetch(r, ctx, wanted, func(doc string) bool {
		c, ok := r.decoder.fromBody(doc)
		n := slices.IndexFunc(indexes, func(i int) bool { return changes[i].Doc == nil && changes[i].ID == c.ID && changes[i].Rev == c.Rev })
		if !ok || n < 0 {
			return true
		}
		i := indexes[n]
		c.Occurrence = changes[i].Occurrence
		c.IsNew = changes[i].IsNew
		if changes[i].Unmatched && c.Op == couchflow.Upsert {
			c = asUnmatched(c)
		}
		wantsMore := replace(i, c)
		if !wantsMore {
			answered = i + 1
		}
		return wantsMore
	})
	return answered, err
}

// bulkGetRequest returns a request for the ID and Rev of each change. An empty Rev asks for
// the present revision. The ids go in the body, where they need no escaping.
func (db *database) bulkGetRequest(wanted ...couchflow.Change) request {
	type entry struct {
		ID  string `json:"id"`
		Rev string `json:"rev,omitempty"`
	}
	entries := make([]entry, len(wanted))
	for i, c := range wanted {
		entries[i] = entry{c.ID, c.Rev}
	}
	return postRequest(db.path("_bulk_get"), map[string]any{"docs": entries})
}

// changesWithIDs returns changes that ask [database.bulkGetRequest] for the present revisions.
func changesWithIDs(ids []string) []couchflow.Change {
	changes := make([]couchflow.Change, len(ids))
	for i, id := range ids {
		changes[i].ID = id
	}
	return changes
}

// fetchAsJSON fetches bodies from CouchDB, with _conflicts. _bulk_get does not add that member,
// so the request asks for every leaf of a document that may have several.
func (r *documentReader) fetchAsJSON(ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error {
	asked := slices.Clone(wanted)
	revByID := make(map[string]string, len(wanted))
	for i, c := range wanted {
		revByID[c.ID] = c.Rev
		if c.Occurrence != "" || r.filter.searches() { // A filtered feed lists no leaves.
			asked[i].Rev = ""
		}
	}
	_, err := r.db.client.eachRow(ctx, r.db.bulkGetRequest(asked...), func(result *row) error {
		tree, loadErr := treeOf(result)
		if loadErr != nil || len(tree) == 0 {
			return nil //nolint:nilerr // The caller reads the present state of a document that got no body.
		}
		doc, err := r.db.bodyWithConflicts(ctx, result.id, revByID[result.id], tree)
		if err == nil && !found(doc) {
			return errStopRows
		}
		return err
	})
	return err
}

// fetchAsMultipart fetches bodies from Sync Gateway. It also passes the errors of single
// documents to found, as objects without a _rev.
func (r *documentReader) fetchAsMultipart(ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error {
	return r.db.client.eachBody(ctx, r.db.bulkGetRequest(wanted...), found)
}

// fetchSingly fetches bodies from a server without _bulk_get.
func (r *documentReader) fetchSingly(ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error {
	const concurrency = 4
	for chunk := range slices.Chunk(wanted, concurrency) {
		docs := make([]string, len(chunk))
		group, ctx := errgroup.WithContext(ctx)
		for i, c := range chunk {
			group.Go(func() error {
				return driverutil.CallRecovering(ctx, func() (err error) {
					docs[i], err = r.db.getDocument(ctx, c.ID, c.Rev)
					return err
				})
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		for _, doc := range docs {
			if !found(doc) {
				return nil
			}
		}
	}
	return nil
}

// eachPart calls found for the JSON parts of a multipart body, for as long as found returns true.
// A document with attachments is a nested multipart, whose first part is the JSON.
func eachPart(contentType string, body io.Reader, found func(doc string) bool) error {
	parts := multipartReader(contentType, body)
	if parts == nil {
		return fmt.Errorf("the reply is %.50q, not multipart", contentType)
	}
	for {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // A wrapped EOF means that the reply was cut short.
			return nil
		}
		if err == nil {
			if nested := multipartReader(part.Header.Get("Content-Type"), part); nested != nil {
				part, err = nested.NextRawPart()
			}
		}
		if err != nil {
			return unexpectedIfEOF(err)
		}
		doc, err := readAtMost(part, maxRowBytes)
		if err != nil || !found(rawjson.TextOf(doc)) {
			return err
		}
	}
}

// multipartReader returns a reader of the parts of body, or nil if contentType is not multipart.
func multipartReader(contentType string, body io.Reader) *multipart.Reader {
	if !strings.HasPrefix(contentType, "multipart/") {
		return nil
	}
	_, params, _ := mime.ParseMediaType(contentType) // Without a boundary, the reader fails.
	return multipart.NewReader(body, params["boundary"])
}
