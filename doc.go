// Package couchflow copies the changes feed of a document database into
// another system.
//
// A [Pipeline] reads a [Source], passes each change through its transformers
// and attachment handler, and writes the result to a [Sink]. It records its
// progress in a [CheckpointStore], and sets aside documents that cannot be
// delivered in a [DLQ].
//
// # Guarantees
//
// Delivery is at least once. The checkpoint passes a change only when that
// change is stored, dead-lettered or skipped on purpose. A crash can therefore
// repeat recent changes, and a sink must tolerate seeing them twice.
//
// The changes of one document arrive in feed order, and the document ends at
// its latest state. Different documents travel concurrently and may overtake
// each other, unless the pipeline is sequential ([WithSequential]).
//
// Memory is bounded by [WithMemoryBudget] plus one page of the feed, however
// long the backlog and however slow the sink.
//
// # Failures
//
// A driver only says what kind of failure it met, with [Transient], [Reject],
// [Constraint] or [Fatal]. The pipeline decides what follows, by the [Policy]
// of the stage that failed.
package couchflow
