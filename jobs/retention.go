package jobs

import (
	"context"
	"time"

	"github.com/couchflow/couchflow"
)

// expireLetters discards a job's old dead letters until ctx ends, if it has a retention.
func (m *Manager) expireLetters(ctx context.Context, def *definition) {
	if def.config == nil || def.config.Retention == 0 {
		return
	}
	retention := def.config.Retention
	for tick := time.Tick(min(max(retention/10, 100*time.Millisecond), 10*time.Minute)); ; {
		err := m.discardLetters(ctx, def, func(l couchflow.DeadLetter) bool { return time.Since(l.FailedAt) > retention })
		if err != nil && ctx.Err() == nil {
			m.logger(def).WarnContext(ctx, "old dead letters could not be discarded", "error", err)
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
	}
}

// discardLetters deletes those of a job's that are chosen, or all if chosen is nil.
func (m *Manager) discardLetters(ctx context.Context, def *definition, chosen func(couchflow.DeadLetter) bool) error {
	_, store := m.storesOf(def)
	for q := (couchflow.DLQQuery{Job: def.id, Limit: usualPageSize, OmitBodies: true}); ; {
		letters, err := store.List(ctx, q)
		if err != nil || len(letters) == 0 {
			return err
		}
		var keys []couchflow.DocKey
		for _, l := range letters {
			if q.After = l.Change.Key(); chosen == nil || chosen(l) {
				keys = append(keys, q.After)
				m.logger(def).WarnContext(ctx, "a dead letter is discarded", "doc_id", l.Change.ID, "failed_at", l.FailedAt)
			}
		}
		if err := store.Delete(ctx, def.id, keys); err != nil {
			return err
		}
	}
}
