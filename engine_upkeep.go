package couchflow

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	// doubtLifetime is how long a doubt that the pipeline cannot settle stays a warning.
	doubtLifetime = 7 * 24 * time.Hour

	reasonScheduled = "the schedule called for it"
)

// hasUpkeep reports whether the pipeline does any work without being asked.
func (c *config) hasUpkeep() bool { return !c.env.DryRun && c.shared == nil }

func (c *config) backfillsUnasked() bool { return c.mayRedeliver && c.lister != nil }

func (c *config) repairsUnasked() bool { return c.mayRedeliver && c.checkVerifiable() == nil }

// nextScheduledVerification returns the zero time if the job has no such verifications. Each job
// is up to a twenty-fourth of the interval early, so that jobs which began together drift apart.
func (c *config) nextScheduledVerification(n notes) time.Time {
	every := c.verifySchedule.Every
	if every == 0 || c.deletesFromSource || c.checkVerifiable() != nil {
		return time.Time{}
	}
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(c.env.Job))
	lead := time.Duration(hash.Sum64() % uint64(every/24+1))
	return n.ScheduledAt.Add(every - lead)
}

// An upkeep does the backfills and verifications that the notes call for.
type upkeep struct {
	*runControl
	pipeline    *Pipeline
	notebook    *notebook
	writeFailed flow.Signal
	run         *run // nil unless the job has many origins
}

// A choreKind is a kind of unasked work. Each has a loop of its own, so that a backfill which is
// stuck on a document does not keep a doubt from being acted on.
type choreKind uint8

const (
	choreBackfill choreKind = iota
	choreVerify
	choreRemove // the documents of deleted origins
	choreKinds
)

// A chore is a piece of unasked work.
type chore struct {
	dueAt time.Time
	do    func(context.Context) error
	// isVital is set if a CatchUp that cannot do the chore must fail.
	isVital bool
}

func (c *chore) isDue() bool { return c != nil && !c.dueAt.After(time.Now()) }

// nextChore returns the chore of a kind that is due first, or nil.
func (u *upkeep) nextChore(kind choreKind) (next *chore) {
	n := u.notebook.read()
	isBackfillDue := n.Backfill != nil && n.Backfill.IsDue
	switch {
	case !u.cfg.hasUpkeep():
		return nil
	case kind == choreBackfill && isBackfillDue:
		return &chore{do: u.backfill, isVital: true}
	}
	// A verification would find what the backfill has yet to deliver, so it waits for a while.
	consider := func(c chore, waitForBackfill time.Duration) {
		if isBackfillDue && kind == choreVerify {
			c.dueAt = c.dueAt.Add(waitForBackfill)
		}
		if next == nil || c.dueAt.Before(next.dueAt) {
			next = &c
		}
	}
	for _, c := range u.originChores(kind) {
		consider(c, 0)
	}
	if kind != choreVerify {
		return next
	}
	for _, note := range n.Doubts {
		if note.IsDue {
			consider(chore{dueAt: nextDoubtVerification(note, n.LastVerification), do: u.verifyDoubts, isVital: true}, time.Hour)
		} else {
			consider(chore{dueAt: note.RaisedAt.Add(doubtLifetime), do: u.forgetOldDoubts}, 0)
		}
	}
	if dueAt := u.cfg.nextScheduledVerification(n); !dueAt.IsZero() {
		consider(chore{dueAt: dueAt, do: u.verifyOnSchedule}, u.cfg.verifySchedule.Every)
	}
	return next
}

// nextDoubtVerification keeps a source that is purged all day from being verified all day.
func nextDoubtVerification(note doubtNote, last *Verification) time.Time {
	if last == nil || last.Reason == "" || last.Reason == reasonScheduled || note.Doubt == DoubtEmptied {
		return note.RaisedAt
	}
	rested := last.FinishedAt.Add(restAfterDoubt(last.FinishedAt.Sub(last.StartedAt)))
	return slices.MaxFunc([]time.Time{note.RaisedAt, rested}, time.Time.Compare)
}

func restAfterDoubt(took time.Duration) time.Duration { return min(4*took, 6*time.Hour) }

func (u *upkeep) hasDueWork() bool {
	return u.nextChore(choreBackfill).isDue() || u.nextChore(choreVerify).isDue() || u.nextChore(choreRemove).isDue()
}

// work does the chores as they fall due, until ctx ends. In CatchUp it returns once none is due.
func (u *upkeep) work(ctx context.Context) error {
	if u.mode == modeCatchUp {
		for _, kind := range []choreKind{choreRemove, choreBackfill, choreVerify} {
			if err := u.doChores(ctx, kind); err != nil {
				return err
			}
		}
		return u.checkOriginChores()
	}
	var others sync.WaitGroup
	defer others.Wait()
	others.Go(func() { _ = u.doChores(ctx, choreBackfill) }) // Outside CatchUp, the loops end only with ctx.
	if u.cfg.removesDeleted {
		others.Go(func() { _ = u.doChores(ctx, choreRemove) })
	}
	return u.doChores(ctx, choreVerify)
}

func (u *upkeep) doChores(ctx context.Context, kind choreKind) error {
	for failures := 0; ; {
		next, err := u.awaitChore(ctx, kind)
		if next == nil {
			return err
		}
		err = next.do(ctx)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, ErrGaveWay):
			continue
		}
		u.monitor.updateCopy(func(c *copyReport) { c.choreFailures[kind] = err })
		if err == nil {
			failures = 0
			continue
		}
		failures++
		u.cfg.env.Logger.ErrorContext(ctx, "could not keep up the sink's copy", "error", err)
		switch {
		case u.mode != modeCatchUp:
			flow.Sleep(ctx, choreBackoff(failures), nil)
		case next.isVital:
			return err
		default:
			return nil
		}
	}
}

// awaitChore returns a chore once it is due and no asked work of its kind is under way, or else nil.
func (u *upkeep) awaitChore(ctx context.Context, kind choreKind) (*chore, error) {
	turns := [choreKinds]*turn{choreBackfill: u.pipeline.backfilling, choreVerify: u.pipeline.verifying}
	for {
		if turns[kind] != nil && u.nextChore(kind).isDue() {
			if err := turns[kind].awaitFree(ctx); err != nil {
				return nil, err
			}
		}
		edited := u.notebook.nextEdit()
		var due <-chan time.Time
		switch next := u.nextChore(kind); {
		case next.isDue():
			return next, nil
		case u.mode == modeCatchUp:
			return nil, nil
		case next != nil:
			due = time.After(time.Until(next.dueAt))
		}
		u.monitor.updateCopy(func(c *copyReport) { c.choreFailures[kind] = nil })
		select {
		case <-due:
		case <-edited:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// isDropped reports whether the [Maintainer] has canceled the work.
func isDropped(ctx context.Context, err error) bool {
	return errors.Is(err, context.Canceled) && ctx.Err() == nil
}

func (u *upkeep) backfill(ctx context.Context) error {
	due := u.notebook.read().Backfill
	if due == nil {
		return nil
	}
	onProgress := func(p Progress) {
		u.notebook.edit(func(n *notes) {
			if n.Backfill != nil {
				n.Backfill = &backfillNote{Reason: n.Backfill.Reason, IsDue: n.Backfill.IsDue, Resume: p.Resume}
			}
		})
	}
	_, err := u.cfg.maintainer.Backfill(ctx, BackfillOptions{Reason: due.Reason, Resume: due.Resume, OnProgress: onProgress})
	switch {
	case isDropped(ctx, err):
		u.notebook.edit((*notes).leaveBackfill)
	case err != nil:
		return fmt.Errorf("the backfill has failed, and will be tried again: %w", err)
	}
	return nil
}

// verify returns nil, and no error, if the verification was dropped, or a driver has turned out not to support it.
func (u *upkeep) verify(ctx context.Context, opts VerifyOptions) (*Verification, error) {
	opts.OnProgress = func(p Progress) {
		u.notebook.edit(func(n *notes) { n.VerifyResume = p.Resume })
	}
	opts.Resume = u.notebook.read().VerifyResume
	result, err := u.cfg.maintainer.Verify(ctx, opts)
	if errors.Is(err, errors.ErrUnsupported) {
		u.cfg.env.Logger.WarnContext(ctx, "the sink cannot be verified", "error", err)
	} else if err != nil && !isDropped(ctx, err) {
		return nil, fmt.Errorf("the verification has failed, and will be tried again: %w", err)
	}
	u.notebook.edit(func(n *notes) { n.VerifyResume = "" })
	if err != nil {
		return nil, nil //nolint:nilerr // The error only says that the work was dropped.
	}
	return &result, nil
}

func (u *upkeep) verifyOnSchedule(ctx context.Context) error {
	schedule := u.cfg.verifySchedule
	_, err := u.verify(ctx, VerifyOptions{Depth: schedule.Depth, Repair: schedule.Repair, Reason: reasonScheduled})
	if err == nil {
		u.notebook.edit(func(n *notes) { n.ScheduledAt = time.Now().UTC() })
	}
	return err
}

// verifyDoubts compares revisions, unless the sink lacks them or they could not show what was lost.
func (u *upkeep) verifyDoubts(ctx context.Context) error {
	n := u.notebook.read()
	var reasons []string
	mayHaveLostRewrites := false
	for _, note := range n.Doubts {
		reasons = append(reasons, string(note.Doubt))
		mayHaveLostRewrites = mayHaveLostRewrites || note.Doubt == DoubtServerRestart && n.HasRewrites
	}
	opts := VerifyOptions{Depth: DepthRevisions, Repair: true, Reason: strings.Join(reasons, ", and ")}
	if mayHaveLostRewrites || n.LastVerification != nil && n.LastVerification.WithoutRevision > 0 {
		opts.Depth = DepthContents
	}
	result, err := u.verify(ctx, opts)
	if result != nil && result.Depth == DepthRevisions && result.WithoutRevision > 0 {
		opts.Depth = DepthContents
		result, err = u.verify(ctx, opts)
	}
	if err != nil {
		return err
	}
	triedAt := time.Now()
	if result != nil {
		triedAt = result.StartedAt
	}
	u.notebook.edit(func(n *notes) {
		n.leaveDoubts(triedAt)
		// An origin that is unchecked has taken the doubt over, and still needs a verification of contents.
		if mayHaveLostRewrites && result != nil && result.Repaired == 0 && len(result.Unchecked) == 0 && len(n.Doubts) == 0 {
			n.HasRewrites = false
		}
	})
	return nil
}

func (u *upkeep) forgetOldDoubts(context.Context) error {
	u.notebook.edit((*notes).forgetOldDoubts)
	return nil
}
