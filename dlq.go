package couchflow

import (
	"context"
	"time"
)

// A DLQ is a dead-letter queue. It keeps the documents that could not be delivered:
// one entry for each job and document. It must be safe for concurrent use. It
// may also be a [Starter] or a [Checker].
type DLQ interface {
	// Put stores the dead letters durably, each replacing any entry for the same job
	// and document. It must copy the bodies that it keeps.
	Put(ctx context.Context, deadLetters []DeadLetter) error
	// List returns the entries that q selects, in an order that depends only on
	// their keys.
	List(ctx context.Context, q DLQQuery) ([]DeadLetter, error)
	// Delete durably removes the job's entries for the keys, and ignores keys without an entry.
	// It is called for everything that the job delivers, so it should be quick when there are none.
	Delete(ctx context.Context, job string, keys []DocKey) error
	// Count returns the number of the job's entries.
	Count(ctx context.Context, job string) (int, error)
}

// A DLQQuery selects dead letters.
type DLQQuery struct {
	Job string
	// Key, if set, selects that document alone.
	Key DocKey
	// Origin, if set, selects the documents of that origin. A queue may ignore it, at a cost in speed.
	Origin string
	// After, if set, is the last key of the previous page. Its entry need not
	// exist any more.
	After DocKey
	// Limit is the most entries to return; zero means all.
	Limit int
	// OmitBodies leaves out Change.Doc and Original.
	OmitBodies bool
}

// A DeadLetter is the latest failed change of a document.
type DeadLetter struct {
	Job string
	// Change is what the failing stage was given. If it had yet to pass the transformers and
	// the source is a [Rereader], it has no Doc and no Attachments, so that nothing which they
	// would remove is stored. Its Doc is also nil under [DLQOptions.OmitBodies].
	Change Change
	// Original is the change as the source sent it. It is kept only when the
	// source is not a [Rereader], and is then what a replay delivers.
	Original *Change
	// Stage, Class and Cause describe the failure.
	Stage Stage
	Class Class
	Cause string
	// Attempts is how often the stage tried the change.
	Attempts int
	// Replays is how many replays in a row have failed.
	Replays int
	// Lineage is the feed generation of the [Checkpoint] under which the change was read.
	Lineage int64
	// FailedAt is when the pipeline gave up.
	FailedAt time.Time
}

// DLQOptions say how a pipeline uses its [DLQ].
type DLQOptions struct {
	// OmitBodies keeps even transformed bodies out of the queue. The source must be a
	// [Rereader].
	OmitBodies bool
	// NoReplayAtStart leaves dead letters alone until [Pipeline.Replay] is
	// called. By default each run begins by replaying them.
	NoReplayAtStart bool
	// MaxReplays, if set, exempts from the replay at start the entries that
	// have failed that many replays. They stay in the queue. By default there is no limit.
	MaxReplays int
}
