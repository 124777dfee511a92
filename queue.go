package couchflow

import (
	"slices"
	"time"
)

// A queue holds the lanes that wait for one step, and cuts them into batches.
// Nothing else batches.
type queue struct {
	limits       Limits
	running      int // tasks taken from it
	lanes        []*lane
	count, bytes int
	oldest       time.Time // the earliest arrival among lanes; zero if not known
}

func (q *queue) empty() bool { return len(q.lanes) == 0 }

func (q *queue) push(l *lane) {
	l.queue = q
	q.lanes = append(q.lanes, l)
	q.count += l.count
	q.bytes += l.bytes
	if q.limits.MaxWait > 0 && l.arrived().Before(q.oldest) {
		q.oldest = l.arrived()
	}
}

// absorb lets a queued lane take in its waiting changes without losing its place.
func (q *queue) absorb(l *lane, limits Limits) {
	q.count -= l.count
	q.bytes -= l.bytes
	l.absorb(limits)
	q.count += l.count
	q.bytes += l.bytes
}

// remove takes out the lanes for which match is true.
func (q *queue) remove(match func(*lane) bool) {
	q.lanes = slices.DeleteFunc(q.lanes, func(l *lane) bool {
		if !match(l) {
			return false
		}
		l.queue = nil
		q.count -= l.count
		q.bytes -= l.bytes
		return true
	})
	q.oldest = time.Time{}
}

// due returns when the next batch should go: the zero time if it should not
// wait. The queue must not be empty.
func (q *queue) due() time.Time {
	if q.limits.MaxWait == 0 || q.count >= q.limits.MaxChanges || q.bytes >= q.limits.MaxBytes {
		return time.Time{}
	}
	if q.oldest.IsZero() {
		q.oldest = slices.MinFunc(q.lanes, func(a, b *lane) int { return a.arrived().Compare(b.arrived()) }).arrived()
	}
	return q.oldest.Add(q.limits.MaxWait)
}

// take removes the next batch, which has at least one lane, and returns it with
// its number of changes.
func (q *queue) take() (batch []*lane, count int) {
	n, bytes := 0, 0
	for _, l := range q.lanes {
		if n > 0 && (count+l.count > q.limits.MaxChanges || bytes+l.bytes > q.limits.MaxBytes) {
			break
		}
		l.queue, l.busy = nil, true
		n, count, bytes = n+1, count+l.count, bytes+l.bytes
	}
	batch = slices.Clone(q.lanes[:n])
	clear(q.lanes[:n])
	q.lanes, q.count, q.bytes, q.oldest = q.lanes[n:], q.count-count, q.bytes-bytes, time.Time{}
	if q.empty() {
		q.lanes = nil
	}
	return batch, count
}
