package couch

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
)

// A pageBuilder turns rows into the changes of a page.
type pageBuilder struct {
	src         *Source
	page        couchflow.Page
	bodiless    []int // the changes whose body must still be fetched
	rows, bytes int
}

func (s *Source) newPageBuilder(expectedRows int) *pageBuilder {
	return &pageBuilder{src: s, page: couchflow.Page{Changes: make([]couchflow.Change, 0, expectedRows)}}
}

func (b *pageBuilder) add(r *row) error {
	switch {
	case r.id == "" && r.failure != "":
		return fmt.Errorf("the server gave up:%.200s", r.failure)
	case r.id == "":
		return errors.New("the row has no id")
	}
	b.rows++
	b.bytes += r.size
	seq := string(sequenceOf(r.seq))
	if seq != "" {
		b.page.Position = seq
	}
	if !b.src.wants(r.id) {
		return nil
	}

	// The strings are copied, so that keeping an id does not keep the page.
	c := couchflow.Change{ID: strings.Clone(r.id), Seq: seq, Origin: b.src.cfg.Origin, Keyspace: b.src.keyspace}
	// A body without a revision is the server's excuse for not loading it.
	rev := gjson.Get(r.doc, "_rev").Str
	if rev != "" {
		c.Doc, c.Attachments = bytesOf(r.doc), attachmentsOf(r.doc)
	} else {
		rev = gjson.Get(r.changes, "0.rev").Str
	}
	c.Rev = strings.Clone(rev)

	if r.deleted {
		c.Op = couchflow.Delete
		if c.Doc == nil {
			c.Doc = stub(c)
		}
	} else if c.Doc == nil {
		b.bodiless = append(b.bodiless, len(b.page.Changes))
	}
	b.page.Changes = append(b.page.Changes, c)
	return nil
}

func (s *Source) wants(id string) bool {
	return s.cfg.IncludeDesignDocs || !strings.HasPrefix(id, "_design/")
}

// stub returns the body of a Delete or Remove that the server sent none for.
func stub(c couchflow.Change) json.RawMessage {
	doc, _ := json.Marshal(struct { // Strings and booleans always encode.
		ID      string `json:"_id"`
		Rev     string `json:"_rev"`
		Deleted bool   `json:"_deleted,omitempty"`
		Removed bool   `json:"_removed,omitempty"`
	}{c.ID, c.Rev, c.Op == couchflow.Delete, c.Op == couchflow.Remove})
	return doc
}

func attachmentsOf(doc string) []couchflow.Attachment {
	if !strings.Contains(doc, `_attachments"`) { // Much faster than finding out properly.
		return nil
	}
	stubs := gjson.Get(doc, "_attachments")
	if !stubs.IsObject() {
		return nil
	}
	var list []couchflow.Attachment
	stubs.ForEach(func(name, stub gjson.Result) bool {
		a := couchflow.Attachment{
			Name:        strings.Clone(name.Str),
			ContentType: strings.Clone(stub.Get("content_type").Str),
			Digest:      strings.Clone(stub.Get("digest").Str),
			Length:      -1,
			RevPos:      int(stub.Get("revpos").Int()),
		}
		if length := stub.Get("length"); length.Exists() {
			a.Length = length.Int()
		}
		list = append(list, a)
		return true
	})
	return list
}
