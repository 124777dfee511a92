package couchflow

import (
	"context"
	"errors"
	"time"
)

// A Source produces changes. It may also be a [Starter], a [Checker], an
// [Identifier], a [Rereader], a [BulkRereader], a [Lister], a [FilterChanger], a [Versioner],
// a [SingleOrigin], a [Sequencer], a [BacklogCounter] or a [SharedSource]. One that is also a
// [CheckpointStore] keeps its own position, unless the pipeline is given another store.
type Source interface {
	// Open starts reading after req.Position. The context covers only the call,
	// not the life of the feed. If the source no longer knows the position,
	// Open returns an error that wraps [ErrSourceReset].
	Open(ctx context.Context, req OpenRequest) (Feed, error)
}

// An OpenRequest says where a feed starts.
type OpenRequest struct {
	// Position is the Position of an earlier [Page]. If it is empty, the source
	// starts wherever it was configured to.
	Position string
	// Fingerprint is the Fingerprint of that page. It is empty if the checkpoint was
	// set by hand.
	Fingerprint string
	// FromBeginning is set, with no Position, when the pipeline starts over. It
	// overrides a configured starting point.
	FromBeginning bool
	// PageBytes is the size that a page should stay under. A single larger
	// change makes a page of its own.
	PageBytes int
	// EverySeq asks for each change's own Seq, even if that is slower.
	EverySeq bool
	// Occurrences asks for each change's Occurrence, even if that is slower.
	Occurrences bool
	// Unmatched asks a source that filters for a Remove, with [Change.Unmatched] set, for
	// each document that may have stopped matching.
	Unmatched bool
	// FirstLoad is set, with Unmatched and no Position, if the sink holds no document. Only
	// the documents that change from now on then need such a Remove.
	FirstLoad bool
	// HandOver is what a [SharedSource] calls before its share changes.
	HandOver func(grace time.Duration)
}

// A Feed is an open changes feed. The pipeline never calls its methods concurrently. It may also
// be a [Refresher].
type Feed interface {
	// Next returns the next page. It may wait for new changes only after it has
	// returned a page with CaughtUp set.
	//
	// After an error the pipeline closes the feed. If the error is transient it
	// opens a new one, at the position of the last page that it received.
	Next(ctx context.Context) (Page, error)
	// Close releases the feed. At the end of a run it follows the last checkpoint.
	Close() error
}

// A Refresher is a [Feed] that can catch up with the present moment while it stays open.
// For [Pipeline.Sync], the pipeline closes any other feed and opens a new one.
type Refresher interface {
	// Refresh makes a call of Next that waits for changes return a page, which may be empty.
	// Later calls of Next do not wait for changes, and do not set CaughtUp, until the feed
	// has sent all that the source had when Refresh was called.
	//
	// Refresh is called concurrently with Next, and must not block.
	Refresh()
}

// A Page is a series of changes in feed order. It belongs to the pipeline once
// returned, so the source must not reuse its memory.
type Page struct {
	// Changes may be empty, for instance when a filter matched nothing.
	Changes []Change
	// Rejected names, by index, the changes that the source could read but cannot
	// deliver. Each is dead-lettered, or halts the job if there is no DLQ.
	Rejected map[int]error
	// Position is where to resume after these changes, as text that only the
	// source understands. Empty means that the position has not moved.
	Position string
	// Fingerprint is optional text that is saved with Position. From it, the source can
	// tell later whether the database still has the history that led to Position.
	Fingerprint string
	// Warnings describe problems that do not stop the feed, such as a filter that
	// names nothing. They replace those of the previous page in [Status.Warnings].
	Warnings []string
	// Doubts are new reasons to suspect that the feed has left something out. The pipeline saves
	// them no later than Position, and acts on them.
	Doubts []Doubt
	// FilterVersion, if it is not empty, is the [Identity.FilterVersion] of the pages after this one.
	FilterVersion string
	// Backlog is the number of changes that follow this page, if BacklogKnown.
	Backlog      int64
	BacklogKnown bool
	// CaughtUp reports that the source had nothing more to send, or that it has sent
	// all that it had when the feed was opened.
	CaughtUp bool
	// Bytes is the memory that the page's bodies keep alive, if that is more
	// than their lengths add up to.
	Bytes int

	// Mark describes Position, for the source of one origin of a [MultiSource]. It may be zero.
	Mark OriginMark
	// Origins names origins to read. It is only for the feed of a [MultiSource] itself.
	Origins []OriginNotice
	// EndsSweep reports that such a feed has named every origin that exists, since it was opened or
	// last set EndsSweep. The pipeline then asks each origin that was not named whether it was deleted.
	EndsSweep bool
}

// An Identifier is a [Source] that can say what it reads, so that a checkpoint
// is never applied to another feed. The pipeline asks before each Open.
type Identifier interface {
	// Identify returns the source's identity, and may ask the server. It fails as Open would.
	Identify(ctx context.Context) (Identity, error)
}

// An Identity describes a source. It holds no address and no secret.
type Identity struct {
	// Feed names the keyspace and the filter. A checkpoint made for another
	// value stops the job with [ErrSourceChanged].
	Feed string
	// FilterVersion is for a filter that is defined on the server, and changes when someone edits it
	// there. The job then needs a backfill. It is empty if there is no such filter, or it cannot be read.
	FilterVersion string
	// Instance changes when the database is created anew, and is empty where
	// that cannot be known. A checkpoint made for another value stops the job
	// with [ErrSourceReset].
	Instance string
	// Server and Database are the src and database labels of the metrics.
	Server   string
	Database string
	// SkipsHistory is set if the source is configured to start after the beginning of its feed. The
	// first page of a feed that is opened without a position must then have only that starting position.
	SkipsHistory bool
	// TombstoneLifetime is how long the server keeps a tombstone, or 0 if it keeps them for ever.
	TombstoneLifetime time.Duration
}

// A Rereader is a [Source] that can fetch the present state of a document. The
// pipeline then replays a dead letter from the source, not from a stored copy.
// Before it believes that a document is gone, and in [Pipeline.Check], it opens and
// closes a second feed, to see that the source was not reset.
type Rereader interface {
	// Reread returns the change that the feed would now give for the document of the
	// failed change: a Remove if the document is gone or the filter hides it. Reread is called
	// concurrently, and the failed change may have no body.
	Reread(ctx context.Context, failed Change) (Change, error)
}

// A CheckpointDependent is a [Source] that may skip changes when it has no checkpoint, since
// it then starts at the present moment. [New] refuses it without a durable checkpoint store.
type CheckpointDependent interface {
	// CheckWithoutCheckpoint returns nil if a start without a checkpoint loses nothing that
	// the user wants. Otherwise its error names the setting to change. It does no I/O.
	CheckWithoutCheckpoint() error
}

// A SingleOrigin is a [Source] whose changes all have one origin and keyspace, so that
// [Pipeline.Erase] needs only ids.
type SingleOrigin interface {
	// Origin returns the origin and the keyspace. It does no I/O.
	Origin() (origin string, keyspace Keyspace)
}

// A SharedSource divides its documents among all the processes that run a job, as a Kafka
// consumer group does, and keeps their positions. They must share their dead letters.
//
// Its feed stays open until Run returns, also through transient errors. Before its share
// changes, it calls [OpenRequest.HandOver], from any goroutine except the one in Next.
// HandOver returns once the pipeline has delivered what it has read, or given that up after
// the grace period, and has saved its checkpoint. Next must then go on from the saved positions
// of the new share.
type SharedSource interface {
	CheckpointStore
	// Holds reports whether a document is in the share. This process replays only
	// those documents.
	Holds(key DocKey) bool
}

// A ShareChecker is a [SharedSource] that can tell when its share may have moved to another
// process, as after this one was frozen. The pipeline asks before each write to the sink
// or the DLQ.
type ShareChecker interface {
	// CheckShare returns an error if the share may have moved. The error is treated as
	// transient. CheckShare does no I/O.
	CheckShare() error
}

var (
	// ErrSourceReset reports a database that was recreated or restored, so that
	// the checkpoint means nothing to it. See [WithStartOver].
	ErrSourceReset = Fatal(errors.New("the source was reset since the checkpoint"))

	// ErrSourceChanged reports a checkpoint that was made for another keyspace
	// or filter. See [WithStartOver].
	ErrSourceChanged = Fatal(errors.New("the checkpoint belongs to another feed"))

	// ErrSourceMissing reports a database or filter that does not exist, or that the
	// account may not open. It halts a job that has never read its source. Any other
	// job retries for the MaxBackoff of [StageSource] first, or with [WithStartOver]
	// until the source is back.
	ErrSourceMissing = Fatal(errors.New("the source does not exist, or the account may not open it"))

	// ErrNotSource reports a reply from something other than the source's server,
	// such as a proxy's own error page. It halts a job that has never read its source.
	// Any other job takes it for an outage, and retries.
	ErrNotSource = Fatal(errors.New("the reply is not from the source's server"))
)
