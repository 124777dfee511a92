package couchflow

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/errs"
)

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

// panicError blames the document for a panic in a transformer, which usually
// met a shape that it did not expect, and the driver for any other.
func (p stagePolicy) panicError(ctx context.Context, cause any) error {
	err := fmt.Errorf("panic: %v", cause)
	EnvFrom(ctx).Logger.ErrorContext(ctx, "recovered from a panic", "stage", p.stage, "error", err, "stack", string(debug.Stack()))
	if p.stage == StageTransform {
		return Reject(err)
	}
	return Fatal(err)
}

// A hold is how long a server has asked a whole stage to stay away.
type hold struct {
	mu  sync.Mutex
	end time.Time
}

func newHolds() map[Stage]*hold {
	holds := map[Stage]*hold{}
	for _, stage := range allStages() {
		holds[stage] = &hold{}
	}
	return holds
}

func (h *hold) extend(d time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if end := time.Now().Add(d); d > 0 && end.After(h.end) {
		h.end = end
	}
}

func (h *hold) until() time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.end
}

// retry repeats work that is about no single document until it succeeds, the
// policy gives up, the run halts or ctx ends. Its error is an *Error: the last
// failure that the end of ctx did not cause, if there is one.
//
// The scheduler applies the same policies to single documents, but lets others
// pass while one waits.
func (r *run) retry(ctx context.Context, p stagePolicy, call func(context.Context) error) error {
	var previous *Error
	for attempts := 1; ; attempts++ {
		err := p.attempt(ctx, call)
		if err == nil {
			return nil
		}
		failure := &Error{Job: r.env.Job, Stage: p.stage, Attempts: attempts, Err: err}
		if ctx.Err() != nil {
			return cmp.Or(previous, failure)
		}
		previous = failure
		again := p.decide(err, attempts) == actionRetry
		if errs.NotifyRetry(err, again); !again {
			return failure
		}
		if attempts == 1 {
			r.monitor.addFailing(1)
			defer r.monitor.addFailing(-1)
		}
		r.holds[p.stage].extend(retryAfter(err))
		delay := max(p.backoff(err, attempts), time.Until(r.holds[p.stage].until()))
		r.monitor.retrying(ctx, failure, 1, delay)
		if !sleep(ctx, delay, r.halted) {
			return failure
		}
	}
}
