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
// revision. The server keeps content and reads it on demand, so that can be larger
// than memory, unless its type is one that CouchDB compresses.
func (db *DB) Attach(id, name, contentType string, content io.ReaderAt, size int64) (rev string, err error) {
	body, err := db.Get(id)
	if err != nil {
		body = []byte("{}")
	}
	e, err := parseEdit(body)
	if err != nil {
		return "", err
	}
	e.id, e.attachments[name] = id, attachment{ContentType: contentType, stored: io.NewSectionReader(content, 0, size)}
	return db.apply(e)
}

var compressible = regexp.MustCompile(`^(text/|application/(javascript|json|xml))`)

// store makes the stub of a new file.
func (a attachment) store(kind Kind) (_ attachment, err error) {
	if a.Data != nil {
		a.stored = sectionOf(*a.Data)
	} else if a.stored == nil {
		return a, badRequest("an attachment needs data, or must be a stub")
	}
	stub := attachment{ContentType: a.ContentType, Length: new(a.stored.Size()), Stub: true, stored: a.stored}
	algorithm, sum := "sha1-", sha1.New()
	switch {
	case kind == CouchDB:
		algorithm, sum, stub.ContentType = "md5-", md5.New(), cmp.Or(a.ContentType, "application/octet-stream")
		if stub.gzipped = compressible.MatchString(a.ContentType); stub.gzipped {
			var packed bytes.Buffer
			packer := gzip.NewWriter(&packed)
			_, err = io.Copy(packer, a.open())
			err, stub.stored = cmp.Or(err, packer.Close()), sectionOf(packed.Bytes())
		}
	case a.Encoding != "":
		stub.Length, stub.Encoding, stub.EncodedLength, stub.gzipped = nil, a.Encoding, a.stored.Size(), a.Encoding == "gzip"
	}
	_, hashErr := io.Copy(sum, stub.open())
	stub.Digest = algorithm + base64.StdEncoding.EncodeToString(sum.Sum(nil))
	return stub, cmp.Or(err, hashErr)
}

func sectionOf(data []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
}

func (a attachment) open() io.Reader { return io.NewSectionReader(a.stored, 0, a.stored.Size()) }

// storeNew gives the edit's new files their stubs. It can take long, and needs no lock.
func (e edit) storeNew(kind Kind) (err error) {
	for name, a := range e.attachments {
		if a.Stub {
			continue
		}
		if e.attachments[name], err = a.store(kind); err != nil {
			return err
		}
	}
	return nil
}

// inherit fills in the stubs that the client sent. Only CouchDB minds one that the
// parent lacks.
func (e edit) inherit(parent *revision, kind Kind) error {
	for name, a := range e.attachments {
		switch {
		case a.stored != nil:
			a.RevPos = generation(e.rev)
			e.attachments[name] = a
		case parent != nil && parent.attachments[name].Stub:
			e.attachments[name] = parent.attachments[name]
		case kind == CouchDB:
			return &refusal{http.StatusPreconditionFailed, "missing_stub", "Invalid attachment stub in " + e.id + " for " + name}
		}
	}
	return nil
}

func serveAttachment(c *call) error {
	r, err := c.db.readable(c.user, c.documentID(), c.URL.Query().Get("rev"))
	if err != nil {
		return err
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
		if content, err = gzip.NewReader(content); err != nil {
			return err
		}
	} else if c.w.Header().Set("Content-Length", strconv.FormatInt(a.stored.Size(), 10)); a.gzipped {
		c.w.Header().Set("Content-Encoding", "gzip")
	}
	_, _ = io.Copy(c.w, content) // As in reply.
	return nil
}

// withFiles returns the type of a multipart/related that has a revision and its
// files, and a function that writes it.
func (r *revision) withFiles(kind Kind) (contentType string, write func(io.Writer), _ error) {
	const largestInline = 200
	stubs, following := maps.Clone(r.attachments), []string(nil)
	for _, name := range slices.Sorted(maps.Keys(stubs)) {
		a := stubs[name]
		switch a.Stub = false; {
		case a.stored == nil:
			return "", nil, notFound("missing")
		case kind != CouchDB && a.stored.Size() <= largestInline:
			data, _ := io.ReadAll(a.open()) // It was read for its digest.
			a.Data = &data
		default:
			a.Follows, following = true, append(following, name)
		}
		if a.gzipped {
			a.Encoding, a.EncodedLength = "gzip", a.stored.Size()
		}
		stubs[name] = a
	}
	if kind != CouchDB {
		slices.Reverse(following) // It keeps no order.
	}
	boundary := multipart.NewWriter(nil).Boundary()
	return `multipart/related; boundary="` + boundary + `"`, func(w io.Writer) {
		parts := multipart.NewWriter(w)
		_ = parts.SetBoundary(boundary)
		writePart(parts, textproto.MIMEHeader{"Content-Type": {"application/json"}}, bytes.NewReader(r.bodyWith(stubs)))
		for _, name := range following {
			header := textproto.MIMEHeader{"Content-Disposition": {fmt.Sprintf("attachment; filename=%q", name)}}
			if kind == CouchDB { // It escapes nothing.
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

func (r *revision) bodyWith(stubs map[string]attachment) json.RawMessage {
	body := slices.Clone(r.start)
	if len(stubs) > 0 {
		body = fmt.Appendf(body, `,"_attachments":%s`, encode(stubs))
	}
	return append(body, '}')
}
