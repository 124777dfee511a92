// Package metrics records a pipeline's measurements with OpenTelemetry.
//
// A pipeline makes its own [Recorder] and hands it to drivers in their Env, so
// only the authors of drivers need this package. Every name gets the prefix
// "changes_worker_" and every series the labels job_id and pipeline. Names are
// written as Prometheus shows them, with their _total or _seconds.
//
// Label values must come from a small set. Never use a document id as a label.
package metrics

import (
	"context"
	"slices"
	"strings"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
)

const (
	prefix = "changes_worker_"
	scope  = "github.com/couchflow/couchflow"
)

// A Counter describes a total that only rises.
type Counter struct {
	Name, Help string
	// Unit is in OpenTelemetry's notation, such as "{request}" for a count of requests.
	// The default is "s" if the name has the word seconds, and "By" if it has bytes.
	Unit string
}

// A Gauge describes a value that rises and falls.
type Gauge struct {
	Name, Help string
	// Unit is like [Counter.Unit].
	Unit string
}

// A Histogram describes a distribution.
type Histogram struct {
	Name, Help string
	// Unit is like [Counter.Unit].
	Unit string
	// Buckets are the upper bounds. The default suits seconds, from a
	// millisecond to five minutes.
	Buckets []float64
}

// A Recorder records the measurements of one job. It is safe for concurrent use.
type Recorder struct {
	meter       metric.Meter
	instruments *sync.Map // by name
	labels      []attribute.KeyValue
	option      metric.MeasurementOption // the labels, ready to use
}

// NewRecorder returns a Recorder that labels its series with the job's id and
// the pipeline's name.
func NewRecorder(provider metric.MeterProvider, jobID, pipeline string) *Recorder {
	r := &Recorder{meter: provider.Meter(scope), instruments: &sync.Map{}}
	return r.With("job_id", jobID).With("pipeline", pipeline)
}

// With returns a Recorder that adds one more label.
func (r *Recorder) With(label, value string) *Recorder {
	labels := append(slices.Clip(r.labels), attribute.String(label, value))
	return &Recorder{meter: r.meter, instruments: r.instruments, labels: labels, option: metric.WithAttributes(labels...)}
}

// Add raises a counter. Adding zero makes the series appear before its first event.
func (r *Recorder) Add(ctx context.Context, c Counter, n int64) {
	instrument[metric.Int64Counter](r, c.Name, noop.Int64Counter{}, func() (metric.Int64Counter, error) {
		return r.meter.Int64Counter(prefix+c.Name, metric.WithDescription(c.Help), withUnit(c.Name, c.Unit))
	}).Add(ctx, n, r.option)
}

// Set gives a gauge a value that stands until Set is called again.
func (r *Recorder) Set(ctx context.Context, g Gauge, value float64) {
	instrument[metric.Float64Gauge](r, g.Name, noop.Float64Gauge{}, func() (metric.Float64Gauge, error) {
		return r.meter.Float64Gauge(prefix+g.Name, metric.WithDescription(g.Help), withUnit(g.Name, g.Unit))
	}).Record(ctx, value, r.option)
}

// Observe adds a sample to a histogram.
func (r *Recorder) Observe(ctx context.Context, h Histogram, value float64) {
	instrument[metric.Float64Histogram](r, h.Name, noop.Float64Histogram{}, func() (metric.Float64Histogram, error) {
		buckets := h.Buckets
		if buckets == nil {
			buckets = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}
		}
		return r.meter.Float64Histogram(prefix+h.Name, metric.WithDescription(h.Help), withUnit(h.Name, h.Unit),
			metric.WithExplicitBucketBoundaries(buckets...))
	}).Record(ctx, value, r.option)
}

// Watch reports a gauge by calling read at each collection, until stop is
// called. The series is absent while read returns false.
func (r *Recorder) Watch(g Gauge, read func() (value float64, known bool)) (stop func()) {
	gauge, err := r.meter.Float64ObservableGauge(prefix+g.Name, metric.WithDescription(g.Help), withUnit(g.Name, g.Unit))
	if err != nil {
		return func() {}
	}
	registration, err := r.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		if value, known := read(); known {
			o.ObserveFloat64(gauge, value, r.option)
		}
		return nil
	}, gauge)
	if err != nil {
		return func() {}
	}
	return func() { _ = registration.Unregister() }
}

// withUnit gives an instrument its unit. Prometheus exporters append a unit to a name only
// if the name lacks it, so a default leaves the name as it is.
func withUnit(name, unit string) metric.InstrumentOption {
	words := strings.Split(name, "_")
	switch {
	case unit != "":
	case slices.Contains(words, "seconds"):
		unit = "s"
	case slices.Contains(words, "bytes"):
		unit = "By"
	}
	return metric.WithUnit(unit)
}

// instrument returns the instrument of that name, creating it once. If the provider refuses
// to create it, the no-op fallback takes its place: metrics must never stop a pipeline.
func instrument[T any](r *Recorder, name string, fallback T, create func() (T, error)) T {
	if cached, ok := r.instruments.Load(name); ok {
		if typed, ok := cached.(T); ok {
			return typed
		}
	}
	created, err := create()
	if err != nil {
		created = fallback
	}
	r.instruments.Store(name, created)
	return created
}
