package couchflow

import (
	"context"
	"errors"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A runSlot has the pipeline's present run, of which there is at most one. Its zero value is empty.
type runSlot struct {
	mu          sync.Mutex
	current     *run
	isReserved  bool // a call of Run or CatchUp is under way
	hasRunEnded bool // a call of Run has returned
	changed     flow.Broadcast
}

// A slotView is the state of a runSlot at one moment.
type slotView struct {
	current                 *run
	isReserved, hasRunEnded bool
	changed                 <-chan struct{} // closed once there is another run, or none
}

func (s *runSlot) watch() slotView {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slotView{current: s.current, isReserved: s.isReserved, hasRunEnded: s.hasRunEnded, changed: s.changed.Next()}
}

func (s *runSlot) currentRun() *run {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

// setLocked replaces the present run, and wakes those who wait for that.
func (s *runSlot) setLocked(r *run) {
	s.current = r
	s.changed.Raise()
}

// reserve keeps the slot for the runs of one call of Run or CatchUp, or returns false if another
// call has it. It stops a run that has no feed, whose operation then moves to the new run.
func (s *runSlot) reserve() bool {
	s.mu.Lock()
	wasReserved, previous := s.isReserved, s.current
	s.isReserved = true
	s.mu.Unlock()
	if !wasReserved && previous != nil {
		previous.restart()
		<-previous.ended
	}
	return !wasReserved
}

// put makes r the present run of the caller that has reserved the slot.
func (s *runSlot) put(r *run) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setLocked(r)
}

// vacate ends a reservation.
func (s *runSlot) vacate(mode runMode) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isReserved = false
	s.hasRunEnded = s.hasRunEnded || mode == modeFollow
	s.setLocked(nil)
}

// offer makes r the present run if the slot is free. It returns the present run, which may be
// nil, and a channel that is closed when that changes.
func (s *runSlot) offer(r *run) (current *run, changed <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == nil && !s.isReserved {
		s.current = r
	}
	return s.current, s.changed.Next()
}

// withdraw takes out a run that was offered, unless another has replaced it.
func (s *runSlot) withdraw(r *run) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == r {
		s.setLocked(nil)
	}
}

// whileEmpty calls work unless there is a run, and lets no run begin meanwhile.
func (s *runSlot) whileEmpty(work func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil || s.isReserved {
		return nil
	}
	return work()
}

// An operation is a verification, a backfill or a replay. If its run stops, it is called again
// with another, and goes on from where it was.
type operation func(context.Context, *run) error

// perform does the operation in the run that follows the feed, or else in a run of the given mode.
func (p *Pipeline) perform(ctx context.Context, name string, mode runMode, op operation) error {
	if ctx.Err() != nil {
		return p.cfg.jobError(context.Cause(ctx))
	}
	for {
		isOver, err := p.performInOneRun(ctx, mode, op)
		switch {
		case isOver && err == nil:
			return nil
		case ctx.Err() != nil:
			p.cfg.env.Logger.InfoContext(ctx, name+" interrupted", "cause", context.Cause(ctx))
			return p.cfg.jobError(context.Cause(ctx))
		case isOver:
			p.cfg.env.Logger.WarnContext(ctx, name+" failed", "error", err)
			return err
		}
	}
}

// performInOneRun reports whether the operation is over, or should be tried in another run.
func (p *Pipeline) performInOneRun(ctx context.Context, mode runMode, op operation) (isOver bool, err error) {
	own, ownCtx := newRun(ctx, p, mode)
	defer own.stop()
	own.operation = op
	current, changed := p.slot.offer(own)
	if current == own {
		defer p.slot.withdraw(own)
		isComplete, err := own.execute(ownCtx)
		return isComplete || err != nil && !own.mustRestart.Load(), err
	}

	hasBegun := false
	if current != nil && current.mode.readsFeed() {
		hasBegun, err = current.host(ctx, op)
		if !errors.Is(err, errRunStopped) {
			return true, err
		}
	}
	if err := flow.Await(ctx, changed); err != nil || !hasBegun {
		return false, err
	}
	_, hasHalted := errors.AsType[*Error](current.result)
	return hasHalted, current.result
}

var errRunStopped = errors.New("the run has stopped")

// host does the operation on the caller's goroutine, once the run can take it.
func (r *run) host(ctx context.Context, op operation) (hasBegun bool, err error) {
	if err := r.awaitLease(ctx); err != nil {
		return false, err
	}
	if err := r.await(ctx, r.intake.sourceAnswered); err != nil {
		return false, err
	}
	ctx = flow.WithSharingCheck(ContextWithEnv(ctx, r.env), r.processor.sharesDestination)
	err = r.guests.admit(ctx, func(ctx context.Context) error {
		hasBegun = true
		return op(ctx, r)
	})
	return hasBegun, err
}

// awaitLease returns nil once the run has its lease, if it needs one, or [ErrLeaseHeld] if it is a standby.
func (r *run) awaitLease(ctx context.Context) error {
	if r.lease == nil {
		return nil
	}
	if err := r.await(ctx, r.lease.answered); err != nil {
		return err
	}
	if r.monitor.phase() == StateStandby {
		return r.cfg.jobError(ErrLeaseHeld)
	}
	return nil
}

// await returns nil once event is closed, or errRunStopped if the run ends first.
func (r *run) await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-r.ended:
		return errRunStopped
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A guestList tracks the operations that work in a run on their callers' goroutines, so that
// the run can end them and wait for them.
type guestList struct {
	open   context.Context
	close  context.CancelFunc
	inside sync.RWMutex // each guest has a read lock
}

// newGuestList returns a list that admits guests until ctx ends.
func newGuestList(ctx context.Context) *guestList {
	g := &guestList{}
	g.open, g.close = context.WithCancel(ctx)
	return g
}

// admit calls work, and returns errRunStopped if the run stops first.
func (g *guestList) admit(ctx context.Context, work func(context.Context) error) error {
	g.inside.RLock()
	defer g.inside.RUnlock()
	if g.open.Err() != nil {
		return errRunStopped
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(g.open, cancel)()
	err := work(ctx)
	if err != nil && g.open.Err() != nil {
		return errRunStopped
	}
	return err
}

// dismiss ends the work of all guests, and returns once they have left.
func (g *guestList) dismiss() {
	g.close()
	g.inside.Lock()
	defer g.inside.Unlock()
}
