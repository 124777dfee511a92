package couchflow

import (
	"context"
	"slices"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

const (
	transformBatchSize  = 500 // changes in one call of a [BatchTransformerFunc]
	transformBatchTasks = 4   // such calls at once
)

// A transformation is one change on its way through the transformers.
type transformation struct {
	change Change
	err    error // once it is set, no further transformer sees the change
}

// take records a transformer's result.
func (t *transformation) take(result Change, err error) {
	switch {
	case err == nil:
		t.change = result
	case t.change.Op != Upsert && isUnmatched(err): // A tombstone has nothing to match, and must reach the sink.
		t.change = withoutContent(t.change)
	default:
		t.err = err
	}
}

// A transformerGroup is either one transformer of batches, or the transformers of single changes between two such.
type transformerGroup struct {
	batch   BatchTransformerFunc
	singles []Transformer
}

// A transformerChain calls a pipeline's transformers in order. It is safe for concurrent use.
type transformerChain struct {
	groups []transformerGroup
	policy stagePolicy
	slots  chan struct{} // one for each change that the transformers of single changes are working on
}

func newTransformerChain(cfg *config) *transformerChain {
	concurrency := cfg.concurrency
	if cfg.sequential {
		concurrency = 1
	}
	chain := &transformerChain{policy: cfg.policies[StageTransform], slots: make(chan struct{}, concurrency)}
	chain.add(cfg.transformers)
	return chain
}

// add does not look behind Unwrap, since that would leave out the wrapper's own Transform.
func (c *transformerChain) add(transformers []Transformer) {
	for _, transformer := range transformers {
		switch t := transformer.(type) {
		case interface{ ChainedTransformers() []Transformer }: // process.Chain
			c.add(t.ChainedTransformers())
		case BatchTransformerFunc:
			c.groups = append(c.groups, transformerGroup{batch: t})
		default:
			if len(c.groups) == 0 || c.groups[len(c.groups)-1].batch != nil {
				c.groups = append(c.groups, transformerGroup{})
			}
			last := &c.groups[len(c.groups)-1]
			last.singles = append(last.singles, t)
		}
	}
}

func (c *transformerChain) takesBatches() bool {
	return slices.ContainsFunc(c.groups, func(g transformerGroup) bool { return g.batch != nil })
}

// batchLimits shapes the tasks of the transform step, if they are batches. Together they should
// produce about outputBytes of bodies.
func (c *transformerChain) batchLimits(outputBytes int) Limits {
	tasks := min(transformBatchTasks, cap(c.slots))
	return Limits{MaxChanges: transformBatchSize, MaxBytes: max(outputBytes/tasks, 1), Concurrency: tasks}
}

// apply takes changes of different documents through the transformers. Each error that it leaves
// is a skip, or has a class.
func (c *transformerChain) apply(ctx context.Context, all []transformation) {
	for _, group := range c.groups {
		if group.batch != nil {
			c.applyToBatch(ctx, group.batch, all)
		} else {
			c.applyToEach(ctx, group.singles, all)
		}
	}
}

// applyToBatch halves a batch that is rejected as a whole, until each change at fault has been rejected alone.
func (c *transformerChain) applyToBatch(ctx context.Context, transform BatchTransformerFunc, all []transformation) {
	var given []*transformation
	changes := make([]Change, 0, len(all))
	for i := range all {
		if all[i].err == nil {
			given = append(given, &all[i])
			changes = append(changes, all[i].change)
		}
	}
	if len(given) == 0 {
		return
	}
	var failed map[int]error
	err := c.policy.attempt(ctx, func(ctx context.Context) (err error) {
		failed, err = transform.call(ctx, changes)
		return err
	})
	if ClassOf(err) == ClassRejected && len(given) > 1 {
		c.applyToBatch(ctx, transform, all[:len(all)/2])
		c.applyToBatch(ctx, transform, all[len(all)/2:])
		return
	}
	for i, t := range given {
		switch {
		case err != nil:
			t.err = err
		case failed[i] != nil:
			t.take(changes[i], c.policy.classify(failed[i]))
		default:
			t.change = changes[i]
		}
	}
}

func (c *transformerChain) applyToEach(ctx context.Context, transformers []Transformer, all []transformation) {
	var calls sync.WaitGroup
	defer calls.Wait()
	for i := range all {
		t := &all[i]
		if t.err == nil {
			t.err = Transient(flow.Send(ctx, c.slots, struct{}{}))
		}
		switch {
		case t.err != nil:
		case len(all) == 1:
			c.applyToOne(ctx, transformers, t)
		default:
			calls.Go(func() { c.applyToOne(ctx, transformers, t) })
		}
	}
}

// applyToOne frees the slot that its caller has taken.
func (c *transformerChain) applyToOne(ctx context.Context, transformers []Transformer, t *transformation) {
	defer func() { <-c.slots }()
	t.err = errEndedGoroutine // It stays if the call never returns.
	t.err = c.policy.attempt(ctx, func(ctx context.Context) error {
		current := transformation{change: t.change}
		for _, transformer := range transformers {
			current.take(transformer.Transform(ctx, current.change))
			if current.err != nil {
				return current.err
			}
		}
		t.change = current.change
		return nil
	})
}
