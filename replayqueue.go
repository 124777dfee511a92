package couchflow

import (
	"container/heap"
	"slices"
)

// This file is the scheduler's side of a replay. Markers stay outside the ledger of the
// feed, and only a few pages of them are let in at a time, so that a long queue of dead
// letters delays neither live changes, nor the checkpoint, nor a stop.

// hasRoomForReplays reports whether the scheduler takes another page of markers. It
// takes enough to fill one batch while another is being written.
func (s *scheduler) hasRoomForReplays() bool {
	window := 2 * max(s.limits.MaxChanges, replayPageSize)
	return s.markers < window && len(s.barriers) == 0
}

func (s *scheduler) admitReplayPage(p *page) {
	s.replays.add(p)
	s.markers += p.open
	s.progress.counts.Replayed += int64(p.open)
	s.admitItems(p)
}

func (s *scheduler) finishReplayPage(p *page) {
	s.replays.remove(p)
	s.budget.release(p.size)
	if !p.replay.canceled {
		close(p.replay.done)
	}
}

// cancelReplays drops the markers that a stop need not wait for. Their dead letters stay
// in the DLQ, for the next run.
func (s *scheduler) cancelReplays() {
	canCancel := func(marker *item) bool { return marker.lane == nil || marker.lane.isIdleReplay() }
	if s.replays.oldest(canCancel) == nil {
		return
	}
	s.replayWasCanceled = true

	s.inbox = slices.DeleteFunc(s.inbox, func(it *item) bool {
		isMarker := it.isMarker()
		if isMarker {
			s.cancelMarker(it)
		}
		return isMarker
	})
	for _, st := range s.steps {
		st.queue.remove((*lane).isIdleReplay)
		if st.large != nil {
			st.large.remove((*lane).isIdleReplay)
		}
	}
	s.parked = slices.DeleteFunc(s.parked, (*lane).isIdleReplay)
	s.sleeping = slices.DeleteFunc(s.sleeping, (*lane).isIdleReplay)
	heap.Init(&s.sleeping)

	for key, l := range s.lanes {
		if !l.isIdleReplay() {
			continue
		}
		delete(s.lanes, key)
		s.setFailing(l, false)
		for marker := range l.items() {
			s.cancelMarker(marker)
		}
	}
}

func (s *scheduler) cancelMarker(marker *item) {
	marker.page.replay.canceled = true
	s.releaseItem(marker)
}

// isIdleReplay reports whether the lane holds only markers, is in no call, and has not
// passed the sink.
func (l *lane) isIdleReplay() bool {
	if l.busy || l.at > stepSink {
		return false
	}
	for it := range l.items() {
		if !it.isMarker() {
			return false
		}
	}
	return true
}
