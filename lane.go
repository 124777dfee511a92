package couchflow

import (
	"context"
	"iter"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// An item is one change on its way through the steps. It belongs to the
// scheduler, except while a task has its lane.
type item struct {
	change  *Change // as the next step will see it
	source  *Change // as the source sent it; nil for a marker not yet re-read
	page    *page
	refusal error // why the source rejected it, if it did
	lane    *lane

	ordinal uint64 // its place in the order of arrival
	at      stepID // the next step that it needs
	outcome outcome
	started bool // it no longer waits behind an earlier change of its document
	done    bool

	// The result of the last attempt, which a task sets and the scheduler reads.
	tried bool
	err   error

	attempts     int   // failed ones, at this step
	cause        error // of the latest of those
	reconsidered bool  // it has had its second try after a constraint failure
	replays      int   // failed ones, counting this one if it is a marker
	lineage      int64 // of the letter that a marker replays
	// made is the size of the body that each step made for it, and charged what
	// the scheduler has counted of that.
	made, charged [stepSink]int
	previous      error // of the attachment handler
	writeBack     func(context.Context) error
	letter        *DeadLetter
	// removedFiles are the attachments whose stubs or blobs the transformers removed.
	removedFiles []Attachment
}

// isMarker reports whether the item replays a dead letter.
func (it *item) isMarker() bool { return it.page.replay != nil }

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

// An outcome is how an item ends, unless something else happens to it.
type outcome uint8

const (
	outcomeWritten outcome = iota
	outcomeSkipped
	outcomeSuperseded
	outcomeDeadLettered
)

// A lane holds the unfinished changes of one document, and keeps them in order:
// it is in one queue or one task at a time, and later changes wait in it.
type lane struct {
	key DocKey
	// active travel together. There is one, unless the sink keeps history.
	active []*item
	// superseded were replaced by an active item. The oldest finishes only with
	// that, and so holds the checkpoint.
	superseded []*item
	waiting    []*item
	inline     [1]*item // backs active in the usual case

	at           stepID
	count, bytes int    // of the active items that need step at
	queue        *queue // of step at, while it waits there
	busy         bool   // a task has it
	failing      bool   // it counts towards StateRetrying
	wakeAt       time.Time
	// mayGoBack is set if the source can send older changes again. None may then replace another,
	// here or in a fan-out: were it skipped, the sink could be left with an older state than it had.
	mayGoBack bool
	parkedFor *item // the item that waits for earlier changes to finish
}

func newLane(first *item) *lane {
	l := &lane{key: first.change.Key()}
	l.active = l.inline[:0]
	l.activate(first)
	return l
}

func (l *lane) activate(it *item) {
	it.started = true
	l.active = append(l.active, it)
	l.count++
	l.bytes += len(it.change.Doc)
}

func (l *lane) supersede(it *item) {
	it.started, it.outcome = true, outcomeSuperseded
	l.superseded = append(l.superseded, it)
}

// absorb makes waiting items active, as far as the limits allow. No active item
// may have been stored yet, unless limits.EveryChange is set.
func (l *lane) absorb(limits Limits) {
	for ; len(l.waiting) > 0; l.waiting = l.waiting[1:] {
		it := l.waiting[0]
		if len(l.active) > 0 {
			last := l.active[len(l.active)-1]
			switch {
			case it.isMarker():
				// The change in hand will close or replace the dead letter anyway.
				l.supersede(it)
				continue
			case l.mayGoBack && !limits.EveryChange && last.source != nil:
				return
			case !limits.EveryChange || last.source == nil:
				l.supersede(last)
				l.active = l.active[:len(l.active)-1]
				l.count--
				l.bytes -= len(last.change.Doc)
			case len(l.active) >= limits.MaxChanges || l.bytes+len(it.change.Doc) > limits.MaxBytes:
				return
			}
		}
		l.activate(it)
	}
	l.waiting = nil
}

// aim points the lane at the earliest step that an active item needs.
func (l *lane) aim() {
	l.at = stepSettle
	for _, it := range l.active {
		l.at = min(l.at, it.at)
	}
	l.count, l.bytes = 0, 0
	for _, it := range l.active {
		if it.at == l.at {
			l.count++
			l.bytes += len(it.change.Doc)
		}
	}
}

// items yields all the changes that the lane holds.
func (l *lane) items() iter.Seq[*item] {
	return func(yield func(*item) bool) {
		for _, items := range [...][]*item{l.superseded, l.active, l.waiting} {
			for _, it := range items {
				if !yield(it) {
					return
				}
			}
		}
	}
}

// arrived returns when the oldest change that travels in the lane was read.
func (l *lane) arrived() time.Time {
	first := l.active[0]
	if len(l.superseded) > 0 && l.superseded[0].ordinal < first.ordinal {
		first = l.superseded[0]
	}
	return first.page.arrived
}

// sleepers is a heap of lanes that wait to be tried again, soonest first.
type sleepers []*lane

func (h sleepers) Len() int           { return len(h) }
func (h sleepers) Less(i, j int) bool { return h[i].wakeAt.Before(h[j].wakeAt) }
func (h sleepers) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *sleepers) Push(l any)        { *h = append(*h, l.(*lane)) }

func (h *sleepers) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return l
}
