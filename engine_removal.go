package couchflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	// removalGrace is how long the documents of a vanished origin stay, while others may follow it.
	removalGrace = 10 * time.Second
	// The removal is withheld if, within vanishWindow, all of several origins vanish, or at least
	// manyVanished that are more than a tenth.
	vanishWindow = time.Hour
	manyVanished = 5
)

var errAwaitsRemoval = Fatal(errors.New("the database was created anew, and will be read once its former documents are removed"))

// A removalNote says that the sink has documents of an origin that was deleted, or created anew.
type removalNote struct {
	SeenAt time.Time `json:"seen_at"`
	// Lineage and Instance are those of the checkpoint at that time.
	Lineage  int64  `json:"lineage"`
	Instance string `json:"instance,omitempty"`
	// IsWithheld is set if too many origins may have vanished with it, and IsConfirmed once nothing may withhold the removal.
	IsWithheld  bool `json:"withheld,omitempty"`
	IsConfirmed bool `json:"confirmed,omitempty"`
}

func (c *config) validateRemoval() {
	if !c.removesDeleted || c.source == nil || c.sink == nil {
		return
	}
	const option = "WithRemoveDeletedOrigins"
	targets, _ := targetsOf(c.sink, "the sink")
	c.require(c.multi != nil, option, "the job reads a single database")
	c.require(len(targets) > 0, option, "the sink cannot list its documents, so those of a deleted database cannot be found")
}

// noteVanished calls for the removal of what was read under the checkpoint, unless that is done.
func (n *notes) noteVanished(c Checkpoint) {
	if n.Removal == nil && (n.RemovedAt.IsZero() || n.RemovedLineage != c.Lineage) {
		n.Removal = &removalNote{SeenAt: time.Now().UTC(), Lineage: c.Lineage, Instance: c.Instance}
	}
}

// endRemoval notes that nothing is left to remove.
func (n *notes) endRemoval() {
	if n.Removal != nil {
		n.RemovedLineage, n.RemovedAt = n.Removal.Lineage, time.Now().UTC()
		n.Removal = nil
	}
}

// noteDeleted notes that the server has said that the origin does not exist.
func (o *origin) noteDeleted() {
	o.noteVanished()
	o.committer.setInstance(deletedInstance)
}

func (o *origin) noteVanished() {
	if o.cfg.removesDeleted {
		c := o.committer.current()
		o.notebook.edit(func(n *notes) { n.noteVanished(c) })
	}
}

// confirmRemoval calls for the removal of a deleted origin's documents, whatever has become of other origins.
func (o *origin) confirmRemoval() {
	o.noteDeleted()
	note := &removalNote{SeenAt: time.Now().UTC(), Lineage: o.committer.current().Lineage, IsConfirmed: true}
	o.notebook.edit(func(n *notes) { n.Removal = note })
}

// noteIdentity notes whether the origin was created anew. It returns errAwaitsRemoval if the origin would
// now be read from its beginning, while the removal could still take out what that delivers.
func (o *origin) noteIdentity(id Identity) error {
	c := o.committer.current()
	if c.Instance == deletedInstance || c.Instance != "" && id.Instance != "" && c.Instance != id.Instance {
		o.noteVanished()
	}
	if note := o.notebook.read().Removal; note != nil && !note.IsWithheld && (o.cfg.startOver || c.Position == "") {
		return errAwaitsRemoval
	}
	return nil
}

// removeVanished is the chore that removes the documents of the origins that have vanished.
func (u *upkeep) removeVanished(ctx context.Context) error {
	r, agenda := u.run, u.run.origins.agenda
	due := agenda.due(choreRemove)
	census, err := r.takeCensus(ctx)
	if err != nil {
		return fmt.Errorf("the documents of deleted databases could not be removed yet: %w", err)
	}
	task := &originsRemoval{run: r, withholds: census.isMany(census.vanished)}
	if !task.withholds && census.isMany(census.vanished+census.suspected) {
		u.cfg.env.Logger.WarnContext(ctx, "removing no documents until it is known what has become of other databases", "databases", census.suspected)
		for _, origin := range due {
			agenda.backOff(choreRemove, origin)
		}
		return nil
	}
	if err := newWalk(r, task, &walkState{}, 1).visit(ctx, due); err != nil {
		return fmt.Errorf("the removal of the documents of deleted databases has failed, and will be tried again: %w", err)
	}
	if task.removed > 0 {
		u.cfg.env.Logger.InfoContext(ctx, "removed the documents of deleted databases", "databases", task.removed)
	}
	return r.committer.save(ctx)
}

// A census counts the origins that a job has had lately.
type census struct {
	total     int
	vanished  int // they were deleted or created anew
	suspected int // the server's list lacks them, or gives them another history, and they have yet to be read
}

func (c census) isMany(n int) bool {
	return n > 1 && n >= c.total || n >= manyVanished && n*10 > c.total
}

// addOrigin counts an origin that is not known to have vanished, given the history that the server lists for each.
func (c *census) addOrigin(origin OriginCheckpoint, histories map[string]string) {
	if origin.State == OriginDeleted {
		return
	}
	c.total++
	history, isNamed := histories[origin.Origin]
	hasOtherHistory := history != "" && origin.Mark.History != "" && history != origin.Mark.History
	if !isNamed || hasOtherHistory && origin.State != OriginFailing {
		c.suspected++
	}
}

func (e agendaEntry) hasVanishedLately() bool {
	return e.needs(choreRemove) || time.Since(e.removal.SeenAt) < vanishWindow || time.Since(e.removedAt) < vanishWindow
}

// takeCensus asks the source anew, since the readers may have met only the first origins of a wiped server.
func (r *run) takeCensus(ctx context.Context) (c census, err error) {
	histories := map[string]string{}
	err = r.retry(ctx, r.cfg.policies[StageSource].atMost(checkAttempts), func(ctx context.Context) error {
		return sweepOnce(ctx, r.cfg.source, func(page Page) {
			for _, n := range page.Origins {
				histories[n.Origin] = n.Mark.History
			}
		})
	})
	if err != nil {
		return c, err
	}
	b := r.origins
	vanished := b.agenda.filter(agendaEntry.hasVanishedLately)
	c = census{total: len(vanished), vanished: len(vanished)}
	b.mu.Lock()
	for name, rec := range b.records {
		if _, isCounted := slices.BinarySearch(vanished, name); !isCounted {
			c.addOrigin(OriginCheckpoint{Origin: name, Mark: rec.mark, State: rec.state()}, histories)
		}
	}
	b.mu.Unlock()
	if r.cfg.part.total() == 1 {
		return c, nil
	}

	// A loss that is large for the job can be small in each of its parts.
	err = r.eachStoredOrigin(ctx, func(saved OriginCheckpoint) {
		n, _ := r.cfg.originNotesOf(saved.Checkpoint) // The origin's own part reports damaged notes.
		switch {
		case r.cfg.readsOrigin(saved.Origin) || !r.cfg.selects(saved.Origin):
		case agendaEntry{}.with(n).hasVanishedLately():
			c.total++
			c.vanished++
		default:
			c.addOrigin(saved, histories)
		}
	})
	return c, err
}

// eachStoredOrigin calls visit with the stored checkpoint of each origin of the whole job.
func (c *runControl) eachStoredOrigin(ctx context.Context, visit func(OriginCheckpoint)) error {
	query := OriginQuery{Job: c.cfg.env.Job, Limit: originsPerCall}
	for {
		stored, err := c.listOrigins(ctx, query)
		if err != nil || len(stored) == 0 {
			return err
		}
		query.After = stored[len(stored)-1].Origin
		for _, saved := range stored {
			visit(saved)
		}
	}
}

// resetOrigins deletes the checkpoints of the job's origins, given its own. It returns the new
// checkpoints of those that have a removal pending, which nothing else would show after the reset.
func (c *runControl) resetOrigins(ctx context.Context, own Checkpoint) (kept []OriginCheckpoint, err error) {
	own.SavedAt = time.Now()
	if c.cfg.removesDeleted {
		err = c.eachStoredOrigin(ctx, func(saved OriginCheckpoint) {
			n, _ := c.cfg.originNotesOf(saved.Checkpoint) // A reset also cures damaged notes.
			if n.Removal == nil {
				return
			}
			removal := *n.Removal
			removal.IsWithheld = !removal.IsConfirmed // The census cannot tell any more what has vanished with it.
			next := OriginCheckpoint{Origin: saved.Origin, State: OriginBehind}
			next.Job, next.SavedAt, next.Notes = own.Job, own.SavedAt, toJSON(notes{Removal: &removal})
			kept = append(kept, next)
		})
		if err != nil {
			return nil, err
		}
	}
	return kept, c.retry(ctx, c.cfg.policies[StageCheckpoint], func(ctx context.Context) error {
		if err := c.cfg.originStore.DeleteOrigins(ctx, own); err != nil || len(kept) == 0 {
			return err
		}
		return c.cfg.originStore.SaveWithOrigins(ctx, own, kept)
	})
}

// An originsRemoval is the task of a walk over the origins that have vanished.
type originsRemoval struct {
	run       *run
	withholds bool
	removed   int
}

func (t *originsRemoval) perform(ctx context.Context, origin, _ string, _ func(Progress)) (func(), error) {
	removed := 0
	err := t.run.workOnOrigin(ctx, origin, func(ctx context.Context, view *run) error {
		note := view.notebook.read().Removal
		if note == nil {
			return nil
		}
		id, err := view.cfg.identifyOnce(ctx)
		exists := err == nil
		if !exists && !errors.Is(err, ErrOriginDeleted) {
			return err
		}
		decided := *note
		decided.IsWithheld = t.withholds && !note.IsConfirmed
		decided.IsConfirmed = !decided.IsWithheld
		next := &decided
		if id.Instance != "" && id.Instance == note.Instance { // The server has only failed to know it for a moment.
			view.committer.setInstance(id.Instance)
			next = nil
		}
		view.notebook.edit(func(n *notes) {
			if n.Removal == note { // Otherwise a verification has done the removal, and the origin may be read again.
				n.Removal = next
			}
		})
		if now := view.notebook.read().Removal; now != nil && now.IsConfirmed {
			if err := view.removeFormerDocuments(ctx); err != nil {
				return err
			}
			removed = 1
		}
		if exists {
			_ = view.catchUp(ctx) // This ends the origin's backoff. Its readers report any failure.
		}
		return nil
	})
	return func() { t.removed += removed }, err
}

func (t *originsRemoval) postpone(_ context.Context, origin string) error {
	t.run.origins.agenda.backOff(choreRemove, origin)
	return nil
}

func (*originsRemoval) report(int64, float64) {}

// removeFormerDocuments delivers a removal for each document of a view's origin that the sink or the DLQ
// has, if the notes call for that. The note is stored first, and keeps the origin from being read meanwhile.
func (r *run) removeFormerDocuments(ctx context.Context) error {
	o := r.origin
	release, err := o.book.agenda.claimRemoval(o.cfg.env.Origin)
	if err != nil {
		return err
	}
	defer release()
	if r.notebook.read().Removal == nil {
		return nil
	}
	if err := r.committer.save(ctx); err != nil {
		return err
	}
	if err := o.book.pool.awaitSettled(ctx, o); err != nil {
		return err
	}
	err = r.cfg.eachStoredPage(ctx, func(stored []StoredDoc) error {
		_, err := r.intake.deliver(ctx, requestOptions{kind: requestDrop}, r.cfg.changesOf(slices.DeleteFunc(stored, StoredDoc.isNoDocument)))
		return err
	})
	if err != nil {
		return err
	}
	r.notebook.edit(func(n *notes) {
		n.endRemoval()
		n.forgetDifferences()
	})
	return nil
}

// claimRemoval lets one removal at a time work on an origin. A second could outlast the note that holds back the readers.
func (a *agenda) claimRemoval(origin string) (release func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.removing[origin] {
		return nil, Transient(errors.New("its documents are being removed"))
	}
	a.removing[origin] = true
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.removing, origin)
	}, nil
}
