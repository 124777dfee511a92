package mysql

import (
	"fmt"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// OnSamePool returns a sink for the tables of cfg that writes through the connections of s, which must have
// opened them itself and must be closed last. It ignores where cfg says to connect.
// The sinks take turns, and one that waits for a lock leaves connections to the others.
func (s *Sink) OnSamePool(cfg Config) (*Sink, error) {
	handle, size, err := s.db.Share()
	if err != nil {
		return nil, fmt.Errorf("mysql: %w", err)
	}
	db := &database{Handle: handle, warnsOfClearText: s.db.warnsOfClearText}
	other, err := sqlsink.New(dialect(), db, cfg.options(), nil)
	if err != nil {
		return nil, err
	}
	sqlsink.SharePool(s.sharedSink, other, size)
	return &Sink{other, db}, nil
}
