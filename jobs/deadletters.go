package jobs

import (
	"context"
	"strings"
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

// searchDeadLetters returns the dead letters of a stage that have some text in their document's ID
// or their cause, in any case. It returns at least query.Limit of them, or else all.
func searchDeadLetters(ctx context.Context, queue couchflow.DLQ, query couchflow.DLQQuery, stage, text string) ([]couchflow.DeadLetter, error) {
	text = strings.ToLower(text)
	var found []couchflow.DeadLetter
	for {
		page, err := queue.List(ctx, query)
		for _, entry := range page {
			query.After = entry.Change.Key()
			hasStage := stage == "" || stage == string(entry.Stage)
			if hasStage && strings.Contains(strings.ToLower(entry.Change.ID+"\n"+entry.Cause), text) {
				found = append(found, entry)
			}
		}
		if err != nil || len(page) < query.Limit || len(found) >= query.Limit {
			return found, err
		}
	}
}
