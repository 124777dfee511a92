package attach

import (
	"errors"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A file is one attachment of a change, and what has become of it.
type file struct {
	couchflow.Attachment
	location location
	// encodedLength is the compressed size on the server, or 0 if the stub does not say.
	encodedLength int64
	// inline is the content if the document itself has it, and otherwise nil.
	inline        []byte
	inlineGzipped bool
	// embeddedStrings are the strings that make up an embedded file: its data, and its name if it has one.
	embeddedStrings []string
	// isMalformed is set for an embedded file that is not base64.
	isMalformed bool

	state      state
	err        error      // the latest failure, which counts only with the state failed
	skipReason skipReason // set with the state skipped
	// link is never signed, since in the source a signature would reach every replica, and
	// expire there. sinkLink is for the sink's copy, and is signed with Config.SignFor.
	link, sinkLink link
	// hasVerifiedCopy is set if the store is known to have the verified content. Only then
	// may the file be removed from the source.
	hasVerifiedCopy bool
	// keyWasFree is set if the file's key had no object before this attempt.
	keyWasFree bool
	// keyHadCopy is set if the file's key had an object with metaCopy.
	keyHadCopy bool
}

// A location is where a document lists a file.
type location int

const (
	inStub  location = iota // a member of _attachments
	inBlob                  // a Couchbase Lite blob that has no stub
	inField                 // base64 in Config.EmbeddedField
)

// A state says how far the copying of a file has come.
type state int

const (
	pending state = iota
	skipped
	stored
	verified // downloaded and checked by a dry run
	missing
	failed
)

// A skipReason is the label "reason" of attachments_skipped_total.
type skipReason string

const (
	skipType         skipReason = "content_type"
	skipRejectedType skipReason = "rejected_content_type"
	skipTooSmall     skipReason = "too_small"
	skipTooLarge     skipReason = "too_large"
	skipName         skipReason = "name"
	skipTotalSize    skipReason = "doc_size_exceeded"
	skipTransformer  skipReason = "transformer"
	skipEdgeServer   skipReason = "edge_server"
)

// A fileID tells a file from a later file of the same name.
type fileID struct{ name, digest string }

func (f *file) id() fileID { return fileID{f.Name, f.Digest} }

// size returns the size that the source states, or -1.
func (f *file) size() int64 {
	if f.Length < 0 && f.encodedLength > 0 {
		return f.encodedLength
	}
	return f.Length
}

func (f *file) isLarge() bool { return f.size() > flow.LargeFileBytes }

func (f *file) isDamaged() bool { return f.state == failed && errors.Is(f.err, errDamaged) }

// isRemoved reports whether a transformer has taken the file out of its document.
func (f *file) isRemoved() bool { return f.state == skipped && f.skipReason == skipTransformer }

func (f *file) skip(reason skipReason) {
	f.state = skipped
	f.skipReason = reason
}

// failIf marks the file as failed, unless err is nil.
func (f *file) failIf(err error) {
	if err != nil {
		f.state = failed
		f.err = err
	}
}

// failPending marks the pending files as failed, unless err is nil.
func failPending(files []*file, err error) {
	for _, f := range files {
		if f.state == pending {
			f.failIf(err)
		}
	}
}

// inState returns a new slice of the files that are in any of the states.
func inState(files []*file, states ...state) []*file {
	return slices.DeleteFunc(slices.Clone(files), func(f *file) bool { return !slices.Contains(states, f.state) })
}

// hasState reports whether some file is in any of the states.
func hasState(files []*file, states ...state) bool {
	return slices.ContainsFunc(files, func(f *file) bool { return slices.Contains(states, f.state) })
}

func indexByID(files []*file) map[fileID]*file {
	index := make(map[fileID]*file, len(files))
	for _, f := range files {
		index[f.id()] = f
	}
	return index
}
