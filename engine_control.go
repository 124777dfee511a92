package couchflow

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A runControl is what all the pieces of a run share: the settings, the monitor, retrying,
// and the ways to end the run. It is safe for concurrent use.
type runControl struct {
	mode    runMode
	cfg     *config
	monitor *monitor
	*runState
}

// A runState is the part of a runControl that a run's origins share.
type runState struct {
	pauses stagePauses
	// leaseEnd is when the run must stop writing unless its lease is renewed. It is nil without a lease.
	leaseEnd atomic.Pointer[time.Time]

	stop         context.CancelFunc // ends reading, after which the run drains
	halted       chan struct{}      // closed when no further work may begin
	drainSkipped chan struct{}      // closed by skipDrain
	ended        chan struct{}      // closed when the run is over
	mustRestart  atomic.Bool
	failure      error // may be read once the run's goroutines have ended

	failOnce, haltOnce, skipDrainOnce sync.Once
}

func newRunControl(mode runMode, cfg *config, m *monitor, stop context.CancelFunc) *runControl {
	state := &runState{
		pauses: stagePauses{ends: map[Stage]time.Time{}},
		stop:   stop, halted: make(chan struct{}), drainSkipped: make(chan struct{}), ended: make(chan struct{}),
	}
	return &runControl{mode: mode, cfg: cfg, monitor: m, runState: state}
}

// withConfig returns a control of the same run that has the settings of one origin.
func (c *runControl) withConfig(cfg *config) *runControl {
	return &runControl{mode: c.mode, cfg: cfg, monitor: c.monitor, runState: c.runState}
}

// setPhase sets the pipeline's state, which a run that does not read the feed leaves as it is.
func (c *runControl) setPhase(phase State) {
	if c.mode.readsFeed() {
		c.monitor.setPhase(phase)
	}
}

// untilEnded returns a context that also ends with the run, for the cause [ErrNotRunning].
func (c *runControl) untilEnded(ctx context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		if flow.Await(ctx, c.ended) == nil {
			cancel(ErrNotRunning)
		}
	}()
	return ctx, cancel
}

// checkMayWrite returns an error if another process may have taken over the job. It protects
// a process that has just woken from a freeze, and whose timers have yet to fire.
func (c *runControl) checkMayWrite() error {
	if end := c.leaseEnd.Load(); end != nil && time.Until(*end) <= 0 {
		return fmt.Errorf("the lease has run out: %w", ErrFenced)
	}
	if err := c.cfg.shareChecker.CheckShare(); err != nil {
		return Transient(err)
	}
	return nil
}

// restart stops the run, and asks the pipeline to follow it with another.
func (c *runControl) restart() {
	c.mustRestart.Store(true)
	c.stop()
}

// skipDrain makes the run give up its undelivered changes as soon as it is stopped.
func (c *runControl) skipDrain() { c.skipDrainOnce.Do(func() { close(c.drainSkipped) }) }

// fail stops the run, and makes err its result unless it has failed before.
func (c *runControl) fail(err error) {
	c.failOnce.Do(func() { c.failure = err })
	c.stop()
}

// halt is like fail, but does not drain: only the calls that are under way finish.
func (c *runControl) halt(err error) {
	c.haltOnce.Do(func() { close(c.halted) })
	c.fail(err)
}
