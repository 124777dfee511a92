// Package couchflow copies the changes feed of a document database into
// another system.
//
// A [Pipeline] reads a [Source], passes each change through every [Transformer]
// and the [AttachmentHandler], and writes the result to a [Sink]. It records its
// progress in a [CheckpointStore], and sets aside documents that cannot be
// delivered in a [DLQ]. These six interfaces are what drivers implement.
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
//
// # A tour of the source
//
// Each of the six interfaces has a file of its own: source.go, transformer.go, attachments.go,
// sink.go, checkpoint.go and dlq.go. pipeline.go and options.go put them together.
//
// The files named engine_*.go export nothing. A change passes through these, in order:
//
//	engine_read.go       reads pages from the source, and submits them to the scheduler
//	engine_schedule.go   moves each change from step to step, on one goroutine
//	engine_queue.go      keeps each document's changes in order, and cuts batches
//	engine_step.go       lists the steps, whose work is in the next three files
//	engine_transform.go  calls the transformers and the attachment handler
//	engine_write.go      writes to the sink, and bisects a rejected batch
//	engine_dlq.go        stores, deletes and replays dead letters
//	engine_commit.go     tracks the unfinished pages, and moves the checkpoint
//
// The rest support them:
//
//	engine_config.go     validates the options, and fills in defaults
//	engine_run.go        builds the pieces of one run, and starts and stops them
//	engine_lease.go      acquires and renews the job's lease
//	engine_failure.go    applies a Policy: retries, dead-letters, skips or halts
//	engine_memory.go     enforces the memory budget
//	engine_monitor.go    turns events into status, metrics, logs and traces
package couchflow
