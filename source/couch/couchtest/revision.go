package couchtest

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// A revision is one version of a document. It never changes.
type revision struct {
	rev         string
	deleted     bool
	body        json.RawMessage // as it is served
	bodyPrefix  []byte          // the part of body before its stubs
	attachments map[string]attachment
	expires     time.Time // stored, but no document ever expires
	channels    []string
	ancestry    *ancestry
}

// An ancestry lists the hashes of a revision and of its ancestors, newest first.
type ancestry struct {
	hash   string
	parent *ancestry
}

func newAncestry(rev string, parent *revision) *ancestry {
	_, hash, _ := strings.Cut(rev, "-")
	if parent == nil || generation(parent.rev) != generation(rev)-1 {
		return &ancestry{hash: hash}
	}
	return &ancestry{hash, parent.ancestry}
}

// withRevisions returns the body with the member that revs=true asks for.
func (r *revision) withRevisions() json.RawMessage {
	const revsLimit = 1000
	var hashes []string
	for a := r.ancestry; a != nil && len(hashes) < revsLimit; a = a.parent {
		hashes = append(hashes, a.hash)
	}
	return withMember(r.body, "_revisions", object{"start": generation(r.rev), "ids": hashes})
}

// withMember returns a copy of a body that has one more member.
func withMember(body []byte, name string, value any) []byte {
	return fmt.Appendf(nil, `%s,%q:%s}`, body[:len(body)-1], name, encode(value))
}

// losers returns the deleted leaves, or the live leaves, that are not the winner.
func losers(leaves []*revision, deleted bool) (revs []string) {
	for i, leaf := range leaves {
		if i > 0 && leaf.deleted == deleted {
			revs = append(revs, leaf.rev)
		}
	}
	return revs
}

func generation(rev string) int {
	digits, _, _ := strings.Cut(rev, "-")
	n, _ := strconv.Atoi(digits)
	return n
}

func winnerFirst(a, b *revision) int {
	switch {
	case a.deleted && !b.deleted:
		return 1
	case b.deleted && !a.deleted:
		return -1
	}
	return cmp.Or(generation(b.rev)-generation(a.rev), strings.Compare(b.rev, a.rev))
}

// An edit is a write as a client asked for it.
type edit struct {
	id, rev     string
	deleted     bool
	fields      []byte // the user's members as written, each after a comma
	attachments map[string]attachment
	expires     time.Time

	replicated     bool // rev is the new revision, not its parent
	replacesWinner bool // the parent is the current winner, whatever rev says
}

func parseEdit(body []byte) (e edit, err error) {
	var compact bytes.Buffer
	e.attachments = map[string]attachment{}
	if json.Compact(&compact, body) != nil || compact.Bytes()[0] != '{' {
		return e, badRequest("Document must be a JSON object")
	}
	gjson.Parse(compact.String()).ForEach(func(key, value gjson.Result) bool {
		switch {
		case key.Str == "_id":
			e.id = value.Str
		case key.Str == "_rev":
			e.rev = value.Str
		case key.Str == "_cv":
		case key.Str == "_deleted":
			e.deleted = value.Bool()
		case key.Str == "_exp":
			err = e.expires.UnmarshalJSON([]byte(value.Raw))
		case key.Str == "_attachments" && value.IsObject():
			err = json.Unmarshal([]byte(value.Raw), &e.attachments)
		case strings.HasPrefix(key.Str, "_"):
			err = &apiError{http.StatusBadRequest, "doc_validation", "Bad special document member: " + key.Str}
		default:
			e.fields = fmt.Appendf(e.fields, ",%s:%s", key.Raw, value.Raw)
		}
		return err == nil
	})
	return e, err
}

func checkID(id string) error {
	if id == "" || id[0] == '_' && !strings.HasPrefix(id, "_design/") {
		return &apiError{http.StatusBadRequest, "illegal_docid", "The id is empty, or starts with an underscore."}
	}
	return nil
}

func (e edit) nextRev(parent *revision) string {
	previous := ""
	if parent != nil {
		previous = parent.rev
	}
	return fmt.Sprintf("%d-%x", generation(previous)+1, md5.Sum(fmt.Appendf(nil, "%s %t %s%s", previous, e.deleted, e.fields, encode(e.attachments))))
}

func (e edit) revision(rev string, kind Kind) *revision {
	if e.deleted && kind != CouchDB {
		e.fields = nil // Only CouchDB keeps what is written into a tombstone.
	}
	r := &revision{rev: rev, deleted: e.deleted, attachments: e.attachments, expires: e.expires}
	start := fmt.Appendf(nil, `{"_id":%s,"_rev":%s%s`, encode(e.id), encode(rev), e.fields)
	if e.deleted {
		start = append(start, `,"_deleted":true`...)
	}
	r.bodyPrefix = start
	r.body = r.bodyWith(r.attachments)
	r.bodyPrefix = r.body[:len(start)]
	return r
}
