package couch

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Features describes what the server can do with attachments. It is for package attach,
// which needs it together with ReadAttachments, ReadDocument and WriteDocument.
func (s *Source) Features(ctx context.Context) (attachsource.Features, error) {
	d, err := s.db.connect(ctx)
	if err != nil {
		return attachsource.Features{}, err
	}
	return attachsource.Features{Name: d.name, Origin: s.cfg.Origin, Keyspace: s.db.keyspace, BlobsOnly: d.blobsOnly, Expiry: d.canExpire}, nil
}

// ReadAttachments calls found for each file in q that the revision has, one at a time, and
// stops at the first error of found. It leaves a file out only if the server has also denied
// having the file when the request named the document in its body. A proxy, or a server that
// misreads a path, gives the same 404 as a missing file.
func (s *Source) ReadAttachments(ctx context.Context, q attachsource.Query, found func(attachsource.Content) error) error {
	d, err := s.db.connect(ctx)
	if err != nil {
		return err
	}
	download := &download{db: s.db, dialect: d, query: q, remaining: slices.Clone(q.Names), found: found}
	return download.run(ctx)
}

// maxPathBytes keeps a request within what servers and proxies accept by default.
const maxPathBytes = 4000

// A download is one call of ReadAttachments.
type download struct {
	db        *database
	dialect   *dialect
	query     attachsource.Query
	remaining []string // the names of the files that have not been found yet
	found     func(attachsource.Content) error

	// strategyErr is the failure of a strategy. The remaining files may then exist.
	strategyErr error
	// areMissing is set if the server has said that the remaining files do not exist.
	areMissing bool
}

func (d *download) run(ctx context.Context) error {
	for _, strategy := range d.strategies() {
		if len(d.remaining) == 0 {
			return nil
		}
		err := strategy(ctx)
		if errors.Is(err, errMalformedMultipart) {
			d.strategyErr = err
		} else if err != nil {
			return err
		}
	}
	if len(d.remaining) == 0 || d.areMissing {
		return nil
	}
	if d.strategyErr == nil && d.dialect.blobsOnly {
		_, err := d.db.state(ctx) // A missing keyspace gives the same status as a missing file.
		return err
	}
	return d.strategyErr
}

// strategies returns the ways to get files, in the order in which they are tried.
func (d *download) strategies() []func(context.Context) error {
	switch {
	case d.dialect.blobsOnly:
		return []func(context.Context) error{d.fetchSingly}
	case d.query.Mode == attachsource.Bulk:
		return []func(context.Context) error{d.fetchInBulk, d.fetchSingly}
	case d.query.Mode == attachsource.Multipart:
		return []func(context.Context) error{d.fetchWithDocument, d.fetchSingly, d.fetchInBulk}
	}
	return []func(context.Context) error{d.fetchSingly, d.fetchInBulk}
}

// deliver passes a file to found, if the file is still wanted.
func (d *download) deliver(name string, body io.Reader, encoding string) error {
	i := slices.Index(d.remaining, name)
	if i < 0 {
		return nil
	}
	d.remaining = slices.Delete(d.remaining, i, i+1)
	return d.found(attachsource.Content{Name: name, Body: body, Gzipped: strings.EqualFold(encoding, "gzip")})
}

// get reads a path at the revision. If the path is refused, the files are left to the next strategy.
func (d *download) get(ctx context.Context, r request, read func(*http.Response) error) error {
	if len(r.path) > maxPathBytes && !d.dialect.blobsOnly {
		return nil
	}
	r.query.Set("rev", d.query.Rev)
	r.idleTimeout = d.query.Timeout
	r.isDownload = true
	resp, err := d.db.client.do(ctx, r)
	if err != nil {
		return d.ignoreIfAboutPath(err)
	}
	defer func() { _ = resp.Body.Close() }()
	return read(resp)
}

// ignoreIfAboutPath returns nil if another strategy may succeed where a path has failed with err.
func (d *download) ignoreIfAboutPath(err error) error {
	reply, hasReply := errors.AsType[*statusError](err)
	switch {
	case hasStatus(err, http.StatusNotFound):
		return nil
	case !hasReply || d.dialect.blobsOnly || couchflow.ClassOf(err) == couchflow.ClassTransient:
		return err
	case reply.isForeign:
		d.strategyErr = err
		return nil
	case reply.status == http.StatusBadRequest || reply.status == http.StatusForbidden:
		return nil
	}
	return err
}

func (d *download) fetchSingly(ctx context.Context) error {
	for _, name := range slices.Clone(d.remaining) {
		if name == "" { // Its path would be the path of the document.
			continue
		}
		r := getRequest(d.db.path(d.dialect.documentPath(d.query.ID, name)))
		r.accept = "*/*"
		r.acceptEncoding = d.dialect.storedEncoding
		err := d.get(ctx, r, func(resp *http.Response) error {
			return d.deliver(name, resp.Body, resp.Header.Get("Content-Encoding"))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *download) fetchWithDocument(ctx context.Context) error {
	r := getRequest(d.db.path(d.dialect.documentPath(d.query.ID)))
	r.query.Set("attachments", "true")
	r.accept = "multipart/related"
	return d.get(ctx, r, d.readFiles)
}

// fetchInBulk asks for multipart from CouchDB too. CouchDB's JSON has files decompressed, so
// that their digests cannot be checked.
func (d *download) fetchInBulk(ctx context.Context) error {
	r := d.db.bulkGetRequest(couchflow.Change{ID: d.query.ID, Rev: d.query.Rev})
	r.query.Set("attachments", "true")
	r.accept = "multipart/mixed"
	r.idleTimeout = d.query.Timeout
	r.isDownload = true
	resp, err := d.db.client.do(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if err := d.readFiles(resp); err != nil {
		return err
	}
	d.areMissing = d.dialect.bulkGetIsComplete
	return nil
}

// readFiles reads a document, and the files that are in it or follow it.
func (d *download) readFiles(resp *http.Response) error {
	reply := d.dialect.newAttachmentReply(d.query.ID, resp.Header.Get("Content-Type"), resp.Body)
	text, err := reply.document()
	if err != nil {
		return err
	}
	doc := rawjson.TextOf(text)
	if gjson.Get(doc, "_id").Str != d.query.ID {
		if !gjson.Get(doc, "error").Exists() { // A proxy has sent its own page, or misread the path.
			return fmt.Errorf("couch: %w: it does not begin with the document", errMalformedMultipart)
		}
		return errorUnlessGone(doc)
	}
	stubs := map[string]gjson.Result{}
	var following []string
	for name, stub := range rareMember(doc, "_attachments").ForEach {
		stubs[name.Str] = stub
		if stub.Get("follows").Bool() {
			following = append(following, name.Str)
		} else if err := d.deliverInline(name.Str, stub); err != nil {
			return err
		}
	}
	for i := 0; i < len(following) && len(d.remaining) > 0; i++ {
		name, content, err := reply.nextFile(following[i], stubs[following[i]])
		if err != nil {
			return err
		}
		if err := d.deliver(name, content, stubs[name].Get("encoding").Str); err != nil {
			return err
		}
	}
	return nil
}

func (d *download) deliverInline(name string, stub gjson.Result) error {
	data := stub.Get("data")
	content, err := base64.StdEncoding.DecodeString(data.Str)
	if data.Exists() && err == nil {
		return d.deliver(name, bytes.NewReader(content), stub.Get("encoding").Str)
	}
	return nil
}

// errorUnlessGone takes the JSON that came in place of a document. It returns nil if the JSON
// says that the document is gone, or hidden from the account.
func errorUnlessGone(answer string) error {
	code, status := gjson.Get(answer, "error").Str, gjson.Get(answer, "status").Int()
	if code == "not_found" || status == http.StatusNotFound || status == http.StatusForbidden {
		return nil
	}
	return fmt.Errorf("couch: the server could not load the document: %.50s: %.200s", code, gjson.Get(answer, "reason").Str)
}
