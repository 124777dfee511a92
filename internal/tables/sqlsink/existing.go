package sqlsink

import "context"

// ExistingTables returns the names of the sink's tables that the database has already, whether
// or not they are compatible. It changes nothing.
func (s *Sink) ExistingTables(ctx context.Context) ([]string, error) {
	if err := s.db.CheckConnection(ctx); err != nil {
		return nil, s.db.explain(err)
	}
	targets, err := s.catalog.existingTargets(ctx)
	var names []string
	for _, t := range targets {
		names = append(names, t.Name)
	}
	return names, s.db.wrap(err)
}
