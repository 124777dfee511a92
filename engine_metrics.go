package couchflow

import (
	"cmp"
	"context"

	"github.com/couchflow/couchflow/metrics"
)

// The pipeline's own metrics. Their names are a promise; docs/metrics.md lists them.
var (
	up        = metrics.Gauge{Name: "pipeline_up", Unit: "{pipeline}", Help: "1 while the pipeline runs, else 0."}
	retrying  = metrics.Gauge{Name: "pipeline_retrying", Unit: "{pipeline}", Help: "1 while some work is failing and being retried, else 0."}
	standby   = metrics.Gauge{Name: "pipeline_standby", Unit: "{pipeline}", Help: "1 while the pipeline waits for its lease, else 0."}
	handOvers = metrics.Counter{Name: "pipeline_handovers_total", Unit: "{handover}",
		Help: "Times that the pipeline lost its lease, or its share of a source changed."}
	lastProgress = metrics.Gauge{Name: "last_progress_timestamp_seconds", Help: "When a change was last done, or an idle source last answered."}

	sourceOpens    = metrics.Counter{Name: "source_opens_total", Unit: "{open}", Help: "Times the feed was opened."}
	sourcePages    = metrics.Counter{Name: "source_pages_total", Unit: "{page}", Help: "Pages read from the feed."}
	sourceChanges  = metrics.Counter{Name: "source_changes_total", Unit: "{change}", Help: "Changes read from the feed."}
	sourceBytes    = metrics.Counter{Name: "source_bytes_total", Help: "Bytes of bodies read from the feed."}
	sourceBacklog  = metrics.Gauge{Name: "source_backlog", Unit: "{change}", Help: "Changes that the source has yet to send."}
	sourceWarnings = metrics.Gauge{Name: "source_warnings", Unit: "{warning}",
		Help: "Problems of the source that do not stop the feed, such as a channel that is not granted."}
	originCount = metrics.Gauge{Name: "origins", Unit: "{origin}", Help: "Databases of a job that reads many, by state."}

	pendingChanges    = metrics.Gauge{Name: "pending_changes", Unit: "{change}", Help: "Changes that are read but not done."}
	pendingBytes      = metrics.Gauge{Name: "pending_bytes", Help: "Bytes of the memory budget in use."}
	changesWritten    = metrics.Counter{Name: "changes_written_total", Unit: "{change}", Help: "Changes that are stored and done."}
	changesSkipped    = metrics.Counter{Name: "changes_skipped_total", Unit: "{change}", Help: "Changes dropped on purpose."}
	changesSuperseded = metrics.Counter{Name: "changes_superseded_total", Unit: "{change}",
		Help: "Changes replaced by a later one of the same document."}
	rejectedInARow = metrics.Gauge{Name: "consecutive_rejections", Unit: "{document}",
		Help: "Documents that one stage has rejected since it last accepted one."}

	stageErrors   = metrics.Counter{Name: "stage_errors_total", Unit: "{error}", Help: "Failures, by stage and class."}
	stageRetries  = metrics.Counter{Name: "stage_retries_total", Unit: "{retry}", Help: "Failures that were to be retried, by stage."}
	stageDuration = metrics.Histogram{Name: "stage_duration_seconds", Help: "Time that a stage took for one page, batch or document."}

	sinkWarnings = metrics.Gauge{Name: "sink_warnings", Unit: "{warning}",
		Help: "Problems of the destination that do not stop the job, such as a topic that drops records."}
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

	verifiedAt              = metrics.Gauge{Name: "verification_timestamp_seconds", Help: "When the last verification finished."}
	verificationDue         = metrics.Gauge{Name: "verification_due_timestamp_seconds", Help: "When the next scheduled verification is due."}
	verificationDifferences = metrics.Gauge{Name: "verification_differences", Unit: "{document}",
		Help: "Differences that the last verification found, by kind."}
	verificationUnrepaired = metrics.Gauge{Name: "verification_unrepaired", Unit: "{document}",
		Help: "Differences that the last verification left as they were."}
	verificationUnchecked = metrics.Gauge{Name: "verification_unchecked", Unit: "{part}",
		Help: "Parts of the copy that the last verification could not check."}
	openDoubts = metrics.Gauge{Name: "doubts", Unit: "{doubt}", Help: "Unsettled reasons to suspect that the feed has left something out."}

	driftPaths = metrics.Gauge{Name: "drift_paths", Unit: "{path}", Help: "Paths of documents that had no column, or did not fit it, counted once for each JSON type."}

	upkeepFailing = metrics.Gauge{Name: "upkeep_failing", Unit: "{pipeline}",
		Help: "1 while a backfill or a verification that the pipeline started by itself has failed, else 0."}
	needsBackfill     = metrics.Gauge{Name: "needs_backfill", Unit: "{pipeline}", Help: "1 while the sink waits for someone to ask for a backfill, else 0."}
	backfillDone      = metrics.Gauge{Name: "backfill_done", Unit: "{document}", Help: "Documents that the running backfill has done."}
	backfillTotal     = metrics.Gauge{Name: "backfill_total", Unit: "{document}", Help: "Documents that the running backfill expects to do in all."}
	changesBackfilled = metrics.Counter{Name: "changes_backfilled_total", Unit: "{change}", Help: "Documents queued by a backfill or a repair."}
)

// A countField is a field of Counts with its metric.
type countField struct {
	counter metrics.Counter
	value   *int64
}

// fields lists the fields that the scheduler counts.
func (c *Counts) fields() [7]countField {
	return [...]countField{
		{sourceChanges, &c.Read}, {dlqReplayed, &c.Replayed}, {changesWritten, &c.Written},
		{changesSkipped, &c.Skipped}, {changesSuperseded, &c.Superseded}, {dlqWritten, &c.DeadLettered},
		{changesBackfilled, &c.Backfilled},
	}
}

// exportStatus exports the status as gauges until stop is called. It also makes every counter
// appear at zero, so that a rate can see its first event.
func (m *monitor) exportStatus(ctx context.Context) (stop func()) {
	recorder := m.env.Metrics
	for _, field := range new(Counts).fields() {
		recorder.Add(ctx, field.counter, 0)
	}
	for _, c := range []metrics.Counter{handOvers, sourceOpens, sourcePages, sourceBytes, checkpointSaves} {
		recorder.Add(ctx, c, 0)
	}
	for _, stage := range m.stageMetrics {
		stage.Add(ctx, stageRetries, 0)
	}
	recorder.Set(ctx, up, 1)

	// These are called with the monitor locked.
	readers := map[metrics.Gauge]gaugeReader{
		sourceBacklog:  func(s Status) (float64, bool) { return float64(s.Backlog), s.BacklogKnown },
		sourceWarnings: func(Status) (float64, bool) { return float64(len(m.status.Warnings)), true },
		sinkWarnings:   func(Status) (float64, bool) { return float64(len(m.sinkWarnings)), true },
		rejectedInARow: func(Status) (float64, bool) { return float64(m.rejections.length()), true },
		pendingChanges: func(s Status) (float64, bool) { return float64(s.Pending), true },
		pendingBytes:   func(s Status) (float64, bool) { return float64(s.PendingBytes), true },
		checkpointAge:  func(s Status) (float64, bool) { return s.CheckpointAge.Seconds(), true },
		lastProgress:   func(s Status) (float64, bool) { return float64(s.LastProgress.Unix()), !s.LastProgress.IsZero() },
		retrying:       func(s Status) (float64, bool) { return oneIf(s.State == StateRetrying), true },
		standby:        func(Status) (float64, bool) { return oneIf(m.status.State == StateStandby), true },

		verifiedAt:             ofLastVerification(func(v *Verification) int64 { return v.FinishedAt.Unix() }),
		verificationUnrepaired: ofLastVerification(func(*Verification) int64 { return m.copy.status.Unrepaired() }),
		verificationUnchecked:  ofLastVerification(func(v *Verification) int64 { return int64(len(v.Unchecked)) }),
		verificationDue: func(Status) (float64, bool) {
			return float64(m.copy.verificationDue.Unix()), !m.copy.verificationDue.IsZero()
		},
		openDoubts:    func(s Status) (float64, bool) { return float64(len(s.Copy.Doubts)), true },
		driftPaths:    func(s Status) (float64, bool) { return float64(len(s.Copy.Drift.Paths)), s.Epoch != 0 },
		upkeepFailing: func(Status) (float64, bool) { return oneIf(cmp.Or(m.copy.choreFailures[:]...) != nil), true },
		needsBackfill: func(s Status) (float64, bool) { return oneIf(s.Copy.NeedsBackfill != ""), true },
		backfillDone:  ofBackfill(func(p *Progress) int64 { return p.Done }),
		backfillTotal: ofBackfill(func(p *Progress) int64 { return p.Total }),
	}
	var stops []func()
	watch := func(recorder *metrics.Recorder, gauge metrics.Gauge, read gaugeReader) {
		stops = append(stops, recorder.Watch(gauge, func() (float64, bool) {
			m.mu.Lock()
			defer m.mu.Unlock()
			return read(m.snapshotLocked())
		}))
	}
	for gauge, read := range readers {
		watch(recorder, gauge, read)
	}
	for _, kind := range []DifferenceKind{DifferenceMissing, DifferenceStale, DifferenceExtra, DifferenceMissingFiles} {
		count := func(v *Verification) int64 { return *v.countOf(kind) }
		watch(recorder.With("kind", string(kind)), verificationDifferences, ofLastVerification(count))
	}
	if m.env.ManyOrigins {
		for _, state := range []OriginState{OriginFailing, OriginDeleted, OriginBehind, OriginCurrent} {
			count := func(s Status) (float64, bool) { return float64(*s.Origins.countOf(state)), s.Epoch != 0 }
			watch(recorder.With("state", string(state)), originCount, count)
		}
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
		recorder.Set(ctx, up, 0)
	}
}

// A gaugeReader takes a gauge's value from a status.
type gaugeReader func(Status) (value float64, isKnown bool)

func ofLastVerification(read func(*Verification) int64) gaugeReader {
	return func(s Status) (float64, bool) {
		if s.Copy.LastVerification == nil {
			return 0, false
		}
		return float64(read(s.Copy.LastVerification)), true
	}
}

func ofBackfill(read func(*Progress) int64) gaugeReader {
	return func(s Status) (float64, bool) {
		if s.Copy.Backfilling == nil {
			return 0, false
		}
		return float64(read(s.Copy.Backfilling)), true
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
