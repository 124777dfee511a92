package couch

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/couchflow/couchflow"
)

// A discovery is the feed of a [MultiSource]. It passes on what its sweeper and its
// updateListener report, from goroutines of their own.
type discovery struct {
	source    *MultiSource
	describer *describer
	updates   *updateListener

	reports chan report
	// demanded has a value after the demands have changed, for the sweeper. refreshed is the same for Next.
	demanded, refreshed chan struct{}
	cancel              context.CancelFunc
	running             sync.WaitGroup
	releaseConnections  func()

	mu      sync.Mutex
	demands demands

	// lastSweep is the report that ended the latest sweep. Only Next uses it.
	lastSweep report
}

var _ couchflow.Refresher = (*discovery)(nil)

// demands counts the reasons to hurry a sweep.
type demands struct {
	refreshes int // calls of Refresh
	gaps      int // times that the server may have failed to announce a write
}

// A report becomes a page of a discovery.
type report struct {
	origins []couchflow.OriginNotice
	err     error
	// The rest is set at the end of a sweep, which began after that many calls of Refresh.
	endsSweep bool
	refreshes int
	warnings  []string
}

func openDiscovery(ctx context.Context, m *MultiSource) (couchflow.Feed, error) {
	d := &discovery{
		source:    m,
		describer: newDescriber(m),
		reports:   make(chan report),
		demanded:  make(chan struct{}, 1),
		refreshed: make(chan struct{}, 1),
	}
	d.updates = newUpdateListener(d)
	// The announcements start before the first sweep, so that no write falls between the two.
	if err := d.updates.connect(ctx); err != nil {
		return nil, err
	}
	d.releaseConnections = m.server.client.keepConnections()
	ctx, d.cancel = context.WithCancel(context.WithoutCancel(ctx))
	d.start(ctx, newSweeper(d).run)
	d.start(ctx, d.updates.run)
	d.start(ctx, d.updates.takeSecondLooks)
	return d, nil
}

// start calls run on a goroutine, and has Next return its error.
func (d *discovery) start(ctx context.Context, run func(context.Context) error) {
	d.running.Go(func() {
		defer func() {
			if cause := recover(); cause != nil { // The user's Token, Credentials or Client must not end the program.
				d.send(ctx, report{err: couchflow.Fatal(fmt.Errorf("couch: panic: %v\n%s", cause, debug.Stack()))})
			}
		}()
		if err := run(ctx); err != nil {
			d.send(ctx, report{err: err})
		}
	})
}

// send waits until Next has taken r, or ctx has ended.
func (d *discovery) send(ctx context.Context, r report) {
	select {
	case d.reports <- r:
	case <-ctx.Done():
	}
}

func (d *discovery) Next(ctx context.Context) (couchflow.Page, error) {
	var r report
	select {
	case r = <-d.reports:
	case <-d.refreshed:
	case <-ctx.Done():
		r.err = ctx.Err()
	}
	if r.err != nil {
		return couchflow.Page{}, r.err
	}
	if r.endsSweep {
		d.lastSweep = r
	}
	return couchflow.Page{
		Origins:   r.origins,
		EndsSweep: r.endsSweep,
		CaughtUp:  d.lastSweep.endsSweep && d.lastSweep.refreshes == d.currentDemands().refreshes,
		Warnings:  slices.Clone(d.lastSweep.warnings),
	}, nil
}

// Refresh implements [couchflow.Refresher], with a whole sweep.
func (d *discovery) Refresh() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.demands.refreshes++
	signal(d.demanded)
	signal(d.refreshed)
}

// noteGap asks for a quick sweep, to find the writes that were not announced.
func (d *discovery) noteGap() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.demands.gaps++
	signal(d.demanded)
}

func (d *discovery) currentDemands() demands {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.demands
}

func (d *discovery) Close() error {
	d.cancel()
	d.running.Wait()
	d.releaseConnections()
	return nil
}

// signal leaves a value in a channel that has room for one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
