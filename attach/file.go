package attach

import (
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A file is one attachment of a change, and what has become of it.
type file struct {
	couchflow.Attachment
	place place
	// encodedLength is the size as it is stored compressed, or 0 if the stub does not say.
	encodedLength int64
	// inline, unless it is nil, is the content as the document has it.
	inline        []byte
	inlineGzipped bool
	// texts are the strings that make up an embedded file: its data, and its name if it has one.
	texts []string
	// isMalformed is set for an embedded file that is not base64.
	isMalformed bool

	state state
	err   error
	// skippedFor is set with the state skipped.
	skippedFor skipReason
	// link is never signed, so that a write-back cannot store a signature.
	link   link
	signed signedURL
	// proved is set if the store is known to have verified bytes. Only then may the
	// source lose its own.
	proved bool
	// wasAbsent is set if its key had no object before.
	wasAbsent bool
	// wasCopy is set if its key had an object that was marked as a copy.
	wasCopy bool
}

// A place is where a document lists a file.
type place int

const (
	inStub place = iota
	// inBlob is a Couchbase Lite blob that has no stub.
	inBlob
	inField
)

type state int

const (
	pending state = iota
	skipped
	stored
	// verified is all that a dry run does.
	verified
	missing
	failed
)

// A skipReason is the value of a metric's label.
type skipReason string

const (
	otherType    skipReason = "content_type"
	rejectedType skipReason = "rejected_content_type"
	tooSmall     skipReason = "too_small"
	tooLarge     skipReason = "too_large"
	otherName    skipReason = "name"
	overTotal    skipReason = "doc_size_exceeded"
	dropped      skipReason = "transformer"
	onEdgeServer skipReason = "edge_server"
)

// An identity tells a file from a later one of the same name.
type identity struct{ name, digest string }

func (f *file) identity() identity { return identity{f.Name, f.Digest} }

// size is the one that the source states, or -1.
func (f *file) size() int64 {
	if f.Length < 0 && f.encodedLength > 0 {
		return f.encodedLength
	}
	return f.Length
}

func (f *file) isLarge() bool { return f.size() > flow.LargeFileBytes }

func (f *file) skip(reason skipReason) { f.state, f.skippedFor = skipped, reason }

// isRemoved reports whether a transformer has taken the file out of its document.
func (f *file) isRemoved() bool { return f.state == skipped && f.skippedFor == dropped }

// fail does nothing if err is nil.
func (f *file) fail(err error) {
	if err != nil {
		f.state, f.err = failed, err
	}
}

func only(files []*file, states ...state) []*file {
	return slices.DeleteFunc(slices.Clone(files), func(f *file) bool { return !slices.Contains(states, f.state) })
}

func byIdentity(files []*file) map[identity]*file {
	index := make(map[identity]*file, len(files))
	for _, f := range files {
		index[f.identity()] = f
	}
	return index
}
