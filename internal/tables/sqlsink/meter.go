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
	requests        = metrics.Counter{Name: "db_output_requests_total", Unit: "{change}", Help: "Changes sent to the SQL sink, counting each attempt."}
	successes       = metrics.Counter{Name: "db_output_success_total", Unit: "{change}", Help: "Changes that the SQL sink stored."}
	failures        = metrics.Counter{Name: "db_output_errors_total", Unit: "{error}", Help: "Attempts to store a change that failed."}
	skips           = metrics.Counter{Name: "db_output_skipped_total", Unit: "{change}", Help: "Changes that had no place in the tables."}
	matched         = metrics.Counter{Name: "db_mapper_matched_total", Unit: "{document}", Help: "Documents that a mapping matched."}
	unmatched       = metrics.Counter{Name: "db_mapper_skipped_total", Unit: "{document}", Help: "Documents that no mapping matched."}
	mapperErrors    = metrics.Counter{Name: "db_mapper_errors_total", Unit: "{error}", Help: "Documents on which a path or transform failed."}
	operations      = metrics.Counter{Name: "db_mapper_ops_total", Unit: "{operation}", Help: "Rows written, and tables that a tombstone was applied to."}
	retries         = metrics.Counter{Name: "db_retries_total", Unit: "{retry}", Help: "Writes that were to be retried."}
	exhausted       = metrics.Counter{Name: "db_retry_exhausted_total", Unit: "{write}", Help: "Writes whose attempts ran out."}
	transientErrors = metrics.Counter{Name: "db_transient_errors_total", Unit: "{error}", Help: "Writes that failed for a reason that may pass."}
	permanentErrors = metrics.Counter{Name: "db_permanent_errors_total", Unit: "{error}", Help: "Rejected changes, and writes that failed for good."}
	reconnects      = metrics.Counter{Name: "db_pool_reconnects_total", Unit: "{reconnect}", Help: "Times that a write succeeded after the server had been lost."}
	nulReplaced     = metrics.Counter{Name: "db_nul_replaced_total", Unit: "{document}", Help: "Documents stored with U+0000 replaced by U+FFFD."}
	emptied         = metrics.Counter{Name: "db_empty_as_null_total", Unit: "{document}", Help: "Documents stored with NULL for empty text."}
	responseTime    = metrics.Histogram{Name: "db_output_response_time_seconds", Help: "Time for the SQL sink to write one batch."}
)

// A meter records for the pipeline that is making one call.
type meter struct {
	w        *Writer
	ctx      context.Context
	recorder *metrics.Recorder
}

func (w *Writer) meter(ctx context.Context) meter {
	return meter{w, ctx, couchflow.EnvFrom(ctx).Metrics.With("engine", w.Name)}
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
		retries, exhausted, transientErrors, permanentErrors, reconnects, nulReplaced, emptied,
	} {
		m.recorder.Add(m.ctx, c, 0)
	}
}

func (m meter) took(d time.Duration) { m.recorder.Observe(m.ctx, responseTime, d.Seconds()) }

// failed counts the failure of a whole batch, and returns the error to report.
func (m meter) failed(size int, err error) error {
	class := couchflow.ClassOf(err)
	if errors.Is(m.ctx.Err(), context.Canceled) || class == couchflow.ClassRejected && size > 1 {
		return err // The pipeline is stopping, or will write the batch in pieces.
	}
	m.add(requests, size)
	if m.add(failures, size); class != couchflow.ClassTransient {
		m.add(permanentErrors, 1)
		return err
	}
	if m.add(transientErrors, 1); m.w.Disconnected(err) {
		m.w.disconnected.Store(true)
	}
	return &errs.RetryObserver{Err: err, Retried: func() { m.add(retries, 1) }, Exhausted: func() { m.add(exhausted, 1) }}
}

func (m meter) committed(size int, p *plan) {
	skipped := 0
	for _, err := range p.refused.Failed {
		if errors.Is(err, couchflow.ErrSkip) {
			skipped++
		}
	}
	rejected := len(p.refused.Failed) - skipped
	m.add(requests, size)
	m.add(successes, size-skipped-rejected)
	m.add(skips, skipped)
	m.add(failures, rejected)
	m.add(permanentErrors, rejected)
	m.add(matched, p.counts.matched)
	m.add(unmatched, p.counts.unmatched)
	m.add(mapperErrors, p.counts.mapperErrors)
	m.add(emptied, p.counts.emptied)
	m.add(nulReplaced, len(p.counts.nulReplaced))
	if p.set != nil {
		m.add(operations, p.counts.operations)
	}
	if p.hasWork() && m.w.disconnected.CompareAndSwap(true, false) {
		m.add(reconnects, 1)
	}
	for _, id := range p.counts.nulReplaced {
		couchflow.EnvFrom(m.ctx).Logger.WarnContext(m.ctx, "stored a document with U+0000 replaced by U+FFFD", "doc_id", id)
	}
}
