package couchflow

import (
	"context"
	"slices"
	"time"
)

const (
	// settleTime is how long a write may take to appear in the source's feed.
	settleTime = time.Second
	// confirmRounds is how often a document that keeps changing is looked at again.
	confirmRounds = 3
	// Suspects are confirmed together, since each round takes settleTime.
	maxSuspects    = 10_000
	maxSuspectTime = 10 * time.Second
)

// A confirmer checks candidates, and passes on what it finds. It looks at a document that seems
// to differ again, once the feed has had the chance to deliver it. Only if the source still has
// the same revision is the difference real.
type confirmer struct {
	run     *run
	checker *checker
	// isWanted picks the findings of this pass over the documents.
	isWanted func(finding) bool
	// record is given each wanted finding once it is certain.
	record func(context.Context, []finding) error

	suspects      []finding
	suspectsSince time.Time
}

func isSuspect(f finding) bool {
	return f.kind == foundChanging || f.kind.isDifference() || f.kind.isFailure()
}

// examine checks the documents. Some of their findings may be recorded only by flush.
func (c *confirmer) examine(ctx context.Context, docs []Reread) error {
	findings, err := c.checker.check(ctx, docs)
	if err != nil {
		return err
	}
	if len(c.suspects) == 0 {
		c.suspectsSince = time.Now()
	}
	var certain []finding
	for _, f := range findings {
		switch {
		case !c.isWanted(f):
		case isSuspect(f):
			c.suspects = append(c.suspects, f)
		default:
			certain = append(certain, f)
		}
	}
	if err := c.record(ctx, certain); err != nil || len(c.suspects) < maxSuspects {
		return err
	}
	return c.flush(ctx)
}

// shouldFlush reports whether a flush is free, or overdue.
func (c *confirmer) shouldFlush() bool {
	return len(c.suspects) == 0 || time.Since(c.suspectsSince) >= maxSuspectTime
}

// flush records the findings of all the documents that were examined.
func (c *confirmer) flush(ctx context.Context) error {
	findings, err := c.confirm(ctx, c.suspects)
	if err != nil {
		return err
	}
	c.suspects = nil
	return c.record(ctx, slices.DeleteFunc(findings, func(f finding) bool { return !c.isWanted(f) }))
}

// confirm returns the final finding for each of the given ones, in another order.
func (c *confirmer) confirm(ctx context.Context, findings []finding) (final []finding, err error) {
	var suspects []finding
	for _, f := range findings {
		if isSuspect(f) {
			suspects = append(suspects, f)
		} else {
			final = append(final, f)
		}
	}
	for round := 0; round < confirmRounds && len(suspects) > 0; round++ {
		settle(ctx)
		if err := c.run.catchUpUnlessReset(ctx); err != nil {
			return nil, err
		}
		again, err := c.recheck(ctx, suspects)
		if err != nil {
			return nil, err
		}
		before := suspects
		suspects = nil
		for i, f := range again {
			isUnchanged := f.kind == before[i].kind && f.doc.Rev == before[i].doc.Rev && f.doc.Op == before[i].doc.Op
			if isSuspect(f) && (f.kind == foundChanging || !isUnchanged) {
				suspects = append(suspects, f)
				continue
			}
			if f.kind == foundStale && c.checker.depth == DepthContents && f.bodySum != before[i].bodySum {
				f.kind = foundIrreproducible
			}
			final = append(final, f)
		}
	}
	for _, f := range suspects {
		f.kind = foundChanging
		final = append(final, f)
	}
	return final, c.markDeadLetters(ctx, final)
}

// recheck returns a new finding for each of the given ones.
func (c *confirmer) recheck(ctx context.Context, findings []finding) ([]finding, error) {
	docs := make([]Reread, len(findings))
	for i, f := range findings {
		docs[i] = f.reread()
	}
	return c.checker.check(ctx, docs)
}

// markDeadLetters changes the kind of the differences and failures that a dead letter explains.
func (c *confirmer) markDeadLetters(ctx context.Context, findings []finding) error {
	cfg := c.run.cfg
	needsExplaining := func(f finding) bool { return f.kind.isDifference() || f.kind.isFailure() }
	if cfg.dlq == nil || !slices.ContainsFunc(findings, needsExplaining) {
		return nil
	}
	query := DLQQuery{Job: cfg.env.Job, Limit: 1, OmitBodies: true}
	if c.run.origin != nil {
		query.Origin = cfg.env.Origin
	}
	first, err := c.run.listDeadLetters(ctx, query)
	if err != nil || len(first) == 0 {
		return err
	}
	for i, f := range findings {
		if !needsExplaining(f) {
			continue
		}
		found, err := c.run.listDeadLetters(ctx, DLQQuery{Job: cfg.env.Job, Key: f.doc.Key(), OmitBodies: true})
		if err != nil {
			return err
		}
		if len(found) > 0 {
			findings[i].kind = foundDeadLettered
		}
	}
	return nil
}

// cure delivers the documents of the differences again, and reports which are then right.
func (c *confirmer) cure(ctx context.Context, kind requestKind, differences []finding) (isCured map[DocKey]bool, err error) {
	docs := make([]Change, len(differences))
	for i, f := range differences {
		docs[i] = f.reread().Seen
	}
	if _, err := c.run.intake.deliver(ctx, requestOptions{kind: kind, isListed: kind == requestRepair}, docs); err != nil {
		return nil, err
	}
	after, err := c.recheck(ctx, differences)
	if err == nil {
		after, err = c.confirm(ctx, after)
	}
	isCured = map[DocKey]bool{}
	for _, f := range after {
		isCured[f.doc.Key()] = !f.kind.isDifference() && f.kind.whyUnchecked() == "" && f.kind != foundDeadLettered
	}
	return isCured, err
}
