package sqlite

import (
	"fmt"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// OnSamePool returns a sink for the tables of cfg that writes through the connections of s, which must have
// opened them itself and must be closed last. It ignores where cfg says to connect.
// The sinks take turns on the one connection, so none finds the file locked by another.
func (s *Sink) OnSamePool(cfg Config) (*Sink, error) {
	db := s.db
	handle, size, err := db.Share()
	if err != nil {
		return nil, fmt.Errorf("sqlite: %w", err)
	}
	db.Handle = handle
	other, err := sqlsink.New(dialect(), db, cfg.options(), nil)
	if err != nil {
		return nil, err
	}
	sqlsink.SharePool(s.sharedSink, other, size)
	return &Sink{other, db}, nil
}
