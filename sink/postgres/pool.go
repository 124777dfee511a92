package postgres

import (
	"fmt"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// OnSamePool returns a sink for the tables of cfg that writes through the connections of s, which must have
// opened them itself and must be closed last. It ignores where cfg says to connect.
// The sinks take turns, and one that waits for a lock leaves connections to the others.
func (s *Sink) OnSamePool(cfg Config) (*Sink, error) {
	if !s.db.ownsPool {
		return nil, fmt.Errorf("postgres: %w", sqlsink.ErrBorrowedPool)
	}
	cfg.URL, cfg.Pool = "", s.db.pool
	other, err := New(cfg)
	if err != nil {
		return nil, err
	}
	other.db.share = ownShare(s.db.share.poolSize)
	sqlsink.SharePool(s.sharedSink, other.sharedSink, s.db.share.poolSize)
	return other, nil
}
