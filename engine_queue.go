package couchflow

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// An item is one change on its way through the steps. It belongs to the
// scheduler, except while a task has its docQueue.
type item struct {
	change    *Change // as the next step will see it
	source    *Change // as the source sent it; nil for a request that is not yet re-read
	page      *page
	sourceErr error // why the source rejected the change, if it did
	doc       *docQueue

	ordinal   uint64 // the item's place in the order of arrival
	step      stepID // the next step that the item needs
	outcome   outcome
	isStarted bool // the item has stopped waiting behind an earlier change of its document
	isDone    bool
	// isNotFound is set on a request that found nothing to deliver, and so leaves the DLQ alone.
	isNotFound bool

	// The result of the last attempt, which a task sets and the scheduler reads.
	wasTried bool
	err      error

	attempts       int   // failed attempts at this step
	lastFailure    error // the error of the latest failed attempt
	wasParked      bool  // the item has had its second try after a constraint failure
	replays        int   // failed replays, counting this one if the item is a replay request
	feedGeneration int64 // for a request, the Lineage that its dead letter gets if the document cannot be read
	// outputBytes is the size of the body that each step produced for the item, and
	// chargedBytes is how much of that the scheduler has counted.
	outputBytes, chargedBytes [stepSink]int

	handlerErr error // the attachment handler's last error
	writeBack  func(context.Context) error
	deadLetter *DeadLetter
	// removedFiles are the attachments whose stubs or blobs the transformers removed.
	removedFiles []Attachment
}

// An outcome is how an item ends, unless something else happens to it.
type outcome uint8

const (
	outcomeWritten outcome = iota
	outcomeSkipped
	outcomeSuperseded
	outcomeDeadLettered
)

// isRequest reports whether the item asks for a document to be read again, and so is not from the feed.
func (it *item) isRequest() bool { return it.page.request != nil }

// isReplay reports whether the item is a request to replay a dead letter.
func (it *item) isReplay() bool { return it.isRequest() && it.page.request.kind == requestReplay }

func (it *item) setResult(err error) {
	it.wasTried = true
	it.err = err
}

// replaceChange takes a step's result, which must be about the same document.
func (it *item) replaceChange(c Change) error {
	if c.Key() != it.change.Key() {
		return Fatal(fmt.Errorf("the change came back with id %q and origin %q; both must be kept", c.ID, c.Origin))
	}
	if err := c.validate(); err != nil {
		return err
	}
	if !isSameSlice(c.Doc, it.change.Doc) {
		it.outputBytes[it.step] = len(c.Doc)
	}
	it.change = &c
	return nil
}

func (it *item) hasLargeAttachments() bool {
	var total int64
	for _, a := range it.change.Attachments {
		total += max(a.Length, 0)
	}
	for _, a := range it.removedFiles { // The handler may be set to copy them.
		total += max(a.Length, 0)
	}
	return total > flow.LargeFileBytes
}

// A docQueue holds the unfinished changes of one document, and keeps them in order:
// it is in one stepQueue, one task or one [hold] at a time, and later changes wait in it.
type docQueue struct {
	key DocKey
	// The active items pass the steps together. There is one, unless the sink keeps history.
	active []*item
	// The superseded items were replaced by an active item. The oldest finishes only with
	// that item, and so holds back the checkpoint.
	superseded []*item
	waiting    []*item
	inline     [1]*item // backs active in the usual case

	step           stepID
	changes, bytes int        // of the active items that need the step
	queue          *stepQueue // where the document waits for the step, if it does
	isInTask       bool       // also set during a hold
	hold           *hold      // nil unless the document is held
	isFailing      bool       // the document counts towards StateRetrying
	retryAt        time.Time
	// mayGetOlderChanges is set if the source can send older changes again. No change may then
	// replace another, here or in a fan-out: if the replacement were skipped, the sink could be
	// left with an older state than it had.
	mayGetOlderChanges bool
	parkedFor          *item  // the item that broke a constraint, and waits for earlier changes to finish
	dropCause          *Error // the failure for which the document's origin, and not the job, halts
}

func newDocQueue(first *item, mayGetOlderChanges bool) *docQueue {
	d := &docQueue{key: first.change.Key(), mayGetOlderChanges: mayGetOlderChanges}
	d.active = d.inline[:0]
	d.activate(first)
	return d
}

// latest returns the newest active item.
func (d *docQueue) latest() *item { return d.active[len(d.active)-1] }

// nextToTry returns the first active item that the step has yet to try, or nil if there is none, or if
// an earlier item has failed.
func (d *docQueue) nextToTry(step stepID) *item {
	for _, it := range d.active {
		switch {
		case it.step != step:
		case !it.wasTried:
			return it
		case it.err != nil && !isSkip(it.err):
			return nil
		}
	}
	return nil
}

func (d *docQueue) activate(it *item) {
	it.isStarted = true
	d.active = append(d.active, it)
	d.changes++
	d.bytes += len(it.change.Doc)
}

func (d *docQueue) supersede(it *item) {
	it.isStarted = true
	it.outcome = outcomeSuperseded
	d.superseded = append(d.superseded, it)
}

// activateWaiting makes waiting items active, as far as the limits allow. No active item
// may have been stored yet, unless limits.EveryChange is set.
func (d *docQueue) activateWaiting(limits Limits) {
	for ; len(d.waiting) > 0; d.waiting = d.waiting[1:] {
		it := d.waiting[0]
		if len(d.active) > 0 {
			latest := d.latest()
			switch {
			case it.isRequest() && latest.isRequest() && (!it.isReplay() || !latest.isReplay()):
				return // The active request may find nothing to deliver where this one would.
			case it.isRequest():
				// The active change delivers the document, and deletes or replaces its dead letter.
				d.supersede(it)
				continue
			case d.mayGetOlderChanges && !limits.EveryChange && latest.source != nil:
				return
			case !limits.EveryChange || latest.source == nil:
				d.supersede(latest)
				d.active = d.active[:len(d.active)-1]
				d.changes--
				d.bytes -= len(latest.change.Doc)
			case len(d.active) >= limits.MaxChanges || d.bytes+len(it.change.Doc) > limits.MaxBytes:
				return
			}
		}
		d.activate(it)
	}
	d.waiting = nil
}

// clearFinished forgets the active and superseded items, which must be done.
func (d *docQueue) clearFinished() {
	d.inline[0] = nil
	d.active = d.inline[:0]
	d.superseded = nil
	d.changes, d.bytes = 0, 0
}

// updateStep points the document at the earliest step that an active item needs.
func (d *docQueue) updateStep() {
	d.step = stepUpdateDLQ
	for _, it := range d.active {
		d.step = min(d.step, it.step)
	}
	d.changes, d.bytes = 0, 0
	for _, it := range d.active {
		if it.step == d.step {
			d.changes++
			d.bytes += len(it.change.Doc)
		}
	}
}

// items yields the superseded, active and waiting items.
func (d *docQueue) items() iter.Seq[*item] {
	return func(yield func(*item) bool) {
		for _, items := range [...][]*item{d.superseded, d.active, d.waiting} {
			for _, it := range items {
				if !yield(it) {
					return
				}
			}
		}
	}
}

// arrivedAt returns when the oldest active or superseded change was read.
func (d *docQueue) arrivedAt() time.Time {
	oldest := d.active[0]
	if len(d.superseded) > 0 && d.superseded[0].ordinal < oldest.ordinal {
		oldest = d.superseded[0]
	}
	return oldest.page.arrivedAt
}

// hasOnlyRequests reports whether no change from the feed depends on the document.
func (d *docQueue) hasOnlyRequests() bool {
	for it := range d.items() {
		if !it.isRequest() {
			return false
		}
	}
	return true
}

// isIdleRequest reports whether the document has only requests, is in no task, and
// has not passed the sink.
func (d *docQueue) isIdleRequest() bool {
	return !d.isInTask && d.step <= stepSink && d.hasOnlyRequests()
}

// setFailing tells the monitor when the document starts or stops being retried.
func (d *docQueue) setFailing(m *monitor, isFailing bool) {
	switch {
	case isFailing && !d.isFailing:
		m.addFailing(1)
	case !isFailing && d.isFailing:
		m.addFailing(-1)
	}
	d.isFailing = isFailing
}

// A stepQueue holds the documents that wait for one step, and cuts them into batches.
// Nothing else batches.
type stepQueue struct {
	limits         Limits
	isBackground   bool // the queue is for documents that have only requests
	running        int  // the number of unfinished tasks that were taken from the queue
	docs           []*docQueue
	urgent         int // how many of the leading docs have a live write to one of many origins
	changes, bytes int
	oldest         time.Time // the earliest arrival among docs; zero if not known
}

func (q *stepQueue) isEmpty() bool { return len(q.docs) == 0 }

func (q *stepQueue) push(d *docQueue) {
	d.queue = q
	if d.latest().page.isUrgent {
		q.docs = slices.Insert(q.docs, q.urgent, d)
		q.urgent++
	} else {
		q.docs = append(q.docs, d)
	}
	q.changes += d.changes
	q.bytes += d.bytes
	if q.limits.MaxWait > 0 && d.arrivedAt().Before(q.oldest) {
		q.oldest = d.arrivedAt()
	}
}

// activateWaiting lets a queued document activate its waiting changes without losing its place.
func (q *stepQueue) activateWaiting(d *docQueue, limits Limits) {
	q.changes -= d.changes
	q.bytes -= d.bytes
	d.activateWaiting(limits)
	q.changes += d.changes
	q.bytes += d.bytes
}

// remove takes out the documents for which match is true.
func (q *stepQueue) remove(match func(*docQueue) bool) {
	q.docs = slices.DeleteFunc(q.docs, func(d *docQueue) bool {
		if !match(d) {
			return false
		}
		d.queue = nil
		q.changes -= d.changes
		q.bytes -= d.bytes
		return true
	})
	q.urgent = min(q.urgent, len(q.docs))
	q.oldest = time.Time{}
}

// dueAt returns when the next batch should go, or the zero time if it should not wait.
// The queue must not be empty.
func (q *stepQueue) dueAt() time.Time {
	if q.limits.MaxWait == 0 || q.changes >= q.limits.MaxChanges || q.bytes >= q.limits.MaxBytes {
		return time.Time{}
	}
	if q.oldest.IsZero() {
		byArrival := func(a, b *docQueue) int { return a.arrivedAt().Compare(b.arrivedAt()) }
		q.oldest = slices.MinFunc(q.docs, byArrival).arrivedAt()
	}
	return q.oldest.Add(q.limits.MaxWait)
}

// takeBatch removes the next batch, which has at least one document, and returns it with
// its number of changes.
func (q *stepQueue) takeBatch() (batch []*docQueue, changes int) {
	var n, bytes int
	for _, d := range q.docs {
		if n > 0 && (changes+d.changes > q.limits.MaxChanges || bytes+d.bytes > q.limits.MaxBytes) {
			break
		}
		d.queue = nil
		d.isInTask = true
		n++
		changes += d.changes
		bytes += d.bytes
	}
	batch = slices.Clone(q.docs[:n])
	clear(q.docs[:n])
	q.docs = q.docs[n:]
	q.urgent = max(q.urgent-n, 0)
	q.changes -= changes
	q.bytes -= bytes
	q.oldest = time.Time{}
	if q.isEmpty() {
		q.docs = nil
	}
	return batch, changes
}
