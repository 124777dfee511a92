package couchflow

import "time"

// A Policy says what one stage does about failures. A zero field keeps its
// default.
type Policy struct {
	// MaxAttempts limits the attempts at work that fails transiently, the first
	// included; the failure is then handled by OnFatal. The default is no limit,
	// or for StageCheckpoint and StageDLQ 30, which take about 8 minutes.
	MaxAttempts int
	// MinBackoff is the delay after the first failure; it doubles with each
	// further failure, up to MaxBackoff, and jitter takes off up to half. The
	// defaults are 100 ms and 30 s. A longer [RetryAfter] is honoured, up to an hour.
	MinBackoff time.Duration
	MaxBackoff time.Duration
	// Timeout limits one attempt, which then fails transiently. The default is
	// 5 minutes for StageSink, 30 s for StageCheckpoint and StageDLQ, and
	// otherwise none. It never applies to [Feed.Next], which may wait for ever.
	Timeout time.Duration
	// OnRejected handles a failure of one document. The default is
	// ActionDeadLetter if there is a DLQ, and otherwise ActionHalt.
	OnRejected Action
	// OnFatal handles a failure that every document would meet. The default is
	// ActionHalt, and ActionSkip is not allowed.
	OnFatal Action
}

// An Action is what happens to a change that will not be tried again.
type Action string

const (
	// ActionHalt stops the pipeline with the checkpoint behind the change.
	ActionHalt Action = "halt"
	// ActionDeadLetter puts the change in the DLQ and goes on.
	ActionDeadLetter Action = "dead_letter"
	// ActionSkip logs the change, drops it and goes on.
	ActionSkip Action = "skip"
)
