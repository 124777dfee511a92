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

// startSpan begins the span of one batch at one stage. Each is the root of its
// own trace, since a run may last for months.
func (r *run) startSpan(ctx context.Context, stage Stage) (context.Context, trace.Span) {
	return r.env.TracerProvider.Tracer(tracerName).Start(ctx, "couchflow."+string(stage),
		trace.WithNewRoot(), trace.WithLinks(trace.LinkFromContext(ctx)),
		trace.WithAttributes(jobIDKey.String(r.env.Job), stageKey.String(string(stage))))
}

func endSpan(span trace.Span, changes int, err error) {
	span.SetAttributes(changeCountKey.Int(changes))
	if err != nil {
		span.SetAttributes(errorTypeKey.String(string(ClassOf(err))))
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}

// A wave is the tasks that share a span. A batch is a wave of its own; in steps
// that take documents singly, overlapping tasks share one up to a batch's size.
type wave struct {
	ctx     context.Context
	span    trace.Span
	changes int
	running int
	err     error
}

func (s *scheduler) joinWave(ctx context.Context, st *step, changes int) *wave {
	batches := st.id == stepSink || st.id == stepSettle
	if st.wave == nil || batches || st.wave.changes >= s.limits.MaxChanges {
		st.wave = &wave{}
		st.wave.ctx, st.wave.span = s.startSpan(ctx, st.policy.stage)
	}
	st.wave.changes += changes
	st.wave.running++
	return st.wave
}

func (s *scheduler) leaveWave(t *task) {
	w := t.wave
	if w.running--; w.running > 0 {
		return
	}
	endSpan(w.span, w.changes, w.err)
	if t.step.wave == w {
		t.step.wave = nil
	}
}
