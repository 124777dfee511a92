package couch

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

const (
	// sharedRequests and sharedDownloads are how many requests the origins of a [MultiSource] make at once, and so
	// about how many connections they use. Downloads of attachments count apart, so that no feed waits behind them.
	sharedRequests  = 9
	sharedDownloads = 5
	// longestTurn is how long a request counts towards those limits. One that hangs, or whose response
	// stays open for a slow sink, must not hold up the other origins.
	longestTurn = 3 * time.Second
)

// requestSlots limits the requests that are under way.
type requestSlots chan struct{}

// acquire waits for a slot, which is taken until release is called or longestTurn has passed.
func (s requestSlots) acquire(ctx context.Context) (release func(), err error) {
	select {
	case s <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	free := sync.OnceFunc(func() { <-s })
	timer := time.AfterFunc(longestTurn, free)
	return func() {
		timer.Stop()
		free()
	}, nil
}

// sendInTurn is [client.send], once a slot is free.
func (c *client) sendInTurn(ctx context.Context, r request) (*http.Response, error) {
	slots := c.slots
	if r.isDownload {
		slots = c.downloadSlots
	}
	if slots == nil || r.skipsQueue {
		return c.send(ctx, r)
	}
	release, err := slots.acquire(ctx)
	if err != nil {
		return nil, err
	}
	resp, err := c.send(ctx, r)
	if err != nil {
		release()
		return nil, err
	}
	resp.Body = httpx.ReleaseOnClose(resp.Body, release)
	return resp, nil
}
