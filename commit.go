package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
)

// A committer saves the positions that the ledger releases. Nothing else
// writes to the checkpoint store.
type committer struct {
	run    *run
	loaded Checkpoint // as the run found it
	moved  signal

	saving  chan struct{} // a lock that keeps saves in order, and can be given up on
	saved   Checkpoint
	claimed atomic.Bool
	server  string // the instance of the store's server that the checkpoint was loaded from

	mu   sync.Mutex
	want Checkpoint
}

// loadCheckpoint also gives the run its epoch.
func loadCheckpoint(ctx context.Context, r *run) (*committer, error) {
	c := &committer{run: r, moved: newSignal(), saving: make(chan struct{}, 1)}
	err := r.retry(ctx, r.policies[StageCheckpoint], func(ctx context.Context) (err error) {
		if c.server, err = r.storeServer(ctx); err != nil {
			return err
		}
		if c.saved, err = r.checkpoints.Load(ctx, r.env.Job); errors.Is(err, ErrNoCheckpoint) {
			c.saved, err = Checkpoint{}, nil
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	destination := destinationOf(r.sink)
	if err := c.saved.checkDestination(destination); err != nil {
		return nil, &Error{Job: r.env.Job, Stage: StageSink, Attempts: 1, Err: err}
	}
	c.loaded = c.saved
	if c.saved.Position == "" && r.shared == nil {
		_, hasNoStore := r.checkpoints.(*lastCheckpoint)
		r.env.Logger.InfoContext(ctx, "starting without a checkpoint", "from_beginning", c.saved.FromBeginning, "has_checkpoint_store", !hasNoStore)
	}
	r.contact.noteCheckpoint(c.saved)
	r.pipeline.lastEpoch = max(r.pipeline.lastEpoch, c.saved.Epoch)
	if r.epoch = r.pipeline.nextEpoch(); r.tenure != nil {
		if r.epoch = r.tenure.Epoch; r.epoch <= c.saved.Epoch { // The next lease will be above it.
			return nil, &Error{Job: r.env.Job, Stage: StageCheckpoint, Attempts: 1, Err: ErrFenced}
		}
	}
	r.pipeline.lastEpoch = r.epoch
	c.want = c.saved
	c.want.Job, c.want.Epoch = r.env.Job, r.epoch
	if destination.Instance != "" || destination.Name != c.saved.Destination.Name {
		c.want.Destination = destination
	}
	if len(c.saved.layoutWarnings(destination)) > 0 {
		c.want.Destination.Layout = c.saved.Destination.Layout // The warning must outlast this run.
	}
	if c.want.Position == "" {
		c.want.Lineage = r.epoch
	}
	if c.saved.wasResetByHand() {
		c.want.ResetID, c.want.Fingerprint = r.epoch, ""
	}
	if r.monitor.loaded(c.saved.Position, r.epoch); r.tenure != nil {
		return c, c.claim(ctx)
	}
	return c, nil
}

// wasResetByHand reports whether the position was cleared since a run last saved the
// checkpoint. A run that ends within its first page leaves no such sign.
func (c Checkpoint) wasResetByHand() bool {
	return c.Position == "" && (c.Fingerprint != "" || c.FromBeginning && c.ResetID == 0)
}

// startOver notes that the feed will be read from its start again.
func (c *Checkpoint) startOver() {
	c.Lineage = max(time.Now().UnixMicro(), c.Lineage+1)
	c.ResetID = c.Lineage
}

// claim saves the checkpoint under the run's epoch, which turns away an earlier
// run. Without a lease nothing is saved before the source has answered, so that a run
// which is given the wrong source leaves a healthy one alone.
func (c *committer) claim(ctx context.Context) error {
	c.claimed.Store(true)
	return c.save(ctx)
}

func (c *committer) current() Checkpoint {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.want
}

// adopt ties the checkpoint to the source. If the job is resuming from a
// position, that must be the source which the position came from.
func (c *committer) adopt(ctx context.Context, id Identity, resuming bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.want.fits(ctx, id); err != nil {
		if resuming {
			return err
		}
		c.want.startOver()
	}
	c.want.Feed, c.want.Instance = id.Feed, id.Instance
	return nil
}

func (c Checkpoint) fits(ctx context.Context, id Identity) error {
	remedy := "reset the checkpoint, or let the job start over with " + errs.SettingName(ctx, "WithStartOver")
	switch {
	case c.Feed != "" && c.Feed != id.Feed:
		return fmt.Errorf("%w: it was made for %q, and the source is %q; %s", ErrSourceChanged, c.Feed, id.Feed, remedy)
	case c.Instance != "" && id.Instance != "" && c.Instance != id.Instance:
		return fmt.Errorf("%w: %s was created anew; %s", ErrSourceReset, cmp.Or(id.Database, id.Feed), remedy)
	}
	return nil
}

// checkSource returns an error if the source is not the one that a checkpoint was made for.
// A [Rereader] allows a second feed, so it is also asked whether it accepts the position.
func (c *config) checkSource(ctx context.Context, saved Checkpoint) error {
	if identifier, ok := optional.As[Identifier](c.source); ok {
		identity, err := identifier.Identify(ctx)
		if err != nil {
			return err
		}
		if err := saved.fits(ctx, identity); err != nil {
			return err
		}
	}
	if c.rereader == nil || saved.Position == "" {
		return nil
	}
	feed, err := c.source.Open(ctx, OpenRequest{Position: saved.Position, Fingerprint: saved.Fingerprint, PageBytes: 1})
	if err != nil {
		return err
	}
	return feed.Close()
}

func isOtherSource(err error) bool {
	return errors.Is(err, ErrSourceReset) || errors.Is(err, ErrSourceChanged)
}

// advance notes that every change up to the point is done.
func (c *committer) advance(point resumePoint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if point.position == c.want.Position && point.fingerprint == c.want.Fingerprint {
		return
	}
	c.want.Position, c.want.Fingerprint = point.position, point.fingerprint
	c.want.FromBeginning = false
	c.moved.raise()
}

func (c *committer) rewind() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.want.Position, c.want.Fingerprint = "", ""
	c.want.FromBeginning = true
	c.want.Feed, c.want.Instance = "", "" // Or adopt would start over again, after this was saved.
	c.want.startOver()
}

// keepSaving saves at most once an interval, and a last time when done is closed.
func (c *committer) keepSaving(ctx context.Context, done <-chan struct{}) error {
	for {
		select {
		case <-done:
			return c.save(ctx)
		case <-c.moved:
		}
		if err := c.save(ctx); err != nil {
			return err
		}
		sleep(ctx, c.run.checkpointInterval, done)
	}
}

// save stores the checkpoint if it has changed.
func (c *committer) save(ctx context.Context) (err error) {
	r := c.run
	if err := send(ctx, c.saving, struct{}{}); err != nil {
		return &Error{Job: r.env.Job, Stage: StageCheckpoint, Err: err}
	}
	defer func() { <-c.saving }()
	if r.env.DryRun || !c.claimed.Load() || c.current() == c.saved {
		return nil
	}
	ctx, span := r.startSpan(ctx, StageCheckpoint)
	defer func() { endSpan(span, 0, err) }()

	var server string
	err = r.retry(ctx, r.policies[StageCheckpoint], func(ctx context.Context) (err error) {
		server, err = r.storeServer(ctx)
		if err != nil || server != c.server {
			return err
		}
		want, began := c.current(), time.Now()
		stamped := want
		stamped.SavedAt = began
		if err := r.checkpoints.Save(ctx, stamped); err != nil {
			return err
		}
		c.saved = want
		r.monitor.saved(ctx, want.Position, time.Since(began))
		return nil
	})
	if err == nil && server != c.server {
		return &Error{Job: r.env.Job, Stage: StageCheckpoint, Attempts: 1, Err: errStoreRestarted}
	}
	return err
}

// errStoreRestarted ends a run, which another follows unless the pipeline is stopping.
var errStoreRestarted = Transient(errors.New("the store's server has restarted or failed over, so the changes since the last checkpoint will be delivered again"))

// storeServer returns the instance of the checkpoint store's server, or "" if it cannot tell.
func (c *config) storeServer(ctx context.Context) (string, error) {
	if identifier, ok := optional.As[ServerIdentifier](c.checkpoints); ok {
		return identifier.ServerInstance(ctx)
	}
	return "", nil
}

// lastCheckpoint is the store of a pipeline that was given none. Only the
// committer of the current run uses it.
type lastCheckpoint struct{ saved Checkpoint }

func (s *lastCheckpoint) Load(context.Context, string) (Checkpoint, error) { return s.saved, nil }

func (s *lastCheckpoint) Save(_ context.Context, c Checkpoint) error {
	s.saved = c
	return nil
}
