package couchflow

import (
	"context"
	"errors"
	"time"
)

// A MultiSource is a [Source] of many origins, such as the databases of one server. The pipeline reads
// a few origins at a time, each from a position of its own, so that none holds up another. It needs a
// checkpoint store that is an [OriginStore].
//
// The source's own feed has no changes and no position. Its pages name the origins to read, in
// [Page.Origins]. That feed is caught up once it has named every origin that existed when it was
// opened, and it must go on sweeping over all of them, however slowly.
type MultiSource interface {
	// SourceOf returns the source of one origin, or an error if the MultiSource does not select that origin. It
	// does no I/O, and is called each time that the origin is read, so it should be cheap. The source must be
	// a [SingleOrigin]. All those of one MultiSource have the same optional interfaces.
	SourceOf(origin string) (Source, error)
	// Prototype returns a source like those of SourceOf, from which the pipeline learns their optional
	// interfaces. The pipeline never reads it.
	Prototype() Source
}

// An OriginNotice says that an origin of a [MultiSource] exists, or may have changed.
type OriginNotice struct {
	Origin string
	// Mark is where the origin's feed ends, or zero if that is not known. The pipeline does not read an
	// origin whose last page had the same [Page.Mark].
	Mark OriginMark
	// IsLive is set if the origin has just been written or created. It is then read before the others.
	IsLive bool
}

// An OriginMark describes a point in an origin's feed, so that an idle origin need not be read.
type OriginMark struct {
	// Updates counts the changes up to that point. The difference between two marks estimates a backlog.
	Updates int64
	// History changes when the origin is created anew, and with whatever else the feed would report
	// without a change, such as a purge. It is empty only in the zero mark.
	History string
}

// ErrOriginDeleted reports that the server itself has said that an origin of a [MultiSource] does not exist.
var ErrOriginDeleted = Fatal(errors.New("the database was deleted"))

// An OriginState is what a job knows about one of its origins.
type OriginState string

// The states, from the worst to the best.
const (
	// OriginFailing means that the origin cannot be read or delivered. It is tried again.
	OriginFailing OriginState = "failing"
	// OriginDeleted means that the origin no longer exists, or that the source no longer selects it.
	OriginDeleted OriginState = "deleted"
	// OriginBehind means that the origin has changes that are not done.
	OriginBehind OriginState = "behind"
	// OriginCurrent means that all the changes that the job knows of are done.
	OriginCurrent OriginState = "current"
)

// An OriginCheckpoint says how far a job has come in one origin of a [MultiSource].
type OriginCheckpoint struct {
	Origin string
	// Checkpoint is as it would be for a job that read only this origin. Its Destination and Epoch are not used.
	Checkpoint
	// Mark is the [Page.Mark] that came with the position.
	Mark  OriginMark
	State OriginState
	// Backlog estimates the changes after the position.
	Backlog int64
	// Problem says why the origin is failing or counts as deleted, and ProblemSince since when.
	Problem      string
	ProblemSince time.Time
}

// An OriginStore is a [CheckpointStore] that also keeps a checkpoint for each origin of a job.
type OriginStore interface {
	// SaveWithOrigins is like Save, and also replaces the checkpoints of the given origins, with c or after it. It
	// may take several steps, each of which must change nothing and return [ErrFenced] if Save would. Its cost must
	// not grow with the job's other origins. An origin's Job differs from c.Job if c belongs to a part of the job.
	SaveWithOrigins(ctx context.Context, c Checkpoint, origins []OriginCheckpoint) error
	// ListOrigins returns the checkpoints that q selects, in the order of their origins' bytes.
	ListOrigins(ctx context.Context, q OriginQuery) ([]OriginCheckpoint, error)
	// SummarizeOrigins adds up the checkpoints of a job's origins.
	SummarizeOrigins(ctx context.Context, job string) (OriginSummary, error)
	// DeleteOrigins removes the checkpoints of all the origins of c.Job. It returns [ErrFenced] if Save would.
	DeleteOrigins(ctx context.Context, c Checkpoint) error
}

// An OriginQuery selects the checkpoints of a job's origins.
type OriginQuery struct {
	Job string
	// Origin, if set, selects that origin alone.
	Origin string
	// State, if set, selects the origins in that state.
	State OriginState
	// After, if set, is the last origin of the previous page.
	After string
	// Limit is the most checkpoints to return; zero means all.
	Limit int
}

// An OriginSummary counts a job's origins by their state, and adds up their backlogs.
type OriginSummary struct {
	Failing int   `json:"failing"`
	Deleted int   `json:"deleted"`
	Behind  int   `json:"behind"`
	Current int   `json:"current"`
	Backlog int64 `json:"backlog"`
}

// countOf returns the field that counts the origins in a state.
func (s *OriginSummary) countOf(state OriginState) *int {
	switch state {
	case OriginFailing:
		return &s.Failing
	case OriginDeleted:
		return &s.Deleted
	case OriginBehind:
		return &s.Behind
	default:
		return &s.Current
	}
}

// An OriginChecker is a [Sink] or an [AttachmentHandler] that may be unable to keep origins apart.
type OriginChecker interface {
	// CheckManyOrigins returns nil if documents with the same id and different origins are stored apart.
	// Otherwise its error names the setting to change. It is called for a [MultiSource] before Start
	// and in [Pipeline.Check], and does no I/O.
	CheckManyOrigins(ctx context.Context) error
}
