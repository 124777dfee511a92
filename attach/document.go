package attach

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/filerefs"
)

// A document is a parsed body, with the files that it lists.
type document struct {
	text, rev string
	files     []*file
	// links and failures are the records that the body has, by file name.
	links    map[string]link
	failures map[string]failure
}

// checkFiles rejects a document whose files cannot be copied and linked. It ignores the
// files that a transformer removed, since no error may name them.
func (d *document) checkFiles() error {
	names := map[string]bool{}
	for _, f := range d.files {
		switch {
		case f.isRemoved():
			continue
		case f.isMalformed:
			return couchflow.Reject(fmt.Errorf("attach: the embedded file %q is not base64", f.Name))
		case names[f.Name]:
			return couchflow.Reject(fmt.Errorf("attach: two files of the document have the name %q, and would share a link", f.Name))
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

// recordsFailureOf reports whether the body already says that f is missing.
func (d *document) recordsFailureOf(f *file) bool {
	recorded, ok := d.failures[f.Name]
	return ok && recorded.Digest == f.Digest
}

// ownLink returns a link that this very revision wrote, if there is one. Where revisions
// have no generation number, every revision after a write-back counts as that write-back.
func (d *document) ownLink() (link, bool) {
	for _, l := range d.links {
		if l.Generation == generationOf(d.rev) && l.Generation != 0 {
			return l, true
		}
	}
	return link{}, false
}

// isOwnWrite reports whether one of our write-backs made this revision.
func (d *document) isOwnWrite() bool {
	_, ok := d.ownLink()
	return ok
}

// generationOf returns the number that a revision starts with, or -1 if it has none.
func generationOf(rev string) int {
	digits, _, _ := strings.Cut(rev, "-")
	if n, err := strconv.Atoi(digits); err == nil {
		return n
	}
	return -1
}

// A documentFormat knows where bodies have their files and links. It parses and edits bodies,
// and does no I/O.
type documentFormat struct {
	linksField   string       // Config.Field
	embeddedPath rawjson.Path // Config.EmbeddedField, or nil
}

// mayHaveFiles is a quick test that saves most documents from being parsed.
func (df *documentFormat) mayHaveFiles(req couchflow.AttachmentRequest) bool {
	has := func(text string) bool { return bytes.Contains(req.SourceDoc, []byte(text)) }
	if len(req.Change.Attachments) > 0 || has(`"_attachments"`) || has(`"blob"`) && has(`"@type"`) || has(df.linksField) {
		return true
	}
	return len(df.embeddedPath) > 0 && gjson.GetBytes(req.SourceDoc, gjson.Escape(df.embeddedPath[0].Name)).Exists()
}

// parse reads a body that the source sent. Its error rejects the document.
func (df *documentFormat) parse(body []byte) (*document, error) {
	text, err := rawjson.Body(body)
	if err != nil {
		return nil, couchflow.Reject(fmt.Errorf("attach: %w", err))
	}
	d := &document{
		text:     text,
		rev:      strings.Clone(gjson.Get(text, "_rev").Str),
		links:    parseRecords[link](text, df.linksField),
		failures: parseRecords[failure](text, failuresField),
	}
	if stubs := gjson.Get(text, "_attachments"); stubs.IsObject() {
		for name, stub := range stubs.ForEach {
			d.files = append(d.files, parseFile(name.Str, stub, inStub))
		}
	}
	stubs := d.files
	editBlobs(text, func(blob *file, value string) string {
		if len(stubsOfBlob(blob, stubs)) == 0 {
			d.files = append(d.files, blob)
		}
		return value
	})
	df.editEmbedded(text, func(f *file, value string) string {
		d.files = append(d.files, f)
		return value
	})
	return d, nil
}

// withoutFiles returns the body of d without the given files. Their stubs are deleted, and
// their blobs and embedded values get a link in place of the content.
func (df *documentFormat) withoutFiles(d *document, removed map[fileID]*file) string {
	body := rawjson.Open(d.text)
	if stubs := rawjson.Open(gjson.Get(d.text, "_attachments").Raw); stubs != nil {
		left := len(stubs.Children)
		for i, stub := range stubs.Children {
			if removed[fileID{stub.Name, gjson.Get(stub.Value, "digest").Str}] != nil {
				stubs.Set(i, "")
				left--
			}
		}
		if left == 0 {
			body.Put("_attachments", "")
		} else {
			body.Put("_attachments", stubs.String())
		}
	}
	replaceWithLink := func(listed *file, value string) string {
		f := removed[listed.id()]
		if f == nil {
			return value
		}
		object := openOrEmpty(value)
		object.Put("@type", "")
		object.Put("data", "")
		object.Put(df.linksField, `{"url":`+rawjson.Quote(f.link.URL)+`,"key":`+rawjson.Quote(f.link.Key)+`}`)
		return object.String()
	}
	text := df.editEmbedded(body.String(), replaceWithLink)
	return editBlobs(text, func(blob *file, value string) string {
		stubs := stubsOfBlob(blob, d.files)
		switch {
		case len(stubs) == 0:
			return replaceWithLink(blob, value)
		case slices.ContainsFunc(stubs, func(stub *file) bool { return removed[stub.id()] == nil }):
			return value
		}
		return replaceWithLink(stubs[0], value)
	})
}

// openOrEmpty opens a JSON object or array for editing. For any other value it opens an empty object.
func openOrEmpty(value string) *rawjson.Container {
	if container := rawjson.Open(value); container != nil {
		return container
	}
	return rawjson.Open("{}")
}

// parseFile reads a stub or a blob. It clones the strings, so that a waiting write-back does
// not keep the whole body in memory.
func parseFile(name string, stub gjson.Result, location location) *file {
	text := func(member string) string { return strings.Clone(stub.Get(member).Str) }
	f := &file{location: location, encodedLength: stub.Get("encoded_length").Int()}
	f.Attachment = couchflow.Attachment{
		Name: strings.Clone(name), ContentType: text("content_type"), Digest: text("digest"),
		Length: -1, RevPos: int(stub.Get("revpos").Int()),
	}
	if length := stub.Get("length"); length.Type == gjson.Number {
		f.Length = length.Int()
	}
	if data := stub.Get("data"); data.Type == gjson.String {
		if content, err := decodeBase64(data.Str, true); err == nil {
			f.setInline(content)
			f.inlineGzipped = location == inStub && text("encoding") == "gzip"
		}
	}
	return f
}

// setInline sets the content of a file. It trusts only the digest of a stub. A digest that an
// application wrote may belong to earlier content, and is replaced unless it matches.
func (f *file) setInline(content []byte) {
	f.inline = content
	if f.location == inStub && f.Digest != "" {
		return
	}
	f.Length = int64(len(content))
	if stated := newHash(f.Digest); stated != nil {
		stated.Write(content)
		if matchesDigest(stated, f.Digest) {
			return
		}
	}
	sum := sha256.Sum256(content)
	f.Digest = "sha256-" + base64.StdEncoding.EncodeToString(sum[:])
}

// decodeBase64 accepts either alphabet, and line breaks. Only text that is declared to be base64
// may lack its padding, or most words would decode. On success the result is never nil.
func decodeBase64(text string, isDeclared bool) ([]byte, error) {
	encoding := base64.StdEncoding
	if strings.ContainsAny(text, "-_") {
		encoding = base64.URLEncoding
	}
	if isDeclared && !strings.Contains(text, "=") {
		encoding = encoding.WithPadding(base64.NoPadding)
	}
	return encoding.Strict().DecodeString(text)
}

// editBlobs replaces each Couchbase Lite blob in a body with what edit returns.
func editBlobs(body string, edit func(blob *file, value string) string) string {
	return filerefs.EditBlobs(body, func(name, value string) string {
		blob := parseFile(name, gjson.Parse(value), inBlob)
		if blob.Digest == "" {
			return value
		}
		return edit(blob, value)
	})
}

// stubsOfBlob returns the stubs among files that have a blob's content, starting with the stub
// of the same name. In a database that was moved to CouchDB, the name is all that they share.
func stubsOfBlob(blob *file, files []*file) (stubs []*file) {
	for _, stub := range files {
		if stub.location != inStub {
			continue
		}
		hasSameDigest := stub.Digest == blob.Digest
		cannotCompare := blob.inline == nil && algorithmOf(stub.Digest) != algorithmOf(blob.Digest)
		switch {
		case stub.Name == blob.Name && (hasSameDigest || cannotCompare):
			stubs = slices.Insert(stubs, 0, stub)
		case hasSameDigest:
			stubs = append(stubs, stub)
		}
	}
	return stubs
}
