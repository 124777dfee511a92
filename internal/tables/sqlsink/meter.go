package sqlsink

import (
	"context"
	"errors"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/metrics"
)

var (
	requests        = counter("db_output_requests_total", "{change}", "Changes sent to the SQL sink, counting each attempt.")
	successes       = counter("db_output_success_total", "{change}", "Changes that the SQL sink stored.")
	failures        = counter("db_output_errors_total", "{error}", "Attempts to store a change that failed.")
	skips           = counter("db_output_skipped_total", "{change}", "Changes that had no place in the tables.")
	matched         = counter("db_mapper_matched_total", "{document}", "Documents that a mapping matched.")
	unmatched       = counter("db_mapper_skipped_total", "{document}", "Documents that no mapping matched.")
	mapperErrors    = counter("db_mapper_errors_total", "{error}", "Documents on which a path or transform failed.")
	operations      = counter("db_mapper_ops_total", "{operation}", "Rows written, and tables that a tombstone was applied to.")
	retries         = counter("db_retries_total", "{retry}", "Writes that were to be retried.")
	exhausted       = counter("db_retry_exhausted_total", "{write}", "Writes whose attempts ran out.")
	transientErrors = counter("db_transient_errors_total", "{error}", "Writes that failed for a reason that may pass.")
	permanentErrors = counter("db_permanent_errors_total", "{error}", "Rejected changes, and writes that failed for good.")
	reconnects      = counter("db_pool_reconnects_total", "{reconnect}", "Times that a write succeeded after the server had been lost.")
	nulReplaced     = counter("db_nul_replaced_total", "{document}", "Documents stored with U+0000 replaced by U+FFFD.")
	emptyAsNull     = counter("db_empty_as_null_total", "{document}", "Documents stored with NULL for empty text.")
	responseTime    = metrics.Histogram{Name: "db_output_response_time_seconds", Help: "Time for the SQL sink to write one batch."}
)

func counter(name, unit, help string) metrics.Counter {
	return metrics.Counter{Name: name, Unit: unit, Help: help}
}

// A meter records the metrics of one call, for the pipeline that makes the call.
type meter struct {
	sink     *Sink
	ctx      context.Context
	recorder *metrics.Recorder
}

func (s *Sink) newMeter(ctx context.Context) meter {
	return meter{s, ctx, couchflow.EnvFrom(ctx).Metrics.With("engine", s.schema.Name)}
}

func (m meter) add(c metrics.Counter, n int) {
	if n > 0 {
		m.recorder.Add(m.ctx, c, int64(n))
	}
}

// declare makes the series appear before their first event.
func (m meter) declare() {
	for _, c := range []metrics.Counter{
		requests, successes, failures, skips, matched, unmatched, mapperErrors, operations,
		retries, exhausted, transientErrors, permanentErrors, reconnects, nulReplaced, emptyAsNull,
	} {
		m.recorder.Add(m.ctx, c, 0)
	}
}

func (m meter) observeSince(start time.Time) {
	m.recorder.Observe(m.ctx, responseTime, time.Since(start).Seconds())
}

// countFailure counts the failure of a whole batch, and returns the error to report.
func (m meter) countFailure(batchSize int, err error) error {
	class := couchflow.ClassOf(err)
	if errors.Is(m.ctx.Err(), context.Canceled) || class == couchflow.ClassRejected && batchSize > 1 {
		return err // The pipeline is stopping, or will split the batch and write it again.
	}
	m.add(requests, batchSize)
	m.add(failures, batchSize)
	if class != couchflow.ClassTransient {
		m.add(permanentErrors, 1)
		return err
	}
	m.add(transientErrors, 1)
	if m.sink.schema.IsDisconnect(err) {
		m.sink.disconnected.Store(true)
	}
	return &errs.RetryObserver{Err: err, Retried: func() { m.add(retries, 1) }, Exhausted: func() { m.add(exhausted, 1) }}
}

// countCommit counts the changes of a plan that has been committed.
func (m meter) countCommit(p *plan) {
	skipped := 0
	for _, err := range p.failed.Failed {
		if errors.Is(err, couchflow.ErrSkip) {
			skipped++
		}
	}
	rejected := len(p.failed.Failed) - skipped
	m.add(requests, p.changeCount)
	m.add(successes, p.changeCount-skipped-rejected)
	m.add(skips, skipped)
	m.add(failures, rejected)
	m.add(permanentErrors, rejected)
	m.add(matched, p.counts.matched)
	m.add(unmatched, p.counts.unmatched)
	m.add(mapperErrors, p.counts.mapperErrors)
	m.add(emptyAsNull, p.counts.emptyAsNull)
	m.add(nulReplaced, len(p.counts.nulReplaced))
	if !p.schema.isDocumentTable() {
		m.add(operations, p.counts.operations)
	}
	if p.hasWork() && m.sink.disconnected.CompareAndSwap(true, false) {
		m.add(reconnects, 1)
	}
	for _, id := range p.counts.nulReplaced {
		couchflow.EnvFrom(m.ctx).Logger.WarnContext(m.ctx, "stored a document with U+0000 replaced by U+FFFD", "doc_id", id)
	}
}
