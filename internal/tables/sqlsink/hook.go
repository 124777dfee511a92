package sqlsink

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A Hook runs in a transaction, after the writes. It is given the changes that altered their rows.
type Hook func(ctx context.Context, tx Tx, altered []couchflow.Change) error

// A hookCall finds the changes of one transaction that alter their rows, and gives them to the hook.
//
// It compares a digest of each document's rows before and after each round. The statements cannot
// tell, since child rows are deleted and inserted again even if they stay the same.
//
// A nil hookCall does nothing.
type hookCall struct {
	hook    Hook
	effects *effectTable
	plan    *plan
	// keys has the key in effectsTable for each change of a round, by its index in the plan.
	keys map[int]string
	// records has what is known of each document, by that key.
	records map[string]*effectRecord
	// mayRepeatEarlier has the keys of the documents whose earlier changes may come again, even after a delete.
	mayRepeatEarlier map[string]bool
	// altered has the indexes of the changes for the hook, perhaps with repeats.
	altered []int
	// outdated has the indexes of the repeats that a later repeat in the plan undoes.
	outdated map[int]bool
}

// beginHookCall locks the plan's documents, and reads the state of their rows. It returns nil if effects is nil.
func beginHookCall(ctx context.Context, tx Tx, effects *effectTable, p *plan) (*hookCall, error) {
	if effects == nil {
		return nil, nil
	}
	h := &hookCall{
		hook: p.schema.opts.Hook, effects: effects, plan: p,
		keys: map[int]string{}, mayRepeatEarlier: map[string]bool{}, outdated: map[int]bool{},
	}
	for _, i := range slices.Concat(p.roundChanges...) {
		h.keys[i] = effects.keyOf(p.changes[i].Key())
	}
	if len(h.keys) == 0 {
		return h, nil
	}
	var err error
	h.records, err = effects.lock(ctx, tx, slices.Collect(maps.Values(h.keys)))
	if err != nil {
		return nil, err
	}
	firstChanges := p.roundChanges[0] // Every document is in the first round.
	digests, err := h.digestRows(ctx, tx, firstChanges)
	if err != nil {
		return nil, err
	}
	for _, i := range firstChanges {
		if record := h.records[h.keys[i]]; record.rowsDigest != digests[i] {
			// Someone else has changed the rows, so even a repeat has something to set right.
			*record = effectRecord{rowsDigest: digests[i], latestDigest: digests[i]}
		}
	}
	return h, nil
}

// afterRound notes which changes of a round have altered their rows.
func (h *hookCall) afterRound(ctx context.Context, tx Tx, round int) error {
	if h == nil {
		return nil
	}
	changes := h.plan.roundChanges[round]
	digests, err := h.digestRows(ctx, tx, changes)
	if err != nil {
		return err
	}
	isShared := couchflow.EnvFrom(ctx).Shared
	rereads := flow.Rereads(ctx)
	for _, i := range changes {
		h.mayRepeatEarlier[h.keys[i]] = isShared || round > 0 // A retry repeats the earlier rounds.
		record := h.records[h.keys[i]]
		record.rowsDigest = digests[i]
		c := &h.plan.changes[i]
		var kind novelty
		switch {
		case h.outdated[i]:
			kind = outdatedChange
		case isShared:
			kind = record.rememberShared(c)
		default:
			isReread := rereads[flow.Revision{Origin: c.Origin, ID: c.ID, Rev: c.Rev}]
			kind = record.remember(newDelivery(c, isReread), maxDeliveries+round)
		}
		if kind == newChange && digests[i] != record.latestDigest {
			h.altered = append(h.altered, i)
		}
		if kind != outdatedChange {
			record.latestDigest = digests[i]
		}
	}
	return nil
}

// markAltered gives the hook the change that has an index in the plan.
func (h *hookCall) markAltered(change int) {
	if h != nil {
		h.altered = append(h.altered, change)
	}
}

// markOutdated makes the call ignore what a change does to its rows, since a later change puts them back.
func (h *hookCall) markOutdated(change int) {
	if h != nil {
		h.outdated[change] = true
	}
}

// digestRows returns a digest of the rows of each change's document outside history tables, by the
// change's index. The digest of a document without rows is empty.
func (h *hookCall) digestRows(ctx context.Context, tx Tx, changes []int) (map[int]string, error) {
	digests := make(map[int]string, len(changes))
	for _, t := range h.plan.targets {
		if t.History != nil {
			continue // A history may be long, and [plan.resolveHistory] knows which changes it takes.
		}
		var docKeys Rows
		var owners []int
		for _, i := range changes {
			if docKey := t.docKeyOrNil(&h.plan.changes[i]); docKey != nil {
				docKeys = append(docKeys, docKey)
				owners = append(owners, i)
			}
		}
		found, err := t.digestStatement().run(ctx, tx, docKeys)
		if err != nil {
			return nil, err
		}
		for n, row := range found {
			if row[0].Valid {
				digests[owners[n]] = internalKey(digests[owners[n]] + t.Name + row[0].String)
			}
		}
	}
	return digests, nil
}

// digestStatement returns the Digest of the columns whose values come from the document.
func (t *target) digestStatement() *Statement {
	digest := *t.selectDocs
	digest.Verb = Digest
	digest.Returns = t.columns
	return &digest
}

// finish stores what is now known of the documents, and calls the hook if any change altered its rows.
func (h *hookCall) finish(ctx context.Context, tx Tx) error {
	if h == nil {
		return nil
	}
	if err := h.effects.save(ctx, tx, h.records, h.mayRepeatEarlier); err != nil {
		return err
	}
	if len(h.altered) == 0 {
		return nil
	}
	slices.Sort(h.altered)
	return h.hook(ctx, tx, pick(h.plan.changes, slices.Compact(h.altered)))
}

// WholeBatchError turns the error of a user's hook into the failure of the whole batch. A
// [couchflow.BatchError] or [couchflow.ErrSkip] would let changes pass whose rows are rolled back.
func WholeBatchError(err error) error {
	if errors.Is(err, couchflow.ErrSkip) {
		return couchflow.Fatal(errors.New("it returned ErrSkip, but the rows are already written; return nil to store them without an effect"))
	}
	partial, isPartial := errors.AsType[*couchflow.BatchError](err)
	if !isPartial {
		return err
	}
	for _, i := range slices.Sorted(maps.Keys(partial.Failed)) {
		if cause := partial.Failed[i]; cause != nil {
			return WholeBatchError(cause) // After a rejection, the pipeline finds each change at fault.
		}
	}
	return couchflow.Fatal(errors.New("it returned a BatchError that names no change"))
}
