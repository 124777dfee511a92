package couchflow

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"unicode/utf8"
)

// A Change is the state of one document at one point in a feed.
type Change struct {
	// ID is the document's id: valid UTF-8, and never empty.
	ID string
	// Rev is its revision. Revisions can go down, so do not compare them.
	Rev string
	// Seq is the source's sequence for this change. It is opaque, and may differ
	// when the change is read again. Where the server sent none, it is the last sequence before the change.
	//
	// Never resume from Seq. Batches finish out of feed order, so a feed that is opened at a stored
	// Seq skips the changes that were still on their way. Only a [Checkpoint] is safe to resume from.
	Seq string
	// Occurrence tells apart the changes of a document that have the same Rev and Op,
	// as when a revision wins a conflict again, or access to it returns. It is opaque,
	// often empty, and the same whenever the change is read again. A sink that
	// needs it sets [Limits.Occurrences].
	Occurrence string
	// ResetID is the [Checkpoint.ResetID] under which the change is delivered. It tells a
	// repeat from a change that is sent anew after a reset. Each backfill has a ResetID of
	// its own. The pipeline sets it for the sink.
	ResetID int64
	// Op says what happened to the document.
	Op Op
	// Unmatched is set on a Remove whose only reason is that a filter does not select the
	// document, which may never have been delivered. See [WithUnmatched].
	Unmatched bool
	// IsNew is set if the source knows that this is the document's first and only revision.
	IsNew bool
	// Conflicts are the document's other revisions that are not deleted, and that lost to Rev.
	// It is empty if there are none, or if the source does not report them.
	Conflicts []string
	// Doc is the body as raw JSON. For Delete and Remove it holds at least _id
	// and _rev. It is read-only: a stage that edits it returns new bytes. It
	// may share memory with a whole page of changes, so copy it to keep it.
	Doc json.RawMessage
	// Origin names the source, by default after its keyspace.
	Origin string
	// Keyspace is where the document lives in the source.
	Keyspace Keyspace
	// Attachments describes the document's files, without their content.
	Attachments []Attachment
}

// Key returns the identity of the change's document.
func (c Change) Key() DocKey { return DocKey{Origin: c.Origin, ID: c.ID} }

// validate refuses a change that no store could keep apart from others.
func (c *Change) validate() error {
	switch {
	case c.ID == "" || !utf8.ValidString(c.ID):
		return Fatal(fmt.Errorf("a change has the id %q, which is empty or not UTF-8", c.ID))
	case c.Op > Remove:
		return Fatal(fmt.Errorf("the change of %q has the unknown %v", c.ID, c.Op))
	}
	return nil
}

// A DocKey identifies a document among all sources.
type DocKey struct {
	Origin string
	ID     string
}

// An Op is the kind of a change. There will never be more than these three.
type Op uint8

const (
	// Upsert means that the document was created or updated.
	Upsert Op = iota
	// Delete means that the document was deleted.
	Delete
	// Remove means that the document is no longer visible to the pipeline,
	// though it may still exist. Sinks treat it as Delete unless told otherwise.
	Remove
)

var opNames = []string{Upsert: "upsert", Delete: "delete", Remove: "remove"}

// String returns "upsert", "delete" or "remove".
func (o Op) String() string {
	if o > Remove {
		return "Op(" + strconv.Itoa(int(o)) + ")"
	}
	return opNames[o]
}

// MarshalText returns the same text as String.
func (o Op) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// UnmarshalText accepts only "upsert", "delete" and "remove".
func (o *Op) UnmarshalText(text []byte) error {
	index := slices.Index(opNames, string(text))
	if index < 0 {
		return fmt.Errorf("the op %.40q is unknown", text)
	}
	*o = Op(index)
	return nil
}

// A Keyspace is a database, or one collection in it.
type Keyspace struct {
	Database string
	// Scope and Collection are empty on servers without collections.
	Scope      string
	Collection string
}

// String joins the parts that are set with dots.
func (k Keyspace) String() string {
	s := k.Database
	for _, part := range []string{k.Scope, k.Collection} {
		if part != "" {
			s += "." + part
		}
	}
	return s
}

// An Attachment describes a file that belongs to a document.
type Attachment struct {
	Name        string
	ContentType string
	// Digest is the source's checksum, with its algorithm in front: "md5-...".
	Digest string
	// Length is the size in bytes as the source states it, or -1.
	Length int64
	// RevPos is the generation of the revision that last uploaded the file.
	RevPos int
	// Key and URL locate the copy, once an [AttachmentHandler] has made it.
	Key string
	URL string
}
