package jobs

import (
	"context"
	"time"

	"github.com/couchflow/couchflow"
)

// dlqPageSize is the number of dead letters to read at a time.
const dlqPageSize = 100

// expireDeadLetters discards a job's old dead letters, if the job has a retention, until stop is called.
func (b *builder) expireDeadLetters(ctx context.Context, def *definition) (stop func()) {
	if def.config == nil || def.config.Retention == 0 {
		return func() {}
	}
	retention := def.config.Retention
	expire := func(ctx context.Context) {
		err := b.discardDeadLetters(ctx, def, func(failedAt time.Time) bool { return time.Since(failedAt) > retention })
		if err != nil && ctx.Err() == nil {
			b.logger(def).WarnContext(ctx, "old dead letters could not be discarded", "error", err)
		}
	}
	return every(ctx, min(max(retention/10, 100*time.Millisecond), 10*time.Minute), expire)
}

// discardDeadLetters deletes the job's dead letters for whose time of failure isChosen returns true.
func (b *builder) discardDeadLetters(ctx context.Context, def *definition, isChosen func(failedAt time.Time) bool) error {
	queue := b.dlqOf(def)
	query := couchflow.DLQQuery{Job: def.id, Limit: dlqPageSize, OmitBodies: true}
	for {
		page, err := queue.List(ctx, query)
		if err != nil || len(page) == 0 {
			return err
		}
		var keys []couchflow.DocKey
		for _, entry := range page {
			query.After = entry.Change.Key()
			if isChosen(entry.FailedAt) {
				keys = append(keys, entry.Change.Key())
				b.logger(def).WarnContext(ctx, "a dead letter is discarded", "doc_id", entry.Change.ID, "failed_at", entry.FailedAt)
			}
		}
		if err := queue.Delete(ctx, def.id, keys); err != nil {
			return err
		}
	}
}

// searchDeadLetters returns the dead letters that match. It returns at least query.Limit of them, or else all.
func searchDeadLetters(
	ctx context.Context, queue couchflow.DLQ, query couchflow.DLQQuery, matches func(couchflow.DeadLetter) bool,
) ([]couchflow.DeadLetter, error) {
	var found []couchflow.DeadLetter
	for {
		page, err := queue.List(ctx, query)
		for _, entry := range page {
			query.After = entry.Change.Key()
			if matches(entry) {
				found = append(found, entry)
			}
		}
		if err != nil || len(page) < query.Limit || len(found) >= query.Limit {
			return found, err
		}
	}
}

// A listedDeadLetter is a dead letter as a caller of the API last saw it.
type listedDeadLetter struct {
	key      couchflow.DocKey
	failedAt time.Time
}

// findUnchanged returns the keys of the listed dead letters that the queue still has as they were,
// and counts those that a later failure has replaced. It is quickest for a list in the queue's order.
func findUnchanged(
	ctx context.Context, queue couchflow.DLQ, job string, listed []listedDeadLetter,
) (unchanged []couchflow.DocKey, failedAgain int, err error) {
	var page map[couchflow.DocKey]time.Time
	for _, entry := range listed {
		if _, isInPage := page[entry.key]; !isInPage {
			page, err = failureTimesFrom(ctx, queue, job, entry.key)
			if err != nil {
				return nil, 0, err
			}
		}
		failedAt, exists := page[entry.key]
		switch {
		case !exists:
		case failedAt.UnixMilli() == entry.failedAt.UnixMilli(): // The API gives milliseconds.
			unchanged = append(unchanged, entry.key)
		default:
			failedAgain++
		}
	}
	return unchanged, failedAgain, nil
}

// failureTimesFrom returns when the dead letter with a key failed, and when the page after it did.
func failureTimesFrom(ctx context.Context, queue couchflow.DLQ, job string, key couchflow.DocKey) (map[couchflow.DocKey]time.Time, error) {
	first, err := queue.List(ctx, couchflow.DLQQuery{Job: job, Key: key, OmitBodies: true})
	if err != nil || len(first) == 0 {
		return nil, err
	}
	following, err := queue.List(ctx, couchflow.DLQQuery{Job: job, After: key, Limit: dlqPageSize, OmitBodies: true})
	times := map[couchflow.DocKey]time.Time{}
	for _, entry := range append(first, following...) {
		times[entry.Change.Key()] = entry.FailedAt
	}
	return times, err
}
