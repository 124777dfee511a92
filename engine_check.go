package couchflow

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"strings"
	"sync"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A target is a sink that can be verified, or such a member of a fan-out.
type target struct {
	name     string
	sink     Sink
	verifier Verifier
}

// targetsOf returns the targets of a sink, and says why its other parts cannot be verified.
func targetsOf(sink Sink, name string) (targets []target, unverifiable []string) {
	if verifier, ok := optional.As[Verifier](sink); ok {
		if err := verifier.CheckVerifiable(); err != nil {
			return nil, []string{fmt.Sprintf("%s cannot be listed: %v", name, err)}
		}
		return []target{{name, sink, verifier}}, nil
	}
	fan, ok := optional.As[*fanOut](sink)
	if !ok {
		return nil, []string{name + " cannot be listed"}
	}
	for i, m := range fan.members {
		memberTargets, reasons := targetsOf(m.sink, fmt.Sprintf("sink %d of the fan-out", i+1))
		targets = append(targets, memberTargets...)
		unverifiable = append(unverifiable, reasons...)
	}
	return targets, unverifiable
}

func (c *config) checkVerifiable() error {
	switch {
	case c.lister == nil || c.shared != nil:
		return fmt.Errorf("%w: the source cannot list its documents, so nothing can be verified", errors.ErrUnsupported)
	case len(c.targets) == 0:
		return fmt.Errorf("%w: %s", errors.ErrUnsupported, strings.Join(c.unverifiable, "; "))
	}
	return nil
}

// neverChecked describes the parts of the copy that no verification of the given depth can check.
func (c *config) neverChecked(depth Depth) []string {
	parts := append([]string{}, c.unverifiable...)
	if _, checksFiles := optional.As[FileVerifier](c.attachments); c.attachments != nil && !checksFiles && depth != DepthRevisions {
		parts = append(parts, "the attachment handler cannot check its files, so only revisions were compared")
	}
	return parts
}

// A checker compares the copies of documents with the source, as a delivery would make them.
// It writes nothing, and is safe for concurrent use.
type checker struct {
	*runControl
	intake    *intake
	processor *processor
	depth     Depth
	files     FileVerifier // nil if there is none

	chunkSize  int // documents that are held at a time
	workers    int
	logFailure sync.Once
}

func newChecker(r *run, depth Depth, isPaced bool) *checker {
	c := &checker{runControl: r.runControl, intake: r.intake, processor: r.processor, depth: depth}
	c.files, _ = optional.As[FileVerifier](r.cfg.attachments)
	c.chunkSize, c.workers = bulkRereadSize, bulkRereadTasks
	switch {
	case r.cfg.attachments == nil:
	case c.files == nil:
		c.depth = DepthRevisions // What the handler adds to a body is unknown.
	case depth == DepthContents: // Each file takes a request, for which live changes of the chunk would wait.
		c.chunkSize, c.workers = bulkRereadSize/10, 2*bulkRereadTasks
	}
	c.workers = min(c.workers, r.cfg.concurrency)
	if isPaced || r.cfg.sequential {
		c.workers = 1
	}
	return c
}

// Checks give up where deliveries would go on, so that a verification ends.
const (
	checkAttempts    = 12 // of a call about many documents, which takes about a minute by default
	documentAttempts = 3  // of a call about one
)

func (c *checker) policy(stage Stage, maxAttempts int) stagePolicy {
	return c.cfg.policies[stage].atMost(maxAttempts)
}

// atMost returns a policy that gives up after maxAttempts, unless p does so sooner.
func (p stagePolicy) atMost(maxAttempts int) stagePolicy {
	if p.MaxAttempts == 0 || p.MaxAttempts > maxAttempts {
		p.MaxAttempts = maxAttempts
	}
	return p
}

// check returns a finding for each document.
func (c *checker) check(ctx context.Context, docs []Reread) ([]finding, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	findings := make([]finding, len(docs))
	slots := make(chan struct{}, c.workers)
	var workers sync.WaitGroup
	for start := 0; start < len(docs) && flow.Send(ctx, slots, struct{}{}) == nil; start += c.chunkSize {
		end := min(start+c.chunkSize, len(docs))
		workers.Go(func() {
			defer func() { <-slots }()
			if err := c.checkChunk(ctx, docs[start:end], findings[start:end]); err != nil {
				fail(err)
			}
			noteSteps(ctx, 1)
		})
	}
	workers.Wait()
	return findings, context.Cause(ctx)
}

// checkChunk fills in the findings. If a live change will wait no longer, it goes on with
// smaller holds, so that the others are not checked in vain again.
func (c *checker) checkChunk(ctx context.Context, docs []Reread, findings []finding) error {
	holding, interrupt := context.WithCancel(ctx)
	defer interrupt()
	err := c.checkWhileHolding(holding, interrupt, docs, findings)
	switch half := len(docs) / 2; {
	case err == nil || holding.Err() == nil || ctx.Err() != nil:
		return err
	case half == 0:
		return nil // The document is changing.
	default:
		if err := c.checkChunk(ctx, docs[:half], findings[:half]); err != nil {
			return err
		}
		return c.checkChunk(ctx, docs[half:], findings[half:])
	}
}

func (c *checker) checkWhileHolding(ctx context.Context, interrupt func(), docs []Reread, findings []finding) error {
	keys := make([]DocKey, len(docs))
	for i, doc := range docs {
		keys[i] = doc.Seen.Key()
		findings[i] = finding{doc: doc.Seen}
	}
	h, err := c.intake.hold(ctx, keys, interrupt)
	if err != nil {
		return err
	}
	defer func() {
		c.intake.release(h)
		for i, isBusy := range h.isBusy {
			if isBusy {
				findings[i].kind = foundChanging
			}
		}
	}()

	var held []Reread
	var unfilled []*finding
	for i, isBusy := range h.isBusy {
		if !isBusy {
			held = append(held, docs[i])
			unfilled = append(unfilled, &findings[i])
		}
	}
	for len(held) > 0 {
		n, err := c.checkLeading(ctx, held, unfilled)
		if err != nil {
			return err
		}
		held, unfilled = held[n:], unfilled[n:]
	}
	return nil
}

// checkLeading checks as many of the leading documents as fit in memory, and returns their number.
func (c *checker) checkLeading(ctx context.Context, docs []Reread, findings []*finding) (int, error) {
	maxBytes := max(c.cfg.env.MemoryBudget/8/c.workers, 1)
	var changes []Change
	err := c.retry(ctx, c.policy(StageSource, checkAttempts), func(ctx context.Context) (err error) {
		changes, err = c.cfg.rereadLeading(ctx, docs, maxBytes)
		return err
	})
	if err != nil {
		return 1, c.noteFailure(ctx, findings[0], foundUnreadable, err)
	}

	var probes []*probe
	for i, it := range c.transformOnce(ctx, changes) {
		p, err := c.prepare(ctx, &changes[i], it, findings[i])
		if err != nil {
			return 0, err
		}
		if p != nil {
			probes = append(probes, p)
		}
	}
	return len(changes), c.compare(ctx, probes)
}

// noteFailure returns err, unless it is about the one document. That then gets the given kind of finding.
func (c *checker) noteFailure(ctx context.Context, f *finding, kind findingKind, err error) error {
	failure, _ := errors.AsType[*Error](err)
	isOfDocumentStage := failure != nil && (failure.Stage == StageTransform || failure.Stage == StageAttachments)
	isOfDocument := ClassOf(err) == ClassRejected || isOfDocumentStage && c.cfg.policies[failure.Stage].OnFatal != ActionHalt
	if ctx.Err() != nil || !isOfDocument {
		return err
	}
	f.kind = kind
	c.logFailure.Do(func() {
		c.cfg.env.Logger.WarnContext(ctx, "a document fails on its way to being compared", "doc_id", f.doc.ID, "error", err)
	})
	return nil
}

// transformOnce returns an item for each change, with the result of a first attempt at transforming them together.
func (c *checker) transformOnce(ctx context.Context, changes []Change) (items []*item) {
	var wanted []*item
	for i := range changes {
		it := &item{change: &changes[i], source: &changes[i], page: &page{}, step: stepTransform}
		items = append(items, it)
		if c.processor.isNeedlessRemoval(it) {
			it.setResult(ErrSkip)
		} else {
			wanted = append(wanted, it)
		}
	}
	c.processor.transform(flow.Verifying(ctx), wanted)
	return items
}

// prepare takes the item of a change through the stages before the sink. It returns nil if that has settled the finding.
func (c *checker) prepare(ctx context.Context, current *Change, it *item, f *finding) (*probe, error) {
	f.doc.Rev = strings.Clone(current.Rev)
	f.doc.Op, f.doc.Unmatched = current.Op, current.Unmatched
	f.doc.Occurrence = strings.Clone(current.Occurrence)
	p := &probe{finding: f}
	attempt := func(step stepID, stage Stage, call func(context.Context) error) error {
		it.step = step
		return c.retry(ctx, c.policy(stage, documentAttempts), func(ctx context.Context) error {
			err := call(ctx)
			if isSkip(err) {
				p.skippedBy = stage
				return nil
			}
			return err
		})
	}

	err := attempt(stepTransform, StageTransform, func(ctx context.Context) error {
		if !it.wasTried {
			c.processor.transform(flow.Verifying(ctx), []*item{it})
		}
		it.wasTried = false
		return it.err
	})
	if err == nil && p.skippedBy == "" && c.files != nil {
		err = attempt(stepAttachments, StageAttachments, func(ctx context.Context) (err error) {
			if p.files, err = c.files.VerifyFiles(ctx, c.processor.attachmentRequest(it), c.depth); err != nil {
				return err
			}
			return it.replaceChange(p.files.Change)
		})
	}
	switch {
	case err != nil:
		return nil, c.noteFailure(ctx, f, foundFailing, err)
	case p.skippedBy == StageTransform && current.Op == Upsert:
		f.kind = foundFiltered
		return nil, nil
	case p.skippedBy != "" && current.Op != Upsert:
		p.change = withoutContent(*current)
	default:
		p.change = *it.change
	}
	f.bodySum = crc32.ChecksumIEEE(p.change.Doc)
	return p, nil
}

// compare asks each target about the probes, and settles their findings.
func (c *checker) compare(ctx context.Context, probes []*probe) error {
	if len(probes) == 0 {
		return nil
	}
	changes := make([]Change, len(probes))
	for i, p := range probes {
		changes[i] = p.change
	}
	for index, t := range c.cfg.targets {
		verdicts, err := c.verdictsOf(ctx, t, changes)
		switch {
		case err != nil && len(probes) == 1:
			return c.noteFailure(ctx, probes[0].finding, foundFailing, err)
		case err != nil && ClassOf(err) == ClassRejected:
			half := len(probes) / 2
			if err := c.compare(ctx, probes[:half]); err != nil {
				return err
			}
			return c.compare(ctx, probes[half:])
		case err != nil:
			return err
		}
		for i, p := range probes {
			if index == 0 || gravity(verdicts[i]) > gravity(p.verdict) {
				p.verdict, p.target = verdicts[i], index
			}
		}
	}
	for _, p := range probes {
		p.kind = p.classify(c.cfg.movesDocuments)
	}
	return nil
}

func (c *checker) verdictsOf(ctx context.Context, t target, changes []Change) (verdicts []Verdict, err error) {
	err = c.retry(ctx, c.policy(StageSink, checkAttempts), func(ctx context.Context) (err error) {
		verdicts, err = t.verifier.Compare(ctx, changes, c.depth)
		if err == nil && len(verdicts) != len(changes) {
			return Fatal(fmt.Errorf("%s gave %d verdicts on %d documents", t.name, len(verdicts), len(changes)))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	keepsUnmatched := !c.cfg.env.Unmatched.removesFrom(t.sink)
	for i, verdict := range verdicts {
		if verdict == VerdictStale && changes[i].Unmatched && keepsUnmatched {
			verdicts[i] = VerdictKept
		}
	}
	return verdicts, nil
}
