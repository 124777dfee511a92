package couchflow

import (
	"context"
	"fmt"
	"iter"
	"math"
	"slices"
	"time"
)

// A stepID orders the steps that a change passes through.
type stepID uint8

const (
	stepReread stepID = iota // for replay markers, and changes that the source rejected
	stepTransform
	stepAttachments
	stepSink
	stepWriteBack
	stepAfterWrite
	stepSettle // brings the DLQ up to date
	stepCount
)

// A step is a queue of lanes and the work to do on them.
type step struct {
	id     stepID
	policy stagePolicy
	queue  queue
	// large, unless it is nil, takes the lanes with large attachments, so that they
	// cannot use up the turns of the others.
	large *queue
	// work sets tried and err on the items that it attempts. It is nil if the
	// pipeline does not have this step.
	work func(context.Context, *task)

	// madeBytes is the size of the bodies that it has made for unfinished changes, and
	// madeCost what they count against room. It waits while that is used up. Its room is
	// zero if it makes no bodies.
	madeBytes, madeCost, room int

	rejections rejectionStreak

	hold        *hold
	pausedUntil time.Time
	failStreak  int // tasks in a row whose first attempt failed transiently
	wave        *wave
}

func (st *step) queueFor(l *lane) *queue {
	if st.large != nil && slices.ContainsFunc(l.active, (*item).hasLargeAttachments) {
		return st.large
	}
	return &st.queue
}

// A task is one batch of lanes at one step, run on a goroutine of its own.
type task struct {
	step  *step
	from  *queue
	lanes []*lane
	count int
	wave  *wave
}

// items yields the items that need the task's step, in order within each lane.
func (t *task) items() iter.Seq[*item] {
	return func(yield func(*item) bool) {
		for _, l := range t.lanes {
			for _, it := range l.active {
				if it.at == t.step.id && !yield(it) {
					return
				}
			}
		}
	}
}

func (r *run) newSteps() [stepCount]*step {
	var steps [stepCount]*step
	add := func(id stepID, stage Stage, present bool, limits Limits, work func(context.Context, *task)) {
		steps[id] = &step{id: id, policy: r.policies[stage], queue: queue{limits: limits}, hold: r.holds[stage]}
		if present {
			steps[id].work = work
		}
	}
	singly := Limits{MaxChanges: 1, MaxBytes: math.MaxInt, Concurrency: r.concurrency}
	writes := !r.env.DryRun
	add(stepReread, StageSource, true, singly, eachItem(func(ctx context.Context, it *item) error {
		if it.refusal != nil {
			return it.refusal
		}
		return r.reread(ctx, it)
	}))
	add(stepTransform, StageTransform, r.has(StageTransform), singly, eachItem(r.transform))
	add(stepAttachments, StageAttachments, r.has(StageAttachments), singly, eachItem(r.handleAttachments))
	steps[stepAttachments].large = &queue{limits: singly}
	add(stepSink, StageSink, writes, r.limits, r.deliver)
	add(stepWriteBack, StageAttachments, writes, singly, eachItem(func(ctx context.Context, it *item) error {
		return it.writeBack(ctx)
	}))
	add(stepAfterWrite, StageAfterWrite, writes && r.has(StageAfterWrite), singly, eachItem(func(ctx context.Context, it *item) error {
		return r.afterWrite(ctx, *it.change)
	}))
	add(stepSettle, StageDLQ, r.usesDLQ(), Limits{MaxChanges: 1000, MaxBytes: 4 << 20, Concurrency: 2}, r.settle)

	makers := slices.DeleteFunc(slices.Clone(steps[:stepSink]), func(st *step) bool {
		return st.work == nil || st.id == stepReread && !r.usesDLQ()
	})
	for _, st := range makers {
		st.room = max(r.budget.madeLimit/len(makers), 1)
	}
	return steps
}

// eachItem makes the work of a step that takes one document at a time. It stops
// at a failure, so that the document's later changes do not overtake it.
func eachItem(call func(context.Context, *item) error) func(context.Context, *task) {
	return func(ctx context.Context, t *task) {
		for it := range t.items() {
			it.err = t.step.policy.attempt(ctx, func(ctx context.Context) error { return call(ctx, it) })
			it.tried = true
			if it.err != nil && !isSkip(it.err) {
				return
			}
		}
	}
}

func (r *run) handleAttachments(ctx context.Context, it *item) error {
	handled, err := r.attachments.Handle(ctx, AttachmentRequest{
		Change:    *it.change,
		Removed:   it.removedFiles,
		Transform: r.transformOnTrial,
		SourceDoc: it.source.Doc,
		SourceOp:  it.source.Op,
		Previous:  it.previous,
	})
	if it.previous = err; err != nil {
		return err
	}
	it.writeBack = handled.WriteBack
	return it.replaceChange(handled.Change)
}

// replaceChange takes a step's result, which must be about the same document.
func (it *item) replaceChange(c Change) error {
	old := it.change
	if c.Key() != old.Key() {
		return Fatal(fmt.Errorf("the change came back with id %q and origin %q; both must be kept", c.ID, c.Origin))
	}
	if err := c.check(); err != nil {
		return err
	}
	if !sameBytes(c.Doc, old.Doc) {
		it.made[it.at] = len(c.Doc)
	}
	it.change = &c
	return nil
}
