package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

const (
	actionRetry   Action = "retry"
	maxRetryAfter        = time.Hour
)

// A stagePolicy is a Policy with its defaults filled in.
type stagePolicy struct {
	Policy
	stage   Stage
	contact *sourceContact // nil outside a pipeline's own stages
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

// attempt calls into a driver once, under the stage's timeout. Any error that it
// returns has a class.
func (p stagePolicy) attempt(ctx context.Context, call func(context.Context) error) (err error) {
	limited := ctx
	if p.Timeout > 0 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, p.Timeout)
		defer cancel()
	}
	defer func() {
		if cause := recover(); cause != nil {
			err = p.panicError(ctx, cause)
		}
	}()
	if err = call(limited); err == nil {
		return nil
	}
	_ = err.Error() // A nil pointer in an error panics here, and not in the scheduler.
	if limited.Err() != nil && ctx.Err() == nil && !isSkip(err) {
		return Transient(fmt.Errorf("no result within %v: %w", p.Timeout, err))
	}
	return p.classify(err)
}

// panicError rejects the document for a panic in a transformer, which usually met a shape
// that it did not expect. Any other panic is a fault of the driver, and fatal.
func (p stagePolicy) panicError(ctx context.Context, cause any) error {
	err := fmt.Errorf("panic: %v", cause)
	EnvFrom(ctx).Logger.ErrorContext(ctx, "recovered from a panic", "stage", p.stage, "error", err, "stack", string(debug.Stack()))
	if p.stage == StageTransform {
		return Reject(err)
	}
	return Fatal(err)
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
	if classificationOf(err).class != "" || isSkip(err) {
		return err
	}
	if p.stage == StageTransform && !errs.IsOutage(err) {
		return Reject(err)
	}
	return Transient(err)
}

// decide returns the action that follows the given number of attempts, the last of which
// failed with the classified error err. Nothing else decides what a failure means.
func (p stagePolicy) decide(err error, attempts int) Action {
	class := ClassOf(err)
	switch {
	case class == ClassTransient && (p.MaxAttempts == 0 || attempts < p.MaxAttempts):
		return actionRetry
	case errors.Is(err, context.Canceled), errors.Is(err, ErrFenced):
		return ActionHalt // The error says nothing about the document.
	case class == ClassRejected:
		return p.OnRejected
	}
	return p.OnFatal
}

// backoff returns the delay after the given number of failed attempts.
func (p stagePolicy) backoff(err error, attempts int) time.Duration {
	return max(flow.Backoff(attempts, p.MinBackoff, p.MaxBackoff), retryAfter(err))
}

func retryAfter(err error) time.Duration { return min(classificationOf(err).retryAfter, maxRetryAfter) }

// stagePauses remembers how long a server has asked a whole stage to wait, with [RetryAfter].
type stagePauses struct {
	mu   sync.Mutex
	ends map[Stage]time.Time
}

func (p *stagePauses) extend(stage Stage, d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if end := time.Now().Add(d); d > 0 && end.After(p.ends[stage]) {
		p.ends[stage] = end
	}
}

func (p *stagePauses) until(stage Stage) time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ends[stage]
}

// retry repeats call until it succeeds, the policy gives up, the run halts or ctx ends. Its
// error is an *Error: the last failure that the end of ctx did not cause, if there is one.
//
// It is for work that is about no single document. The failureHandler applies the same
// policies to single documents, but lets other documents pass while one waits.
func (c *runControl) retry(ctx context.Context, p stagePolicy, call func(context.Context) error) error {
	var previous *Error
	for attempts := 1; ; attempts++ {
		err := p.attempt(ctx, call)
		if err == nil {
			return nil
		}
		failure := &Error{Job: c.cfg.env.Job, Stage: p.stage, Attempts: attempts, Err: err}
		if ctx.Err() != nil {
			return cmp.Or(previous, failure)
		}
		previous = failure
		willRetry := p.decide(err, attempts) == actionRetry
		errs.NotifyRetry(err, willRetry)
		if !willRetry {
			return failure
		}
		if attempts == 1 {
			c.monitor.addFailing(1)
			defer c.monitor.addFailing(-1)
		}
		c.pauses.extend(p.stage, retryAfter(err))
		delay := max(p.backoff(err, attempts), time.Until(c.pauses.until(p.stage)))
		c.monitor.noteRetry(ctx, failure, 1, delay)
		if !flow.Sleep(ctx, delay, c.halted) {
			return failure
		}
	}
}

// A sourceContact remembers whether a job has ever read its source. That decides
// whether [ErrNotSource] and [ErrSourceMissing] mean wrong settings, which a person
// must correct, or outages, which pass.
type sourceContact struct {
	// startOver is set if the job waits for a missing source without a limit.
	startOver bool
	// grace is how long any other job waits. A node that has just returned to a
	// cluster may not know the database yet.
	grace time.Duration

	established atomic.Bool

	mu           sync.Mutex
	missingSince time.Time // zero unless the source has been missing since its last page
}

func isSourceAbsent(err error) bool {
	return errors.Is(err, ErrNotSource) || errors.Is(err, ErrSourceMissing)
}

// notePage records that the source has answered.
func (c *sourceContact) notePage() {
	c.renewGrace()
	c.established.Store(true)
}

// noteCheckpoint records what a saved checkpoint says about earlier runs.
func (c *sourceContact) noteCheckpoint(saved Checkpoint) {
	if saved.Position != "" || saved.FromBeginning {
		c.established.Store(true)
	}
}

// renewGrace gives a database that goes missing later its full grace period again.
func (c *sourceContact) renewGrace() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.missingSince = time.Time{}
}

// isOutage reports whether err says that the source is absent, and should be retried.
func (c *sourceContact) isOutage(err error) bool {
	if !isSourceAbsent(err) || !c.established.Load() {
		return false
	}
	if c.startOver || errors.Is(err, ErrNotSource) {
		return true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.missingSince.IsZero() {
		c.missingSince = time.Now()
	}
	return time.Since(c.missingSince) < c.grace
}
