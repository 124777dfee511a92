package couchflow

import (
	"context"
	"fmt"
	"slices"
)

// differencePageSize is the most differences in one call of [VerifyOptions.OnDifferences].
const differencePageSize = 1000

// countAndRepair counts the findings, repairs the differences other than extra documents if
// the options say so, and reports the differences.
func (c *comparison) countAndRepair(ctx context.Context, confirmer *confirmer, findings []finding) error {
	var differences, repairable []finding
	for _, f := range findings {
		c.tally.count(f.kind)
		if f.kind.isDifference() {
			differences = append(differences, f)
		}
		if f.kind.isDifference() && f.kind != foundExtra && c.opts.Repair {
			repairable = append(repairable, f)
		}
	}
	isCured, err := c.repair(ctx, confirmer, requestRepair, repairable)
	if err != nil {
		return err
	}
	return c.reportDifferences(ctx, differences, isCured)
}

// repair delivers the documents of the differences again, and reports which are then right. It does
// nothing if the source was reset, since the sink may then have the only copy of their later state.
func (c *comparison) repair(ctx context.Context, confirmer *confirmer, kind requestKind, differences []finding) (isCured map[DocKey]bool, err error) {
	if len(differences) == 0 {
		return nil, nil
	}
	if !c.opts.Force {
		err := c.run.retry(ctx, c.checker.policy(StageSource, checkAttempts), func(ctx context.Context) error {
			return c.run.committer.current().checkSource(ctx, c.run.cfg)
		})
		if isOtherSource(err) {
			c.tally.HasWithheldRepairs = true
			c.tally.Result.Withheld = "the source was reset since the checkpoint, so the sink may have newer documents; force the repair to overwrite and remove them"
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
	}
	c.run.notebook.noteRewrites()
	if isCured, err = confirmer.cure(ctx, kind, differences); err != nil {
		return nil, err
	}
	for _, f := range differences {
		if isCured[f.doc.Key()] {
			c.tally.Result.Repaired++
		}
	}
	return isCured, nil
}

func (c *comparison) reportDifferences(ctx context.Context, differences []finding, isCured map[DocKey]bool) error {
	if c.opts.OnDifferences == nil {
		return nil
	}
	for chunk := range slices.Chunk(differences, differencePageSize) {
		page := make([]Difference, len(chunk))
		for i, f := range chunk {
			page[i] = Difference{Key: f.doc.Key(), Kind: DifferenceKind(f.kind), IsRepaired: isCured[f.doc.Key()]}
		}
		if err := c.opts.OnDifferences(ctx, page); err != nil {
			return err
		}
	}
	return nil
}

// removeExtras removes the documents that only the sink has, if the options say so. It comes last,
// since whether it is safe depends on their number. It never removes more than were counted.
func (c *comparison) removeExtras(ctx context.Context) error {
	extras := c.tally.Result.Extra
	if !c.opts.RemoveExtra || extras == 0 {
		return nil
	}
	if objection := c.objectionToRemoval(); objection != "" && !c.opts.Force {
		c.tally.Result.Withheld = objection + ", and the sink may have their only copy; force the repair to remove them"
		return nil
	}
	isWanted := func(f finding) bool { return f.kind == foundExtra || f.kind == foundChanging }
	return c.examineSinks(ctx, phaseRemoving, isWanted, func(ctx context.Context, confirmer *confirmer, findings []finding) error {
		findings = slices.DeleteFunc(findings, func(f finding) bool { return f.kind != foundExtra })
		findings = findings[:min(int64(len(findings)), extras-c.removed)]
		repairedBefore := c.tally.Result.Repaired
		isCured, err := c.repair(ctx, confirmer, requestRemove, findings)
		if err != nil {
			return err
		}
		c.removed += c.tally.Result.Repaired - repairedBefore
		return c.reportDifferences(ctx, findings, isCured)
	})
}

// objectionToRemoval says why the extra documents may be ones that the source has lost, or returns "".
func (c *comparison) objectionToRemoval() string {
	n := c.run.notebook.read()
	extras, stored := c.tally.Result.Extra, c.largestSurvey().stored
	switch {
	case n.WasRolledBack:
		return fmt.Sprintf("%d documents are only in the sink after a node of the source was rolled back", extras)
	case !c.run.notebook.isSettled():
		return fmt.Sprintf("%d documents are only in the sink, which may be from before a reset of the source or the checkpoint", extras)
	case extras*10 > stored:
		return fmt.Sprintf("%d of the sink's %d documents are only there, which is more than a tenth", extras, stored)
	}
	return ""
}
