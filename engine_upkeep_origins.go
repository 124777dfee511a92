package couchflow

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// originChores returns the chores of a kind that the notes of origins call for.
func (u *upkeep) originChores(kind choreKind) (chores []chore) {
	if u.run == nil {
		return nil
	}
	add := func(do func(context.Context) error, timeOf func(agendaEntry) time.Time) {
		if dueAt := u.run.origins.agenda.soonest(timeOf); !dueAt.IsZero() {
			chores = append(chores, chore{dueAt: dueAt, do: do, isVital: true})
		}
	}
	work := [...]func(context.Context) error{choreBackfill: u.backfillOrigins, choreVerify: u.verifyOrigins, choreRemove: u.removeVanished}
	now := time.Now()
	add(work[kind], func(e agendaEntry) time.Time {
		if !e.needs(kind) {
			return time.Time{}
		}
		notBefore := []time.Time{now, e.rests[kind].until}
		if kind == choreRemove && u.mode != modeCatchUp {
			notBefore = append(notBefore, e.removal.SeenAt.Add(removalGrace))
		}
		return slices.MaxFunc(notBefore, time.Time.Compare)
	})
	if kind == choreVerify {
		add(u.forgetOldOriginDoubts, agendaEntry.firstExpiry)
	}
	return chores
}

// firstExpiry returns when the first of the origin's doubts that are only warnings ends, or the zero time.
func (e agendaEntry) firstExpiry() (at time.Time) {
	for _, note := range e.doubts {
		if !note.IsDue {
			at = earliest(at, note.RaisedAt.Add(doubtLifetime))
		}
	}
	return at
}

func (u *upkeep) forgetOldOriginDoubts(ctx context.Context) error {
	hasExpired := func(e agendaEntry) bool { return !e.firstExpiry().IsZero() && !e.firstExpiry().After(time.Now()) }
	return u.editOrigins(ctx, u.run.origins.agenda.filter(hasExpired), (*notes).forgetOldDoubts)
}

func (u *upkeep) editOrigins(ctx context.Context, origins []string, change func(*notes)) error {
	for _, origin := range origins {
		if err := u.run.editOriginNotes(ctx, origin, change); err != nil {
			return err
		}
	}
	return nil
}

// reasonInOrigins returns the Reason of the work that is due for some origins.
func (u *upkeep) reasonInOrigins(kind choreKind) string {
	agenda := u.run.origins.agenda
	agenda.mu.Lock()
	defer agenda.mu.Unlock()
	reasons := map[string]bool{}
	for _, e := range agenda.entries {
		if kind == choreBackfill && e.backfill.IsDue {
			reasons[e.backfill.Reason] = true
		}
		for _, note := range e.doubts {
			if kind == choreVerify && note.IsDue {
				reasons[string(note.Doubt)] = true
			}
		}
	}
	return inSomeOrigins + strings.Join(slices.Sorted(maps.Keys(reasons)), ", and ")
}

func (u *upkeep) backfillOrigins(ctx context.Context) error {
	setResume := func(resume string) { u.notebook.edit(func(n *notes) { n.OriginsBackfillResume = resume }) }
	due := u.run.origins.agenda.due(choreBackfill)
	_, err := u.cfg.maintainer.Backfill(ctx, BackfillOptions{
		Reason: u.reasonInOrigins(choreBackfill), Resume: u.notebook.read().OriginsBackfillResume,
		OnProgress: func(p Progress) { setResume(p.Resume) },
	})
	if err != nil && !isDropped(ctx, err) {
		return fmt.Errorf("the backfill has failed, and will be tried again: %w", err)
	}
	setResume("")
	if err != nil {
		return u.editOrigins(ctx, due, (*notes).leaveBackfill)
	}
	return nil
}

func (u *upkeep) verifyOrigins(ctx context.Context) error {
	due, began := u.run.origins.agenda.due(choreVerify), time.Now()
	result, err := u.verify(ctx, VerifyOptions{Depth: DepthRevisions, Repair: true, Reason: u.reasonInOrigins(choreVerify)})
	if err != nil || result != nil {
		return err
	}
	return u.editOrigins(ctx, due, func(n *notes) { n.leaveDoubts(began) })
}

// checkOriginChores returns an error if work that the notes of origins call for has failed.
func (u *upkeep) checkOriginChores() error {
	if u.run == nil {
		return nil
	}
	failed := u.run.origins.agenda.filter(func(e agendaEntry) bool {
		return e.hasFailed(choreBackfill) || e.hasFailed(choreVerify) || e.hasFailed(choreRemove)
	})
	if len(failed) == 0 {
		return nil
	}
	if err := u.run.origins.failure(); err != nil {
		return err
	}
	return u.cfg.jobError(Transient(fmt.Errorf("the upkeep of the copy has failed for %d origins, first %.200q; the log has the cause", len(failed), failed[0])))
}
