package couchflow

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// errEpochPassed means that a lease or a checkpoint has passed the epoch that a run asked for.
var errEpochPassed = fmt.Errorf("%w, or the leases do not grant the epochs that are asked for", ErrLeaseHeld)

// A partKeeper admits the run of a job of many origins that has a lease, and ends that run when
// the job is reset. It keeps two layouts, that is two numbers of parts, from ever running at once:
//
//   - A part runs only if part 0's checkpoint has its layout, as read under the part's own lease.
//   - The layout changes only under the leases of all old and new parts. See [changeover].
//   - A run that cannot get all those leases keeps none while it waits, so the running layout
//     is not held up. One that gets them keeps its own afterwards, so the layout does not change back.
type partKeeper struct {
	*runControl
	own *leaseKeeper
	// others are the leases of the other parts, which the run holds only for a changeover.
	others []*leaseKeeper
	// stored is set if the run must do a changeover.
	stored storedLayout
	// position is what the run must find in its own checkpoint.
	position string
	// endChangeover gives up the other leases. It is set by start.
	endChangeover func()
}

// take takes the run's lease, and all others if a changeover is due. If any of them
// is held, it takes none, and its error wraps [ErrLeaseHeld].
func (k *partKeeper) take(ctx context.Context) (err error) {
	const attempts = 3
	for range attempts {
		if err = k.takeOnce(ctx); err != nil {
			k.releaseAll(ctx)
		}
		if !errors.Is(err, errEpochPassed) {
			break
		}
	}
	return err
}

func (k *partKeeper) takeOnce(ctx context.Context) error {
	first, err := k.load(ctx, 0)
	if err != nil {
		return err
	}
	if first.admits(k.cfg.part.total()) {
		if isAdmitted, err := k.takeOwn(ctx); isAdmitted || err != nil {
			return err
		}
		k.releaseAll(ctx)
	}
	err = k.takeAll(ctx)
	if errors.Is(err, ErrLeaseHeld) && !errors.Is(err, errEpochPassed) {
		return k.explainWait(first, err)
	}
	return err
}

// explainWait adds to err why the run needs the leases of the other parts.
func (k *partKeeper) explainWait(first Checkpoint, err error) error {
	was, is := first.partCount(), k.cfg.part.total()
	switch {
	case was != 0 && was != is:
		return &standbyError{fmt.Sprintf("waiting for the job's other processes to stop, to change its number of parts from %d to %d", was, is)}
	case is > 1 || len(k.stored) > 1:
		return &standbyError{"waiting for the job's other parts to stop, since the job is new, was reset or is changing its number of parts"}
	}
	return err
}

// takeOwn takes the run's lease, and reports whether the stored layout then admits the run.
func (k *partKeeper) takeOwn(ctx context.Context) (isAdmitted bool, err error) {
	part := k.cfg.part
	if err := k.takeLease(ctx, part.index, k.nextEpoch()); err != nil {
		return false, err
	}
	first, err := k.load(ctx, 0)
	if err != nil || !first.admits(part.total()) {
		return false, err
	}
	k.position = first.Position
	if part.index == 0 {
		return true, nil
	}
	own, err := k.load(ctx, part.index)
	if err != nil || own.Position != "" {
		return own.Position == first.Position, err
	}
	return false, k.retry(ctx, k.own.policy(), layoutsOf(k.cfg).resetFirstPart)
}

// takeAll takes the leases of all old and new parts under one epoch, which is thus above all that any part has had.
// Part 0's lease comes first, so that of two runs that try this at once, one gets no lease at all.
func (k *partKeeper) takeAll(ctx context.Context) error {
	epoch := k.nextEpoch()
	if err := k.takeLease(ctx, 0, epoch); err != nil {
		return err
	}
	epoch = max(epoch, k.own.held.Epoch)
	err := k.retry(ctx, k.own.policy(), func(ctx context.Context) (err error) {
		k.stored, err = layoutsOf(k.cfg).loadLayout(ctx)
		return err
	})
	if err != nil {
		return err
	}
	if len(k.stored) == 1 && k.stored[0].Fingerprint != changeoverMark { // The job has one part, and never had more.
		k.position = k.stored[0].Position
		k.stored = nil
		return nil
	}
	if err := k.checkEpoch(epoch, k.stored); err != nil {
		return err
	}
	for index := 1; index < len(k.stored); index++ {
		if err := k.takeLease(ctx, index, epoch); err != nil {
			return err
		}
	}
	k.position = k.cfg.originsPosition()
	return nil
}

// checkEpoch returns errEpochPassed unless there is room for the fence of a changeover between
// the stored epochs and that of its leases.
func (k *partKeeper) checkEpoch(epoch int64, stored storedLayout) error {
	if fenceOf(epoch) > stored.lastEpoch() {
		return nil
	}
	k.own.epochs.last = max(k.own.epochs.last, stored.lastEpoch()+1)
	return errEpochPassed
}

// nextEpoch returns an epoch that no other part of the run's layout can have.
func (k *partKeeper) nextEpoch() int64 {
	index, count := int64(k.cfg.part.index), int64(k.cfg.part.total())
	epoch := k.own.epochs.next()
	return epoch + (index-epoch%count+count)%count
}

// takeLease takes the lease of a part, and returns errEpochPassed if it has another epoch.
func (k *partKeeper) takeLease(ctx context.Context, index int, epoch int64) error {
	keeper := k.own
	if index != k.cfg.part.index {
		keeper = &leaseKeeper{runControl: k.runControl, end: new(atomic.Pointer[time.Time])}
		k.others = append(k.others, keeper)
	}
	if err := keeper.request(ctx, PartName(k.cfg.env.Job, index), func() int64 { return epoch }); err != nil {
		return err
	}
	k.own.epochs.last = max(k.own.epochs.last, keeper.held.Epoch)
	isOnlyPart := keeper == k.own && k.cfg.part.total() == 1 // It can have any epoch.
	if keeper.held.Epoch != epoch && !isOnlyPart {
		return errEpochPassed
	}
	return nil
}

func (k *partKeeper) releaseAll(ctx context.Context) {
	for _, keeper := range append(k.others, k.own) {
		if keeper.held.Epoch != 0 {
			keeper.release(context.WithoutCancel(ctx))
			keeper.held = Lease{}
		}
	}
	k.others, k.stored = nil, nil
}

func (k *partKeeper) load(ctx context.Context, index int) (saved Checkpoint, err error) {
	err = k.retry(ctx, k.own.policy(), func(ctx context.Context) (err error) {
		saved, err = layoutsOf(k.cfg).loadPart(ctx, index)
		return err
	})
	return saved, err
}

// start renews the leases of the other parts until the changeover is done, and stops the run if
// the job is reset. The caller must call stop at the end of the run.
func (k *partKeeper) start(ctx context.Context) (stop func()) {
	var releases []func()
	for _, keeper := range k.others {
		releases = append(releases, keeper.keepRenewing(ctx))
	}
	changedOver := make(chan struct{})
	k.endChangeover = sync.OnceFunc(func() {
		for _, release := range releases {
			release()
		}
		close(changedOver)
	})

	watching, stopWatching := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if k.cfg.part.total() > 1 && flow.Await(watching, changedOver) == nil {
			k.watchForReset(watching)
		}
	})
	return func() {
		stopWatching()
		watcher.Wait()
		k.endChangeover()
	}
}
