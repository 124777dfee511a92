package attach

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/filerefs"
)

// A document is a body with the files that it lists.
type document struct {
	text, rev string
	files     []*file
	// links and failures are what we have recorded in it, or none.
	links    map[string]link
	failures map[string]failure
}

// mayHaveFiles spares most documents from being parsed.
func (h *Handler) mayHaveFiles(req couchflow.AttachmentRequest) bool {
	has := func(text string) bool { return bytes.Contains(req.SourceDoc, []byte(text)) }
	return len(req.Change.Attachments) > 0 || has(`"_attachments"`) || has(`"blob"`) && has(`"@type"`) || has(h.cfg.Field) ||
		len(h.embedded) > 0 && gjson.GetBytes(req.SourceDoc, gjson.Escape(h.embedded[0].Name)).Exists()
}

// parse reads a body that the source sent. Its error rejects the document.
func (h *Handler) parse(body []byte) (*document, error) {
	text, err := rawjson.Body(body)
	if err != nil {
		return nil, couchflow.Reject(fmt.Errorf("attach: %w", err))
	}
	d := &document{text: text, rev: strings.Clone(gjson.Get(text, "_rev").Str), links: records[link](text, h.cfg.Field), failures: records[failure](text, failuresField)}
	if stubs := gjson.Get(text, "_attachments"); stubs.IsObject() {
		for name, stub := range stubs.ForEach {
			d.files = append(d.files, fileOf(name.Str, stub, inStub))
		}
	}
	stubs := d.files
	h.editBlobs(text, func(blob *file, value string) string {
		if len(backersOf(blob, stubs)) == 0 {
			d.files = append(d.files, blob)
		}
		return value
	})
	h.editEmbedded(text, func(f *file, value string) string {
		d.files = append(d.files, f)
		return value
	})
	return d, nil
}

// checkFiles rejects a document whose files cannot be copied and linked. It passes over
// those that a transformer removed, which no error may name.
func (d *document) checkFiles() error {
	names := map[string]bool{}
	for _, f := range d.files {
		switch {
		case f.isRemoved():
			continue
		case f.isMalformed:
			return couchflow.Reject(fmt.Errorf("attach: the embedded file %q is not base64", f.Name))
		case names[f.Name]:
			return couchflow.Reject(fmt.Errorf("attach: two of its files have the name %q, and would share a link", f.Name))
		}
		names[f.Name] = true
	}
	return nil
}

// movedOutLinks returns the links under whose names the document has no file.
func (d *document) movedOutLinks() map[string]link {
	links := maps.Clone(d.links)
	for _, f := range d.files {
		delete(links, f.Name)
	}
	return links
}

// fileOf reads a stub or a blob. It copies what a write-back keeps.
func fileOf(name string, stub gjson.Result, place place) *file {
	text := func(member string) string { return strings.Clone(stub.Get(member).Str) }
	f := &file{place: place, encodedLength: stub.Get("encoded_length").Int(), Attachment: couchflow.Attachment{
		Name: strings.Clone(name), ContentType: text("content_type"), Digest: text("digest"), Length: -1, RevPos: int(stub.Get("revpos").Int()),
	}}
	if length := stub.Get("length"); length.Type == gjson.Number {
		f.Length = length.Int()
	}
	if data := stub.Get("data"); data.Type == gjson.String {
		if content, err := decode(data.Str, true); err == nil {
			f.setInline(content)
			f.inlineGzipped = place == inStub && text("encoding") == "gzip"
		}
	}
	return f
}

// setInline believes only a stub's digest. One that an application wrote may be
// that of earlier bytes.
func (f *file) setInline(content []byte) {
	stated := meter{sum: newHash(f.Digest)}
	if f.inline = content; f.place == inStub && f.Digest != "" {
		return
	} else if stated.sum != nil {
		stated.sum.Write(content)
	}
	if f.Length = int64(len(content)); stated.sum == nil || !stated.gives(f.Digest) {
		sum := sha256.Sum256(content)
		f.Digest = "sha256-" + base64.StdEncoding.EncodeToString(sum[:])
	}
}

// decode takes either alphabet, and line ends. Only text that is said to be base64
// may lack its padding, or most words would pass. Its result is not nil.
func decode(text string, isLabelled bool) ([]byte, error) {
	encoding := base64.StdEncoding
	if strings.ContainsAny(text, "-_") {
		encoding = base64.URLEncoding
	}
	if isLabelled && !strings.Contains(text, "=") {
		encoding = encoding.WithPadding(base64.NoPadding)
	}
	return encoding.Strict().DecodeString(text)
}

// editBlobs replaces each Couchbase Lite blob in a body with what edit returns.
func (h *Handler) editBlobs(body string, edit func(blob *file, value string) string) string {
	return filerefs.EditBlobs(body, func(name, value string) string {
		blob := fileOf(name, gjson.Parse(value), inBlob)
		if blob.Digest == "" {
			return value
		}
		return edit(blob, value)
	})
}

// backersOf returns the stubs that have a blob's content, its namesake first. In a
// database that was moved to CouchDB, the name is all that they share.
func backersOf(blob *file, stubs []*file) (backers []*file) {
	for _, stub := range stubs {
		switch same := stub.Digest == blob.Digest; {
		case stub.place != inStub:
		case stub.Name == blob.Name && (same || blob.inline == nil && algorithmOf(stub.Digest) != algorithmOf(blob.Digest)):
			backers = slices.Insert(backers, 0, stub)
		case same:
			backers = append(backers, stub)
		}
	}
	return backers
}

// without returns the body less some files. Wherever else it had one, it gets the link.
func (h *Handler) without(d *document, removed map[identity]*file) string {
	body := rawjson.Open(d.text)
	if stubs := rawjson.Open(gjson.Get(d.text, "_attachments").Raw); stubs != nil {
		left := len(stubs.Children)
		for i, stub := range stubs.Children {
			if removed[identity{stub.Name, gjson.Get(stub.Value, "digest").Str}] != nil {
				stubs.Set(i, "")
				left--
			}
		}
		if body.Put("_attachments", stubs.String()); left == 0 {
			body.Put("_attachments", "")
		}
	}
	replace := func(f *file, value string) string {
		if f = removed[f.identity()]; f == nil {
			return value
		}
		c := cmp.Or(rawjson.Open(value), rawjson.Open("{}"))
		c.Put("@type", "")
		c.Put("data", "")
		c.Put(h.cfg.Field, `{"url":`+rawjson.Quote(f.link.URL)+`,"key":`+rawjson.Quote(f.link.Key)+`}`)
		return c.String()
	}
	text := h.editEmbedded(body.String(), replace)
	return h.editBlobs(text, func(blob *file, value string) string {
		backers := backersOf(blob, d.files)
		if slices.ContainsFunc(backers, func(stub *file) bool { return removed[stub.identity()] == nil }) {
			return value
		}
		return replace(append(backers, blob)[0], value)
	})
}
