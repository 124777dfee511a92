package couchflow

import (
	"cmp"
	"context"
	"log/slog"

	"go.opentelemetry.io/otel/metric"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	"go.opentelemetry.io/otel/trace"
	tracenoop "go.opentelemetry.io/otel/trace/noop"

	"github.com/couchflow/couchflow/metrics"
)

// A Starter is a component of a pipeline that has something to set up, since
// constructors do no I/O.
//
// Like every optional interface, it is also found behind a wrapper that has an
// Unwrap method returning the wrapped component: Unwrap() Sink, Unwrap() Source and
// so on.
type Starter interface {
	// Start runs before the first change of each run of each pipeline that uses
	// the component, perhaps concurrently. If env.DryRun is set it must write
	// nothing. A transient error is retried; any other error halts the pipeline.
	Start(ctx context.Context, env Env) error
}

// A Checker is a component of a pipeline that can test its connection and settings.
type Checker interface {
	// Check returns the problems that it finds. It never writes, and does not need Start to have run.
	Check(ctx context.Context) error
}

// An Env describes the pipeline that is calling. It is in the context of every
// call, so that one driver can serve several pipelines.
type Env struct {
	// Job is the pipeline's job id.
	Job string
	// Origin is the origin of all the changes if the source is a [SingleOrigin], and otherwise empty.
	Origin string
	// ManyOrigins is set if the job's source is a [MultiSource]. A call that is about one of its
	// origins, such as [Verifier.List], has Origin too.
	ManyOrigins bool
	// SourceAddress is the source's [Sequencer.Address], or empty if the source is no Sequencer.
	SourceAddress string
	// SourceInstance is set only for an [Eraser], and then means the same as in a [Batch].
	SourceInstance string
	// Logger already has the job_id and pipeline attributes.
	Logger *slog.Logger
	// Metrics records with the job's labels, on MeterProvider.
	Metrics        *metrics.Recorder
	MeterProvider  metric.MeterProvider
	TracerProvider trace.TracerProvider
	// DryRun is set when nothing may be written.
	DryRun bool
	// MemoryBudget is the pipeline's memory budget, in bytes. A driver that derives much
	// from a document should size its work by the budget.
	MemoryBudget int
	// Shared is set if the source is a [SharedSource], which may send a document's older changes again.
	Shared bool
	// Resumed is set once the run has loaded a checkpoint with a position, which shows that
	// the job has worked before. It is not yet set in Start.
	Resumed bool
	// Lease is the lease that the run holds, or zero. If possible, a driver should refuse a
	// write with [ErrFenced] once it has seen a higher epoch for the job. In
	// [Pipeline.Check] only its Duration is set, and only if the job has a lease.
	Lease Lease
	// Unmatched is the action given to [WithUnmatched], or empty if each sink has its default.
	Unmatched UnmatchedAction
}

type envKey struct{}

// EnvFrom returns the Env of the calling pipeline. Outside a pipeline it
// returns an Env that discards logs, metrics and traces.
func EnvFrom(ctx context.Context) Env {
	if env, ok := ctx.Value(envKey{}).(Env); ok {
		return env
	}
	return Env{}.withDefaults()
}

// ContextWithEnv returns a context for calling a driver as a pipeline would.
// Fields of env that are nil discard what they are given.
func ContextWithEnv(ctx context.Context, env Env) context.Context {
	return context.WithValue(ctx, envKey{}, env.withDefaults())
}

func (e Env) withDefaults() Env {
	e.MemoryBudget = cmp.Or(e.MemoryBudget, defaultMemoryBudget)
	if e.Logger == nil {
		e.Logger = slog.New(slog.DiscardHandler)
	}
	if e.MeterProvider == nil {
		e.MeterProvider = metricnoop.NewMeterProvider()
	}
	if e.TracerProvider == nil {
		e.TracerProvider = tracenoop.NewTracerProvider()
	}
	if e.Metrics == nil {
		e.Metrics = metrics.NewRecorder(e.MeterProvider, e.Job, e.Job)
	}
	return e
}
