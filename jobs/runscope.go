package jobs

import (
	"context"
	"sync"
)

// A runScope ties operations to one call of a pipeline's Run. Without it, a verification or a
// backfill would go on by itself, after the job's lock is released and its components are closed.
type runScope struct {
	ctx    context.Context
	cancel context.CancelFunc
	inside sync.RWMutex // each operation holds it for reading
}

func newRunScope(ctx context.Context) *runScope {
	ctx, cancel := context.WithCancel(ctx)
	return &runScope{ctx: ctx, cancel: cancel}
}

// enter returns a context that also ends with the scope, and has ended if the scope has.
func (s *runScope) enter(ctx context.Context) (_ context.Context, leave func()) {
	s.inside.RLock()
	ctx, cancel := context.WithCancel(ctx)
	stopWatching := context.AfterFunc(s.ctx, cancel)
	if s.hasEnded() {
		cancel()
	}
	return ctx, func() {
		stopWatching()
		cancel()
		s.inside.RUnlock()
	}
}

func (s *runScope) hasEnded() bool { return s.ctx.Err() != nil }

// close ends the scope, and waits until every operation has left it.
func (s *runScope) close() {
	s.cancel()
	s.inside.Lock()
	defer s.inside.Unlock()
}
