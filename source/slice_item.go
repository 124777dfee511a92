package source

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

func asChange(item any) (couchflow.Change, bool) {
	if pointer, ok := item.(*couchflow.Change); ok && pointer != nil {
		return *pointer, true
	}
	c, ok := item.(couchflow.Change)
	return c, ok
}

// newChange returns the change that an item stands for, which shares no memory with the item.
// The change may still lack its revision and its sequence, and a tombstone its body.
func (s *Slice) newChange(item any) (couchflow.Change, error) {
	c, isChange := asChange(item)
	if !isChange {
		var err error
		if c, err = parseDocument(item); err != nil {
			return c, err
		}
	}
	c = driverutil.CloneChange(c)
	c.Origin = cmp.Or(c.Origin, s.origin)
	c.Keyspace = cmp.Or(c.Keyspace, s.keyspace)
	switch {
	case c.ID == "" || !utf8.ValidString(c.ID):
		return c, errors.New("the ID of the change is empty or not UTF-8")
	case c.Op > couchflow.Remove:
		return c, fmt.Errorf("the change has the unknown %v", c.Op)
	case c.Origin != s.origin:
		return c, fmt.Errorf("the change has the origin %q, and the source has the origin %q", c.Origin, s.origin)
	case c.Keyspace != s.keyspace:
		return c, fmt.Errorf("the change has the keyspace %q, and the source has the keyspace %q", c.Keyspace, s.keyspace)
	case c.Op != couchflow.Upsert && len(c.Doc) == 0:
		return c, nil
	}
	_, err := rawjson.Body(c.Doc)
	return c, err
}

func encodeDocument(item any) ([]byte, error) {
	switch item := item.(type) {
	case string:
		return []byte(item), nil
	case []byte:
		return item, nil
	case json.RawMessage:
		return item, nil
	}
	text, err := rawjson.Marshal(item)
	if err != nil {
		return nil, fmt.Errorf("encoding/json cannot encode the %T", item) // Its message may quote a value.
	}
	return []byte(text), nil
}

// An attachmentStub is a member of a document's _attachments.
type attachmentStub struct {
	ContentType string `json:"content_type"`
	Digest      string `json:"digest"`
	Length      *int64 `json:"length"`
	RevPos      int    `json:"revpos"`
}

// parseDocument returns the change that a database would report for a document.
func parseDocument(item any) (couchflow.Change, error) {
	doc, err := encodeDocument(item)
	if err != nil {
		return couchflow.Change{}, err
	}
	text, err := rawjson.Body(doc)
	if err != nil {
		return couchflow.Change{}, err
	}

	c := couchflow.Change{Doc: doc}
	var isDeleted, isRemoved bool
	var stubs map[string]attachmentStub
	members := rawjson.Open(text)
	for _, member := range []struct {
		name, kind string
		target     any
	}{
		{"_id", "a string", &c.ID},
		{"_rev", "a string", &c.Rev},
		{"_deleted", "a boolean", &isDeleted},
		{"_removed", "a boolean", &isRemoved},
		{"_conflicts", "an array of revisions", &c.Conflicts},
		{"_attachments", "an object of attachment stubs", &stubs},
	} {
		i := members.Find(member.name)
		if i >= 0 && json.Unmarshal([]byte(members.Children[i].Value), member.target) != nil {
			return c, fmt.Errorf("the document's %s is not %s", member.name, member.kind)
		}
	}
	switch {
	case c.ID == "":
		return c, errors.New("the document has no _id")
	case isDeleted:
		c.Op = couchflow.Delete
	case isRemoved:
		c.Op = couchflow.Remove
	}
	c.Attachments = attachmentsOf(stubs)
	return c, nil
}

func attachmentsOf(stubs map[string]attachmentStub) []couchflow.Attachment {
	var attachments []couchflow.Attachment
	for _, name := range slices.Sorted(maps.Keys(stubs)) {
		stub := stubs[name]
		a := couchflow.Attachment{Name: name, ContentType: stub.ContentType, Digest: stub.Digest, Length: -1, RevPos: stub.RevPos}
		if stub.Length != nil {
			a.Length = *stub.Length
		}
		attachments = append(attachments, a)
	}
	return attachments
}

// nextRevision returns a revision for c that follows the previous one, which may be empty. As in
// CouchDB, it depends only on the document's history.
func nextRevision(previous string, c couchflow.Change) string {
	prefix, _, _ := strings.Cut(previous, "-")
	generation, _ := strconv.Atoi(prefix) // Without a number, the document starts again at 1.
	hash := sha256.Sum256(fmt.Appendf(nil, "%q %s %s", previous, c.Op, c.Doc))
	return fmt.Sprintf("%d-%x", generation+1, hash[:4])
}

// completeTombstone gives the body of a Delete or a Remove its _id and _rev. Other members stay, as
// they do in a database.
func completeTombstone(c couchflow.Change) couchflow.Change {
	if len(c.Doc) == 0 {
		return driverutil.BareTombstone(c)
	}
	members := rawjson.Open(strings.TrimSpace(string(c.Doc)))
	members.Put("_id", rawjson.Quote(c.ID))
	members.Put("_rev", rawjson.Quote(c.Rev))
	c.Doc = []byte(members.String())
	return c
}
