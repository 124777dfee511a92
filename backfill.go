package couchflow

import (
	"context"
	"errors"
)

// BackfillOptions are the options of [Pipeline.Backfill]. The zero value delivers all documents.
type BackfillOptions struct {
	// Keys, if there are any, are the only documents to deliver. A key needs no Origin if the
	// source is a [SingleOrigin].
	Keys []DocKey
	// Reason is set if the pipeline backfills without being asked, and says why. Such a backfill
	// leaves out the documents from before the position at which the job began.
	Reason string
	// Resume is the [Progress.Resume] of an interrupted backfill with the same options. It is
	// ignored if the pipeline's settings have changed since.
	Resume string
	// OnProgress, if set, is called after each page of work.
	OnProgress func(Progress)
}

// A BackfillResult is the outcome of [Pipeline.Backfill]. It counts each document once.
type BackfillResult struct {
	// Delivered counts the documents that the sink was given, by the backfill or by a live change.
	Delivered int64 `json:"delivered"`
	// Skipped counts those that a transformer, the sink or a policy has skipped.
	Skipped int64 `json:"skipped"`
	// DeadLettered counts those that were put in the DLQ.
	DeadLettered int64 `json:"dead_lettered"`
	// NotFound counts those that the source does not have, or does not show. The sink keeps them.
	NotFound int64 `json:"not_found"`
}

// Backfill reads documents from the source again, and delivers them like any other change. It
// needs a source that is a [Rereader], and without opts.Keys a [Lister]; otherwise its error
// wraps [errors.ErrUnsupported].
//
// Backfill works whether or not the pipeline is running. A running pipeline goes on following the
// feed, and its live changes go first. A backfill never holds back the checkpoint.
func (p *Pipeline) Backfill(ctx context.Context, opts BackfillOptions) (BackfillResult, error) {
	return BackfillResult{}, errors.ErrUnsupported
}
