package main

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/exemplar"

	"github.com/couchflow/couchflow/jobs"
)

// newMetrics adds those of the process, and of the disks that it writes to.
func newMetrics(f *jobs.File) (metric.MeterProvider, http.Handler, error) {
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	err = errors.Join(err, registry.Register(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{})), registry.Register(collectors.NewGoCollector()))
	disks := map[string]string{"temp": os.TempDir(), "api_folder": f.Folder}
	if !strings.Contains(f.StateURL, "://") {
		disks["state"] = filepath.Dir(f.StateURL)
	}
	for name, folder := range disks {
		if _, known := diskPercent(folder); known {
			err = errors.Join(err, registry.Register(prometheus.NewGaugeFunc(
				prometheus.GaugeOpts{Name: "changes_worker_system_disk_percent", Help: "How full a disk is.", ConstLabels: prometheus.Labels{"disk": name}},
				func() float64 { percent, _ := diskPercent(folder); return percent },
			)))
		}
	}
	// The SDK's usual limit would merge the series of a few hundred jobs, and without
	// traces its exemplars only take memory.
	provider := sdk.NewMeterProvider(sdk.WithReader(reader), sdk.WithCardinalityLimit(0), sdk.WithExemplarFilter(exemplar.AlwaysOffFilter))
	return provider, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), err
}
