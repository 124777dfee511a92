package couch

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// A row is one entry of a feed. Its strings point into a [readBuffer], so what is kept for
// long must be copied.
type row struct {
	id      string
	seq     gjson.Result
	changes string // the revisions, as JSON
	doc     string // empty unless it is an object
	docs    string // in a reply of _bulk_get
	value   string // in a reply of _all_docs
	deleted bool
	revoked bool
	removed string       // the channels that the document has left, as JSON
	lastSeq gjson.Result // in the closing line of a stream
	failure string       // why the server gave up on the feed, if this is no real row
	size    int          // in bytes
}

var errMalformedRow = errors.New("the row is not a JSON object")

// scan reads the object at the start of text, and reports whether all of it is
// there. It makes one pass, and only finds the end of the body: validating the body
// would cost more than all the rest of the pipeline.
func (r *row) scan(text string) (complete bool, err error) {
	*r = row{}
	if text[0] != '{' {
		return false, errMalformedRow
	}
	// gjson neither stops at the end of the object nor minds a value that is cut
	// short, so this function checks the text between the members itself.
	next := skipSpace(text, 1)
	if next < len(text) && text[next] != '"' {
		return false, errMalformedRow
	}
	gjson.Result{Type: gjson.JSON, Raw: text}.ForEach(func(key, value gjson.Result) bool {
		colon := skipSpace(text, key.Index+len(key.Raw))
		if key.Index != next || text[colon] != ':' || value.Index != skipSpace(text, colon+1) || text[value.Index] != value.Raw[0] {
			err = errMalformedRow
			return false
		}
		end := skipSpace(text, value.Index+len(value.Raw))
		if end == len(text) {
			return false
		}
		r.set(key.Str, value)
		switch text[end] {
		case ',':
			next = skipSpace(text, end+1)
			return true
		case '}':
			complete = true
			r.size = end + 1
		default:
			err = errMalformedRow
		}
		return false
	})
	return complete, err
}

func (r *row) set(key string, value gjson.Result) {
	switch key {
	case "id":
		r.id = value.Str
	case "seq":
		r.seq = value
	case "changes":
		r.changes = value.Raw
	case "doc":
		if value.IsObject() {
			r.doc = value.Raw
		}
	case "deleted":
		r.deleted = value.Type == gjson.True
	case "revoked":
		r.revoked = value.Type == gjson.True
	case "removed":
		if value.IsArray() && value.Get("0").Exists() {
			r.removed = value.Raw
		}
	case "docs":
		r.docs = value.Raw
	case "value":
		r.value = value.Raw
	case "last_seq":
		r.lastSeq = value
	case "error", "reason":
		r.failure += " " + value.Str
	}
}

// check returns an error if the server has sent something else in place of a row.
func (r *row) check() error {
	switch {
	case r.id != "":
		return nil
	case r.failure != "":
		return fmt.Errorf("the server gave up:%.200s", r.failure)
	}
	return errors.New("the row has no id")
}

// findRow returns the last row of a document, or an empty row if there is none.
func findRow(rows []row, id string) *row {
	for i := range slices.Backward(rows) {
		if rows[i].id == id {
			return &rows[i]
		}
	}
	return &row{}
}

// sequence returns a copy of the row's sequence, or "" if it has none.
func (r *row) sequence() string { return string(sequenceOf(r.seq)) }

// rev returns a copy of the first revision that the row lists.
func (r *row) rev() string { return strings.Clone(gjson.Get(r.changes, "0.rev").Str) }

// revs returns the revisions that the row lists.
func (r *row) revs() (revs []string) {
	for _, rev := range gjson.Get(r.changes, "#.rev").Array() {
		revs = append(revs, strings.Clone(rev.Str))
	}
	return revs
}

// hasSeveralRevs reports whether the row lists several revisions, much faster than revs could.
func (r *row) hasSeveralRevs() bool { return strings.Count(r.changes, "{") > 1 }

// isPrincipal reports whether the row is about a user or role of Sync Gateway.
// Such a row has no document, and only moves the position.
func (r *row) isPrincipal() bool {
	return (strings.HasPrefix(r.id, "_user/") || strings.HasPrefix(r.id, "_role/")) && !strings.Contains(r.changes, "{")
}

// skipSpace returns the index of the first byte from i on that is not white space.
func skipSpace(text string, i int) int {
	for i < len(text) && (text[i] == ' ' || text[i] == '\n' || text[i] == '\r' || text[i] == '\t') {
		i++
	}
	return i
}
