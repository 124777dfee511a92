package metrics_test

import (
	"context"
	"fmt"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/metrics"
)

func Example() {
	reader := sdkmetric.NewManualReader()
	ctx := couchflow.ContextWithEnv(context.Background(), couchflow.Env{Job: "orders", MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})

	// In a driver:
	indexed := metrics.Counter{Name: "search_indexed_total", Help: "Documents added to the index."}
	couchflow.EnvFrom(ctx).Metrics.With("index", "orders").Add(ctx, indexed, 3)

	var collected metricdata.ResourceMetrics
	err := reader.Collect(ctx, &collected)
	first := collected.ScopeMetrics[0].Metrics[0]
	fmt.Println(first.Name, first.Data.(metricdata.Sum[int64]).DataPoints[0].Value, err)
	// Output: changes_worker_search_indexed_total 3 <nil>
}
