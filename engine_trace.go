package couchflow

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

const tracerName = "github.com/couchflow/couchflow"

// The attributes of spans. The last is one of OpenTelemetry's semantic conventions, which
// ask for a namespace in the others.
const (
	jobIDKey       = attribute.Key("couchflow.job.id")
	stageKey       = attribute.Key("couchflow.stage.name")
	changeCountKey = attribute.Key("couchflow.change.count")
	errorTypeKey   = attribute.Key("error.type")
)

// startSpan begins the span of one batch at one stage. Each span is the root of its
// own trace, since a run may last for months.
func (m *monitor) startSpan(ctx context.Context, stage Stage) (context.Context, trace.Span) {
	return m.env.TracerProvider.Tracer(tracerName).Start(ctx, "couchflow."+string(stage),
		trace.WithNewRoot(), trace.WithLinks(trace.LinkFromContext(ctx)),
		trace.WithAttributes(jobIDKey.String(m.env.Job), stageKey.String(string(stage))))
}

func endSpan(span trace.Span, changes int, err error) {
	span.SetAttributes(changeCountKey.Int(changes))
	if err != nil {
		span.SetAttributes(errorTypeKey.String(string(ClassOf(err))))
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}

// A sharedSpan is the span of one or more tasks. A batch has a span of its own. In steps that
// take one document at a time, overlapping tasks share a span, up to the size of a batch.
type sharedSpan struct {
	ctx          context.Context
	span         trace.Span
	changes      int
	runningTasks int
	err          error
}

func (t *task) joinSpan(ctx context.Context, m *monitor, batchSize int) {
	st := t.step
	takesBatches := st.id == stepSink || st.id == stepUpdateDLQ
	if st.span == nil || takesBatches || st.span.changes >= batchSize {
		st.span = &sharedSpan{}
		st.span.ctx, st.span.span = m.startSpan(ctx, st.policy.stage)
	}
	t.span = st.span
	t.span.changes += t.changes
	t.span.runningTasks++
}

func (t *task) leaveSpan() {
	t.span.runningTasks--
	if t.span.runningTasks > 0 {
		return
	}
	endSpan(t.span.span, t.span.changes, t.span.err)
	if t.step.span == t.span {
		t.step.span = nil
	}
}
