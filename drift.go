package couchflow

import (
	"context"
	"time"
)

// A DriftReporter is a [Sink] that can tell which parts of documents it has no column for.
// The pipeline counts them in [CopyStatus.Drift].
type DriftReporter interface {
	// WatchDrift returns the context for one call of Write, and does no I/O. During that call the sink
	// passes each such part to report, with its Table, Path, Type and IsMisfit. It may do so concurrently,
	// and more than once. The pipeline counts a path once for each change, if that change is stored.
	WatchDrift(ctx context.Context, report func(*Change, DriftPath)) context.Context
}

// Drift is what a job's documents have that its table mappings lack. It holds no value of any
// document. A job counts it afresh when its mapping changes, and in each backfill of all documents.
type Drift struct {
	// Paths are in the order of their tables and paths. A pipeline lists at most 100.
	Paths []DriftPath `json:"paths,omitempty"`
	// IsTruncated is set if that limit has left out further paths.
	IsTruncated bool `json:"truncated,omitempty"`
}

// A DriftPath is a place in documents at which values of one type were stored in no column of their own.
type DriftPath struct {
	// Table is the table whose row the value belongs to.
	Table string `json:"table"`
	// Path is such as $.address.zip or $.items[*].note. A * stands for a member name that may
	// itself be a value, such as an id or an e-mail address. A path is cut after 200 bytes, and then ends in "…".
	Path string `json:"path"`
	// Type is the JSON type: "string", "number", "boolean", "object" or "array".
	Type string `json:"type"`
	// IsMisfit is set if the path has a column, which could not hold the value.
	IsMisfit bool `json:"misfit,omitempty"`
	// Count is the number of stored changes that had such a value.
	Count int64 `json:"count"`
	// FirstSeen is when the first of those changes was stored.
	FirstSeen time.Time `json:"first_seen"`
	// Docs are up to three documents that had such a value when they were last stored.
	Docs []DocKey `json:"docs,omitempty"`
}
