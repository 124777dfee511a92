package couchflow

import (
	"slices"
	"time"
)

// failuresOfAStage is how many documents must begin to fail at a step, with none passing it
// meanwhile, for the trouble to be the step's and not theirs.
const failuresOfAStage = 10

// A stepHealth tells a step that is stuck from one that only some documents fail.
type stepHealth struct {
	latestTask *task // the task that was started last
	// unansweredSince is since when the step has waited for the result of its latest tasks. An
	// earlier task that hangs while later tasks finish is the trouble of its own documents.
	unansweredSince time.Time
	// pausedSince is since when a pause, as after a [RetryAfter], has kept documents from the step.
	pausedSince time.Time

	newFailures  int       // the documents that began to fail after the last that passed
	failingSince time.Time // when the first of those failed
}

func (h *stepHealth) notePaused(now time.Time) { h.pausedSince = earliest(h.pausedSince, now) }

func (h *stepHealth) noteStarted(t *task, now time.Time) {
	h.pausedSince = time.Time{}
	h.latestTask = t
	h.unansweredSince = earliest(h.unansweredSince, now)
}

func (h *stepHealth) noteFinished(t *task, retries *taskRetries) {
	now := time.Now()
	if t == h.latestTask {
		h.latestTask = nil
	}
	h.unansweredSince = time.Time{}
	if h.latestTask != nil {
		h.unansweredSince = now
	}

	if retries.count < len(t.docs) {
		h.newFailures = 0
		h.failingSince = time.Time{}
	} else if retries.newlyFailing > 0 {
		h.newFailures += retries.newlyFailing
		h.failingSince = earliest(h.failingSince, now)
	}
}

func (h *stepHealth) isFailing() bool { return h.newFailures >= failuresOfAStage }

// stalledSince returns the zero time unless the step is paused, waits for its driver, or fails every document.
func (st *step) stalledSince() (since time.Time) {
	if st.id == stepReread { // The feed's changes do not wait for this step.
		return time.Time{}
	}
	since = st.health.pausedSince
	if st.policy.stage != StageAttachments { // A file may rightly take minutes.
		since = earliest(since, st.health.unansweredSince)
	}
	if st.health.isFailing() {
		since = earliest(since, st.health.failingSince)
	}
	return since
}

// A readiness is what the scheduler tracks for [Status.Ready].
type readiness struct {
	hasReadAll  bool   // the reader has reached the end of the feed once
	lastOfFeed  uint64 // the ordinal of the last change before that end
	hasCaughtUp bool
	// blockedSince is since when the documents that are being retried have kept all others waiting.
	blockedSince time.Time
}

// noteEndOfFeed is called once the changes of a page with CaughtUp are admitted.
func (r *readiness) noteEndOfFeed(lastOrdinal uint64) {
	if !r.hasReadAll {
		r.hasReadAll = true
		r.lastOfFeed = lastOrdinal
	}
}

// updateReadiness fills in the readiness of the progress that is about to be published.
func (s *scheduler) updateReadiness(isBudgetFull bool) {
	r := &s.readiness
	if r.hasReadAll && !r.hasCaughtUp && !slices.ContainsFunc(s.steps, func(st *step) bool { return st.health.isFailing() }) {
		isUnderWay := func(it *item) bool { return it.doc == nil || !it.doc.isFailing && it.doc.parkedFor == nil }
		oldest := s.feedPages.oldest(isUnderWay)
		r.hasCaughtUp = oldest == nil || oldest.ordinal > r.lastOfFeed
	}

	switch {
	case s.progress.wasMade, !isBudgetFull && len(s.unstarted) == 0:
		r.blockedSince = time.Time{}
	case len(s.failures.retrying) > 0:
		r.blockedSince = earliest(r.blockedSince, time.Now())
	}

	s.progress.hasCaughtUp = r.hasCaughtUp
	s.progress.stalledSince = r.blockedSince
	for _, st := range s.steps {
		s.progress.stalledSince = earliest(s.progress.stalledSince, st.stalledSince())
	}
}
