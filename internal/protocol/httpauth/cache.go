package httpauth

import (
	"context"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
)

const (
	// Credentials are refreshed in the last fifth of their lifetime, but no more
	// than maxRefreshMargin before they expire.
	refreshMarginDivisor = 5
	maxRefreshMargin     = 5 * time.Minute

	// refreshTimeout is the longest that a request waits for new credentials while
	// the cached ones are still valid.
	refreshTimeout = 5 * time.Second
	// refreshRetryDelay is the pause after a refresh that failed.
	refreshRetryDelay = 10 * time.Second
)

// A Cache is a Source that keeps credentials until shortly before they expire, or
// until they are refused.
//
// Concurrent requests share one fetch and its result. The fetch runs on the
// goroutine of the request that started it, so a Cache needs no closing.
type Cache struct {
	fetch func(context.Context) (*Credentials, error)

	mu        sync.Mutex
	current   *Credentials // nil at first, and after a refusal
	refreshAt time.Time    // zero if current does not expire
	running   *fetchCall   // nil unless a fetch is in progress
}

// A fetchCall is one call of Cache.fetch. Once done is closed, it has credentials,
// or an error, or neither if the request that made the call gave up or panicked.
type fetchCall struct {
	done        chan struct{}
	credentials *Credentials
	err         error
}

// NewCache returns an empty cache that gets its credentials from fetch.
func NewCache(fetch func(context.Context) (*Credentials, error)) *Cache {
	return &Cache{fetch: fetch}
}

// Get returns the cached credentials, and fetches new ones if that is due.
func (c *Cache) Get(ctx context.Context) (*Credentials, error) {
	for {
		valid, call, isOurs := c.lookUp()
		switch {
		case call == nil:
			return valid, nil
		case isOurs && valid != nil:
			return c.refresh(ctx, call, valid)
		case isOurs:
			return c.run(ctx, call)
		}
		select {
		case <-call.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if call.credentials != nil || call.err != nil {
			return call.credentials, call.err
		}
	}
}

// Renew fetches new credentials, unless another request has already replaced refused.
func (c *Cache) Renew(ctx context.Context, refused *Credentials) (*Credentials, error) {
	c.mu.Lock()
	if c.current == refused {
		c.current = nil
	}
	c.mu.Unlock()
	return c.Get(ctx)
}

// Set replaces the cached credentials.
func (c *Cache) Set(credentials *Credentials) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.current = credentials
	c.refreshAt = time.Time{}
	if !credentials.Expires.IsZero() {
		margin := min(time.Until(credentials.Expires)/refreshMarginDivisor, maxRefreshMargin)
		c.refreshAt = credentials.Expires.Add(-margin)
	}
}

// Peek returns the cached credentials, or nil. It never fetches.
func (c *Cache) Peek() *Credentials {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.current
}

// lookUp returns the cached credentials if they are still valid, and the fetch
// that the caller needs, if any. The caller must run the fetch if isOurs is true,
// and otherwise waits for it.
func (c *Cache) lookUp() (valid *Credentials, call *fetchCall, isOurs bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if c.current != nil && (c.current.Expires.IsZero() || now.Before(c.current.Expires)) {
		valid = c.current
	}
	isRefreshDue := !c.refreshAt.IsZero() && !now.Before(c.refreshAt)
	if valid != nil && (!isRefreshDue || c.running != nil) {
		return valid, nil, false
	}
	if c.running != nil {
		return nil, c.running, false
	}
	c.running = &fetchCall{done: make(chan struct{})}
	c.refreshAt = now.Add(refreshRetryDelay) // Set replaces this if the fetch succeeds.
	return valid, c.running, true
}

// run makes the fetch, and passes its result to the requests that wait for it.
func (c *Cache) run(ctx context.Context, call *fetchCall) (*Credentials, error) {
	defer func() {
		c.mu.Lock()
		c.running = nil
		c.mu.Unlock()
		close(call.done)
	}()
	credentials, err := c.fetch(ctx)
	if err != nil {
		if ctx.Err() == nil { // The end of this request's context says nothing about the others.
			call.err = err
		}
		return nil, err
	}
	c.Set(credentials)
	call.credentials = credentials
	return credentials, nil
}

// refresh fetches a replacement for credentials that will soon expire. If the fetch
// is slow or fails for a transient reason, the request uses the old credentials.
func (c *Cache) refresh(ctx context.Context, call *fetchCall, old *Credentials) (*Credentials, error) {
	timeout := min(refreshTimeout, time.Until(old.Expires)/2)
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/2)
	}
	refreshCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	fresh, err := c.run(refreshCtx, call)
	if err == nil || ctx.Err() != nil || couchflow.ClassOf(err) == couchflow.ClassFatal {
		return fresh, err
	}
	logger := couchflow.EnvFrom(ctx).Logger
	logger.WarnContext(ctx, "could not renew the credentials; using the current ones until they expire", "error", err, "expires", old.Expires)
	return old, nil
}
