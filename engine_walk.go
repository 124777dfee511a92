package couchflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// An origin whose work makes no progress lets others go ahead after stallTime, and is given up after stuckTime.
	stallTime = 10 * time.Second
	stuckTime = 5 * time.Minute
	// maxWaitingOrigins is how many origins may wait, beside those that work.
	maxWaitingOrigins = 64
	// maxOutagesInARow is how many origins in a row may fail for an outage, before that is taken to be the whole server's.
	maxOutagesInARow = 100
	// smallOrigin is the most listed documents of an origin that keeps little memory while it waits.
	smallOrigin = 4000
	// maxRemarks is how many origins a result names for one matter.
	maxRemarks = 10
)

var errOriginStuck = Transient(fmt.Errorf("the work has made no progress for %v", stuckTime))

// remarks is a bounded list of sentences about origins.
type remarks struct {
	First []string `json:"first,omitempty"`
	Count int64    `json:"count,omitempty"`
}

func (r *remarks) add(origin, text string) {
	r.Count++
	if len(r.First) < maxRemarks {
		r.First = append(r.First, fmt.Sprintf("the origin %.200q: %.400s", origin, text))
	}
}

// list returns the first remarks, and a line that counts the others.
func (r remarks) list() []string {
	if more := r.Count - int64(len(r.First)); more > 0 {
		return append(slices.Clone(r.First), fmt.Sprintf("likewise %d more origins", more))
	}
	return r.First
}

func (r remarks) String() string { return strings.Join(r.list(), "; ") }

// A walkState says how far a walk has come. It is a part of a [Progress.Resume].
type walkState struct {
	// After is the last origin that was begun. Open has the Resume of each that was begun and is not over.
	After    string            `json:"after,omitempty"`
	Open     map[string]string `json:"open,omitempty"`
	Finished int64             `json:"finished,omitempty"`
	Failed   remarks           `json:"failed,omitzero"`
}

// An originTask is what a walk does with each origin. The walk calls only perform concurrently.
type originTask interface {
	// perform works on one origin. If it succeeds, the walk calls addUp once.
	perform(ctx context.Context, origin, resume string, onProgress func(Progress)) (addUp func(), err error)
	// postpone records in an origin's notes what the failure of perform has left undone.
	postpone(ctx context.Context, origin string) error
	// report tells of the progress, given the documents that are done in the open origins, and
	// the share of the origins that are over.
	report(inOpenOrigins int64, share float64)
}

// A walk does a task on many origins, in the order of their names. An origin that fails or is
// stuck is noted in the state, and holds up no other.
type walk struct {
	run   *run
	task  originTask
	slots chan struct{} // a semaphore of the origins that work

	mu       sync.Mutex // also held while the task is called, except for perform
	state    *walkState
	done     map[string]int64 // the documents that are done in each open origin
	left     int              // the origins that are not over
	outages  int              // in a row
	firstErr error            // of an origin
}

func newWalk(r *run, task originTask, state *walkState, concurrency int) *walk {
	if state.Open == nil {
		state.Open = map[string]string{}
	}
	return &walk{run: r, task: task, state: state, slots: make(chan struct{}, max(concurrency, 1)), done: map[string]int64{}}
}

// visit does the task on those of the sorted origins that are not over yet.
func (w *walk) visit(ctx context.Context, origins []string) error {
	origins = slices.DeleteFunc(slices.Clone(origins), func(origin string) bool {
		_, isOpen := w.state.Open[origin]
		return origin <= w.state.After && !isOpen
	})
	w.left = len(origins)
	w.update(func() {})

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	open := make(chan struct{}, cap(w.slots)+maxWaitingOrigins)
	var workers sync.WaitGroup
	for _, origin := range origins {
		if flow.Send(ctx, open, struct{}{}) != nil || flow.Send(ctx, w.slots, struct{}{}) != nil || ctx.Err() != nil {
			break
		}
		resume := w.begin(origin)
		workers.Go(func() {
			defer func() { <-open }()
			s := &stint{slots: w.slots}
			s.hasSlot.Store(true)
			defer s.yield()
			if err := w.visitOne(ctx, s, origin, resume); err != nil {
				fail(err)
			}
		})
	}
	workers.Wait()
	return context.Cause(ctx)
}

func (w *walk) begin(origin string) (resume string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	resume = w.state.Open[origin]
	w.state.Open[origin] = resume
	w.state.After = max(w.state.After, origin)
	return resume
}

// visitOne returns an error only if the whole walk must end.
func (w *walk) visitOne(ctx context.Context, s *stint, origin, resume string) error {
	onProgress := func(p Progress) {
		w.update(func() {
			w.state.Open[origin] = p.Resume
			w.done[origin] = p.Done
		})
	}
	var addUp func()
	failure := s.watch(ctx, func() string { return w.run.origins.positionOf(origin) }, func(ctx context.Context) (err error) {
		addUp, err = w.task.perform(ctx, origin, resume, onProgress)
		return err
	})
	if failure != nil {
		if err := w.checkFailure(ctx, failure); err != nil {
			return err
		}
		if err := w.task.postpone(ctx, origin); err != nil {
			return err
		}
	}
	w.update(func() {
		delete(w.state.Open, origin)
		delete(w.done, origin)
		w.left--
		if failure != nil {
			w.noteFailedLocked(origin, failure)
			return
		}
		w.outages = 0
		w.state.Finished++
		addUp()
	})
	return nil
}

func (w *walk) noteFailedLocked(origin string, failure error) {
	cause := strings.TrimPrefix(causeOf(failure).Error(), fmt.Sprintf("the origin %.200q: ", origin))
	w.state.Failed.add(origin, cause)
	if w.state.Failed.Count <= maxRemarks {
		w.run.cfg.env.Logger.Warn("left a database out, and went on with the others", "origin", origin, "error", cause)
	}
}

// checkFailure returns an error if the failure of an origin's work is not about that origin alone.
func (w *walk) checkFailure(ctx context.Context, err error) error {
	failure, _ := errors.AsType[*Error](err)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case flow.IsClosed(w.run.halted), errors.Is(err, ErrFenced), errors.Is(err, errors.ErrUnsupported):
		return err
	case failure != nil && (failure.Stage == StageCheckpoint || failure.Stage == StageDLQ):
		return err
	case failure != nil && failure.Stage == StageSink && ClassOf(err) == ClassFatal:
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.firstErr == nil {
		w.firstErr = err
	}
	if ClassOf(err) == ClassTransient {
		w.outages++
	}
	if w.outages >= maxOutagesInARow {
		return fmt.Errorf("%d origins in a row have failed: %w", w.outages, err)
	}
	return nil
}

// update changes the state, and reports the progress.
func (w *walk) update(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	var inOpenOrigins int64
	for _, n := range w.done {
		inOpenOrigins += n
	}
	over := float64(w.state.Finished + w.state.Failed.Count)
	w.task.report(inOpenOrigins, over/max(over+float64(w.left), 1))
}

// estimateWalkTotal returns the documents of all origins, given those of a share of them, or 0.
func estimateWalkTotal(inShare, inOpenOrigins int64, share float64) int64 {
	if share == 0 {
		return 0
	}
	return max(int64(float64(inShare)/share), inShare+inOpenOrigins)
}

// A stint is the work of a walk on one origin. The work finds it in its context.
type stint struct {
	slots     chan struct{}
	hasSlot   atomic.Bool
	isResting atomic.Bool
	steps     atomic.Int64 // about one for each document that was listed or delivered
}

type stintKey struct{}

// yield lets another origin work.
func (s *stint) yield() {
	if s.hasSlot.Swap(false) {
		<-s.slots
	}
}

// watch calls work, and ends it if neither it nor the origin's position moves for stuckTime.
func (s *stint) watch(ctx context.Context, position func() string, work func(context.Context) error) error {
	ctx, giveUp := context.WithCancelCause(context.WithValue(ctx, stintKey{}, s))
	var watcher sync.WaitGroup
	watcher.Go(func() {
		steps, at, movedAt := int64(0), position(), time.Now()
		for flow.Sleep(ctx, stallTime, nil) {
			previousSteps, previousAt := steps, at
			steps, at = s.steps.Load(), position()
			if steps == previousSteps {
				s.yield()
			}
			if steps != previousSteps || at != previousAt || s.isResting.Load() {
				movedAt = time.Now()
			} else if time.Since(movedAt) >= stuckTime {
				giveUp(errOriginStuck)
			}
		}
	})
	err := work(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errOriginStuck) {
		err = errOriginStuck
	}
	giveUp(nil)
	watcher.Wait()
	return err
}

// noteSteps notes progress, if ctx is that of a stint.
func noteSteps(ctx context.Context, n int) {
	if s, ok := ctx.Value(stintKey{}).(*stint); ok {
		s.steps.Add(int64(n))
	}
}

// settle waits for settleTime. In a walk, other origins work meanwhile, unless this one is large.
func settle(ctx context.Context) {
	s, ok := ctx.Value(stintKey{}).(*stint)
	if !ok || s.steps.Load() > smallOrigin {
		flow.Sleep(ctx, settleTime, nil)
		return
	}
	s.isResting.Store(true)
	defer s.isResting.Store(false)
	s.yield()
	flow.Sleep(ctx, settleTime, nil)
	s.hasSlot.Store(flow.Send(ctx, s.slots, struct{}{}) == nil)
}
