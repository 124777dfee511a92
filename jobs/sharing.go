package jobs

import (
	"context"
	"slices"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// withSharingCheck returns the context for a run, under which the job keeps its unmatched
// documents whenever another job may have stored them.
func (m *Manager) withSharingCheck(ctx context.Context, def *definition) context.Context {
	if def.config == nil {
		return ctx
	}
	var logOnce sync.Once
	return flow.WithSharingCheck(ctx, func() bool {
		others := m.jobsSharingWith(def)
		if len(others) == 0 {
			return false
		}
		logOnce.Do(func() {
			m.logger(def).WarnContext(ctx, "documents that stop matching stay in the destination, since other jobs write the same database there",
				"other_jobs", others, "remedy", "give each job its own destination, or set processing.on_unmatched")
		})
		return true
	})
}

// jobsSharingWith returns the names of the other jobs that may write def's documents to
// def's destination. A stopped job counts, since its documents are still there.
func (m *Manager) jobsSharingWith(def *definition) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var names []string
	for _, j := range m.jobs {
		other := j.def
		isWriter := other.config != nil && other.enabled && !other.isDryRun
		if isWriter && other.id != def.id && other.config.SharesDocumentsWith(def.config) {
			names = append(names, other.name)
		}
	}
	slices.Sort(names)
	return names
}
