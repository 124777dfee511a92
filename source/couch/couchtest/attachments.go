package couchtest

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/md5"
	"crypto/sha1"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// An attachment is a stub, or what a client wrote in its place.
type attachment struct {
	ContentType   string  `json:"content_type,omitempty"`
	RevPos        int     `json:"revpos"`
	Digest        string  `json:"digest"`
	Length        *int64  `json:"length,omitempty"`
	Encoding      string  `json:"encoding,omitempty"`
	EncodedLength int64   `json:"encoded_length,omitempty"`
	Stub          bool    `json:"stub,omitempty"`
	Follows       bool    `json:"follows,omitempty"`
	Data          *[]byte `json:"data,omitempty"`

	// stored is nil for a stub with nothing behind it.
	stored  *io.SectionReader
	gzipped bool
}

// Attach adds a file to a document, which it creates if need be, and returns the new
// revision. The server keeps content and reads it on demand, so content can be larger
// than memory, unless CouchDB compresses its type.
func (db *DB) Attach(id, name, contentType string, content io.ReaderAt, size int64) (rev string, err error) {
	body, err := db.Get(id)
	if err != nil {
		body = []byte("{}")
	}
	e, err := parseEdit(body)
	if err != nil {
		return "", err
	}
	e.id = id
	e.attachments[name] = attachment{ContentType: contentType, stored: io.NewSectionReader(content, 0, size)}
	return db.apply(e)
}

var compressible = regexp.MustCompile(`^(text/|application/(javascript|json|xml))`)

// store returns the stub of a new file, as the given kind of server would make it.
func (a attachment) store(kind Kind) (attachment, error) {
	if a.Data != nil {
		a.stored = sectionOf(*a.Data)
	} else if a.stored == nil {
		return a, badRequest("an attachment needs data, or must be a stub")
	}
	stub := attachment{ContentType: a.ContentType, Length: new(a.stored.Size()), Stub: true, stored: a.stored}
	algorithm, sum := "sha1-", sha1.New()
	if kind == CouchDB {
		algorithm, sum = "md5-", md5.New()
		stub.ContentType = cmp.Or(a.ContentType, "application/octet-stream")
	}
	switch {
	case kind == CouchDB && compressible.MatchString(a.ContentType):
		var compressed bytes.Buffer
		compressor := gzip.NewWriter(&compressed)
		if _, err := io.Copy(compressor, a.open()); err != nil {
			return a, err
		}
		_ = compressor.Close() // Writing to a buffer cannot fail.
		stub.stored = sectionOf(compressed.Bytes())
		stub.gzipped = true
	case kind != CouchDB && a.Encoding != "":
		stub.Length = nil
		stub.Encoding = a.Encoding
		stub.EncodedLength = a.stored.Size()
		stub.gzipped = a.Encoding == "gzip"
	}
	_, err := io.Copy(sum, stub.open())
	stub.Digest = algorithm + base64.StdEncoding.EncodeToString(sum.Sum(nil))
	return stub, err
}

func sectionOf(data []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
}

func (a attachment) open() io.Reader { return io.NewSectionReader(a.stored, 0, a.stored.Size()) }

// storeNewAttachments gives the edit's new files their stubs. It can take long, and needs no lock.
func (e edit) storeNewAttachments(kind Kind) (err error) {
	for name, a := range e.attachments {
		if a.Stub {
			continue
		}
		e.attachments[name], err = a.store(kind)
		if err != nil {
			return err
		}
	}
	return nil
}

// inheritAttachments fills in the stubs that the client sent. Only CouchDB refuses a stub that
// the parent lacks.
func (e edit) inheritAttachments(parent *revision, kind Kind) error {
	for name, a := range e.attachments {
		switch {
		case a.stored != nil:
			a.RevPos = generation(e.rev)
			e.attachments[name] = a
		case parent != nil && parent.attachments[name].Stub:
			e.attachments[name] = parent.attachments[name]
		case kind == CouchDB:
			return &apiError{http.StatusPreconditionFailed, "missing_stub", "Invalid attachment stub in " + e.id + " for " + name}
		}
	}
	return nil
}

func serveAttachment(c *call) error {
	r, isReadable, err := c.db.read(c.user, c.documentID(), c.URL.Query().Get("rev"))
	if err != nil || !isReadable {
		return cmp.Or(err, notFound("missing"))
	}
	name := c.pathValue("name")
	if legacy, ok := strings.CutPrefix(name, "_attachments/"); c.server.is(EdgeServer) && ok {
		name = legacy
	} else if c.server.is(EdgeServer) {
		name = "blob_/" + name
	}
	a := r.attachments[name]
	if a.stored == nil {
		return notFound("Document is missing attachment")
	}
	content := a.open()
	c.w.Header().Set("Content-Type", a.ContentType)
	if a.gzipped && c.server.is(CouchDB) && !strings.Contains(c.Header.Get("Accept-Encoding"), "gzip") {
		content, err = gzip.NewReader(content)
		if err != nil {
			return err
		}
	} else {
		c.w.Header().Set("Content-Length", strconv.FormatInt(a.stored.Size(), 10))
		if a.gzipped {
			c.w.Header().Set("Content-Encoding", "gzip")
		}
	}
	_, _ = io.Copy(c.w, content) // A client that has gone cannot be told of an error.
	return nil
}

// asMultipart returns the type of a multipart/related that has a revision and its
// files, and a function that writes it.
func (r *revision) asMultipart(kind Kind) (contentType string, write func(io.Writer), err error) {
	const largestInline = 200
	stubs := maps.Clone(r.attachments)
	var following []string
	for _, name := range slices.Sorted(maps.Keys(stubs)) {
		a := stubs[name]
		a.Stub = false
		switch {
		case a.stored == nil:
			return "", nil, notFound("missing")
		case kind != CouchDB && a.stored.Size() <= largestInline:
			data, _ := io.ReadAll(a.open()) // Reading it for the digest succeeded.
			a.Data = &data
		default:
			a.Follows = true
			following = append(following, name)
		}
		if a.gzipped {
			a.Encoding = "gzip"
			a.EncodedLength = a.stored.Size()
		}
		stubs[name] = a
	}
	if kind != CouchDB {
		slices.Reverse(following) // The real server keeps no order.
	}
	boundary := multipart.NewWriter(nil).Boundary()
	return `multipart/related; boundary="` + boundary + `"`, func(w io.Writer) {
		parts := multipart.NewWriter(w)
		_ = parts.SetBoundary(boundary)
		writePart(parts, textproto.MIMEHeader{"Content-Type": {"application/json"}}, bytes.NewReader(r.bodyWith(stubs)))
		for _, name := range following {
			header := textproto.MIMEHeader{"Content-Disposition": {fmt.Sprintf("attachment; filename=%q", name)}}
			if kind == CouchDB { // CouchDB escapes nothing.
				header = textproto.MIMEHeader{"Content-Disposition": {`attachment; filename="` + name + `"`}, "Content-Type": {stubs[name].ContentType}}
			}
			writePart(parts, header, stubs[name].open())
		}
		_ = parts.Close()
	}, nil
}

// writePart ignores errors, as reply does.
func writePart(parts *multipart.Writer, header textproto.MIMEHeader, content io.Reader) {
	if part, err := parts.CreatePart(header); err == nil {
		_, _ = io.Copy(part, content)
	}
}

// bodyWith returns the body with the given stubs as its _attachments.
func (r *revision) bodyWith(stubs map[string]attachment) json.RawMessage {
	body := slices.Clone(r.bodyPrefix)
	if len(stubs) > 0 {
		body = fmt.Appendf(body, `,"_attachments":%s`, encode(stubs))
	}
	return append(body, '}')
}
