package couch

import (
	"context"
	"net/url"
	"time"
)

// Each node of Sync Gateway serves its feed from a cache, which gets a write a little after
// the write is acknowledged. A request with request_plus waits for that. But only writes to
// its own channels wake it, so under other writes it never ends, and it needs a limit.

// cacheDelay is how long the server lets a missing sequence hold its cache up.
const cacheDelay = 5 * time.Second

// eachRowOnceCached is eachRow with request_plus. It reports whether the server has answered
// within the limit.
func (s *Source) eachRowOnceCached(ctx context.Context, r request, limit time.Duration, yield func(*row) error) (answered bool, _ error) {
	waiting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	r.query.Set("request_plus", "true")
	r.patience = 2 * limit
	_, err := s.eachRow(waiting, r, yield)
	if err != nil && waiting.Err() != nil {
		return false, ctx.Err()
	}
	return err == nil, err
}

// awaitCache gives the feed time to get the writes up to a sequence.
func (s *Source) awaitCache(ctx context.Context, seq string) error {
	if !s.dialect.Load().hasCache {
		return nil
	}
	r := get(s.path("_changes"))
	r.query = url.Values{"since": {seq}, "limit": {"1"}}
	r.isProbe = true
	_, err := s.eachRowOnceCached(ctx, r, min(s.cfg.Heartbeat/2, cacheDelay), func(*row) error { return nil })
	return err
}
