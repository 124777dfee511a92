package jobs

import (
	"context"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// writeTimeout limits one change of the state.
	writeTimeout = 10 * time.Second
	// readTimeout limits a read that a request can do without, so that the status of
	// jobs stays in reach while the database is not.
	readTimeout = 2 * time.Second
)

// withoutCaller returns the context for a change that must complete even if its caller goes away.
func withoutCaller(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
}

// poll calls isDone, at first often and then ten times a second, until it returns true or an error.
func poll(ctx context.Context, isDone func() (bool, error)) error {
	for attempt := 1; ; attempt++ {
		if done, err := isDone(); done || err != nil {
			return err
		}
		if !flow.Sleep(ctx, flow.Backoff(attempt, time.Millisecond, 100*time.Millisecond), nil) {
			return ctx.Err()
		}
	}
}

// keepTrying calls write until it succeeds or ctx ends, and returns its last error.
func keepTrying(ctx context.Context, write func() error) error {
	for {
		err := write()
		if err == nil || !flow.Sleep(ctx, operationRetryDelay, nil) {
			return err
		}
	}
}

// every calls work at once and then at each interval, until ctx ends or stop is called. Stop waits for work to return.
func every(ctx context.Context, interval time.Duration, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var worker sync.WaitGroup
	worker.Go(func() {
		work(ctx)
		for flow.Sleep(ctx, interval, nil) {
			work(ctx)
		}
	})
	return func() {
		cancel()
		worker.Wait()
	}
}
