package worker

import (
	"net/http"
	"os"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/exemplar"

	"github.com/couchflow/couchflow/jobs"
)

// newMetrics returns the provider for the jobs' metrics, and a handler that serves them to
// Prometheus. The handler also serves metrics of the process and of the disks that it writes to.
func newMetrics(config *jobs.File) (metric.MeterProvider, http.Handler, error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	registry.MustRegister(collectors.NewGoCollector())
	registerDisk(registry, "temp", os.TempDir())
	registerDisk(registry, "api_folder", config.Folder)
	if !isPostgres(config.StateURL) {
		registerDisk(registry, "state", filepath.Dir(config.StateURL))
	}

	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	if err != nil {
		return nil, nil, err
	}
	provider := sdk.NewMeterProvider(
		sdk.WithReader(reader),
		sdk.WithCardinalityLimit(0),                      // The default limit would merge the series of a few hundred jobs.
		sdk.WithExemplarFilter(exemplar.AlwaysOffFilter), // Without traces, exemplars only take memory.
	)
	return provider, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), nil
}

// registerDisk adds a gauge of how full the disk under dir is, if that can be measured.
func registerDisk(registry *prometheus.Registry, name, dir string) {
	if _, known := diskPercent(dir); !known {
		return
	}
	opts := prometheus.GaugeOpts{
		Name:        "changes_worker_system_disk_percent",
		Help:        "How full a disk is.",
		ConstLabels: prometheus.Labels{"disk": name},
	}
	registry.MustRegister(prometheus.NewGaugeFunc(opts, func() float64 {
		percent, _ := diskPercent(dir)
		return percent
	}))
}
