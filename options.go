package couchflow

import (
	"context"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
)

// An Option configures a [Pipeline].
type Option func(*config)

// WithSource sets where changes come from. It is required.
func WithSource(s Source) Option {
	return func(c *config) { setComponent(c, "WithSource", &c.source, s) }
}

// WithTransformers adds transformers, which run in the order given.
func WithTransformers(ts ...Transformer) Option {
	return func(c *config) {
		for _, t := range ts {
			c.require(!isNil(t), "WithTransformers", "the argument is nil")
		}
		c.transformers = append(c.transformers, ts...)
	}
}

// An UnmatchedAction says what becomes of a document that stops matching the source's
// filter or a transformer's.
type UnmatchedAction string

const (
	// RemoveUnmatched sends the sink a Remove. That is the default for a [Mirror].
	RemoveUnmatched UnmatchedAction = "remove"
	// KeepUnmatched sends nothing, so the sink keeps what it last stored. That is the
	// default for any other sink.
	KeepUnmatched UnmatchedAction = "keep"
)

// removesFrom reports whether, under this action, a sink gets the removals of unmatched documents.
func (a UnmatchedAction) removesFrom(sink Sink) bool {
	if a != "" {
		return a == RemoveUnmatched
	}
	return as[Mirror](sink).Mirrors()
}

// WithUnmatched sets what becomes of a document that stops matching a filter of the source
// or of a transformer. By default the document is removed from a sink that is a [Mirror], and
// other sinks are not told. With [RemoveUnmatched] every sink gets a Remove, also for documents
// that never matched, and even if another job writes to the same destination.
func WithUnmatched(action UnmatchedAction) Option {
	return func(c *config) { c.env.Unmatched = action }
}

// WithAttachments sets the handler of attachments. By default they stay where
// they are.
func WithAttachments(h AttachmentHandler) Option {
	return func(c *config) { setComponent(c, "WithAttachments", &c.attachments, h) }
}

// WithSink sets where changes go. It is required.
func WithSink(s Sink) Option {
	return func(c *config) { setComponent(c, "WithSink", &c.sink, s) }
}

// WithAfterWrite sets a function to call for each change that the sink has
// stored. The document's next change and the checkpoint wait for it, so it runs
// at least once. Only with [Limits.EveryChange] may the document's next change be in the
// same batch. The function is called concurrently for different documents, and an error
// without a class is transient.
func WithAfterWrite(hook func(ctx context.Context, c Change) error) Option {
	return func(c *config) { setComponent(c, "WithAfterWrite", &c.afterWrite, hook) }
}

// WithCheckpoints sets where progress is saved. By default it lasts only as
// long as the Pipeline value, unless the source keeps its own position.
func WithCheckpoints(s CheckpointStore) Option {
	return func(c *config) { setComponent(c, "WithCheckpoints", &c.checkpoints, s) }
}

// WithCheckpointInterval sets the least time between two saves, and so about
// how much work a crash repeats. The default is one second; zero saves as often
// as the store allows.
func WithCheckpointInterval(d time.Duration) Option {
	return func(c *config) { c.checkpointInterval = d }
}

// WithLease lets only one process at a time run the job, while the others wait for the lease.
// A holder that cannot renew its lease stops writing, and waits too. If the holder dies, another
// process takes over within the duration, which must be at least a second. 15 seconds suits
// most jobs. The processes must share their checkpoints and dead letters.
// A dry run takes no lease.
func WithLease(l Leaser, duration time.Duration) Option {
	return func(c *config) {
		setComponent(c, "WithLease", &c.leaser, l)
		c.leaseDuration = duration
	}
}

// WithDLQ sets where rejected documents go. Without one, they halt the pipeline.
func WithDLQ(q DLQ) Option {
	return func(c *config) { setComponent(c, "WithDLQ", &c.dlq, q) }
}

// WithDLQOptions adjusts how the DLQ is used.
func WithDLQOptions(o DLQOptions) Option {
	return func(c *config) { c.dlqOptions = o }
}

// WithPolicy sets how one stage handles failures.
func WithPolicy(stage Stage, p Policy) Option {
	return func(c *config) { c.chosenPolicies[stage] = p }
}

// WithLimits shapes the writes to the sink. Its non-zero fields override those
// that the sink suggests as a [Limiter].
func WithLimits(l Limits) Option {
	return func(c *config) { c.limits = l }
}

// WithConcurrency sets how many documents the transformers, the attachment handler and the
// after-write hook may each work on at once. The default is 16. The attachment handler may
// also work on that many documents with over 8 MiB of attachments. For the sink, see
// [Limits.Concurrency].
func WithConcurrency(n int) Option {
	return func(c *config) { c.concurrency = n }
}

// WithSequential delivers every change alone and in feed order, each passing
// through all stages before the next begins. It is much slower than the
// default, and overrides the limits and the concurrency.
func WithSequential() Option {
	return func(c *config) { c.sequential = true }
}

// WithMemoryBudget sets how many bytes of changes, with their bookkeeping, the
// pipeline may hold. Reading ahead may use three quarters, and pauses there;
// the rest is for the bodies that stages produce. The default is 32 MiB.
func WithMemoryBudget(bytes int) Option {
	return func(c *config) { c.env.MemoryBudget = bytes }
}

// WithDrainTimeout sets how long a run whose context has ended may go on
// delivering what it has read. The default is 20 seconds. Saving the last
// checkpoint may take up to 5 seconds more.
func WithDrainTimeout(d time.Duration) Option {
	return func(c *config) { c.drainTimeout = d }
}

// WithStartOver reads the feed from its beginning where the pipeline would halt
// with [ErrSourceReset] or [ErrSourceChanged]. Documents that only the old feed
// had stay in the sink. If the source is deleted after the job has read it, the
// pipeline waits for it to be created again.
func WithStartOver() Option {
	return func(c *config) { c.startOver = true }
}

// WithDryRun reads, transforms and counts changes from the checkpoint on, but
// writes nothing: the sink, write-backs, the after-write hook and the DLQ are
// not called, and the checkpoint is not saved.
func WithDryRun() Option {
	return func(c *config) { c.env.DryRun = true }
}

// WithName sets the label of the job's logs and metrics. The default is the job's id.
func WithName(name string) Option {
	return func(c *config) { c.name = name }
}

// WithLogger sets the logger. By default nothing is logged.
func WithLogger(l *slog.Logger) Option {
	return func(c *config) { c.env.Logger = l }
}

// WithMeterProvider sets where metrics go. By default they are discarded.
func WithMeterProvider(p metric.MeterProvider) Option {
	return func(c *config) { c.env.MeterProvider = p }
}

// WithTracerProvider sets where spans go. By default they are discarded.
func WithTracerProvider(p trace.TracerProvider) Option {
	return func(c *config) { c.env.TracerProvider = p }
}
