package couch

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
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
	for _, route := range dl.routes() {
		if len(dl.left) == 0 {
			return nil
		}
		err := route(ctx)
		if errors.Is(err, errMalformed) {
			dl.doubt = err
		} else if err != nil {
			return err
		}
	}
	switch {
	case len(dl.left) == 0, dl.isDenied:
		return nil
	case dl.doubt != nil:
		return dl.doubt
	case d.files.blobsOnly:
		_, err = s.state(ctx) // A missing keyspace gives the same status as a missing file.
	}
	return err
}

// maxPathBytes keeps a request within what servers and proxies accept by default.
const maxPathBytes = 4000

// A download is one call of ReadAttachments.
type download struct {
	*Source
	quirks fileQuirks
	query  attachsource.Query
	left   []string
	found  func(attachsource.Content) error

	// doubt is the failure of a route. The files that are left may then exist.
	doubt error
	// isDenied is set if the server has said that they do not.
	isDenied bool
}

// routes returns the ways to get files, in the order in which they are tried.
func (d *download) routes() []func(context.Context) error {
	switch {
	case d.quirks.blobsOnly:
		return []func(context.Context) error{d.singly}
	case d.query.Mode == attachsource.Bulk:
		return []func(context.Context) error{d.inBulk, d.singly}
	case d.query.Mode == attachsource.Multipart:
		return []func(context.Context) error{d.withDocument, d.singly, d.inBulk}
	}
	return []func(context.Context) error{d.singly, d.inBulk}
}

func (d *download) offer(name string, body io.Reader, encoding string) error {
	i := slices.Index(d.left, name)
	if i < 0 {
		return nil
	}
	d.left = slices.Delete(d.left, i, i+1)
	return d.found(attachsource.Content{Name: name, Body: body, Gzipped: strings.EqualFold(encoding, "gzip")})
}

// get reads a path at the revision. If the path is refused, the files are left to the next route.
func (d *download) get(ctx context.Context, r request, read func(*http.Response) error) error {
	if len(r.path) > maxPathBytes && !d.quirks.blobsOnly {
		return nil
	}
	r.query.Set("rev", d.query.Rev)
	r.patience = d.query.Timeout
	resp, err := d.client.do(ctx, r)
	if err != nil {
		return d.judgeRefusal(err)
	}
	defer func() { _ = resp.Body.Close() }()
	return read(resp)
}

// judgeRefusal returns nil if another route may succeed where a path has failed with err.
func (d *download) judgeRefusal(err error) error {
	refused, isRefusal := errors.AsType[*statusError](err)
	switch {
	case hasStatus(err, http.StatusNotFound):
		return nil
	case !isRefusal || d.quirks.blobsOnly || couchflow.ClassOf(err) == couchflow.ClassTransient:
		return err
	case refused.foreign:
		d.doubt = err
		return nil
	case refused.status == http.StatusBadRequest || refused.status == http.StatusForbidden:
		return nil
	}
	return err
}

func (d *download) singly(ctx context.Context) error {
	for _, name := range slices.Clone(d.left) {
		if name == "" { // Its path would be that of the document.
			continue
		}
		r := get(d.path(d.quirks.path(d.query.ID, name)))
		r.query, r.accept, r.encoding = url.Values{}, "*/*", d.quirks.storedEncoding
		err := d.get(ctx, r, func(resp *http.Response) error {
			return d.offer(name, resp.Body, resp.Header.Get("Content-Encoding"))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *download) withDocument(ctx context.Context) error {
	r := get(d.path(d.quirks.path(d.query.ID)))
	r.query, r.accept = url.Values{"attachments": {"true"}}, "multipart/related"
	return d.get(ctx, r, d.readFiles)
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
	if err := d.readFiles(resp); err != nil {
		return err
	}
	d.isDenied = d.quirks.bulkIsDecisive
	return nil
}

// readFiles reads a document, and the files that are in it or follow it.
func (d *download) readFiles(resp *http.Response) error {
	reply := d.quirks.newReply(d.query.ID, resp.Header.Get("Content-Type"), resp.Body)
	text, err := reply.document()
	if err != nil {
		return err
	}
	doc := rawjson.TextOf(text)
	if gjson.Get(doc, "_id").Str != d.query.ID {
		if !gjson.Get(doc, "error").Exists() { // A proxy has sent its own page, or misread the path.
			return fmt.Errorf("couch: %w: it does not begin with the document", errMalformed)
		}
		return absence(doc)
	}
	stubs := map[string]gjson.Result{}
	var following []string
	for name, stub := range member(doc, "_attachments").ForEach {
		stubs[name.Str] = stub
		if stub.Get("follows").Bool() {
			following = append(following, name.Str)
		} else if err := d.offerInline(name.Str, stub); err != nil {
			return err
		}
	}
	for i := 0; i < len(following) && len(d.left) > 0; i++ {
		name, content, err := reply.nextFile(following[i], stubs[following[i]])
		if err != nil {
			return err
		}
		if err := d.offer(name, content, stubs[name].Get("encoding").Str); err != nil {
			return err
		}
	}
	return nil
}

func (d *download) offerInline(name string, stub gjson.Result) error {
	data := stub.Get("data")
	content, err := base64.StdEncoding.DecodeString(data.Str)
	if data.Exists() && err == nil {
		return d.offer(name, bytes.NewReader(content), stub.Get("encoding").Str)
	}
	return nil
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
