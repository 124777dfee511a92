package couchflow

import (
	"fmt"
	"slices"
)

// rejectionAlarm is how many documents in a row a stage must reject for the pipeline to
// suspect a cause that they have in common, such as an outage that no error revealed.
const rejectionAlarm = 100

// A rejectionStreak counts the changes that a step has rejected after the latest document
// that it accepted. It goes by the order of arrival, since rejecting is often quicker than accepting.
type rejectionStreak struct {
	fromFeed int
	// latest has the ordinals of the last few rejected changes from the feed, to recount
	// them when a document from their midst is accepted.
	latest []uint64
	// replayed counts only until the step accepts a document. Dead letters are expected to
	// fail again, so beside documents that pass they show nothing.
	replayed int

	lastAccepted uint64 // an ordinal
	lastFailure  *Error
}

// noteAccepted ignores tombstones, which often pass a step that can take no document.
func (r *rejectionStreak) noteAccepted(it *item) {
	if it.change.Op != Upsert || it.ordinal < r.lastAccepted {
		return
	}
	r.lastAccepted = it.ordinal
	r.replayed = 0
	known := len(r.latest)
	r.latest = slices.DeleteFunc(r.latest, func(ordinal uint64) bool { return ordinal < it.ordinal })
	if len(r.latest) < known {
		r.fromFeed = len(r.latest)
	}
}

func (r *rejectionStreak) noteRejected(it *item, failure *Error) {
	switch {
	case it.isReplay() && r.lastAccepted == 0:
		r.replayed++
	case !it.isReplay() && it.ordinal > r.lastAccepted:
		r.fromFeed++
		r.latest = append(r.latest, it.ordinal)
		if len(r.latest) > 2*rejectionAlarm {
			r.latest = r.latest[1:]
		}
	default:
		return
	}
	r.lastFailure = failure
}

func (r rejectionStreak) length() int { return r.fromFeed + r.replayed }

func (r rejectionStreak) isAlarming() bool { return r.length() >= rejectionAlarm }

// warning returns what the status says of an alarming streak.
func (r rejectionStreak) warning() string {
	return fmt.Sprintf("the stage %s has rejected %d documents in a row; the last cause: %v", r.lastFailure.Stage, r.length(), r.lastFailure.Err)
}

// err returns the result of a run that caught up with this streak, which is nil unless
// the streak is alarming.
func (r rejectionStreak) err() error {
	if !r.isAlarming() {
		return nil
	}
	last := r.lastFailure
	err := fmt.Errorf("%w: %d documents in a row, up to the end of the feed; the last cause: %w", ErrAllRejected, r.length(), last.Err)
	return &Error{Job: last.Job, Stage: last.Stage, Attempts: 1, Err: Reject(err)}
}
