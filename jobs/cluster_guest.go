package jobs

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// A guest is the part of a [cluster] that only [Manager.Attend] has. A guest only reads, until its
// first change of the state. It then announces itself, so that its operations are left to it.
type guest struct {
	// readOnly returns a context in which no database or table is created.
	readOnly func(context.Context) context.Context

	announcing  sync.Mutex
	isAnnounced atomic.Bool
}

func (c *cluster) isGuest() bool { return c.guest != nil }

// isSilent is true for a guest that has not changed the state.
func (c *cluster) isSilent() bool { return c.isGuest() && !c.guest.isAnnounced.Load() }

// joinAsGuest reads the state. If it succeeds, the caller must call leave.
func (c *cluster) joinAsGuest(ctx context.Context) error {
	if err := c.refresh(ctx); err != nil {
		return err
	}
	c.syncedAt.Store(new(time.Now()))
	return nil
}

// refreshUnmigrated reads a state that does not exist yet, or is that of an earlier release, and leaves it so.
func (c *cluster) refreshUnmigrated(ctx context.Context) error {
	ctx = c.guest.readOnly(ctx)
	if err := c.store.Open(ctx); err != nil {
		return err
	}
	if err := c.readPeers(ctx); err != nil {
		return err
	}
	desired, err := c.store.DesiredInDryRun(ctx)
	if err == nil {
		c.registry.setDesired(desired)
	}
	return err
}

// announce migrates the state, and makes a guest a live process. It does nothing after its first success.
func (c *cluster) announce(ctx context.Context) error {
	c.guest.announcing.Lock()
	defer c.guest.announcing.Unlock()
	if c.guest.isAnnounced.Load() {
		return nil
	}
	if err := c.store.Open(ctx); err != nil {
		return err
	}
	unlock, err := c.store.LockProcess(c.id)
	if err != nil {
		return err
	}
	if err := c.publish(ctx, guestReport); err != nil {
		unlock()
		return err
	}
	c.unlock = unlock
	c.guest.isAnnounced.Store(true)
	return nil
}
