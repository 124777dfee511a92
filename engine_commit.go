package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
)

// errStoreRestarted ends a run. Another run follows, unless the pipeline is stopping.
var errStoreRestarted = Transient(errors.New(
	"the store's server has restarted or failed over, so the changes since the last checkpoint will be delivered again"))

// An epochClock numbers the runs of a pipeline. Only the current run uses it.
type epochClock struct{ last int64 }

// next goes by the time, which keeps epochs rising even when the stored one is lost.
func (c *epochClock) next() int64 { return max(time.Now().UnixMicro(), c.last+1) }

// A committer saves the positions that the ledger releases. Nothing else
// writes to the checkpoint store. The committer of one origin leaves the saving to the job's.
type committer struct {
	*runControl
	epochs  *epochClock
	origins *originBook // set in the committer of a job with many origins
	origin  *origin     // set in the committer of one origin

	moved     flow.Signal
	isClaimed atomic.Bool
	server    string // the instance of the store's server that the checkpoint was loaded from

	saveLock chan struct{} // keeps saves in order; unlike a mutex, waiting for it can be canceled
	saved    Checkpoint
	progress *progressWriter // nil unless the sink is to be told of each position

	mu   sync.Mutex
	next Checkpoint // what the next save stores
}

// load returns the stored checkpoint, and gives the run its epoch. That is leaseEpoch,
// unless leaseEpoch is 0 because the run has no lease.
func (c *committer) load(ctx context.Context, leaseEpoch int64) (saved Checkpoint, err error) {
	cfg := c.cfg
	err = c.retry(ctx, cfg.policies[StageCheckpoint], func(ctx context.Context) (err error) {
		c.server, err = as[ServerIdentifier](cfg.checkpoints).ServerInstance(ctx)
		if err != nil {
			return err
		}
		saved, err = cfg.loadCheckpoint(ctx)
		return err
	})
	if err != nil {
		return saved, err
	}
	if err := cfg.checkKindOfCheckpoint(saved); err != nil {
		return saved, cfg.stageError(StageSource, err)
	}
	destination := as[DestinationIdentifier](cfg.sink).Destination()
	if err := saved.checkDestination(destination); err != nil {
		return saved, cfg.stageError(StageSink, err)
	}
	position, err := c.startPosition(ctx, saved)
	if err != nil {
		return saved, err
	}
	if position == "" && cfg.shared == nil {
		cfg.env.Logger.InfoContext(ctx, "starting without a checkpoint",
			"was_reset", saved.FromBeginning, "has_checkpoint_store", cfg.hasCheckpointStore())
	}
	cfg.contact.noteCheckpoint(saved)

	c.epochs.last = max(c.epochs.last, saved.Epoch)
	epoch := cmp.Or(leaseEpoch, c.epochs.next())
	if leaseEpoch != 0 && leaseEpoch <= saved.Epoch { // The next lease will be above the saved epoch.
		return saved, cfg.stageError(StageCheckpoint, ErrFenced)
	}
	c.epochs.last = epoch
	c.saved = saved
	c.next = saved.forRun(cfg.checkpointName(), epoch, destination)
	c.next.Position = position
	c.monitor.noteCheckpointLoaded(position, epoch)
	return saved, nil
}

// startPosition returns the checkpoint's position or, for a job that has never saved a
// checkpoint, the sequence up to which another program has filled the sink.
func (c *committer) startPosition(ctx context.Context, saved Checkpoint) (position string, err error) {
	cfg := c.cfg
	if cfg.progress == nil || saved != (Checkpoint{}) {
		return saved.Position, nil
	}
	err = c.retry(ctx, cfg.policies[StageSink], func(ctx context.Context) (err error) {
		position, err = cfg.progress.LoadProgress(ctx)
		return err
	})
	if err == nil && position != "" {
		cfg.env.Logger.InfoContext(ctx, "taking over from the progress that the sink has recorded", "position", position)
	}
	return position, err
}

// claim saves the checkpoint under the run's epoch, which fences off any earlier run.
// Without a lease nothing is saved before the source has answered, so that a run which is
// given the wrong source leaves a healthy run alone.
func (c *committer) claim(ctx context.Context) error {
	c.isClaimed.Store(true)
	return c.save(ctx)
}

// current returns the checkpoint as the next save would store it.
func (c *committer) current() Checkpoint {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.next
}

// unlock ends an edit of the checkpoint, and passes that of an origin on to the job's committer.
func (c *committer) unlock() {
	if c.origin != nil {
		c.origin.publish(c.next)
	}
	c.mu.Unlock()
}

// setSource ties the checkpoint to the source. If the job is resuming from a
// position, that must be the source which the position came from.
func (c *committer) setSource(ctx context.Context, id Identity, isResuming bool) error {
	c.mu.Lock()
	defer c.unlock()
	if err := c.next.checkIdentity(ctx, id); err != nil {
		if isResuming {
			return err
		}
		c.next.beginGeneration()
	}
	c.next.Feed = id.Feed
	c.next.Instance = id.Instance
	return nil
}

// advance notes that every change up to the point is done.
func (c *committer) advance(point resumePoint) {
	c.mu.Lock()
	defer c.unlock()
	if point.position == c.next.Position && point.fingerprint == c.next.Fingerprint {
		return
	}
	c.next.Position = point.position
	c.next.Fingerprint = point.fingerprint
	c.next.FromBeginning = false
	c.moved.Raise()
}

// setFeed lets the position stand for a feed that differs only in its filter.
func (c *committer) setFeed(feed string) {
	c.mu.Lock()
	defer c.unlock()
	c.next.Feed = feed
}

func (c *committer) setInstance(instance string) {
	c.mu.Lock()
	defer c.unlock()
	c.next.Instance = instance
}

// setNotes replaces the checkpoint's notes.
func (c *committer) setNotes(text string) {
	c.mu.Lock()
	defer c.unlock()
	if text != c.next.Notes && c.isClaimed.Load() {
		c.moved.Raise()
	}
	c.next.Notes = text
}

// rewind moves the checkpoint to the beginning of the feed.
func (c *committer) rewind() {
	c.mu.Lock()
	defer c.unlock()
	c.next.Position, c.next.Fingerprint = "", ""
	c.next.FromBeginning = true
	c.next.Feed, c.next.Instance = "", "" // Otherwise setSource would begin another generation after this one was saved.
	c.next.beginGeneration()
}

// keepSaving keeps the checkpoint current, and the sink's record of progress behind it, until done is closed.
func (c *committer) keepSaving(ctx context.Context, done <-chan struct{}) error {
	if c.progress == nil {
		return c.saveEachMove(ctx, done)
	}
	lastSaved := make(chan struct{})
	var progressErr error
	var writer sync.WaitGroup
	writer.Go(func() {
		if progressErr = c.progress.keepWriting(ctx, lastSaved); progressErr != nil {
			c.halt(progressErr)
		}
	})
	err := c.saveEachMove(ctx, done)
	close(lastSaved)
	writer.Wait()
	return cmp.Or(err, progressErr)
}

// saveEachMove saves at most once an interval, and a last time when done is closed.
func (c *committer) saveEachMove(ctx context.Context, done <-chan struct{}) error {
	for {
		select {
		case <-done:
			return c.save(ctx)
		case <-c.moved:
		}
		if err := c.save(ctx); err != nil {
			return err
		}
		flow.Sleep(ctx, c.cfg.checkpointInterval, done)
	}
}

// save stores the checkpoint if it has changed.
func (c *committer) save(ctx context.Context) (err error) {
	if c.origin != nil {
		return c.origin.book.committer.save(ctx)
	}
	cfg := c.cfg
	if err := flow.Send(ctx, c.saveLock, struct{}{}); err != nil {
		return &Error{Job: cfg.env.Job, Stage: StageCheckpoint, Err: err}
	}
	defer func() { <-c.saveLock }()
	if cfg.env.DryRun || !c.isClaimed.Load() || c.current() == c.saved && c.origins.countUnsaved() == 0 {
		return nil
	}
	ctx, span := c.monitor.startSpan(ctx, StageCheckpoint)
	defer func() { endSpan(span, 0, err) }()

	var server string
	err = c.retry(ctx, cfg.policies[StageCheckpoint], func(ctx context.Context) (err error) {
		server, err = as[ServerIdentifier](cfg.checkpoints).ServerInstance(ctx)
		if err != nil || server != c.server {
			return err
		}
		next := c.current()
		stamped := next
		stamped.SavedAt = time.Now()
		if err := c.store(ctx, stamped); err != nil {
			return err
		}
		c.saved = next
		if c.progress != nil {
			c.progress.noteSaved(next.Position)
		}
		c.monitor.noteCheckpointSaved(ctx, next.Position, time.Since(stamped.SavedAt))
		return nil
	})
	if err == nil && server != c.server {
		return cfg.stageError(StageCheckpoint, errStoreRestarted)
	}
	return err
}

func (c *committer) store(ctx context.Context, next Checkpoint) error {
	if err := layoutsOf(c.cfg).checkPartExists(ctx); err != nil {
		return err
	}
	if c.origins != nil {
		return c.origins.save(ctx, next)
	}
	return c.cfg.checkpoints.Save(ctx, next)
}

// forRun returns the checkpoint that a run begins with, given that it has loaded c.
func (c Checkpoint) forRun(job string, epoch int64, destination Destination) Checkpoint {
	next := c
	next.Job = job
	next.Epoch = epoch
	if destination.Instance != "" || destination.Name != c.Destination.Name {
		next.Destination = destination
	}
	if len(c.layoutWarnings(destination)) > 0 {
		next.Destination.Layout = c.Destination.Layout // The warning must outlast this run.
	}
	if c.Position == "" {
		next.Lineage = epoch
	}
	// A run that ends within its first page also saves no position, but leaves neither of these signs.
	wasResetByHand := c.Position == "" && (c.Fingerprint != "" || c.FromBeginning && c.ResetID == 0)
	if wasResetByHand {
		next.ResetID = epoch
		next.Fingerprint = ""
	}
	return next
}

// beginGeneration notes that the feed will be read from its start again.
func (c *Checkpoint) beginGeneration() {
	c.Lineage = max(time.Now().UnixMicro(), c.Lineage+1)
	c.ResetID = c.Lineage
}

// checkIdentity returns an error if the checkpoint was made for a source with another identity.
func (c Checkpoint) checkIdentity(ctx context.Context, id Identity) error {
	remedy := errs.ResetRemedy(ctx, EnvFrom(ctx).ManyOrigins)
	switch {
	case c.Feed != "" && c.Feed != id.Feed:
		return fmt.Errorf("%w: it was made for %q, and the source is %q; %s", ErrSourceChanged, c.Feed, id.Feed, remedy)
	case c.Instance == deletedInstance, c.Instance != "" && id.Instance != "" && c.Instance != id.Instance:
		return fmt.Errorf("%w: %s was created anew; %s", ErrSourceReset, cmp.Or(id.Database, id.Feed), remedy)
	}
	return nil
}

// checkSource returns an error if the checkpoint was made for another source. A [Rereader]
// allows a second feed, so it is also asked whether it accepts the position.
func (c Checkpoint) checkSource(ctx context.Context, cfg *config) error {
	if err := cfg.checkKindOfCheckpoint(c); err != nil || cfg.multi != nil { // Each origin has a checkpoint of its own.
		return err
	}
	source := cfg.source
	if identifier, ok := optional.As[Identifier](source); ok {
		identity, err := identifier.Identify(ctx)
		if err != nil {
			return err
		}
		if cfg.isFilterChange(c.Feed, identity.Feed) {
			c.Feed = identity.Feed
		}
		if err := c.checkIdentity(ctx, identity); err != nil {
			return err
		}
	}
	if cfg.rereader == nil || c.Position == "" {
		return nil
	}
	feed, err := source.Open(ctx, OpenRequest{Position: c.Position, Fingerprint: c.Fingerprint, PageBytes: 1})
	if err != nil {
		return err
	}
	return feed.Close()
}

func isOtherSource(err error) bool {
	return errors.Is(err, ErrSourceReset) || errors.Is(err, ErrSourceChanged)
}

// checkDestination returns an error if the checkpoint has passed documents that went to
// an earlier instance of the destination.
func (c Checkpoint) checkDestination(current Destination) error {
	saved := c.Destination
	isComparable := saved.Name == current.Name && saved.Instance != "" && current.Instance != ""
	if c.Position == "" || !isComparable || saved.Instance == current.Instance {
		return nil
	}
	return fmt.Errorf("%w: %s was deleted and created again, and lacks the earlier documents; reset the checkpoint to deliver them again",
		ErrDestinationReset, current.Name)
}

// layoutWarnings returns a warning if the checkpoint has passed documents that were placed
// by another layout of the destination.
func (c Checkpoint) layoutWarnings(current Destination) []string {
	saved := c.Destination
	isComparable := saved.Name == current.Name && saved.Layout != "" && current.Layout != ""
	if c.Position == "" || !isComparable || saved.Layout == current.Layout {
		return nil
	}
	return []string{fmt.Sprintf("%s had %s and now has %s, so a reader can get a document's older changes after its newer ones; "+
		"create it anew, and reset the checkpoint", current.Name, saved.Layout, current.Layout)}
}

// defaultStore is the checkpoint store of a pipeline that was given none. Only the
// committer of the current run uses it.
type defaultStore struct{ saved Checkpoint }

func (s *defaultStore) Load(context.Context, string) (Checkpoint, error) { return s.saved, nil }

func (s *defaultStore) Save(_ context.Context, c Checkpoint) error {
	s.saved = c
	return nil
}
