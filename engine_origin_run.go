package couchflow

import (
	"context"
	"fmt"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// readOrigins is the main work of a run that reads many origins. The run's own reader only discovers them.
func (r *run) readOrigins(ctx context.Context) error {
	pool := r.origins.pool
	pool.prepare(r.reader)
	reading, stopReading := context.WithCancel(ctx)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer stopReading()
	helpers.Go(func() { pool.work(reading) })
	if err := r.reader.read(ctx, true); err != nil {
		return err
	}
	follow := func() { r.produce(reading, r.reader.follow) }
	watchSinkServer := func() { r.upkeep.watchSinkServer(reading) }

	if r.mode == modeFollow {
		helpers.Go(follow)
		helpers.Go(watchSinkServer)
		helpers.Go(func() { r.produce(reading, r.noteEndOfOrigins) })
		return r.upkeep.work(ctx)
	}
	helpers.Go(func() { r.produce(reading, r.noteEndOfOrigins) })
	var err error
	r.originsFailure, err = r.awaitOrigins(ctx)
	if err != nil || !r.upkeep.hasDueWork() {
		return err
	}
	helpers.Go(follow)
	helpers.Go(watchSinkServer)
	if err := r.upkeep.work(ctx); err != nil {
		return err
	}
	if r.originsFailure != nil { // The upkeep may have cured them, as by a removal.
		r.originsFailure, err = r.awaitOrigins(ctx)
	}
	return err
}

// prepare takes what the run has found out at its start from the run's own reader.
func (p *originPool) prepare(discovery *reader) {
	policies := originPolicies(p.book.cfg.policies)
	once := policies[StageSource]
	once.MaxAttempts = 1 // The pool retries, so that a failing origin keeps no reader.
	policies[StageSource] = once

	p.book.mu.Lock()
	defer p.book.mu.Unlock()
	p.visitPolicies = policies
	p.isFirstLoad = discovery.request.FirstLoad
	p.firstLoad = discovery.history
}

// noteEndOfOrigins tells the scheduler when each origin has been read to its end once.
func (r *run) noteEndOfOrigins(ctx context.Context) error {
	if _, err := r.origins.pool.awaitAll(ctx, goalTried); err != nil {
		return err
	}
	return r.intake.submit(ctx, newPage(Page{CaughtUp: true}))
}

// awaitOrigins returns once all the changes that the source has named are done, except those of failing origins.
// failure names those. It stays true if they recover afterwards, since they may still be far behind.
func (r *run) awaitOrigins(ctx context.Context) (failure, err error) {
	// Batches must fill while there is more to read, and must not wait afterwards.
	if _, err := r.origins.pool.awaitAll(ctx, goalRead); err != nil {
		return nil, err
	}
	flushing, stopFlushing := context.WithCancel(ctx)
	defer stopFlushing()
	if err := flow.Send(ctx, r.intake.waits, &wait{isEndless: true, abandoned: flushing.Done()}); err != nil {
		return nil, err
	}
	for { // An origin that was failing may have recovered while the others were waited for.
		isComplete, err := r.origins.pool.awaitAll(ctx, goalDone)
		if isComplete || err != nil {
			return nil, err
		}
		if failure := r.origins.failure(); failure != nil {
			return failure, nil
		}
	}
}

// identifyServer takes the place of identify for the feed of a [MultiSource], to which no checkpoint is tied.
func (r *reader) identifyServer(ctx context.Context) error {
	identity, err := as[Identifier](r.cfg.source).Identify(ctx)
	if err != nil {
		return err
	}
	r.identity = Identity{Feed: identity.Feed}
	r.monitor.noteSource(ctx, identity)
	return nil
}

// beginOrigins ties the job's own checkpoint to the origins, once the source has answered.
func (r *reader) beginOrigins(ctx context.Context) error {
	if r.origins.isFresh {
		r.notebook.edit((*notes).coverWholeFeed)
		r.notebook.edit((*notes).clearDrift)
	}
	return r.origins.begin(ctx)
}

// submitNotices takes the place of submit for the feed of a [MultiSource].
func (r *reader) submitNotices(ctx context.Context, src Page) error {
	r.cfg.contact.notePage()
	if !flow.IsClosed(r.intake.sourceAnswered) {
		if err := r.acceptSource(ctx); err != nil {
			return err
		}
	}
	r.origins.pool.notice(src)
	r.monitor.notePage(ctx, Page{Warnings: src.Warnings, CaughtUp: src.CaughtUp || r.hasDiscovered})
	r.monitor.noteDiscovery()
	r.hasDiscovered = r.hasDiscovered || src.CaughtUp
	r.noteCaughtUp(src)
	return nil
}

// originNames returns the names of the run's origins in order, also of those that are deleted.
func (r *run) originNames(ctx context.Context) ([]string, error) {
	var err error
	if r.mode.readsFeed() {
		err = flow.Await(ctx, r.origins.pool.swept)
	} else {
		err = r.retry(ctx, r.cfg.policies[StageSource], func(ctx context.Context) error {
			return sweepOnce(ctx, r.cfg.source, r.origins.pool.notice)
		})
	}
	return r.origins.names(), err
}

// withOrigin calls op with a view of the run: a run whose settings, checkpoint and notes are those
// of one origin, and whose requests go to the job's scheduler.
func (r *run) withOrigin(ctx context.Context, name string, op operation) error {
	rec, err := r.origins.selectRecord(name)
	if err != nil {
		return r.cfg.jobError(Fatal(fmt.Errorf("the job does not read the origin %.200q: %w", name, err)))
	}
	o, err := r.origins.open(ctx, rec)
	if err != nil {
		return err
	}
	defer o.release()

	control := r.withConfig(o.cfg)
	view := &run{
		runControl: control, origin: o, lease: r.lease, guests: r.guests, processor: r.processor, dlq: r.dlq,
		committer: o.committer, notebook: o.notebook, intake: o.intake, env: r.env,
	}
	view.env.Origin, view.env.Logger = name, o.cfg.env.Logger
	view.replayer = &replayer{runControl: control, committer: o.committer, notebook: o.notebook, intake: o.intake, dlq: r.dlq}
	view.upkeep = &upkeep{runControl: control, pipeline: r.upkeep.pipeline, notebook: o.notebook, writeFailed: r.upkeep.writeFailed}
	return op(ContextWithEnv(ctx, view.env), view)
}
