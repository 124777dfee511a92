package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
)

// BackfillOptions are the options of [Pipeline.Backfill]. The zero value delivers all documents.
type BackfillOptions struct {
	// Keys, if there are any, are the only documents to deliver. A key needs no Origin if the
	// source is a [SingleOrigin].
	Keys []DocKey
	// Origin, if set, is the only origin to deliver, and the origin of each key that has none.
	Origin string
	// Concurrency is how many origins of a [MultiSource] are listed at once. The default is 1.
	Concurrency int
	// Reason is set if the pipeline backfills without being asked, and says why. Such a backfill
	// leaves out the documents from before the position at which the job began.
	Reason string
	// Resume is the [Progress.Resume] of an interrupted backfill with the same options. It is
	// ignored if the pipeline's settings have changed since.
	Resume string
	// OnProgress, if set, is called after each page of work.
	OnProgress func(Progress)
}

// A BackfillResult is the outcome of [Pipeline.Backfill]. It counts documents.
type BackfillResult struct {
	// Delivered counts the documents that the sink was given, by the backfill or by a live change.
	Delivered int64 `json:"delivered"`
	// Removed counts those that a filter does not select, and of which the sink was given a removal.
	// The sink may never have had them.
	Removed int64 `json:"removed"`
	// Skipped counts those that a transformer, the sink or a policy has skipped.
	Skipped int64 `json:"skipped"`
	// DeadLettered counts those that were put in the DLQ.
	DeadLettered int64 `json:"dead_lettered"`
	// NotFound counts those that the source does not have, or does not show. The sink keeps them.
	NotFound int64 `json:"not_found"`
	// Unfinished is empty unless origins of a [MultiSource] have failed. It then counts them, and names
	// the first few with their errors. Their documents still need the backfill.
	Unfinished string `json:"unfinished,omitempty"`
}

func (r *BackfillResult) add(other BackfillResult) {
	r.Delivered += other.Delivered
	r.Removed += other.Removed
	r.Skipped += other.Skipped
	r.DeadLettered += other.DeadLettered
	r.NotFound += other.NotFound
}

func (r BackfillResult) total() int64 {
	return r.Delivered + r.Removed + r.Skipped + r.DeadLettered + r.NotFound
}

// Backfill reads documents from the source again, and delivers them like any other change. It
// needs a source that is a [Rereader], and without opts.Keys a [Lister]; otherwise its error
// wraps [errors.ErrUnsupported].
//
// Backfill works whether or not the pipeline is running. A running pipeline goes on following the
// feed, and its live changes go first. A backfill never holds back the checkpoint.
//
// The changes have a new [Change.ResetID], so a receiver of events does not take them for repeats.
// One backfill runs at a time, and another call waits for it. A backfill that the pipeline has
// started by itself gives way. While another process holds the job's lease, Backfill returns [ErrLeaseHeld].
func (p *Pipeline) Backfill(ctx context.Context, opts BackfillOptions) (BackfillResult, error) {
	docs, err := p.cfg.documentsOf(withOrigin(opts.Keys, opts.Origin))
	if err = cmp.Or(p.cfg.checkBackfillable(len(opts.Keys) == 0), p.cfg.checkChosenOrigin(opts.Origin), opts.validate(), err); err != nil {
		return BackfillResult{}, p.cfg.jobError(Fatal(err))
	}
	b := &backfill{docs: docs, reason: opts.Reason, progress: &progressReporter{p.monitor, backfillingOf, opts.Reason, opts.OnProgress}}
	if err := readResume(opts.Resume, &b.saved); err != nil {
		return BackfillResult{}, p.cfg.jobError(err)
	}
	err = p.backfilling.take(ctx, opts.Reason != "", func(ctx context.Context) error {
		defer b.progress.begin(phaseDelivering)()
		return p.perform(ctx, "backfill", modeWrite, func(ctx context.Context, r *run) error {
			if r.origins != nil {
				return b.performOnOrigins(ctx, r, opts)
			}
			return b.perform(ctx, r)
		})
	})
	return b.saved.Result, err
}

func (o BackfillOptions) validate() error {
	for _, key := range o.Keys {
		if o.Origin != "" && key.Origin != "" && key.Origin != o.Origin {
			return fmt.Errorf("the document %.200q has the origin %.200q, but the backfill is of %.200q", key.ID, key.Origin, o.Origin)
		}
	}
	if o.Concurrency < 0 {
		return errors.New("the concurrency cannot be negative")
	}
	return nil
}

// withOrigin returns the keys, with the given origin in those that have none.
func withOrigin(keys []DocKey, origin string) []DocKey {
	keys = slices.Clone(keys)
	for i := range keys {
		keys[i].Origin = cmp.Or(keys[i].Origin, origin)
	}
	return keys
}
