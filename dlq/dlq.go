// Package dlq holds the dead-letter queues: [Memory], [File] and [SQL].
//
// Each can serve any number of jobs. All keep the same versioned JSON record,
// and give bodies back byte for byte.
package dlq

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/format"
)

const formatVersion = 1

// A record is a dead letter as it is stored. In a file it can also be the note
// that one has left the queue.
type record struct {
	Version int    `json:"version"`
	Job     string `json:"job_id"`
	Origin  string `json:"origin"`
	ID      string `json:"doc_id"`
	Removed bool   `json:"removed,omitempty"`

	Stage    couchflow.Stage `json:"stage,omitempty"`
	Class    couchflow.Class `json:"class,omitempty"`
	Cause    string          `json:"cause,omitempty"`
	Attempts int             `json:"attempts,omitempty"`
	Replays  int             `json:"replays,omitempty"`
	Lineage  int64           `json:"lineage,omitempty"`
	FailedAt time.Time       `json:"failed_at,omitzero"`
	Change   *storedChange   `json:"change,omitempty"`
	Original *storedChange   `json:"original,omitempty"`
}

type storedChange struct {
	Op          string             `json:"op"`
	Rev         string             `json:"rev,omitempty"`
	Seq         string             `json:"seq,omitempty"`
	Database    string             `json:"database,omitempty"`
	Scope       string             `json:"scope,omitempty"`
	Collection  string             `json:"collection,omitempty"`
	Attachments []storedAttachment `json:"attachments,omitempty"`
	// A body is in Doc if it can stand in a line of JSON unchanged. One that
	// cannot, perhaps the very reason for the letter, is in DocBytes.
	Doc      json.RawMessage `json:"doc,omitempty"`
	DocBytes []byte          `json:"doc_base64,omitempty"`
}

type storedAttachment struct {
	Name        string `json:"name"`
	ContentType string `json:"content_type,omitempty"`
	Digest      string `json:"digest,omitempty"`
	Length      int64  `json:"length"`
	RevPos      int    `json:"revpos,omitempty"`
	Key         string `json:"key,omitempty"`
	URL         string `json:"url,omitempty"`
}

func (r *record) key() couchflow.DocKey { return couchflow.DocKey{Origin: r.Origin, ID: r.ID} }

func encode(l couchflow.DeadLetter) ([]byte, error) {
	return format.Encode(record{
		Version: formatVersion, Job: l.Job, Origin: l.Change.Origin, ID: l.Change.ID,
		Stage: l.Stage, Class: l.Class, Cause: l.Cause, Attempts: l.Attempts, Replays: l.Replays,
		Lineage: l.Lineage, FailedAt: l.FailedAt.UTC(),
		Change: storeChange(&l.Change), Original: storeChange(l.Original),
	})
}

func storeChange(c *couchflow.Change) *storedChange {
	if c == nil {
		return nil
	}
	s := &storedChange{
		Op: c.Op.String(), Rev: c.Rev, Seq: c.Seq,
		Database: c.Keyspace.Database, Scope: c.Keyspace.Scope, Collection: c.Keyspace.Collection,
	}
	for _, a := range c.Attachments {
		s.Attachments = append(s.Attachments, storedAttachment(a))
	}
	if survivesEmbedding(c.Doc) {
		s.Doc = c.Doc
	} else {
		s.DocBytes = c.Doc
	}
	return s
}

// survivesEmbedding tries doc at the depth that it would have in a record,
// since the decoder limits nesting.
func survivesEmbedding(doc []byte) bool {
	embedded := slices.Concat([]byte("[["), doc, []byte("]]"))
	var compact bytes.Buffer
	return utf8.Valid(doc) && json.Valid(doc) && json.Compact(&compact, embedded) == nil && compact.Len() == len(embedded)
}

func decodeRecord(data []byte) (r record, err error) {
	if err = format.Decode(data, formatVersion, &r); err == nil && (r.ID == "" || r.Change == nil && !r.Removed) {
		err = format.Damaged(errors.New("a record has no doc_id, or no change"))
	}
	return r, err
}

func decode(data []byte, omitBodies bool) (l couchflow.DeadLetter, err error) {
	r, err := decodeRecord(data)
	if err != nil {
		return l, err
	}
	if r.Change == nil {
		return l, format.Damaged(errors.New("a record has no change"))
	}
	l = couchflow.DeadLetter{
		Job: r.Job, Stage: r.Stage, Class: r.Class, Cause: r.Cause,
		Attempts: r.Attempts, Replays: r.Replays, Lineage: r.Lineage, FailedAt: r.FailedAt,
	}
	if l.Change, err = r.Change.load(r.key()); err != nil || omitBodies {
		return withoutBodies(l), err
	}
	if r.Original != nil {
		l.Original = new(couchflow.Change)
		*l.Original, err = r.Original.load(r.key())
	}
	return l, err
}

func (s *storedChange) load(key couchflow.DocKey) (couchflow.Change, error) {
	c := couchflow.Change{
		ID: key.ID, Origin: key.Origin, Rev: s.Rev, Seq: s.Seq, Doc: s.Doc,
		Keyspace: couchflow.Keyspace{Database: s.Database, Scope: s.Scope, Collection: s.Collection},
	}
	if s.DocBytes != nil {
		c.Doc = s.DocBytes
	}
	for _, a := range s.Attachments {
		c.Attachments = append(c.Attachments, couchflow.Attachment(a))
	}
	for c.Op = couchflow.Upsert; c.Op <= couchflow.Remove; c.Op++ {
		if c.Op.String() == s.Op {
			return c, nil
		}
	}
	return c, format.Damaged(fmt.Errorf("a record has the op %q", s.Op))
}

func withoutBodies(l couchflow.DeadLetter) couchflow.DeadLetter {
	l.Change.Doc, l.Original = nil, nil
	return l
}
