package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// deletedInstance replaces the Instance in the checkpoint of an origin that the server has deleted.
// A database that returns under the same name is then known to be another.
const deletedInstance = "(deleted)"

var errNotSelected = Fatal(errors.New("the job no longer selects the database"))

// An origin is one origin of a [MultiSource] while it is in use: by a visit, by pages in flight or
// by an operation. It has the pieces that a job of that one database would have.
type origin struct {
	book      *originBook
	record    *originRecord
	cfg       *config
	committer *committer
	notebook  *notebook
	intake    *intake
	share     *budget // counts the pages from the origin's feed
	reader    *reader // only a visit uses it

	// isHalted is set while the origin's unfinished changes are dropped, and until its next visit.
	isHalted atomic.Bool
	// hadProblem is set if the origin was failing when its latest visit began.
	hadProblem atomic.Bool

	// The book's lock guards these.
	users     int
	feedPages int // submitted, and not yet done or dropped
	pauses    int // no visit begins unless this is 0
	// mustSettle is set if the next visit must wait until feedPages is 0.
	mustSettle bool
	published  OriginCheckpoint

	// These belong to the scheduler.
	ledger      ledger // has a stub for each of the origin's pages
	admitted    int    // the number of unfinished pages from the feed
	haltCause   error
	lastRetryAt time.Time
}

// newOrigin loads an origin's checkpoint, and builds its pieces.
func (b *originBook) newOrigin(ctx context.Context, rec *originRecord) (*origin, error) {
	saved, err := b.checkpointOf(ctx, rec)
	if err != nil {
		return nil, err
	}
	cfg, err := b.cfg.forOrigin(rec.name)
	if err != nil {
		b.noteUnselected(rec, saved)
		return nil, fmt.Errorf("%w: %w", errNotSelected, err)
	}
	b.restoreProblem(rec, &saved)
	o := &origin{book: b, record: rec, cfg: cfg, share: b.intake.budget.newShare(), users: 1, published: saved}
	o.intake = b.intake.forOrigin(o)
	o.committer = &committer{runControl: b.withConfig(cfg), origin: o, next: saved.forOrigin(b.committer.current())}
	o.notebook = &notebook{cfg: cfg, monitor: b.monitor.forOrigin(), committer: o.committer, agenda: b.agenda}
	if err := o.notebook.openOrigin(saved.Checkpoint); err != nil {
		return nil, cfg.stageError(StageCheckpoint, fmt.Errorf("the origin %.200q: %w", rec.name, err))
	}
	return o, nil
}

// restoreProblem gives a loaded checkpoint the record's problem, which the store may have shortened
// or rounded. Otherwise each attempt at a failing origin would be saved as a change.
func (b *originBook) restoreProblem(rec *originRecord, saved *OriginCheckpoint) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if known := rec.checkpointWith(saved.Checkpoint); known.State == saved.State {
		saved.Problem, saved.ProblemSince = known.Problem, known.ProblemSince
	}
}

// noteUnselected records that the source no longer selects an origin, which keeps its position.
func (b *originBook) noteUnselected(rec *originRecord, saved OriginCheckpoint) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if rec.state() == OriginDeleted {
		return
	}
	b.editLocked(rec, func() {
		rec.problem = &originProblem{state: OriginDeleted, cause: errNotSelected, since: time.Now().UTC()}
		rec.backlog = 0
	})
	b.publishLocked(rec, rec.checkpointWith(saved.Checkpoint))
}

// forOrigin returns the checkpoint that an origin's committer begins with, given the job's own.
func (c OriginCheckpoint) forOrigin(own Checkpoint) Checkpoint {
	next := c.Checkpoint
	next.ResetID = cmp.Or(next.ResetID, own.ResetID)
	if next.Position == "" {
		next.Lineage = max(next.Lineage, own.Epoch)
	}
	return next
}

// publish takes each new state of the origin's committer.
func (o *origin) publish(c Checkpoint) {
	o.book.mu.Lock()
	defer o.book.mu.Unlock()
	if c.Position != o.published.Position {
		o.record.mark = OriginMark{}
	}
	o.publishLocked(c)
}

func (o *origin) publishLocked(c Checkpoint) {
	if next := o.record.checkpointWith(c); next != o.published {
		o.published = next
		o.book.publishLocked(o.record, next)
	}
}

func (o *origin) release() {
	o.book.mu.Lock()
	defer o.book.mu.Unlock()
	o.releaseLocked()
}

func (o *origin) releaseLocked() {
	o.users--
	if o.users == 0 {
		o.record.open = nil
	}
}

// overhead returns what each page counts against the budget for the origin itself. A tiny budget must still leave room for pages.
func (o *origin) overhead() int { return min(originOverhead, o.share.pageBytes) }

// holdPage keeps the origin open for a page that is about to be submitted.
func (o *origin) holdPage(p *page) {
	if p.request == nil {
		o.share.charge(p.size)
	}
	b := o.book
	b.mu.Lock()
	defer b.mu.Unlock()
	o.users++
	if p.request != nil {
		return
	}
	o.feedPages++
	if p.open > 0 {
		b.editLocked(o.record, func() { o.record.isBehind = true })
	}
}

// releasePage ends what holdPage began. safe is what the origin's ledger has released with the page, and may be zero.
func (o *origin) releasePage(p *page, safe resumePoint) {
	if p.request != nil {
		o.release()
		return
	}
	hasMoved := safe.position != "" && safe.position != o.committer.current().Position
	if safe.position != "" {
		o.committer.advance(safe)
		o.notebook.noteCaughtUp(safe.caughtUpAt)
	}
	o.share.release(p.size)

	b := o.book
	b.mu.Lock()
	defer b.mu.Unlock()
	o.feedPages--
	if safe.end.visit != 0 {
		b.pool.noteDoneLocked(o, safe.end, hasMoved)
	}
	o.releaseLocked()
	b.pool.noteSettlingLocked()
}

// wasDeleted reports whether the server has said that the origin was deleted, since it was last read from its beginning.
func (o *origin) wasDeleted() bool { return o.committer.current().Instance == deletedInstance }

// restart makes the job read the origin from its beginning. The changes that were read get
// the drain timeout to be delivered first.
func (o *origin) restart(ctx context.Context) error {
	pool := o.book.pool
	resume := pool.pause(o)
	defer resume()
	draining, cancel := context.WithTimeout(ctx, o.cfg.drainTimeout)
	defer cancel()
	if pool.awaitSettled(draining, o) != nil {
		if err := flow.Send(ctx, o.intake.drops, o); err != nil {
			return err
		}
		if err := pool.awaitSettled(ctx, o); err != nil {
			return err
		}
	}
	o.committer.rewind()
	pool.noteRestarted(o)
	return o.committer.save(ctx)
}
