package couch

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
)

// CountBacklog implements [couchflow.BacklogCounter]. It counts the changes of the whole database,
// whatever the filter. Sync Gateway gives no count, so there it knows only a backlog of 0.
func (s *Source) CountBacklog(ctx context.Context, req couchflow.OpenRequest) (int64, error) {
	release := s.db.client.keepConnections()
	defer release()
	state, err := s.db.state(ctx)
	if err != nil {
		return 0, err
	}
	from, _, err := s.startPosition(ctx, req, state)
	if err != nil {
		return 0, err
	}
	rows, end, err := s.db.client.readRows(ctx, s.db.changesRequest(from.since, 1))
	switch {
	case err != nil || len(rows) == 0:
		return 0, err
	case end.Pending == nil:
		return 0, fmt.Errorf("couch: %w: the server does not count the changes that are left", errors.ErrUnsupported)
	}
	return int64(len(rows)) + *end.Pending, nil
}
