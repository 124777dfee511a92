package couchflow

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// A hangWatch tracks the tasks that read or write the attachments of one origin's document. Those of
// an origin that hangs would otherwise use up their step's concurrency, which all origins share.
type hangWatch struct {
	calls map[*task]fileCall
	// doublings is how often calls were ended since one last returned soon. The servers may just be slow.
	doublings int
}

type fileCall struct {
	origin    *origin
	startedAt time.Time
	cancel    context.CancelFunc
}

// watch gives such a task a context of its own. Large files may rightly take minutes, and have their own concurrency.
func (w *hangWatch) watch(t *task, now time.Time) {
	if t.step.policy.stage != StageAttachments || t.queue == &t.step.largeQueue {
		return
	}
	if o := originOf(t.docs[0]); o != nil {
		call := fileCall{origin: o, startedAt: now}
		t.ctx, call.cancel = context.WithCancel(t.ctx)
		w.calls[t] = call
	}
}

func (w *hangWatch) forget(t *task) {
	call, ok := w.calls[t]
	if !ok {
		return
	}
	if time.Since(call.startedAt) < firstAnswerTimeout {
		w.doublings = 0
	}
	call.cancel()
	delete(w.calls, t)
}

// endHangs halts the origins whose calls have long had all the concurrency of a step, if other origins wait for that.
func (s *originScheduler) endHangs(now time.Time) {
	timeout := firstAnswerTimeout << s.hangs.doublings
	for _, st := range []*step{s.scheduler.steps[stepAttachments], s.scheduler.steps[stepWriteBack]} {
		var hanging []*task
		isHanging := map[*origin]bool{}
		for t, call := range s.hangs.calls {
			if t.step == st && now.Sub(call.startedAt) >= timeout && !call.origin.wasDeleted() {
				hanging = append(hanging, t)
				isHanging[call.origin] = true
			}
		}
		isOfOther := func(d *docQueue) bool { return !isHanging[originOf(d)] }
		isWanted := slices.ContainsFunc(st.queue.docs, isOfOther) || s.scheduler.intake.budget.forBacklog.isFull() && s.pool.hasWaiting()
		if len(hanging) < st.queue.limits.Concurrency || !isWanted {
			continue
		}
		s.hangs.doublings = min(s.hangs.doublings+1, maxTimeoutDoublings)
		for _, t := range hanging {
			d, call := t.docs[0], s.hangs.calls[t]
			d.dropCause = &Error{Job: s.cfg.env.Job, Stage: StageAttachments, Doc: d.key, Attempts: 1, Err: fmt.Errorf("%w within %v", errNoAnswer, timeout)}
			s.haltOrigin(call.origin, d.dropCause, faultOwn)
			call.cancel()
		}
	}
}
