package couchflow

import "time"

// A State is what a pipeline is doing.
type State string

const (
	// StateIdle means that the pipeline has not run yet.
	StateIdle State = "idle"
	// StateStandby means that the pipeline waits for its lease, which another process holds.
	StateStandby State = "standby"
	// StateStarting means that the pipeline is setting up its drivers.
	StateStarting State = "starting"
	// StateCatchingUp means that the pipeline is reading a backlog.
	StateCatchingUp State = "catching_up"
	// StateFollowing means that the pipeline has read to the end of the feed.
	StateFollowing State = "following"
	// StateRetrying means that the pipeline is running, but some work is failing; see LastError.
	StateRetrying State = "retrying"
	// StateDraining means that the pipeline was told to stop and is finishing its work.
	StateDraining State = "draining"
	// StateStopped means that the last run was stopped, or caught up.
	StateStopped State = "stopped"
	// StateHalted means that the last run failed; see LastError.
	StateHalted State = "halted"
)

// A Status is a snapshot of a pipeline.
type Status struct {
	Job   string
	State State
	// CaughtUp is set once the present run has reached the end of the feed, and has delivered all
	// up to there, except for single documents that are being retried.
	CaughtUp bool
	// StalledFor is how long the pipeline has been held up as a whole: by a source that fails, a
	// stage that does not answer, asks for a pause or fails every document, or retries that keep all other documents waiting.
	// A write that is under way counts until it, or another, ends.
	StalledFor time.Duration
	// DryRun and Shared are the same as in the pipeline's [Env].
	DryRun, Shared bool
	// Epoch is the epoch of the present run once that has loaded its checkpoint, and otherwise 0.
	Epoch int64
	// Position is the position of the saved checkpoint.
	Position string
	// CheckpointAge is how long the saved checkpoint has stood still behind
	// what was read. It is zero while the checkpoint covers everything.
	CheckpointAge time.Duration
	// Backlog is the number of changes left at the source, if BacklogKnown.
	Backlog      int64
	BacklogKnown bool
	// Pending is the number of changes that are read but not done, and
	// PendingBytes what they use of the memory budget.
	Pending      int
	PendingBytes int
	// DeadLetters is the size of the job's DLQ, counted within a second or so.
	DeadLetters int
	Counts      Counts
	// Stages has an entry for each stage that the pipeline has.
	Stages map[Stage]StageCounts
	// LastError is the latest failure, even one that has passed, and
	// LastErrorAt its time. The error is wrapped so that in JSON it is its
	// message; inspect it with [errors.Is], [errors.As] or [ClassOf].
	LastError   error
	LastErrorAt time.Time
	// Warnings are problems that do not stop the pipeline, but that a person should look
	// at. They come from the source's latest page, from a [Warner], and from a stage that
	// has rejected 100 documents or more in a row.
	Warnings []string
	// LastProgress is when a change was last done, or the source last answered
	// a pipeline that had nothing to do.
	LastProgress time.Time
	// Copy says whether the sink's copy is known to be right. Its problems are also among the Warnings.
	Copy CopyStatus
	// Origins counts the origins that the present or last run has read from a [MultiSource], and is nil for
	// any other source. The first few failing origins are among the Warnings, and [Pipeline.Origins] lists them all.
	// A failing origin does not keep the pipeline from being ready.
	Origins *OriginSummary `json:",omitempty"`
}

// maxReadyStall is how long a pipeline may be stalled, and still be ready.
const maxReadyStall = 10 * time.Second

// Ready answers a readiness probe. A pipeline is ready once it has caught up, for as long as it runs
// and is not stalled for 10 seconds. So it stays ready while single documents are being retried, but
// not while the sink is stuck or the source is down. A standby is ready, since another process does its work.
func (s Status) Ready() bool {
	switch s.State {
	case StateStandby:
		return true
	case StateCatchingUp, StateFollowing, StateRetrying:
		return s.CaughtUp && s.StalledFor < maxReadyStall
	default:
		return false
	}
}

// Counts are the totals of all the runs of one Pipeline. Each change that is
// read, replayed or backfilled and then done counts as one of Written, Skipped, Superseded
// and DeadLettered. A dry run counts what it would have done.
type Counts struct {
	// Read counts the changes from the feed, and Replayed the changes from the DLQ.
	Read     int64
	Replayed int64
	// Backfilled counts the documents that a backfill or a repair has read again.
	Backfilled int64
	// Written counts the changes that the sink stored.
	Written int64
	// Skipped counts the changes dropped by ErrSkip or ActionSkip.
	Skipped int64
	// Superseded counts the changes that a later change of the document replaced.
	Superseded int64
	// DeadLettered counts the changes put in the DLQ.
	DeadLettered int64
	// Retries counts the failed attempts that were to be repeated, in all stages.
	Retries int64
}

// StageCounts are the totals of one stage, over all the runs of one Pipeline.
type StageCounts struct {
	// Calls counts the pages, batches or documents that the stage has worked on, and Time is
	// how long those took. The source's waits for new changes are left out.
	Calls int64
	Time  time.Duration
	// Errors counts the stage's failures, including those that a retry has cured.
	Errors int64
}
