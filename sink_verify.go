package couchflow

import (
	"context"
	"iter"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Verifier is a [Sink] that can show what it holds, for [Pipeline.Verify]. List and Compare write
// nothing, do not need Start to have run, and may be called while Write is. To them, a destination
// that does not exist is empty.
type Verifier interface {
	// CheckVerifiable returns nil, or an error that says why this sink's documents cannot be
	// listed. It is called when a pipeline is made, and does no I/O.
	CheckVerifiable() error
	// List yields each document of [Env.Origin] that the sink holds, once, in any order. Its
	// memory must not grow with their number. The caller may pause for long between two
	// documents, and write to the sink meanwhile. A listing that is cut short ends in an error.
	List(ctx context.Context, depth Depth) iter.Seq2[StoredDoc, error]
	// Compare returns a verdict for each change, on how the sink's copy differs from what Write
	// would leave. At [DepthRevisions] only the document's presence and revision count. It is
	// never given a document that is in a call of Write.
	Compare(ctx context.Context, changes []Change, depth Depth) ([]Verdict, error)
}

// A StoredDoc is a document in the listing of a [Verifier].
type StoredDoc struct {
	// Key has no ID if the sink cannot tell which document it holds there.
	Key DocKey
	// Rev is empty if the sink does not store revisions, or cannot list them.
	Rev string
	// IsSoftDeleted is set if the sink has marked the document as deleted.
	IsSoftDeleted bool
}

// A Verdict says how a sink's copy of a document compares with a change.
type Verdict uint8

const (
	// VerdictUnknown means that the sink cannot tell, as when the copy could be another source's.
	VerdictUnknown Verdict = iota
	// VerdictSame means that the sink has the Upsert, or has nothing of a deleted or removed document.
	VerdictSame
	// VerdictMissing means that the sink lacks the document of an Upsert.
	VerdictMissing
	// VerdictStale means that Write would replace the sink's copy, or remove it.
	VerdictStale
	// VerdictSoftDeleted means that the sink has marked the document as deleted.
	VerdictSoftDeleted
	// VerdictKept means that the sink has a deleted or removed document, and is set to keep it.
	VerdictKept
	// VerdictUnmapped means that Write would skip the Upsert and change nothing, since no mapping matches it.
	VerdictUnmapped
)

// AnyValue is a string that stands in a body for a value that cannot be made again, such as a
// signed URL. In [Verifier.Compare] it equals any value, and also a missing one.
const AnyValue = "\uFDD0any\uFDD0"

// SameJSON reports whether two JSON texts have the same value, where want may hold [AnyValue].
// It ignores spacing and the order of members, and compares numbers exactly.
func SameJSON(want, stored []byte) bool {
	return rawjson.Match(rawjson.TextOf(want), rawjson.TextOf(stored), AnyValue)
}

// A StateHolder is a [Sink] that says whether it holds the current state of each document, or
// receives events. Any other sink is taken to hold state if it is a [Mirror]. An [AttachmentHandler]
// whose write-backs delete anything from the source is a StateHolder that reports false.
type StateHolder interface {
	// HoldsState reports whether it is harmless to write every document again. Only then does a
	// pipeline backfill and repair without being asked. It is called when a pipeline is made.
	HoldsState() bool
}

func holdsState(sink Sink) bool {
	if holder, ok := optional.As[StateHolder](sink); ok {
		return holder.HoldsState()
	}
	return as[Mirror](sink).Mirrors()
}
