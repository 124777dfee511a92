package sqlsink

import (
	"context"

	"github.com/couchflow/couchflow"
)

// A driftReport is told of each part of a document that no column takes.
type driftReport = func(*couchflow.Change, couchflow.DriftPath)

type driftKey struct{}

// WatchDrift makes a Write with the returned context report what the mapping has no column for.
func (s *Sink) WatchDrift(ctx context.Context, report func(*couchflow.Change, couchflow.DriftPath)) context.Context {
	return context.WithValue(ctx, driftKey{}, report)
}

// driftReportFrom returns nil if nobody watches.
func driftReportFrom(ctx context.Context) driftReport {
	report, _ := ctx.Value(driftKey{}).(driftReport)
	return report
}

// reportDrift reports the drift of a document whose rows are built. report may be nil.
func (s *schema) reportDrift(doc *pendingRows, report driftReport) {
	if report != nil && doc.mapping != nil {
		s.mappings.Drift(doc.mapping, doc.scope, func(p couchflow.DriftPath) { report(doc.Change, p) })
	}
}
