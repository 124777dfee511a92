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
// # Many databases
//
// With a [MultiSource], one job follows thousands of databases, each of which is an origin. The
// guarantees hold for each origin, which has a position of its own in an [OriginStore]. A few origins are
// read at a time, those that were just written first, and each of those readers may be one page over the budget.
//
// A failure that is about one database, or one of its documents, halts only that origin. It is tried again
// with backoff, and shows in [Status.Origins] and [Pipeline.Origins].
//
// # The copy
//
// A feed cannot show a purge, a restore or a hand in the table. [Pipeline.Verify]
// compares the sink with the source and repairs it, and [Pipeline.Backfill] delivers
// documents again. A running pipeline does both by itself where that is harmless: after a
// change of its settings ([Versioner]), when it has a [Doubt], and once a day.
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
// sink.go, checkpoint.go and dlq.go. pipeline.go and options.go put them together. status.go,
// sync.go and reset.go are for the program around a pipeline. verify.go, backfill.go and upkeep.go
// are about the copy, with source_list.go and sink_verify.go for drivers.
//
// The files named engine_*.go export nothing. A change passes through these, in order:
//
//	engine_read.go       reads pages from the source
//	engine_intake.go     hands pages to the scheduler
//	engine_schedule.go   moves each change from step to step, on one goroutine
//	engine_queue.go      keeps each document's changes in order, and cuts batches
//	engine_step.go       lists the steps, whose work is in the next four files
//	engine_request.go    reads documents again, for a replay, a repair or a backfill
//	engine_transform.go  calls the transformers, through engine_chain.go, and the attachment handler
//	engine_write.go      writes to the sink, and bisects a rejected batch
//	engine_dlq.go        stores, deletes and replays dead letters
//	engine_ledger.go     tracks the unfinished pages
//	engine_commit.go     moves the checkpoint
//	engine_progress.go   copies its position to a sink that records progress
//
// These read many origins, whose contract is in origins.go:
//
//	engine_origin_run.go      discovers the origins, and gives an operation a view of one
//	engine_origin_book.go     keeps a record of each origin, and saves the checkpoints that have moved
//	engine_origin.go          has the pieces of an origin that is in use
//	engine_origin_pool.go     decides which origins are read
//	engine_origin_visit.go    reads one for a turn
//	engine_origin_failure.go  retries an origin, and tells its failure from the server's
//	engine_origin_schedule.go has the ledgers by origin, and drops the changes of one that fails, beside engine_origin_hang.go
//	engine_origin_wait.go     waits for origins to catch up
//	engine_origin_status.go   reports on them
//	engine_origin_config.go   validates such a job, and derives the settings of one origin
//
// These look after the copy:
//
//	engine_notes.go      keeps what the job knows about its copy, in the checkpoint
//	engine_upkeep.go     starts the backfills and verifications that the notes call for, beside engine_upkeep_sink.go
//	engine_backfill.go   lists the source, and submits requests
//	engine_verify.go     performs a verification, and counts its findings
//	engine_compare.go    lists both sides, and picks the documents that may differ
//	engine_check.go      compares documents with their copies
//	engine_finding.go    says what such a comparison has found
//	engine_hold.go       keeps writes out of it
//	engine_confirm.go    looks again at what seems to differ
//	engine_repair.go     decides which differences may be repaired
//	engine_list.go       has the listing, pacing and progress that they share
//
// These do that work origin by origin, for origin_copy.go and the rest:
//
//	engine_walk.go              goes through the origins, past those that fail, beside engine_walk_view.go
//	engine_verify_origins.go    adds up their verifications, as engine_backfill_origins.go does their backfills
//	engine_dlq_origins.go       replays the dead letters of those that can be read
//	engine_agenda.go            sums up their notes (engine_notes_origin.go), for engine_upkeep_origins.go
//	engine_removal.go           removes the documents of deleted origins, which engine_stored.go lists
//
// The rest support them:
//
//	engine_config.go     validates the options, and fills in defaults
//	engine_run.go        builds the pieces of one run, and starts and stops them
//	engine_control.go    has what all those pieces share
//	engine_slot.go       finds or makes a run for a verification or a backfill
//	engine_turn.go       lets one of each work at a time
//	engine_progress.go   keeps a sink's own record of the position current
//	engine_lease.go      acquires and renews the job's lease
//	engine_failure.go    applies a Policy: retries, dead-letters, skips or halts
//	engine_contact.go    tells an outage of the source from wrong settings
//	engine_rejections.go notices a stage that rejects every document
//	engine_memory.go     enforces the memory budget
//	engine_readiness.go  tells a pipeline that is stuck from one that retries some documents
//	engine_monitor.go    turns events into status and logs, beside engine_metrics.go and engine_trace.go
package couchflow
