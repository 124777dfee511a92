package couchflow

import (
	"context"

	"github.com/couchflow/couchflow/metrics"
)

// The pipeline's own metrics. Their names are a promise; docs/metrics.md lists them.
var (
	up           = metrics.Gauge{Name: "pipeline_up", Unit: "{pipeline}", Help: "1 while the pipeline runs, else 0."}
	retrying     = metrics.Gauge{Name: "pipeline_retrying", Unit: "{pipeline}", Help: "1 while some work is failing and being retried, else 0."}
	standby      = metrics.Gauge{Name: "pipeline_standby", Unit: "{pipeline}", Help: "1 while the pipeline waits for its lease, else 0."}
	handOvers    = metrics.Counter{Name: "pipeline_handovers_total", Unit: "{handover}", Help: "Times that it lost its lease, or its share of a source changed."}
	lastProgress = metrics.Gauge{Name: "last_progress_timestamp_seconds", Help: "When a change was last done, or an idle source last answered."}

	sourceOpens    = metrics.Counter{Name: "source_opens_total", Unit: "{open}", Help: "Times the feed was opened."}
	sourcePages    = metrics.Counter{Name: "source_pages_total", Unit: "{page}", Help: "Pages read from the feed."}
	sourceChanges  = metrics.Counter{Name: "source_changes_total", Unit: "{change}", Help: "Changes read from the feed."}
	sourceBytes    = metrics.Counter{Name: "source_bytes_total", Help: "Bytes of bodies read from the feed."}
	sourceBacklog  = metrics.Gauge{Name: "source_backlog", Unit: "{change}", Help: "Changes that the source has yet to send."}
	sourceWarnings = metrics.Gauge{Name: "source_warnings", Unit: "{warning}", Help: "Problems of the source that do not stop the feed, such as a channel that is not granted."}

	pendingChanges    = metrics.Gauge{Name: "pending_changes", Unit: "{change}", Help: "Changes that are read but not done."}
	pendingBytes      = metrics.Gauge{Name: "pending_bytes", Help: "Bytes of the memory budget in use."}
	changesWritten    = metrics.Counter{Name: "changes_written_total", Unit: "{change}", Help: "Changes that are stored and done."}
	changesSkipped    = metrics.Counter{Name: "changes_skipped_total", Unit: "{change}", Help: "Changes dropped on purpose."}
	changesSuperseded = metrics.Counter{Name: "changes_superseded_total", Unit: "{change}", Help: "Changes replaced by a later one of the same document."}
	rejectedInARow    = metrics.Gauge{Name: "consecutive_rejections", Unit: "{document}", Help: "Documents that one stage has rejected since it last accepted one."}

	stageErrors   = metrics.Counter{Name: "stage_errors_total", Unit: "{error}", Help: "Failures, by stage and class."}
	stageRetries  = metrics.Counter{Name: "stage_retries_total", Unit: "{retry}", Help: "Failures that were to be retried, by stage."}
	stageDuration = metrics.Histogram{Name: "stage_duration_seconds", Help: "Time that a stage took for one page, batch or document."}

	sinkWarnings   = metrics.Gauge{Name: "sink_warnings", Unit: "{warning}", Help: "Problems of the destination that do not stop the job, such as a topic that drops records."}
	outputRequests = metrics.Counter{Name: "output_requests_total", Unit: "{change}", Help: "Changes sent to the sink, counting each attempt."}
	outputSuccess  = metrics.Counter{Name: "output_success_total", Unit: "{change}", Help: "Changes that the sink stored."}
	outputErrors   = metrics.Counter{Name: "output_errors_total", Unit: "{error}", Help: "Attempts to store a change that failed."}
	batchChanges   = metrics.Histogram{Name: "batch_changes", Unit: "{change}", Help: "Changes in a batch.",
		Buckets: []float64{1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10000}}
	batchBytes = metrics.Histogram{Name: "batch_bytes", Help: "Bytes of bodies in a batch.",
		Buckets: []float64{1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24, 1 << 26}}

	checkpointSaves = metrics.Counter{Name: "checkpoint_saves_total", Unit: "{checkpoint}", Help: "Checkpoints saved."}
	checkpointAge   = metrics.Gauge{Name: "checkpoint_age_seconds", Help: "How long the checkpoint has stood still behind what was read."}

	dlqWritten  = metrics.Counter{Name: "dlq_written_total", Unit: "{letter}", Help: "Changes put in the dead-letter queue."}
	dlqReplayed = metrics.Counter{Name: "dlq_replayed_total", Unit: "{letter}", Help: "Dead letters queued for replay."}
	dlqSize     = metrics.Gauge{Name: "dlq_size", Unit: "{letter}", Help: "Entries in the dead-letter queue."}
)

// A count is a field of Counts with its metric.
type count struct {
	metrics.Counter
	value *int64
}

// counters lists the fields that the scheduler publishes.
func (c *Counts) counters() [6]count {
	return [...]count{
		{sourceChanges, &c.Read}, {dlqReplayed, &c.Replayed}, {changesWritten, &c.Written},
		{changesSkipped, &c.Skipped}, {changesSuperseded, &c.Superseded}, {dlqWritten, &c.DeadLettered},
	}
}

// watch exports the status until stop is called. It also makes every counter
// appear at zero, so that a rate can see its first event.
func (m *monitor) watch(ctx context.Context) (stop func()) {
	recorder := m.env.Metrics
	for _, c := range new(Counts).counters() {
		recorder.Add(ctx, c.Counter, 0)
	}
	for _, c := range []metrics.Counter{handOvers, sourceOpens, sourcePages, sourceBytes, checkpointSaves} {
		recorder.Add(ctx, c, 0)
	}
	for _, stage := range m.stages {
		stage.Add(ctx, stageRetries, 0)
	}
	recorder.Set(ctx, up, 1)

	var stops []func()
	for gauge, read := range map[metrics.Gauge]func(Status) (float64, bool){
		sourceBacklog:  func(s Status) (float64, bool) { return float64(s.Backlog), s.BacklogKnown },
		sourceWarnings: func(Status) (float64, bool) { return float64(m.sourceWarningCount()), true },
		sinkWarnings:   func(Status) (float64, bool) { return float64(m.sinkWarningCount()), true },
		rejectedInARow: func(Status) (float64, bool) { return float64(m.rejectedInARow()), true },
		pendingChanges: func(s Status) (float64, bool) { return float64(s.Pending), true },
		pendingBytes:   func(s Status) (float64, bool) { return float64(s.PendingBytes), true },
		checkpointAge:  func(s Status) (float64, bool) { return s.CheckpointAge.Seconds(), true },
		lastProgress:   func(s Status) (float64, bool) { return float64(s.LastProgress.Unix()), !s.LastProgress.IsZero() },
		retrying:       func(s Status) (float64, bool) { return oneIf(s.State == StateRetrying), true },
		standby:        func(Status) (float64, bool) { return oneIf(m.phase() == StateStandby), true },
	} {
		stops = append(stops, recorder.Watch(gauge, func() (float64, bool) { return read(m.snapshot()) }))
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
		recorder.Set(ctx, up, 0)
	}
}

func oneIf(isSo bool) float64 {
	if isSo {
		return 1
	}
	return 0
}
