package couch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// fillBodies fetches bodies that the feed left out, until they make a page, and
// returns how many of the first changes are now whole. A change without a body
// is never dropped, and never taken for a delete.
func (s *Source) fillBodies(ctx context.Context, b *pageBuilder, pageBytes int) (ready int, err error) {
	changes, bytes := b.page.Changes, 0
	lacksBody := func(c couchflow.Change) bool { return c.Doc == nil }
	take := func(i int, c couchflow.Change) (more bool) {
		c.Seq = changes[i].Seq
		changes[i] = c
		b.vet(i)
		bytes += len(c.Doc)
		return bytes < pageBytes
	}
	first := slices.IndexFunc(changes, lacksBody)
	switch {
	case first < 0:
		return len(changes), nil
	case s.cfg.AllLeaves: // The row's revision need not be the winner.
		b.asked = len(changes)
	case first >= b.asked: // Otherwise bodies from the last bulk read are still held.
		if b.asked, err = s.fetchInBulk(ctx, changes, take); err != nil {
			return 0, err
		}
	}
	// Whatever the reason that a revision did not come, the present state will do.
	for i := first; i < b.asked && (i == first || bytes < pageBytes); i++ {
		if !lacksBody(changes[i]) {
			continue
		}
		c, err := s.current(ctx, changes[i], forFeed)
		if c == nil || err != nil {
			return 0, cmp.Or(err, fmt.Errorf("couch: the feed lists %q, but the server has no body for it", changes[i].ID))
		}
		take(i, *c)
	}
	if ready = slices.IndexFunc(changes, lacksBody); ready < 0 {
		ready = len(changes)
	}
	return ready, nil
}

// fetchInBulk asks for the first changes that lack a body, for as long as take
// wants more, and returns the index up to which the server has answered.
func (s *Source) fetchInBulk(ctx context.Context, changes []couchflow.Change, take func(int, couchflow.Change) bool) (answered int, err error) {
	var indexes []int
	var wanted []couchflow.Change
	for i := 0; i < len(changes) && len(wanted) < s.cfg.FetchSize; i++ {
		if changes[i].Doc != nil {
			continue
		}
		answered = i + 1
		if changes[i].Op == couchflow.Upsert || changes[i].Unmatched { // A removal that is in doubt needs the present state.
			indexes = append(indexes, i)
			wanted = append(wanted, changes[i])
		}
	}
	if len(wanted) == 0 {
		return answered, nil
	}
	err = s.dialect.Load().fetch(s, ctx, wanted, func(doc string) bool {
		c, ok := s.changeOfBody(doc)
		n := slices.IndexFunc(indexes, func(i int) bool { return changes[i].Doc == nil && changes[i].ID == c.ID && changes[i].Rev == c.Rev })
		if !ok || n < 0 {
			return true
		}
		row := changes[indexes[n]]
		c.Occurrence, c.IsNew = row.Occurrence, row.IsNew
		if row.Unmatched && c.Op == couchflow.Upsert {
			c = unmatched(c)
		}
		if take(indexes[n], c) {
			return true
		}
		answered = indexes[n] + 1
		return false
	})
	return answered, err
}

// changeOfBody is for a body that came without a row, and copies it.
func (s *Source) changeOfBody(doc string) (_ couchflow.Change, ok bool) {
	c := s.newChange(gjson.Get(doc, "_id").Str)
	if ok = s.setBody(&c, strings.Clone(doc)); member(doc, "_deleted").Type == gjson.True {
		c.Op = couchflow.Delete
	}
	return c, ok
}

// bulkGet names the documents in the body, where no id needs escaping.
func (s *Source) bulkGet(wanted []couchflow.Change) request {
	type entry struct {
		ID  string `json:"id"`
		Rev string `json:"rev,omitempty"`
	}
	entries := make([]entry, len(wanted))
	for i, c := range wanted {
		entries[i] = entry{c.ID, c.Rev}
	}
	return request{method: http.MethodPost, path: s.path("_bulk_get"), body: map[string]any{"docs": entries}}
}

func (s *Source) fetchAsJSON(ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error {
	_, err := s.eachRow(ctx, s.bulkGet(wanted), func(r *row) error {
		if doc := gjson.Get(r.docs, "0.ok"); doc.IsObject() && !found(doc.Raw) {
			return errEnough
		}
		return nil
	})
	return err
}

// fetchAsMultipart also passes on the errors of single documents, as the objects
// without a _rev that they are.
func (s *Source) fetchAsMultipart(ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error {
	return s.eachBody(ctx, s.bulkGet(wanted), found)
}

func (s *Source) eachBody(ctx context.Context, r request, found func(doc string) bool) error {
	r.accept = "multipart/mixed"
	resp, err := s.client.do(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if err := eachPart(resp.Header.Get("Content-Type"), resp.Body, found); err != nil {
		return s.client.wrap(r, err)
	}
	return nil
}

// eachPart passes on the JSON parts of a body. A document with its attachments
// is a multipart of its own, and comes first in that.
func eachPart(contentType string, body io.Reader, found func(doc string) bool) error {
	parts := partsOf(contentType, body)
	if parts == nil {
		return fmt.Errorf("the reply is %.50q, not multipart", contentType)
	}
	for {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // A wrapped EOF is a reply that was cut.
			return nil
		}
		if err == nil {
			if inner := partsOf(part.Header.Get("Content-Type"), part); inner != nil {
				part, err = inner.NextRawPart()
			}
		}
		if err != nil {
			return notEOF(err)
		}
		doc, err := readAtMost(part, maxRowBytes)
		if err != nil || !found(rawjson.TextOf(doc)) {
			return err
		}
	}
}

func partsOf(contentType string, body io.Reader) *multipart.Reader {
	if !strings.HasPrefix(contentType, "multipart/") {
		return nil
	}
	_, params, _ := mime.ParseMediaType(contentType) // Without a boundary, the reader fails.
	return multipart.NewReader(body, params["boundary"])
}

// fetchSingly is for a server without _bulk_get.
func (s *Source) fetchSingly(ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error {
	const atOnce = 4
	for wave := range slices.Chunk(wanted, atOnce) {
		docs := make([]string, len(wave))
		group, ctx := errgroup.WithContext(ctx)
		for i, c := range wave {
			group.Go(func() error {
				return driverutil.CallRecovering(ctx, func() (err error) {
					docs[i], err = s.getDocument(ctx, c.ID, url.Values{"rev": {c.Rev}})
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

// getDocument returns no text if there is no such document or revision.
func (s *Source) getDocument(ctx context.Context, id string, query url.Values) (string, error) {
	r := get(s.path(s.dialect.Load().files.path(id)))
	r.query = query
	doc, err := s.client.read(ctx, r, maxRowBytes)
	switch text := strings.TrimSpace(rawjson.TextOf(doc)); {
	case hasStatus(err, http.StatusNotFound):
		return "", nil
	case err == nil && gjson.Get(text, "_id").Str != id: // Servers differ in how they unescape.
		return "", s.client.wrap(r, errors.New("the server answered with another document"))
	default:
		return text, err
	}
}
