package attach

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// failuresField records the files that the source lacks. It has no leading underscore, since
// servers reserve such names.
const failuresField = "attachments_failed"

// A link says where a file is stored. Links stay in users' documents forever, so
// members can be added but never changed.
type link struct {
	URL         string `json:"url"`
	Key         string `json:"key"`
	ContentType string `json:"content_type"`
	Length      int64  `json:"length"`
	Digest      string `json:"digest"`
	UploadedAt  string `json:"uploaded_at,omitempty"`
	// LastingURL is the unsigned URL, and is set only if URL is signed.
	LastingURL string `json:"lasting_url,omitempty"`
	// URLExpiresAt is set if URL is signed, and its expiry is known.
	URLExpiresAt string `json:"url_expires_at,omitempty"`
	// Generation is the generation of the revision that our write-back made, or 0 in the sink's copy.
	Generation int `json:"generation,omitempty"`
	// SourceExpiresAt is set if that write-back gave the document an expiry.
	SourceExpiresAt string `json:"source_expires_at,omitempty"`
}

func (l link) permanentURL() string { return cmp.Or(l.LastingURL, l.URL) }

// unsigned returns the link without a signature.
func (l link) unsigned() link {
	l.URL = l.permanentURL()
	l.LastingURL = ""
	l.URLExpiresAt = ""
	return l
}

// A failure records a file that the source lacks.
type failure struct {
	Error     string `json:"error"`
	Digest    string `json:"digest"`
	Timestamp string `json:"timestamp"`
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// parseRecords returns the members of a field that decode as T. Anyone may have written
// them, so they prove nothing.
func parseRecords[T link | failure](body, field string) map[string]T {
	records := map[string]T{}
	if members := gjson.Get(body, field); members.IsObject() {
		for name, member := range members.ForEach {
			var record T
			if err := json.Unmarshal([]byte(member.Raw), &record); err == nil {
				records[name.Str] = record
			}
		}
	}
	return records
}

// A recordEditor edits the links and failures of a document. Members that it does not edit
// keep their bytes.
type recordEditor struct {
	doc             *document
	linksField      string
	links, failures *rawjson.Container
}

// editRecords rejects a document that uses either field for something else.
func (df *documentFormat) editRecords(d *document) (recordEditor, error) {
	links, err := openRecords(d, df.linksField)
	if err != nil {
		return recordEditor{}, err
	}
	failures, err := openRecords(d, failuresField)
	return recordEditor{doc: d, linksField: df.linksField, links: links, failures: failures}, err
}

func openRecords(d *document, field string) (*rawjson.Container, error) {
	value := gjson.Get(d.text, field)
	if !rawjson.IsNull(value.Raw) && !value.IsObject() {
		return nil, couchflow.Reject(fmt.Errorf("attach: the document's own %s is %s, and would be overwritten", field, rawjson.Describe(value.Raw)))
	}
	return openOrEmpty(value.Raw), nil
}

// unsignLinks removes the signatures from the document's own links.
func (e recordEditor) unsignLinks() {
	for name, l := range e.doc.links {
		if l.LastingURL != "" {
			putRecord(e.links, name, l.unsigned())
		}
	}
}

// update records linkOf each stored file and a failure for each missing file, and deletes the
// failures that are out of date. It reports whether the failures changed.
func (e recordEditor) update(files []*file, linkOf func(*file) link) (failuresChanged bool) {
	failuresBefore := e.failures.String()
	listed := indexByID(e.doc.files)
	for name, old := range e.doc.failures {
		if old.Digest != "" && listed[fileID{name, old.Digest}] == nil {
			e.failures.Put(name, "")
		}
	}
	for _, f := range files {
		failedBefore := e.doc.recordsFailureOf(f)
		switch {
		case f.state == stored:
			putRecord(e.links, f.Name, linkOf(f))
			if failedBefore {
				e.failures.Put(f.Name, "")
			}
		case f.state == missing && !failedBefore:
			putRecord(e.failures, f.Name, failure{Error: errMissing.Error(), Digest: f.Digest, Timestamp: timestamp(time.Now())})
		}
	}
	return e.failures.String() != failuresBefore
}

// writeTo returns body with the edited links and failures.
func (e recordEditor) writeTo(body string) string {
	c := rawjson.Open(body)
	putUnlessEmpty(c, e.linksField, e.links)
	putUnlessEmpty(c, failuresField, e.failures)
	return c.String()
}

func putRecord(records *rawjson.Container, name string, record any) {
	text, _ := rawjson.Marshal(record) // Strings and numbers always encode.
	records.Put(name, text)
}

// putUnlessEmpty sets a field of body to records, or deletes the field if there are none.
func putUnlessEmpty(body *rawjson.Container, field string, records *rawjson.Container) {
	text := records.String()
	if text == "{}" {
		text = ""
	}
	body.Put(field, text)
}
