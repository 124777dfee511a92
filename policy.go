package couchflow

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A Policy says what one stage does about failures. A zero field keeps its
// default.
type Policy struct {
	// MaxAttempts limits the attempts at work that fails transiently, the first
	// included; the failure is then handled by OnFatal. The default is no limit,
	// or for StageCheckpoint and StageDLQ 30, which take about 8 minutes.
	MaxAttempts int
	// MinBackoff is the delay after the first failure; it doubles with each
	// further one, up to MaxBackoff, and jitter takes off up to half. The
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

	actionRetry Action = "retry"
)

const maxRetryAfter = time.Hour

// stagePolicy is a Policy with its defaults filled in.
type stagePolicy struct {
	Policy
	stage Stage
	// contact is nil outside a pipeline's own stages.
	contact *sourceContact
}

func newStagePolicy(stage Stage, p Policy, hasDLQ bool) stagePolicy {
	switch stage {
	case StageSink:
		p.Timeout = cmp.Or(p.Timeout, 5*time.Minute)
	case StageCheckpoint, StageDLQ:
		p.Timeout = cmp.Or(p.Timeout, 30*time.Second)
		p.MaxAttempts = cmp.Or(p.MaxAttempts, 30)
	}
	p.MaxBackoff = cmp.Or(p.MaxBackoff, max(30*time.Second, p.MinBackoff))
	p.MinBackoff = cmp.Or(p.MinBackoff, min(100*time.Millisecond, p.MaxBackoff))
	if hasDLQ && stage != StageDLQ && stage != StageCheckpoint {
		p.OnRejected = cmp.Or(p.OnRejected, ActionDeadLetter)
	}
	p.OnRejected = cmp.Or(p.OnRejected, ActionHalt)
	p.OnFatal = cmp.Or(p.OnFatal, ActionHalt)
	return stagePolicy{Policy: p, stage: stage}
}

// classify gives err the stage's default class if it has none. It also makes an
// outage of the source transient.
func (p stagePolicy) classify(err error) error {
	if p.contact != nil && p.stage == StageSource && !errors.Is(err, ErrSourceMissing) {
		p.contact.renewGrace()
	}
	if p.contact != nil && ClassOf(err) == ClassFatal && p.contact.isOutage(err) {
		return Transient(err)
	}
	if marksOf(err, "").class != "" || isSkip(err) {
		return err
	}
	if p.stage == StageTransform && !errs.IsOutage(err) {
		return Reject(err)
	}
	return Transient(err)
}

// decide says what follows the given number of attempts, the last of which
// failed with the classified error err. Nothing else gives failures a meaning.
func (p stagePolicy) decide(err error, attempts int) Action {
	class := ClassOf(err)
	switch {
	case class == ClassTransient && (p.MaxAttempts == 0 || attempts < p.MaxAttempts):
		return actionRetry
	case errors.Is(err, context.Canceled), errors.Is(err, ErrFenced):
		return ActionHalt // It says nothing about the document.
	case class == ClassRejected:
		return p.OnRejected
	}
	return p.OnFatal
}

// backoff returns the delay after the given number of failed attempts.
func (p stagePolicy) backoff(err error, attempts int) time.Duration {
	return max(flow.Backoff(attempts, p.MinBackoff, p.MaxBackoff), retryAfter(err))
}

func retryAfter(err error) time.Duration { return min(marksOf(err, "").wait, maxRetryAfter) }
