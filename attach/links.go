package attach

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// failuresField has no underscore in front, which servers keep for themselves.
const failuresField = "attachments_failed"

// A link says where a file is stored. Links stay in users' documents for good, so
// this form can only grow.
type link struct {
	URL         string `json:"url"`
	Key         string `json:"key"`
	ContentType string `json:"content_type"`
	Length      int64  `json:"length"`
	Digest      string `json:"digest"`
	UploadedAt  string `json:"uploaded_at,omitempty"`
	// LastingURL is set if URL is signed, and URLExpiresAt if it is known when that ends.
	LastingURL   string `json:"lasting_url,omitempty"`
	URLExpiresAt string `json:"url_expires_at,omitempty"`
	// Generation is that of the revision which our write made, or 0 in the sink's copy.
	Generation int `json:"generation,omitempty"`
	// SourceExpiresAt is set if that write let the document expire.
	SourceExpiresAt string `json:"source_expires_at,omitempty"`
}

func (l link) address() string { return cmp.Or(l.LastingURL, l.URL) }

// RequiredLinks implements [couchflow.LinkRequirer]. After any action but these three, the
// source's document still has the links.
func (h *Handler) RequiredLinks() (field string) {
	if h.cfg.WriteBack.has(SetTTL, DeleteDoc, Purge) {
		return h.cfg.Field
	}
	return ""
}

// lasting returns the link without a signature.
func (l link) lasting() link {
	l.URL = l.address()
	l.LastingURL, l.URLExpiresAt = "", ""
	return l
}

// signedWith returns the link with a signed URL, or unchanged for the zero signedURL.
func (l link) signedWith(signed signedURL) link {
	if signed.url == "" {
		return l
	}
	l = l.lasting()
	l.URL, l.LastingURL = signed.url, l.URL
	if !signed.expires.IsZero() {
		l.URLExpiresAt = timestamp(signed.expires)
	}
	return l
}

// withoutSignatures returns, by name, the lasting form of each link that is signed.
func withoutSignatures(links map[string]link) map[string]link {
	lasting := map[string]link{}
	for name, l := range links {
		if l.LastingURL != "" {
			lasting[name] = l.lasting()
		}
	}
	return lasting
}

// A failure records a file that the source lacks.
type failure struct {
	Error     string `json:"error"`
	Digest    string `json:"digest"`
	Timestamp string `json:"timestamp"`
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// records reads those members of a field that have the form of T. Anyone may have
// written them, so they prove nothing.
func records[T any](body, field string) map[string]T {
	found := map[string]T{}
	if members := gjson.Get(body, field); members.IsObject() {
		for name, member := range members.ForEach {
			var record T
			if json.Unmarshal([]byte(member.Raw), &record) == nil {
				found[name.Str] = record
			}
		}
	}
	return found
}

// generationOf returns the number that a revision starts with, or -1 if it has none.
func generationOf(rev string) int {
	digits, _, _ := strings.Cut(rev, "-")
	if n, err := strconv.Atoi(digits); err == nil {
		return n
	}
	return -1
}

// ownWrite returns a link that the document's revision wrote, if that was one of
// our write-backs. Where revisions have no number, every later one passes for ours.
func (d *document) ownWrite() (_ link, isOwn bool) {
	for _, l := range d.links {
		if l.Generation == generationOf(d.rev) && l.Generation != 0 {
			return l, true
		}
	}
	return link{}, false
}

// An entries is one of our two fields, being edited. What is not edited keeps its bytes.
type entries struct {
	field string
	*rawjson.Container
}

func entriesOf(d *document, field string) (entries, error) {
	value := gjson.Get(d.text, field)
	if rawjson.IsNull(value.Raw) {
		value.Raw = "{}"
	} else if !value.IsObject() {
		return entries{}, couchflow.Reject(fmt.Errorf("attach: the document's own %s is %s, and would be overwritten", field, rawjson.Describe(value.Raw)))
	}
	return entries{field, rawjson.Open(value.Raw)}, nil
}

func (e entries) set(name string, record any) {
	text, _ := rawjson.Marshal(record) // Strings and numbers always encode.
	e.Put(name, text)
}

func (e entries) putIn(body *rawjson.Container) {
	if text := e.String(); text == "{}" {
		body.Put(e.field, "")
	} else {
		body.Put(e.field, text)
	}
}

// record returns body with the links and failures of d, brought up to date with
// files, and whether the failures changed. The links in replaced take the place of
// d's own, and linkOf gives the link of each stored file.
func (h *Handler) record(body string, d *document, files []*file, replaced map[string]link, linkOf func(*file) link) (_ string, newFailures bool, _ error) {
	links, err := entriesOf(d, h.cfg.Field)
	if err != nil {
		return "", false, err
	}
	failures, err := entriesOf(d, failuresField)
	if err != nil {
		return "", false, err
	}
	for name, l := range replaced {
		links.set(name, l)
	}
	before, listed := failures.String(), byIdentity(d.files)
	for name, old := range d.failures {
		if old.Digest != "" && listed[identity{name, old.Digest}] == nil {
			failures.Put(name, "")
		}
	}
	for _, f := range files {
		old, hasFailed := d.failures[f.Name]
		switch hasFailed = hasFailed && old.Digest == f.Digest; {
		case f.state == stored:
			links.set(f.Name, linkOf(f))
			if hasFailed {
				failures.Put(f.Name, "")
			}
		case f.state == missing && !hasFailed:
			failures.set(f.Name, failure{Error: errMissing.Error(), Digest: f.Digest, Timestamp: timestamp(time.Now())})
		}
	}
	c := rawjson.Open(body)
	links.putIn(c)
	failures.putIn(c)
	return c.String(), failures.String() != before, nil
}
