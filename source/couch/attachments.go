package couch

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/jsonpath"
)

// Features describes the server. With ReadAttachments, ReadDocument and
// WriteDocument, it lets package attach work on the source.
func (s *Source) Features(ctx context.Context) (attachsource.Features, error) {
	d, err := s.connect(ctx)
	if err != nil {
		return attachsource.Features{}, err
	}
	return attachsource.Features{Name: d.name, Origin: s.cfg.Origin, Keyspace: s.keyspace, BlobsOnly: d.files.blobsOnly, Expiry: d.files.expires}, nil
}

// ReadAttachments calls found, one file at a time, for those that the revision
// has, and stops at its first error. It leaves a file out only if the server has
// also denied it when asked in a body: a proxy or a server that misreads a path
// gives the same 404.
func (s *Source) ReadAttachments(ctx context.Context, q attachsource.Query, found func(attachsource.Content) error) error {
	d, err := s.connect(ctx)
	if err != nil {
		return err
	}
	dl := &download{Source: s, quirks: d.files, query: q, left: slices.Clone(q.Names), found: found}
	if d.files.blobsOnly {
		if err := dl.singly(ctx); err != nil || len(dl.left) == 0 {
			return err
		}
		_, err = s.state(ctx) // A missing keyspace gives the same status as a missing file.
		return err
	}
	routes := []func(context.Context) error{dl.singly, dl.inBulk}
	switch q.Mode { // One file that is missing fails both of these for all the others.
	case attachsource.Bulk:
		routes = []func(context.Context) error{dl.inBulk, dl.singly}
	case attachsource.Multipart:
		routes = slices.Insert(routes, 0, dl.withDocument)
	}
	for _, route := range routes {
		if len(dl.left) == 0 {
			return nil
		}
		next := route(ctx)
		if next != nil && !errors.Is(next, errMalformed) {
			return next
		} else if next != nil {
			err = next
		}
	}
	if len(dl.left) == 0 {
		return nil
	}
	return err
}

// errMalformed may come of a name or type that the server put in a header as it is.
var errMalformed = errors.New("the multipart reply cannot be read")

// A download is one call of ReadAttachments.
type download struct {
	*Source
	quirks fileQuirks
	query  attachsource.Query
	left   []string
	found  func(attachsource.Content) error
}

func (d *download) offer(name string, body io.Reader, encoding string) error {
	i := slices.Index(d.left, name)
	if i < 0 {
		return nil
	}
	d.left = slices.Delete(d.left, i, i+1)
	return d.found(attachsource.Content{Name: name, Body: body, Gzipped: strings.EqualFold(encoding, "gzip")})
}

// get reads a path at the revision. It is no error if the server denies having it.
func (d *download) get(ctx context.Context, path, accept string, query url.Values, read func(*http.Response) error) error {
	r := get(d.path(path))
	query.Set("rev", d.query.Rev)
	r.query, r.accept, r.encoding, r.patience = query, accept, d.quirks.storedEncoding, d.query.Timeout
	resp, err := d.client.do(ctx, r)
	if refused, ok := errors.AsType[*statusError](err); ok {
		unsure := refused.status/100 == 3 || refused.status == http.StatusBadRequest || refused.status == http.StatusForbidden
		if refused.status == http.StatusNotFound || unsure && !d.quirks.blobsOnly {
			return nil
		}
	}
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	return read(resp)
}

func (d *download) singly(ctx context.Context) error {
	for _, name := range slices.Clone(d.left) {
		err := d.get(ctx, d.quirks.path(d.query.ID, name), "*/*", url.Values{}, func(resp *http.Response) error {
			return d.offer(name, resp.Body, resp.Header.Get("Content-Encoding"))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *download) withDocument(ctx context.Context) error {
	return d.get(ctx, d.quirks.path(d.query.ID), "multipart/related", url.Values{"attachments": {"true"}}, func(resp *http.Response) error {
		return d.readDocument(resp.Header.Get("Content-Type"), resp.Body)
	})
}

// inBulk asks for multipart from CouchDB too. Its JSON has files decompressed, so
// that their digests cannot be checked.
func (d *download) inBulk(ctx context.Context) error {
	r := d.bulkGet([]couchflow.Change{{ID: d.query.ID, Rev: d.query.Rev}})
	r.query, r.accept, r.patience = url.Values{"attachments": {"true"}}, "multipart/mixed", d.query.Timeout
	resp, err := d.client.do(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	part, err := nextPart(partsOf(resp.Header.Get("Content-Type"), resp.Body))
	if err != nil {
		return err
	}
	return d.readDocument(part.Header.Get("Content-Type"), part)
}

// readDocument reads a document as JSON, or as multipart with the files after it.
func (d *download) readDocument(contentType string, body io.Reader) (err error) {
	parts := partsOf(contentType, body)
	if parts != nil {
		if body, err = nextPart(parts); err != nil {
			return err
		}
	}
	doc, err := readAtMost(body, maxRowBytes)
	if err != nil {
		return err
	}
	if gjson.GetBytes(doc, "_id").Str != d.query.ID {
		return absence(jsonpath.TextOf(doc))
	}
	var following []string
	encodings := map[string]string{}
	for name, stub := range member(jsonpath.TextOf(doc), "_attachments").ForEach {
		encodings[name.Str] = stub.Get("encoding").Str
		if data := stub.Get("data"); stub.Get("follows").Bool() {
			following = append(following, name.Str)
		} else if content, err := base64.StdEncoding.DecodeString(data.Str); data.Exists() && err == nil {
			if err := d.offer(name.Str, bytes.NewReader(content), encodings[name.Str]); err != nil {
				return err
			}
		}
	}
	for i := 0; i < len(following) && len(d.left) > 0; i++ {
		part, err := nextPart(parts)
		if err != nil {
			return err
		}
		name := following[i]
		if d.quirks.shufflesParts { // FileName would cut "blob_/photo" short.
			_, quoted, _ := strings.Cut(part.Header.Get("Content-Disposition"), "filename=")
			if name, err = strconv.Unquote(quoted); err != nil {
				return fmt.Errorf("couch: %w: a part has no name", errMalformed)
			}
		}
		if err := d.offer(name, part, encodings[name]); err != nil {
			return err
		}
	}
	return nil
}

func nextPart(parts *multipart.Reader) (*multipart.Part, error) {
	if parts == nil {
		return nil, fmt.Errorf("couch: %w: it has no parts", errMalformed)
	}
	part, err := parts.NextRawPart()
	if _, ok := errors.AsType[textproto.ProtocolError](err); ok {
		return nil, fmt.Errorf("couch: %w: a part has a bad header", errMalformed)
	} else if err != nil {
		return nil, fmt.Errorf("couch: read the attachments: %w", notEOF(err))
	}
	return part, nil
}

// absence returns nil if what came in place of a document says that it is gone or
// out of view.
func absence(answer string) error {
	code, status := gjson.Get(answer, "error").Str, gjson.Get(answer, "status").Int()
	if code == "not_found" || status == http.StatusNotFound || status == http.StatusForbidden {
		return nil
	}
	return fmt.Errorf("couch: the server could not load the document: %.50s: %.200s", code, gjson.Get(answer, "reason").Str)
}
