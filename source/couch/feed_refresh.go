package couch

import (
	"context"
	"errors"
	"maps"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/couchflow/couchflow"
)

const (
	// restAfterRefresh delays the first request after a refresh that waits for changes. Ending such
	// a request costs its connection, which refreshes in quick succession are spared.
	restAfterRefresh = 50 * time.Millisecond
	// maxRefreshInterval is the longest time between the requests of a refresh.
	maxRefreshInterval = time.Second
)

// errWaitEnded reports that the feed has given up a wait of its own accord, and is still usable.
var errWaitEnded = errors.New("the wait has ended")

// A refresher is the part of a feed that implements [couchflow.Refresher].
type refresher struct {
	// untilRefresh is the context of the feed's waits. The goroutine of Next replaces it and
	// signalRefresh while it holds refreshMu.
	untilRefresh  context.Context
	signalRefresh context.CancelFunc
	refreshMu     sync.Mutex

	// wait is the context of the latest request, if that request may be given up. Otherwise it is nil.
	wait    context.Context
	refresh *refresh // nil unless one is under way
	copies  copyComparer
}

// A refresh is what a feed must still do before it has all that the server had at a call of Refresh.
type refresh struct {
	// beganAt is zero until the feed has finished the response that it had open at the call.
	beganAt time.Time
	// cacheWait is the time that Sync Gateway's cache has to get the acknowledged writes. It has
	// ended once the cache has them, and is nil for other servers.
	cacheWait    context.Context
	endCacheWait context.CancelFunc
	// hasReachedEnd is set once every row has been read that the refresh needs, except those of postponed.
	hasReachedEnd bool
	// postponed says when the matcher last postponed each document whose later row is still to come.
	postponed map[string]time.Time
}

// Refresh implements [couchflow.Refresher].
func (r *refresher) Refresh() {
	r.refreshMu.Lock()
	defer r.refreshMu.Unlock()
	r.signalRefresh()
}

// beginRefreshIfAsked begins a refresh if Refresh has been called since the last one began.
func (f *feed) beginRefreshIfAsked() {
	f.refreshMu.Lock()
	isAsked := f.untilRefresh.Err() != nil
	if isAsked {
		f.untilRefresh, f.signalRefresh = context.WithCancel(f.lifetime)
	}
	f.refreshMu.Unlock()
	if !isAsked {
		return
	}
	if f.response != nil && f.response.waits() {
		f.closeResponse()
	}
	if f.buffered != nil {
		f.buffered.page.CaughtUp = false
	}
	f.caughtUp = false
	f.interval = 0
	f.refresh = &refresh{postponed: map[string]time.Time{}}
	f.copies.forgetMatch()
}

// prepareRefreshRequest does what must precede the next request of a refresh.
func (f *feed) prepareRefreshRequest() error {
	r := f.refresh
	if r == nil || f.response != nil {
		return nil
	}
	if err := f.waitForInterval(); err != nil {
		return err
	}
	f.interval = 0
	defer func() { f.notePause(time.Since(f.requestedAt)) }()
	if r.beganAt.IsZero() {
		if err := f.guard.checkDatabase(f.ctx, f.position); err != nil {
			return err
		}
		r.beganAt = time.Now()
		// The refresh itself waits for the cache, and makes up for an end that lags.
		f.goal = catchUpGoal{end: f.guard.state.end, isConfirmed: true, hasAwaitedCache: true}
		if f.dialect.hasCache {
			r.cacheWait, r.endCacheWait = context.WithTimeout(f.lifetime, cacheDelay)
		}
	}
	if r.hasReachedEnd {
		return nil
	}
	return f.copies.compare(f.ctx, f.src.db, f.guard.state, f.position.since)
}

// awaitsCache reports whether the next request for a page must wait for Sync Gateway's cache.
func (r *refresh) awaitsCache() bool {
	return r != nil && r.cacheWait != nil && r.cacheWait.Err() == nil
}

// addRefreshOptions makes sure that a page of a refresh is up to date. With request_plus, Sync
// Gateway waits for the sequences that all of its nodes have handed out, while the end of the
// database covers only those of one node.
func (f *feed) addRefreshOptions(r *request) {
	r.noCache = f.refresh != nil
	if f.refresh.awaitsCache() {
		r.query.Set("request_plus", "true")
		r.idleTimeout = max(r.idleTimeout, 2*cacheDelay)
	}
}

// requestContext returns the context for f.request, and notes whether that request may be given up.
func (f *feed) requestContext() context.Context {
	switch {
	case f.waitsForChanges():
		f.wait = f.untilRefresh
	case f.request.query.Has("request_plus"): // It may never be answered; see [database.readOnceCached].
		f.wait = f.refresh.cacheWait
	default:
		f.wait = nil
		return f.ctx
	}
	return trace.ContextWithSpan(f.wait, trace.SpanFromContext(f.ctx))
}

// unlessWaitEnded returns the error of a request, or errWaitEnded if the feed has given that
// request up. The server has sent no page since silentSince.
func (f *feed) unlessWaitEnded(err error, silentSince time.Time) error {
	if f.wait == nil || f.wait.Err() == nil || f.lifetime.Err() != nil {
		return err
	}
	f.closeResponse()
	// The connection may have been dead, and the server restored meanwhile.
	if silence := time.Since(silentSince); silence > minRestoreTime {
		f.notePause(silence)
	}
	return errWaitEnded
}

// notePostponed takes the changes that the matcher was given, and the ids that it has postponed.
func (r *refresh) notePostponed(read []couchflow.Change, postponed []string) {
	stillAwaited := map[string]time.Time{}
	for _, id := range postponed {
		if _, isAwaited := r.postponed[id]; isAwaited || !r.hasReachedEnd {
			stillAwaited[strings.Clone(id)] = time.Now()
		}
	}
	for i := range read {
		delete(r.postponed, read[i].ID)
	}
	maps.Copy(r.postponed, stillAwaited)
}

// advanceRefresh ends the refresh with page, or else clears the page's CaughtUp. isShort is set
// if the page ends a response that had fewer rows than its limit.
func (f *feed) advanceRefresh(page *couchflow.Page, isShort bool) {
	r := f.refresh
	if isShort && r.cacheWait != nil {
		r.endCacheWait()
	}
	isAtEnd := page.CaughtUp && !r.beganAt.IsZero() && (isShort || !f.dialect.endMayLag)
	r.hasReachedEnd = r.hasReachedEnd || isAtEnd && f.copies.hasMatched(f.guard.state, f.position.since)
	// A document that was purged has no later row.
	maps.DeleteFunc(r.postponed, func(_ string, at time.Time) bool { return time.Since(at) > f.src.cfg.Heartbeat })
	if isAtEnd && r.hasReachedEnd && len(r.postponed) == 0 {
		f.refresh = nil
		f.interval = max(f.interval, time.Since(f.requestedAt)+restAfterRefresh)
		return
	}
	f.setCaughtUp(page, false)
	f.interval = 0
	if isAtEnd {
		f.interval = min(time.Since(r.beganAt)/4, maxRefreshInterval)
	}
}
