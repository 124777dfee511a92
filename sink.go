package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// A Sink stores changes. It must be safe for concurrent use, but one pipeline
// never has the same document in two calls at once. It may also be a
// [Starter], a [Checker], a [Limiter], a [Mirror], an [EmptyChecker], an [Eraser], a
// [Warner], a [LinkChecker], a [DestinationIdentifier], a [Verifier], a [StateHolder], a
// [Versioner], a [ServerIdentifier], a [ProgressKeeper] or a [DriftReporter].
type Sink interface {
	// Write returns nil only when every change in b is durable, so a sink never
	// buffers. If some changes failed, it names them in a [*BatchError].
	//
	// Any other error is about the whole batch. Without a class it is
	// transient, and b is sent again. If it is a rejection, the pipeline splits
	// b to find the changes at fault.
	//
	// Write must not modify b or keep it after returning, and must return
	// soon after ctx ends.
	Write(ctx context.Context, b Batch) error
}

// SinkFunc makes a [Sink] of a function.
type SinkFunc func(ctx context.Context, b Batch) error

// Write calls f.
func (f SinkFunc) Write(ctx context.Context, b Batch) error { return f(ctx, b) }

// A Batch is the unit of writing. It is never empty, and holds a document once
// unless [Limits.EveryChange] is set.
type Batch struct {
	Changes []Change
	// Epoch rises with each run of the job, even if its checkpoint was lost.
	Epoch int64
	// Number counts the batches of an epoch from 1. A later change of a
	// document never has a lower number. A batch that is sent again whole keeps
	// its number.
	Number int64
	// SourceInstance is the source's [Identity.Instance], which may be empty. It tells
	// apart two databases that have the same origin.
	SourceInstance string
}

// A BatchError reports the changes of a batch that were not stored. All the
// others are durable. Joined with another error, or marked with a class, it is
// a failure of the whole batch.
type BatchError struct {
	// Failed maps an index into [Batch.Changes] to the reason: an error, which
	// is transient unless it has a class, or [ErrSkip].
	Failed map[int]error
}

// Add records that change i was not stored.
func (e *BatchError) Add(i int, err error) {
	if e.Failed == nil {
		e.Failed = map[int]error{}
	}
	e.Failed[i] = err
}

// Err returns e, or nil if no change failed.
func (e *BatchError) Err() error {
	if len(e.Failed) == 0 {
		return nil
	}
	return e
}

// Error returns the number of failures and the first of them.
func (e *BatchError) Error() string {
	if len(e.Failed) == 0 {
		return "no change failed"
	}
	first := slices.Min(slices.Collect(maps.Keys(e.Failed)))
	return fmt.Sprintf("%d of the batch not stored; change %d: %v", len(e.Failed), first, e.Failed[first])
}

// A Warner is a [Sink] that can find problems at its start which do not stop it, but which
// a person should look at. They show in [Status.Warnings].
type Warner interface {
	// Warnings is called after Start, and does no I/O.
	Warnings() []string
}

// A Limiter is a [Sink] that suggests how to batch for it. [WithLimits] takes
// precedence, so Write must still accept any batch.
type Limiter interface {
	// Limits is called when a pipeline is made, and does no I/O.
	Limits() Limits
}

// Limits shape the writes to a sink. A zero field keeps its default.
type Limits struct {
	// MaxChanges is the most changes in a batch. The default is 500.
	MaxChanges int
	// MaxBytes is the most bytes of bodies in a batch; a larger change goes
	// alone. The default is 4 MiB.
	MaxBytes int
	// MaxWait is how long a change may wait for its batch to fill. By default
	// it does not wait, and batches grow only while the sink is busy.
	MaxWait time.Duration
	// Concurrency is the most writes at once. The default is 4.
	Concurrency int
	// EveryChange is for sinks that keep history. By default a later change of
	// a document replaces one that is still waiting. With EveryChange both are
	// delivered, in order, and may share a batch. From a [SharedSource] both are
	// delivered in any case, but in two batches unless EveryChange is set.
	EveryChange bool
	// EverySeq is for sinks that name things by [Change.Seq]. It asks the source
	// for each change's own sequence, which can slow the source down.
	EverySeq bool
	// Occurrences is for sinks that tell changes apart by [Change.Occurrence]. It asks
	// the source to set that even where it takes further requests.
	Occurrences bool
}

func (l Limits) isValid() bool {
	return l.MaxChanges >= 0 && l.MaxBytes >= 0 && l.MaxWait >= 0 && l.Concurrency >= 0
}

func defaultLimits() Limits { return Limits{MaxChanges: 500, MaxBytes: 4 << 20, Concurrency: 4} }

// withFallback fills the zero fields of l from fallback.
func (l Limits) withFallback(fallback Limits) Limits {
	return Limits{
		MaxChanges:  cmp.Or(l.MaxChanges, fallback.MaxChanges),
		MaxBytes:    cmp.Or(l.MaxBytes, fallback.MaxBytes),
		MaxWait:     cmp.Or(l.MaxWait, fallback.MaxWait),
		Concurrency: cmp.Or(l.Concurrency, fallback.Concurrency),
		EveryChange: l.EveryChange || fallback.EveryChange,
		EverySeq:    l.EverySeq || fallback.EverySeq,
		Occurrences: l.Occurrences || fallback.Occurrences,
	}
}

// A Mirror is a [Sink] that may hold the present state of each document, as a table does.
// Any other sink is taken to receive events.
type Mirror interface {
	// Mirrors reports whether a Remove takes a document out of the destination, and does
	// no harm for a document that is not there. It is called when a pipeline is made.
	Mirrors() bool
}

// An EmptyChecker is a [Mirror] that can tell whether it holds any document. A first load
// into an empty sink is faster, since what does not match needs no removal.
type EmptyChecker interface {
	// IsEmpty is called after Start. It returns [errors.ErrUnsupported] if it cannot tell.
	IsEmpty(ctx context.Context) (bool, error)
}

// A DestinationIdentifier is a [Sink] that can tell when its destination was deleted and
// created again. The pipeline keeps its answer in the checkpoint, and so notices this even
// if it happened while the job was stopped.
type DestinationIdentifier interface {
	// Destination is called after Start or Check has succeeded, and does no I/O.
	Destination() Destination
}

// A Destination is where a sink writes. It holds no address and no secret.
type Destination struct {
	// Name is for errors, such as "the Kafka topic orders".
	Name string
	// Instance changes when the destination of that name is created anew. It is empty
	// where that cannot be known.
	Instance string
	// Layout describes what decides where a document goes, such as "3 partitions", or is
	// empty. While it differs from the layout at the first load, the job has a warning.
	Layout string
}

// ErrDestinationReset reports a destination that was created anew since the checkpoint,
// and so lacks the documents before it. Its class is fatal.
var ErrDestinationReset = Fatal(errors.New("the destination was reset since the checkpoint"))
