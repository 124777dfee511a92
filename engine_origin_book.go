package couchflow

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"
)

// originsPerCall is the most checkpoints of origins that one call of the store lists or saves.
const originsPerCall = 1000

// An originRecord is what a run keeps of each origin, also of an idle one, so it must stay small.
// The book's lock guards it.
type originRecord struct {
	name    string
	mark    OriginMark // of the checkpoint's position
	backlog int64
	problem *originProblem // nil unless the origin is failing or deleted

	isBehind bool
	isStored bool // the store has, or is about to get, a checkpoint of the origin
	isDirty  bool // the record is in the book's dirty list
	// unsaved is the origin's latest checkpoint, until the store is known to have that.
	unsaved *OriginCheckpoint

	open    *origin       // nil while nothing uses the origin
	loading chan struct{} // set while the checkpoint is being loaded, and closed afterwards

	visitState
}

// An originProblem says why an origin is failing, or counts as deleted.
type originProblem struct {
	state OriginState
	cause error
	since time.Time
}

func (rec *originRecord) state() OriginState {
	switch {
	case rec.problem != nil:
		return rec.problem.state
	case rec.isBehind:
		return OriginBehind
	}
	return OriginCurrent
}

// An originBook has a record of each origin that a run reads. It loads an origin's checkpoint when
// the origin is used, and hands the committer those that have changed. It is safe for concurrent use.
//
// Whoever holds its lock calls neither a committer, nor a notebook, nor the monitor.
type originBook struct {
	*runControl
	committer *committer // the job's
	intake    *intake    // the job's
	pool      *originPool
	agenda    *agenda
	// isFresh is set if the job's own checkpoint has no position, so that any checkpoints of origins are left over.
	isFresh bool

	mu         sync.Mutex
	records    map[string]*originRecord
	dirty      []*originRecord // their unsaved checkpoints have yet to be handed to the committer
	dirtySince time.Time
	summary    OriginSummary
	failing    map[string]*originRecord
}

func newOriginBook(r *run) *originBook {
	b := &originBook{
		runControl: r.runControl, committer: r.committer, intake: r.intake, agenda: newAgenda(r.notebook),
		records: map[string]*originRecord{}, failing: map[string]*originRecord{},
	}
	b.pool = newOriginPool(b)
	return b
}

// load makes a record of each stored origin. saved is the job's own checkpoint.
func (b *originBook) load(ctx context.Context, saved Checkpoint) error {
	defer b.agenda.publish()
	b.isFresh = saved.Position == ""
	if b.isFresh {
		return nil
	}
	return b.eachStoredOrigin(ctx, b.takeStored)
}

func (b *originBook) takeStored(c OriginCheckpoint) {
	if b.cfg.readsOrigin(c.Origin) {
		b.addStored(c)
		b.agenda.load(c)
	}
}

func (c *runControl) listOrigins(ctx context.Context, q OriginQuery) (stored []OriginCheckpoint, err error) {
	err = c.retry(ctx, c.cfg.policies[StageCheckpoint], func(ctx context.Context) (err error) {
		stored, err = c.cfg.originStore.ListOrigins(ctx, q)
		return err
	})
	return stored, err
}

func (b *originBook) addStored(c OriginCheckpoint) {
	b.mu.Lock()
	defer b.mu.Unlock()
	rec := &originRecord{name: c.Origin, mark: c.Mark, backlog: c.Backlog, isBehind: c.State != OriginCurrent, isStored: true}
	if c.State == OriginFailing || c.State == OriginDeleted {
		rec.problem = &originProblem{state: c.State, cause: errors.New(c.Problem), since: c.ProblemSince}
	}
	b.addLocked(rec)
}

func (b *originBook) addLocked(rec *originRecord) {
	b.records[rec.name] = rec
	b.countLocked(rec, 1)
}

// begin gives the job's own checkpoint its position, once the source has answered.
func (b *originBook) begin(ctx context.Context) error {
	if b.isFresh && !b.cfg.env.DryRun {
		kept, err := b.resetOrigins(ctx, b.committer.current())
		if err != nil {
			return err
		}
		for _, c := range kept {
			b.takeStored(c)
		}
		b.agenda.publish()
	}
	b.committer.advance(resumePoint{position: b.cfg.originsPosition()})
	return nil
}

// countLocked adds a record to the summary, or with a sign of -1 takes it out.
func (b *originBook) countLocked(rec *originRecord, sign int) {
	if sign > 0 && rec.state() == OriginFailing {
		b.failing[rec.name] = rec
	} else {
		delete(b.failing, rec.name)
	}
	*b.summary.countOf(rec.state()) += sign
	b.summary.Backlog += int64(sign) * rec.backlog
}

// editLocked changes a record's state, backlog or mark. Only an open origin has its checkpoint at
// hand, so that of any other is saved at its next visit.
func (b *originBook) editLocked(rec *originRecord, change func()) {
	b.countLocked(rec, -1)
	change()
	b.countLocked(rec, 1)
	if rec.open != nil {
		rec.open.publishLocked(rec.open.published.Checkpoint)
	}
}

// checkpointWith returns what is stored for the origin, given its position and notes.
func (rec *originRecord) checkpointWith(c Checkpoint) OriginCheckpoint {
	whole := OriginCheckpoint{Origin: rec.name, Checkpoint: c, Mark: rec.mark, State: rec.state(), Backlog: rec.backlog}
	if rec.problem != nil {
		whole.Problem = rec.problem.cause.Error()
		whole.ProblemSince = rec.problem.since
	}
	return whole
}

// publishLocked makes c the origin's checkpoint, which the next save stores.
func (b *originBook) publishLocked(rec *originRecord, c OriginCheckpoint) {
	rec.unsaved = &c
	rec.isStored = true
	if rec.isDirty || b.cfg.env.DryRun {
		return
	}
	rec.isDirty = true
	b.dirty = append(b.dirty, rec)
	b.dirtySince = earliest(b.dirtySince, time.Now())
	b.committer.moved.Raise()
}

// countUnsaved returns how many origins have changed since they were saved. The book may be nil.
func (b *originBook) countUnsaved() int {
	if b == nil {
		return 0
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.dirty)
}

// save stores the job's own checkpoint, with those of the origins that have changed. The caller has the committer's saveLock.
func (b *originBook) save(ctx context.Context, own Checkpoint) error {
	startedAt := time.Now()
	for left := b.countUnsaved(); ; left -= originsPerCall {
		if err := b.saveLeading(ctx, own); err != nil {
			return err
		}
		if left <= originsPerCall {
			break
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dirtySince = startedAt
	if len(b.dirty) == 0 {
		b.dirty = nil
		b.dirtySince = time.Time{}
	}
	return nil
}

func (b *originBook) saveLeading(ctx context.Context, own Checkpoint) error {
	b.mu.Lock()
	n := min(len(b.dirty), originsPerCall)
	taken := make([]*OriginCheckpoint, n)
	stamped := make([]OriginCheckpoint, n)
	for i, rec := range b.dirty[:n] {
		taken[i] = rec.unsaved
		stamped[i] = *rec.unsaved
		stamped[i].Job = b.cfg.env.Job
		stamped[i].SavedAt = own.SavedAt
	}
	b.mu.Unlock()

	if err := b.cfg.originStore.SaveWithOrigins(ctx, own, stamped); err != nil {
		return err
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	saved := b.dirty[:n]
	b.dirty = b.dirty[n:]
	for i, rec := range saved {
		if rec.unsaved == taken[i] {
			rec.unsaved = nil
			rec.isDirty = false
		} else {
			b.dirty = append(b.dirty, rec)
			b.committer.moved.Raise()
		}
	}
	return nil
}

// open returns the origin, which the caller must release. Its error wraps errNotSelected if the
// source does not select the origin.
func (b *originBook) open(ctx context.Context, rec *originRecord) (*origin, error) {
	b.mu.Lock()
	for rec.loading != nil {
		loading := rec.loading
		b.mu.Unlock()
		select {
		case <-loading:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		b.mu.Lock()
	}
	if o := rec.open; o != nil {
		o.users++
		b.mu.Unlock()
		return o, nil
	}
	rec.loading = make(chan struct{})
	b.mu.Unlock()

	o, err := b.newOrigin(ctx, rec)

	b.mu.Lock()
	defer b.mu.Unlock()
	close(rec.loading)
	rec.loading = nil
	rec.open = o
	return o, err
}

// checkpointOf returns the latest checkpoint of an origin that is not open.
func (b *originBook) checkpointOf(ctx context.Context, rec *originRecord) (OriginCheckpoint, error) {
	b.mu.Lock()
	unsaved, isStored := rec.unsaved, rec.isStored
	b.mu.Unlock()
	switch {
	case unsaved != nil:
		return *unsaved, nil
	case !isStored:
		return OriginCheckpoint{}, nil
	}
	stored, err := b.listOrigins(ctx, OriginQuery{Job: b.cfg.env.Job, Origin: rec.name})
	if err != nil || len(stored) == 0 {
		return OriginCheckpoint{}, err
	}
	return stored[0], nil
}

// selectRecord returns the record of an origin that a caller has named, and adds it if the source has yet to name it.
func (b *originBook) selectRecord(name string) (*originRecord, error) {
	if !b.cfg.readsOrigin(name) {
		return nil, errors.New("it belongs to another part of the job")
	}
	if _, err := b.cfg.multi.SourceOf(name); err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.records[name] == nil {
		b.addLocked(&originRecord{name: name, isBehind: true})
	}
	return b.records[name], nil
}

// stateOf returns the state of an origin, which is empty if the run does not know the origin.
func (b *originBook) stateOf(name string) OriginState {
	b.mu.Lock()
	defer b.mu.Unlock()
	if rec := b.records[name]; rec != nil {
		return rec.state()
	}
	return ""
}

// names returns the names of all the origins, in order.
func (b *originBook) names() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Sorted(maps.Keys(b.records))
}
