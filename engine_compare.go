package couchflow

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/digest"
)

// A sinkSurvey counts the documents in the listing of a target.
type sinkSurvey struct{ stored, softDeleted, withoutRevision, withoutID int64 }

// maxRemembered bounds the documents that a comparison remembers, so as not to count them twice.
const maxRemembered = 100_000

// A comparison is the work of a verification within one run. It surveys both sides, and then
// lists each again to check the documents that the survey could not clear.
type comparison struct {
	*verification
	run     *run
	checker *checker
	start   string // see notes.Start
	isPaced bool
	pacer   *pacer

	digests    *digest.Comparison
	sourceSize int64
	surveys    []sinkSurvey

	tally   tally
	counted map[uint64]bool // the hashes of documents that were counted, and could be found again
	removed int64           // the extra documents that were removed
}

func newComparison(v *verification, r *run) *comparison {
	isPaced := v.opts.Reason != ""
	targets := len(r.cfg.targets)
	return &comparison{
		verification: v, run: r, checker: newChecker(r, v.opts.Depth, isPaced), start: r.notebook.read().Start,
		isPaced: isPaced, pacer: newPacer(), digests: digest.New(targets), surveys: make([]sinkSurvey, targets),
		tally: v.saved.Tally.clone(), counted: map[uint64]bool{},
	}
}

// survey lists the source and the targets into the digests: all at once, unless the work is paced.
func (c *comparison) survey(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var listers sync.WaitGroup
	for index := range c.surveys {
		listers.Go(func() {
			if err := c.surveySink(ctx, index); err != nil {
				fail(err)
			}
		})
		if c.isPaced {
			listers.Wait()
		}
	}
	c.pacer = newPacer()
	err := c.listSource(ctx, "", func(page Page) error {
		for i := range page.Changes {
			c.digests.AddToSource(digest.Key(page.Changes[i].Key()), page.Changes[i].Rev)
		}
		c.sourceSize += int64(len(page.Changes))
		c.progress.report(phaseListing, c.sourceSize, estimateTotal(c.sourceSize, page), c.saved)
		return nil
	})
	if err != nil {
		fail(err)
	}
	listers.Wait()
	return context.Cause(ctx)
}

func (c *comparison) surveySink(ctx context.Context, index int) error {
	survey := &c.surveys[index]
	restart := func() {
		*survey = sinkSurvey{}
		c.digests.ClearSink(index)
	}
	return c.listSink(ctx, index, newPacer(), restart, func(doc StoredDoc) error {
		switch {
		case doc.Key.ID == "":
			survey.withoutID++
		case doc.IsSoftDeleted:
			survey.softDeleted++
		default:
			survey.stored++
			if doc.Rev == "" {
				survey.withoutRevision++
			}
			c.digests.AddToSink(index, digest.Key(doc.Key), doc.Rev)
		}
		return nil
	})
}

func (c *comparison) listSource(ctx context.Context, position string, visit func(Page) error) error {
	req := ListRequest{Position: position, Since: c.start}
	return c.run.listSource(ctx, c.checker.policy(StageSource, checkAttempts), req, func(page Page) error {
		if err := visit(page); err != nil {
			return err
		}
		return c.pacer.restIf(ctx, c.isPaced)
	})
}

// listSink calls visit for each document of a target. After a transient failure, it calls restart and lists them all again.
func (c *comparison) listSink(ctx context.Context, index int, pacer *pacer, restart func(), visit func(StoredDoc) error) error {
	const docsBetweenRests = 1000
	t := c.run.cfg.targets[index]
	policy := c.checker.policy(StageSink, checkAttempts)
	policy.Timeout = 0
	var visitErr error
	listErr := c.run.retry(ctx, policy, func(ctx context.Context) error {
		restart()
		listed := 0
		for doc, err := range t.verifier.List(ctx, c.checker.depth) {
			if err != nil {
				return fmt.Errorf("the listing of %s ended early: %w", t.name, err)
			}
			doc.Key.Origin = cmp.Or(doc.Key.Origin, c.run.cfg.env.Origin)
			noteSteps(ctx, 1)
			visitErr = visit(doc)
			listed++
			if visitErr == nil && listed%docsBetweenRests == 0 {
				visitErr = pacer.restIf(ctx, c.isPaced)
			}
			if visitErr != nil {
				break
			}
		}
		return nil
	})
	return cmp.Or(visitErr, listErr, ctx.Err())
}

// roundSize is how many candidates are checked between two reports of progress.
func (c *comparison) roundSize() int { return 2 * c.checker.workers * c.checker.chunkSize }

// examine checks one round of candidates. It then rests if the work is paced.
func (c *comparison) examine(ctx context.Context, confirmer *confirmer, docs []Reread) error {
	if err := confirmer.examine(ctx, docs); err != nil {
		return err
	}
	return c.pacer.restIf(ctx, c.isPaced)
}

// compareSource checks the documents of the source whose copies may differ.
func (c *comparison) compareSource(ctx context.Context) error {
	checksAll := c.checker.depth == DepthContents
	if c.saved.IsSourceDone || !checksAll && !c.digests.AnyMayDiffer() {
		return nil
	}
	confirmer := &confirmer{run: c.run, checker: c.checker}
	confirmer.isWanted = func(f finding) bool { return f.doc.Op == Upsert } // The rest have changed, and are the feed's to deliver.
	confirmer.record = func(ctx context.Context, findings []finding) error {
		findings = slices.DeleteFunc(findings, func(f finding) bool { return f.kind.isDifference() && c.isRepeat(f) })
		for _, f := range findings {
			c.noteListed(f)
		}
		return c.countAndRepair(ctx, confirmer, findings)
	}

	listed := c.saved.Listed
	return c.listSource(ctx, c.saved.Position, func(page Page) error {
		var candidates []Reread
		for _, doc := range page.Changes {
			listed++
			if checksAll || c.digests.MayDiffer(digest.Key(doc.Key())) {
				candidates = append(candidates, Reread{Seen: doc, IsListed: true})
			}
			if len(candidates) == c.roundSize() {
				if err := c.examine(ctx, confirmer, candidates); err != nil {
					return err
				}
				candidates = nil
				c.progress.report(phaseComparing, listed, max(c.sourceSize, listed), c.saved)
			}
		}
		if err := c.examine(ctx, confirmer, candidates); err != nil {
			return err
		}
		if page.CaughtUp || confirmer.shouldFlush() {
			if err := confirmer.flush(ctx); err != nil {
				return err
			}
			c.saved = verifyState{Basis: c.saved.Basis, Position: page.Position, Listed: listed, IsSourceDone: page.CaughtUp, Tally: c.tally.clone()}
		}
		c.progress.report(phaseComparing, listed, max(c.sourceSize, listed), c.saved)
		return nil
	})
}

// isRepeat reports whether it was called for the document before. A listing may have repeats,
// and one that fails begins again.
func (c *comparison) isRepeat(f finding) bool {
	hash := c.digests.Hash(digest.Key(f.doc.Key()))
	if c.counted[hash] {
		return true
	}
	if len(c.counted) < maxRemembered {
		c.counted[hash] = true
	}
	return false
}

// noteListed notes what a finding about a document of the source's listing means for the rest of the comparison.
func (c *comparison) noteListed(f finding) {
	switch f.kind {
	case foundMissing, foundFiltered, foundUnmapped, foundDeadLettered, foundFailing, foundUnreadable:
		c.digests.NoteAbsent(digest.Key(f.doc.Key()))
	}
	if f.verdict == VerdictSoftDeleted {
		c.tally.ListedSoftDeleted++
	}
}

// compareSinks checks the documents of the targets that were not in the source's listing.
func (c *comparison) compareSinks(ctx context.Context) error {
	isNotListed := func(f finding) bool {
		isBeforeStart := c.start != "" && f.kind == foundStale
		return f.doc.Op != Upsert || isBeforeStart || f.kind == foundUnreadable || f.kind == foundChanging
	}
	return c.examineSinks(ctx, phaseComparing, isNotListed, func(ctx context.Context, confirmer *confirmer, findings []finding) error {
		findings = slices.DeleteFunc(findings, func(f finding) bool {
			return f.kind == foundSame || f.kind == foundSoftDeleted || f.kind == foundChanging || c.isRepeat(f)
		})
		c.tally.NotListed += int64(len(findings))
		return c.countAndRepair(ctx, confirmer, findings)
	})
}

// examineSinks records the wanted findings about the targets' documents that may be extra. A document
// that several targets have is recorded for one of them.
func (c *comparison) examineSinks(ctx context.Context, phase string, isWanted func(finding) bool, record func(context.Context, *confirmer, []finding) error) error {
	for index, survey := range c.surveys {
		if !c.digests.AnyMayBeExtra(index) {
			continue
		}
		confirmer := &confirmer{run: c.run, checker: c.checker}
		confirmer.isWanted = func(f finding) bool {
			return isWanted(f) && (f.target == index || f.kind == foundChanging || f.kind.isFailure())
		}
		confirmer.record = func(ctx context.Context, findings []finding) error { return record(ctx, confirmer, findings) }

		var candidates []Reread
		var listed int64
		examineRound := func() error {
			err := c.examine(ctx, confirmer, candidates)
			candidates = nil
			c.progress.report(phase, listed, max(survey.stored, listed), c.saved)
			return err
		}
		restart := func() {
			candidates, confirmer.suspects = nil, nil
			listed = 0
		}
		err := c.listSink(ctx, index, c.pacer, restart, func(doc StoredDoc) error {
			if doc.Key.ID == "" || doc.IsSoftDeleted {
				return nil
			}
			listed++
			if c.digests.MayBeExtra(index, digest.Key(doc.Key)) {
				candidates = append(candidates, Reread{Seen: Change{ID: doc.Key.ID, Origin: doc.Key.Origin, Keyspace: c.run.cfg.keyspace}})
			}
			if len(candidates) < c.roundSize() {
				return nil
			}
			return examineRound()
		})
		if err == nil {
			err = examineRound()
		}
		if err == nil {
			err = confirmer.flush(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// largestSurvey returns the highest of each count among the targets.
func (c *comparison) largestSurvey() (largest sinkSurvey) {
	for _, s := range c.surveys {
		largest.stored = max(largest.stored, s.stored)
		largest.softDeleted = max(largest.softDeleted, s.softDeleted)
		largest.withoutRevision = max(largest.withoutRevision, s.withoutRevision)
	}
	return largest
}

func (c *comparison) finalResult() Verification {
	cfg := c.run.cfg
	survey := c.largestSurvey()
	result := c.tally.Result
	result.FinishedAt = time.Now().UTC()
	result.WithoutRevision = survey.withoutRevision
	result.Intended.SoftDeleted = max(survey.softDeleted-c.tally.ListedSoftDeleted, 0)
	result.Checked = c.sourceSize + c.tally.NotListed + result.Intended.SoftDeleted
	result.Unrepaired = result.Missing + result.Stale + result.Extra + result.MissingFiles - result.Repaired

	result.Unchecked = cfg.neverChecked(c.opts.Depth)
	if c.start != "" && c.run.notebook.read().IsStartUnknown {
		result.Unchecked = append(result.Unchecked,
			"the job began at a later position of the feed that was not recorded, so older documents may be missing; a backfill delivers them all")
	}
	for index, s := range c.surveys {
		if s.withoutID > 0 {
			result.Unchecked = append(result.Unchecked, fmt.Sprintf("%s has %d entries that do not name their document", cfg.targets[index].name, s.withoutID))
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(c.tally.Unchecked)) {
		result.Unchecked = append(result.Unchecked, fmt.Sprintf("%d documents were not checked, since %s", c.tally.Unchecked[kind], kind.whyUnchecked()))
	}
	return result
}
