package wire

import (
	"bytes"
	"encoding/json"
	"slices"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
)

// A Change is the stored form of a [couchflow.Change], without the origin and id.
type Change struct {
	Op          string       `json:"op"`
	Rev         string       `json:"rev,omitempty"`
	Seq         string       `json:"seq,omitempty"`
	Occurrence  string       `json:"occurrence,omitempty"`
	Unmatched   bool         `json:"unmatched,omitempty"`
	Conflicts   []string     `json:"conflicts,omitempty"`
	Database    string       `json:"database,omitempty"`
	Scope       string       `json:"scope,omitempty"`
	Collection  string       `json:"collection,omitempty"`
	Attachments []attachment `json:"attachments,omitempty"`
	// A body is in Doc if it can be embedded in a line of JSON unchanged. Any other body,
	// such as the invalid one that caused a dead letter, is in DocBytes.
	Doc      json.RawMessage `json:"doc,omitempty"`
	DocBytes []byte          `json:"doc_base64,omitempty"`
}

type attachment struct {
	Name        string `json:"name"`
	ContentType string `json:"content_type,omitempty"`
	Digest      string `json:"digest,omitempty"`
	Length      int64  `json:"length"`
	RevPos      int    `json:"revpos,omitempty"`
	Key         string `json:"key,omitempty"`
	URL         string `json:"url,omitempty"`
}

// NewChange returns the stored form of c, or nil if c is nil.
func NewChange(c *couchflow.Change) *Change {
	if c == nil {
		return nil
	}
	s := &Change{
		Op: c.Op.String(), Rev: c.Rev, Seq: c.Seq, Occurrence: c.Occurrence, Unmatched: c.Unmatched, Conflicts: c.Conflicts,
		Database: c.Keyspace.Database, Scope: c.Keyspace.Scope, Collection: c.Keyspace.Collection,
	}
	for _, a := range c.Attachments {
		s.Attachments = append(s.Attachments, attachment(a))
	}
	if survivesEmbedding(c.Doc) {
		s.Doc = c.Doc
	} else {
		s.DocBytes = c.Doc
	}
	return s
}

// survivesEmbedding reports whether doc is valid, compact JSON. It tries doc at the depth
// that it would have in a record, since the decoder limits nesting.
func survivesEmbedding(doc []byte) bool {
	embedded := slices.Concat([]byte("[["), doc, []byte("]]"))
	var compact bytes.Buffer
	return utf8.Valid(doc) && json.Valid(doc) && json.Compact(&compact, embedded) == nil && compact.Len() == len(embedded)
}

// Load returns the change of the document with the given key. It is the reverse of [NewChange].
func (s *Change) Load(key couchflow.DocKey) (couchflow.Change, error) {
	c := couchflow.Change{
		ID: key.ID, Origin: key.Origin, Rev: s.Rev, Seq: s.Seq, Occurrence: s.Occurrence, Unmatched: s.Unmatched, Conflicts: s.Conflicts, Doc: s.Doc,
		Keyspace: couchflow.Keyspace{Database: s.Database, Scope: s.Scope, Collection: s.Collection},
	}
	if s.DocBytes != nil {
		c.Doc = s.DocBytes
	}
	for _, a := range s.Attachments {
		c.Attachments = append(c.Attachments, couchflow.Attachment(a))
	}
	err := c.Op.UnmarshalText([]byte(s.Op))
	return c, Damaged(err)
}
