package couchflow

import "context"

// A ProgressKeeper is a [Sink] that records, in a form that other programs use too, how much of the
// feed it holds. A job that has never saved a checkpoint takes over from that record, and every
// job keeps the record current. It has no effect unless the source is a [Sequencer].
type ProgressKeeper interface {
	// KeepsProgress reports whether the sink has such a record. If not, the other methods are
	// never called. It is called when a pipeline is made, and does no I/O.
	KeepsProgress() bool
	// LoadProgress returns the recorded sequence, or "" if the sink is at the beginning of the
	// feed. It is called after Start, and writes nothing.
	LoadProgress(ctx context.Context) (sequence string, err error)
	// SaveProgress replaces the record. It is called after the checkpoint has moved, and every few
	// seconds while the job is healthy, but never in a dry run. A transient error is logged and
	// does not hold up the job. Any other error halts it.
	SaveProgress(ctx context.Context, p FeedProgress) error
}

// FeedProgress says how far a job has come.
type FeedProgress struct {
	// Sequence is where a reader of the feed can resume. It is never ahead of the checkpoint.
	Sequence string
	// Pending is the number of changes that are not yet delivered, if PendingKnown.
	Pending      int64
	PendingKnown bool
}

// A Sequencer is a [Source] whose feed other programs read too, so that a job can take over
// from them and hand back to them through a [ProgressKeeper]. It accepts a sequence of its
// server as an [OpenRequest.Position]. None of its methods does I/O.
type Sequencer interface {
	// Address returns the host name and the path of the database, as in "couch.example.org/orders".
	Address() string
	// Sequence returns a sequence of the server from which a reader misses nothing that follows
	// position. An empty position is the beginning of the feed.
	Sequence(position string) string
	// CheckComplete returns a [*FieldError] if a default of the source withholds something that
	// other programs deliver. A filter is no such default.
	CheckComplete() error
}
