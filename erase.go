package couchflow

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/couchflow/couchflow/internal/engine/optional"
)

// An Eraser is a [Sink] or an [AttachmentHandler] that can take out all that it has stored
// of a document, including what a delete leaves behind. A [DLQ] can be an Eraser too, and is
// called once its entries are deleted.
type Eraser interface {
	// Erase is given a Remove for each document, without a revision. The Keyspace is zero
	// unless the source is a [SingleOrigin]. Erase succeeds for a document that it lacks, and
	// does not need Start to have run. With an error it returns what it has done so far.
	Erase(ctx context.Context, docs []Change) (Erasure, error)
}

// An Erasure is the outcome of [Pipeline.Erase].
type Erasure struct {
	// Rows, Objects, Files and DeadLetters count what was removed. Files are the copies
	// of attachments.
	Rows, Objects, Files, DeadLetters int
	// Unreachable describes each place that may still hold the documents, and what a
	// person can do about it.
	Unreachable []string
	// StillInSource has the documents whose content the source still has, perhaps in a
	// tombstone, and those about which it could not be asked. Their next change, a repair,
	// a backfill or a reset of the checkpoint delivers them again.
	StillInSource []DocKey
}

// Add adds the outcome of another erasure to e.
func (e *Erasure) Add(other Erasure) {
	e.Rows += other.Rows
	e.Objects += other.Objects
	e.Files += other.Files
	e.DeadLetters += other.DeadLetters
	e.StillInSource = append(e.StillInSource, other.StillInSource...)
	for _, place := range other.Unreachable {
		if !slices.Contains(e.Unreachable, place) {
			e.Unreachable = append(e.Unreachable, place)
		}
	}
}

func unreachable(format string, args ...any) Erasure {
	return Erasure{Unreachable: []string{fmt.Sprintf(format, args...)}}
}

// maxErasedAtOnce limits the keys of one call of Erase.
const maxErasedAtOnce = 1000

// Erase removes all that the pipeline has stored of up to 1,000 documents: rows,
// soft-deleted bodies, objects, copied files and dead letters. The result names the places
// that it cannot reach. A key needs no Origin if the source is a [SingleOrigin].
// Under [WithPart], the keys of other parts are left alone.
//
// Erase never changes the source, so delete the documents there first. It also removes
// files that a write-back has moved out of the source, which are the only copies.
//
// It works whether or not the pipeline is running, and first waits for the changes of those
// documents that are under way. It tries every component once. After an error, call it again.
func (p *Pipeline) Erase(ctx context.Context, keys ...DocKey) (Erasure, error) {
	docs, err := p.documentsToErase(keys)
	if err != nil {
		return Erasure{}, p.cfg.jobError(Fatal(err))
	}
	groups := map[string][]Change{"": docs}
	if p.cfg.multi != nil {
		groups = groupByOrigin(docs)
	}
	if err := p.awaitDocuments(ctx, docs); err != nil {
		return Erasure{}, p.cfg.jobError(fmt.Errorf("nothing was erased, since %w", err))
	}
	var total Erasure
	var failures []error
	for _, origin := range slices.Sorted(maps.Keys(groups)) {
		ctx, e := p.beginErasing(ctx, origin)
		erasure, err := e.erase(ctx, groups[origin])
		total.Add(erasure)
		failures = append(failures, err)
	}
	return total, errors.Join(failures...)
}

// awaitDocuments returns once the changes of the documents that are under way are done.
func (p *Pipeline) awaitDocuments(ctx context.Context, docs []Change) error {
	if r := p.slot.currentRun(); r != nil {
		if err := r.awaitDocuments(ctx, docs); err != nil {
			return fmt.Errorf("a change of the documents is still under way: %w", err)
		}
	}
	return nil
}

// An erasing erases documents of a job, or of one of its many origins.
type erasing struct {
	pipeline        *Pipeline
	cfg             *config
	isSourceDeleted bool
}

// beginErasing also returns the context for the erasing's calls. The origin matters only for a [MultiSource].
func (p *Pipeline) beginErasing(ctx context.Context, origin string) (context.Context, *erasing) {
	e := &erasing{pipeline: p, cfg: p.cfg}
	if p.cfg.multi != nil {
		e.cfg = p.cfg.forStoredOrigin(origin)
	}
	env := e.cfg.env
	identity, err := e.identify(ContextWithEnv(ctx, env)) // findInSource reports an outage.
	env.SourceInstance = identity.Instance
	e.isSourceDeleted = errors.Is(err, ErrOriginDeleted)
	return ContextWithEnv(ctx, env), e
}

// erase tries every component once.
func (e *erasing) erase(ctx context.Context, docs []Change) (Erasure, error) {
	p := e.pipeline
	var total Erasure
	var failures []error
	for _, place := range []struct {
		stage Stage
		erase func(context.Context, []Change) (Erasure, error)
	}{
		{StageAttachments, p.eraseFiles},
		{StageDLQ, p.eraseDeadLetters}, // Before the sink, which may wipe a file that the two share.
		{StageSink, p.eraseFromSink},
		{StageCheckpoint, p.eraseFromDrift},
		{StageSource, e.findInSource},
	} {
		policy := e.cfg.policies[place.stage]
		policy.Timeout = 0 // Searching a large store takes as long as it takes.
		err := policy.attempt(ctx, func(ctx context.Context) error {
			erasure, err := place.erase(ctx, docs)
			total.Add(erasure)
			return err
		})
		if err != nil {
			failures = append(failures, p.cfg.stageError(place.stage, err))
		}
	}
	if r := p.slot.currentRun(); r != nil {
		r.dlq.changed.Raise()
	}
	e.cfg.env.Logger.InfoContext(ctx, "erased documents", "documents", len(docs), "rows", total.Rows, "objects", total.Objects,
		"files", total.Files, "dead_letters", total.DeadLetters, "unreachable", len(total.Unreachable), "failures", len(failures))
	return total, errors.Join(failures...)
}

func (e *erasing) identify(ctx context.Context) (identity Identity, err error) {
	err = e.cfg.policies[StageSource].attempt(ctx, func(ctx context.Context) (err error) {
		identity, err = as[Identifier](e.cfg.source).Identify(ctx)
		return err
	})
	return identity, err
}

// documentsToErase checks the keys, and returns a Remove for each distinct key.
func (p *Pipeline) documentsToErase(keys []DocKey) ([]Change, error) {
	switch {
	case p.cfg.env.DryRun:
		return nil, errors.New("a dry run cannot erase")
	case len(keys) == 0 || len(keys) > maxErasedAtOnce:
		return nil, fmt.Errorf("erasing takes from 1 to %d documents at once, not %d", maxErasedAtOnce, len(keys))
	}
	docs, err := p.cfg.documentsOf(keys)
	for i, doc := range docs {
		docs[i] = removalOf(doc)
	}
	return docs, err
}

func (p *Pipeline) eraseFiles(ctx context.Context, docs []Change) (Erasure, error) {
	if p.cfg.attachments == nil {
		return Erasure{}, nil
	}
	if eraser, ok := optional.As[Eraser](p.cfg.attachments); ok {
		return eraser.Erase(ctx, docs)
	}
	return unreachable("the attachment handler %T cannot erase, so remove its files yourself", p.cfg.attachments), nil
}

func (p *Pipeline) eraseFromSink(ctx context.Context, docs []Change) (Erasure, error) {
	erasure, err := eraseFrom(ctx, p.cfg.sink, docs)
	if p.cfg.afterWrite != nil {
		erasure.Unreachable = append(erasure.Unreachable, "the after-write hook was given the documents, so remove what it made of them")
	}
	return erasure, err
}

func eraseFrom(ctx context.Context, sink Sink, docs []Change) (Erasure, error) {
	if eraser, ok := optional.As[Eraser](sink); ok {
		return eraser.Erase(ctx, docs)
	}
	return unreachable("the sink %T cannot erase, so remove the documents from its destination yourself", sink), nil
}

func (p *Pipeline) eraseDeadLetters(ctx context.Context, docs []Change) (Erasure, error) {
	if p.cfg.dlq == nil {
		return Erasure{}, nil
	}
	var keys []DocKey
	for _, doc := range docs {
		found, err := p.cfg.dlq.List(ctx, DLQQuery{Job: p.cfg.env.Job, Key: doc.Key(), OmitBodies: true})
		if err != nil {
			return Erasure{}, err
		}
		if len(found) > 0 {
			keys = append(keys, doc.Key())
		}
	}
	if err := p.cfg.dlq.Delete(ctx, p.cfg.env.Job, keys); err != nil {
		return Erasure{}, err
	}
	var erasure Erasure
	var err error
	if eraser, ok := optional.As[Eraser](p.cfg.dlq); ok {
		erasure, err = eraser.Erase(ctx, docs)
	}
	erasure.DeadLetters += len(keys)
	return erasure, err
}

// eraseFromDrift drops the documents from the examples of the [Drift]. A failure of the checkpoint's
// store is no error, since that store may be a source which is gone.
func (p *Pipeline) eraseFromDrift(ctx context.Context, docs []Change) (Erasure, error) {
	if _, hasDrift := optional.As[DriftReporter](p.cfg.sink); !hasDrift {
		return Erasure{}, nil
	}
	if r := p.slot.currentRun(); r != nil && r.committer.isClaimed.Load() {
		r.notebook.editDrift(func(old Drift) Drift { return old.withoutExamples(docs) })
		return Erasure{}, nil
	}
	p.monitor.updateCopy(func(c *copyReport) { c.status.Drift = c.status.Drift.withoutExamples(docs) })
	if p.cfg.shared != nil {
		return Erasure{}, nil
	}
	if err := p.eraseFromStoredDrift(ctx, docs); err != nil {
		return unreachable("the checkpoint may have ids of the documents as examples of drift, so erase them again later: %v", err), nil
	}
	return Erasure{}, nil
}

// eraseFromStoredDrift edits the checkpoint while no run has claimed it.
func (p *Pipeline) eraseFromStoredDrift(ctx context.Context, docs []Change) error {
	var isDone bool
	err := p.slot.whileEmpty(func() error {
		isDone = true
		saved, hasChanged, err := p.loadWithoutExamples(ctx, docs)
		if err != nil || !hasChanged {
			return err
		}
		return p.cfg.checkpoints.Save(ctx, saved)
	})
	if isDone || !p.cfg.hasCheckpointStore() {
		return err
	}
	_, hasChanged, err := p.loadWithoutExamples(ctx, docs)
	if hasChanged {
		return errors.New("the job is starting, standing by or being verified")
	}
	return err
}

// loadWithoutExamples returns the stored checkpoint without the documents among the examples of its drift.
func (p *Pipeline) loadWithoutExamples(ctx context.Context, docs []Change) (saved Checkpoint, hasChanged bool, err error) {
	if saved, err = p.cfg.loadCheckpoint(ctx); err != nil {
		return saved, false, err
	}
	n, err := parseNotes(saved.Notes)
	before := toJSON(n)
	n.Drift = n.Drift.withoutExamples(docs)
	saved.Notes = toJSON(n)
	return saved, saved.Notes != before, err
}

// findInSource erases nothing. It reports the documents that could be delivered again.
func (e *erasing) findInSource(ctx context.Context, docs []Change) (Erasure, error) {
	if e.isSourceDeleted {
		return Erasure{}, nil
	}
	if e.cfg.rereader == nil {
		return unreachable("the source cannot be asked for the documents, and delivers them again if it is read again while it has them"), nil
	}
	var erasure Erasure
	var failure error
	for _, doc := range docs {
		var current Change
		if failure == nil {
			current, failure = e.cfg.rereader.Reread(ctx, doc)
		}
		if failure != nil || current.Op == Upsert || current.Unmatched || hasContent(current.Doc) {
			erasure.StillInSource = append(erasure.StillInSource, doc.Key())
		}
	}
	if failure != nil {
		erasure.Unreachable = []string{fmt.Sprintf("the source could not be asked, so it is taken to have the documents still: %v", failure)}
	}
	return erasure, nil
}

// hasContent reports whether a tombstone has a member that the application put there.
func hasContent(tombstone json.RawMessage) bool {
	var members map[string]json.RawMessage
	if json.Unmarshal(tombstone, &members) != nil {
		return false
	}
	for name := range members {
		if name == "_attachments" || name == "" || name[0] != '_' {
			return true
		}
	}
	return false
}
