package couchflow

import (
	"context"
	"iter"
	"math"
	"slices"
	"time"
)

// A stepID orders the steps that a change passes through.
type stepID uint8

const (
	stepReread stepID = iota // only for requests, and changes that the source rejected
	stepTransform
	stepAttachments
	stepSink
	stepWriteBack
	stepAfterWrite
	stepUpdateDLQ
)

// A step is a queue of documents and the work to do on them.
type step struct {
	id     stepID
	policy stagePolicy
	work   stepWork // nil if the pipeline does not have this step
	queue  stepQueue
	// In the attachments step, largeQueue takes the documents with large attachments, so that
	// they cannot use up the concurrency of the others.
	largeQueue stepQueue
	// backgroundQueue takes the documents that have only requests. It gets the concurrency that
	// queue leaves unused, and at most half of the concurrency and of the output budget.
	backgroundQueue stepQueue
	output          outputBudget
	// taskOutputBytes is how many bytes of bodies a task should produce, or 0 if the tasks are not sized by that.
	taskOutputBytes int
	span            *sharedSpan // nil while no task is running

	health        stepHealth
	rejections    rejectionStreak
	failureStreak int       // tasks in a row whose first attempt failed transiently
	outageUntil   time.Time // the end of the pause that a long failureStreak causes
}

// A stepWork calls setResult on the items of the task that it attempts.
type stepWork func(context.Context, *task)

// eachItem makes the work of a step that takes one document at a time. The work stops
// at a failure, so that the document's later changes do not overtake the failed one.
func eachItem(call func(context.Context, *item) error) stepWork {
	return func(ctx context.Context, t *task) {
		for it := range t.items() {
			err := t.step.policy.attempt(ctx, func(ctx context.Context) error { return call(ctx, it) })
			it.setResult(err)
			if err != nil && !isSkip(err) {
				return
			}
		}
	}
}

func (st *step) setLimits(limits Limits) {
	st.queue = stepQueue{limits: limits}
	st.largeQueue = stepQueue{limits: limits}
	limits.Concurrency = max(limits.Concurrency/2, 1)
	st.backgroundQueue = stepQueue{limits: limits, isBackground: true}
}

// firstExpectedGrowth keeps the first batches small, since nothing shows yet how much the step adds to a body.
const firstExpectedGrowth = 32

// expectGrowth sizes the next tasks for a step that has made outputBytes of inputBytes.
func (st *step) expectGrowth(inputBytes, outputBytes int) {
	if outputBytes == 0 {
		return
	}
	share := min(float64(inputBytes)/float64(outputBytes), 1)
	for _, q := range st.queues() {
		q.limits.MaxBytes = max(int(share*float64(st.taskOutputBytes)), 1)
	}
}

func (st *step) queueFor(d *docQueue) *stepQueue {
	switch {
	case st.id == stepReread && d.latest().isReplay(): // A replay is read alone, with its dead letter.
		return &st.queue
	case d.hasOnlyRequests():
		return &st.backgroundQueue
	case st.id == stepAttachments && slices.ContainsFunc(d.active, (*item).hasLargeAttachments):
		return &st.largeQueue
	}
	return &st.queue
}

// queues returns the step's queues, in the order in which they are served.
func (st *step) queues() [3]*stepQueue {
	return [...]*stepQueue{&st.largeQueue, &st.queue, &st.backgroundQueue}
}

// hasSlotFor reports whether the step's concurrency allows another task from q.
func (st *step) hasSlotFor(q *stepQueue) bool {
	hasSharedSlot := st.queue.running+st.backgroundQueue.running < st.queue.limits.Concurrency
	return q.running < q.limits.Concurrency && (hasSharedSlot || q == &st.largeQueue)
}

// hasQueuedChanges leaves out largeQueue, whose documents may wait for long while others pass.
func (st *step) hasQueuedChanges() bool { return !st.queue.isEmpty() }

// hasQueuedDocs is like hasQueuedChanges, but also counts backgroundQueue.
func (st *step) hasQueuedDocs() bool { return st.hasQueuedChanges() || !st.backgroundQueue.isEmpty() }

func (st *step) isOutputFull() bool { return st.isOutputFullFor(&st.queue) }

func (st *step) isOutputFullFor(q *stepQueue) bool {
	limit := st.output.limit
	if q.isBackground {
		limit -= limit / 2
	}
	return limit > 0 && st.output.used >= limit
}

// isPassingRequests reports whether the step will soon pass on more requests.
func (st *step) isPassingRequests() bool {
	isBusy := func(q *stepQueue) bool { return q.running > 0 || !q.isEmpty() && !st.isOutputFullFor(q) }
	return isBusy(&st.backgroundQueue) || st.id == stepReread && isBusy(&st.queue)
}

// A task is one batch of documents at one step. It runs on a goroutine of its own.
type task struct {
	step    *step
	queue   *stepQueue // the queue that the documents were taken from
	docs    []*docQueue
	changes int
	span    *sharedSpan
	ctx     context.Context //nolint:containedctx // It is that of the span, unless the task can be ended on its own.
}

// bodyBytes returns the size of the task's bodies before and after its work.
func (t *task) bodyBytes() (before, after int) {
	for _, d := range t.docs {
		before += d.bytes
	}
	for it := range t.items() {
		after += len(it.change.Doc)
	}
	return before, after
}

// items yields the items that need the task's step, in order within each document.
func (t *task) items() iter.Seq[*item] {
	return func(yield func(*item) bool) {
		for _, d := range t.docs {
			for _, it := range d.active {
				if it.step == t.step.id && !yield(it) {
					return
				}
			}
		}
	}
}

// A stepList has all the steps, by id, and moves items from each to the next.
type stepList []*step

// newSteps gives their work to the steps that the pipeline has, and divides the budget for
// output among those that produce bodies.
func (r *run) newSteps() (steps stepList) {
	cfg := r.cfg
	add := func(id stepID, stage Stage, isPresent bool, limits Limits, work stepWork) {
		st := &step{id: id, policy: cfg.policies[stage]}
		st.setLimits(limits)
		if isPresent {
			st.work = work
		}
		steps = append(steps, st)
	}
	rereader := &rereader{runControl: r.runControl, committer: r.committer, processor: r.processor}
	writer := &sinkWriter{runControl: r.runControl, committer: r.committer, notebook: r.notebook, failed: r.upkeep.writeFailed}
	writeBack := func(ctx context.Context, it *item) error { return it.writeBack(ctx) }
	afterWrite := func(ctx context.Context, it *item) error { return cfg.afterWrite(ctx, *it.change) }
	oneAtATime := Limits{MaxChanges: 1, MaxBytes: math.MaxInt, Concurrency: cfg.concurrency}
	writes := !cfg.env.DryRun
	add(stepReread, StageSource, true, oneAtATime, rereader.rereadTask)
	add(stepTransform, StageTransform, cfg.hasStage(StageTransform), oneAtATime, r.processor.transformTask)
	add(stepAttachments, StageAttachments, cfg.hasStage(StageAttachments), oneAtATime, eachItem(r.processor.handleAttachments))
	add(stepSink, StageSink, writes, cfg.limits, writer.writeTask)
	add(stepWriteBack, StageAttachments, writes, oneAtATime, eachItem(writeBack))
	add(stepAfterWrite, StageAfterWrite, writes && cfg.hasStage(StageAfterWrite), oneAtATime, eachItem(afterWrite))
	add(stepUpdateDLQ, StageDLQ, cfg.usesDLQ(), Limits{MaxChanges: 1000, MaxBytes: 4 << 20, Concurrency: 2}, r.dlq.update)

	producers := slices.DeleteFunc(slices.Clone(steps[:stepSink]), func(st *step) bool {
		return st.work == nil || st.id == stepReread && !cfg.usesDLQ() && cfg.rereader == nil
	})
	for _, st := range producers {
		st.output.limit = max(r.intake.budget.outputLimit/len(producers), 1)
	}
	if chain := r.processor.chain; chain.takesBatches() {
		st := steps[stepTransform]
		st.setLimits(chain.batchLimits(st.output.limit))
		st.taskOutputBytes = st.queue.limits.MaxBytes
		st.expectGrowth(1, firstExpectedGrowth)
	}
	rereader.maxBytes = max(steps[stepReread].output.limit/bulkRereadTasks, 1)
	if cfg.bulkRereader != nil {
		limits := &steps[stepReread].backgroundQueue.limits
		limits.MaxChanges = bulkRereadSize
		limits.Concurrency = min(limits.Concurrency, bulkRereadTasks)
	}
	return steps
}

// accept moves on an item that its step has accepted.
func (steps stepList) accept(it *item) {
	steps[it.step].rejections.noteAccepted(it)
	steps.moveOn(it)
}

// skip drops an item, or skips only its present step if the sink has stored it.
func (steps stepList) skip(it *item) {
	if it.step > stepSink {
		steps.moveOn(it)
		return
	}
	it.outcome = outcomeSkipped
	it.step = stepUpdateDLQ
}

// moveOn points the item at the next step that it needs.
func (steps stepList) moveOn(it *item) {
	for it.step++; it.step < stepUpdateDLQ; it.step++ {
		if steps[it.step].work != nil && (it.step != stepWriteBack || it.writeBack != nil) {
			break
		}
	}
	it.attempts = 0
	it.lastFailure = nil
}

// chargeOutput makes the steps count the given sizes for the bodies that they produced for the item.
func (steps stepList) chargeOutput(it *item, sizes [stepSink]int) {
	for id, size := range sizes {
		steps[id].output.resize(it.chargedBytes[id], size)
	}
	it.chargedBytes = sizes
}

func (steps stepList) outputBytes() (total int) {
	for _, st := range steps {
		total += st.output.held
	}
	return total
}

func (steps stepList) longestRejectionStreak() (longest rejectionStreak) {
	for _, st := range steps {
		if st.rejections.length() > longest.length() {
			longest = st.rejections
		}
	}
	return longest
}
