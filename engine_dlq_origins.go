package couchflow

import (
	"context"
	"errors"
	"maps"
	"slices"
)

// submitByOrigin submits the requests for the dead letters of a job with many origins. An origin whose
// source fails or is not that of its checkpoint keeps its dead letters, since they may be all that is left.
func (r *replayer) submitByOrigin(ctx context.Context, into *replay, deadLetters []Change) error {
	if into.problems == nil {
		into.problems = map[string]error{}
	}
	groups := groupByOrigin(deadLetters)
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		if !r.cfg.readsOrigin(name) {
			continue
		}
		problem, wasAsked := into.problems[name]
		if !wasAsked {
			problem = r.askOrigin(ctx, name)
			into.problems[name] = problem
		}
		var keys []DocKey
		for _, c := range groups[name] {
			if problem == nil || errors.Is(problem, ErrOriginDeleted) && c.Op != Upsert {
				keys = append(keys, c.Key())
			}
		}
		into.withheld += len(groups[name]) - len(keys)
		if len(keys) == 0 {
			continue
		}
		err := r.run.withOrigin(ctx, name, func(ctx context.Context, view *run) error { return view.replayer.submitKeys(ctx, into, keys) })
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// askOrigin returns an error unless the origin's source answers soon, and is that of its checkpoint.
func (r *replayer) askOrigin(ctx context.Context, name string) error {
	if err := r.run.checkOriginExists(ctx, name); err != nil {
		return err
	}
	return r.run.workOnOrigin(ctx, name, func(ctx context.Context, view *run) error {
		ctx, cancel := context.WithTimeout(ctx, stallTime)
		defer cancel()
		return view.checkSource(ctx)
	})
}

// submitKeysByOrigin is like submitByOrigin, for those of the keys that have a dead letter.
func (r *replayer) submitKeysByOrigin(ctx context.Context, into *replay, keys []DocKey) error {
	var changes []Change
	for _, key := range keys {
		if key.ID == "" {
			continue
		}
		found, err := r.listDeadLetters(ctx, DLQQuery{Job: r.cfg.env.Job, Key: key, OmitBodies: true})
		if err != nil {
			return err
		}
		for _, deadLetter := range found {
			changes = append(changes, deadLetter.Change)
		}
	}
	return r.submitByOrigin(ctx, into, changes)
}
