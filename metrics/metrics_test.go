package metrics_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/metrics"
)

func TestRecorder(t *testing.T) {
	provider, scrape := testmetrics.Prometheus(t)
	base := metrics.NewRecorder(provider, "id", "name")
	uploads := metrics.Counter{Name: "uploads_total"}
	s3, gcs := base.With("provider", "s3"), base.With("provider", "gcs")
	s3.Add(t.Context(), uploads, 2)
	gcs.Add(t.Context(), uploads, 0)
	base.Add(t.Context(), metrics.Counter{Name: "not a name!"}, 1)
	base.Observe(t.Context(), metrics.Histogram{Name: "upload_seconds"}, 0.004)
	stop := base.Watch(metrics.Gauge{Name: "open"}, func() (float64, bool) { return 7, true })

	for _, want := range []string{
		`changes_worker_uploads_total{job_id="id",pipeline="name",provider="s3"} 2`,
		`changes_worker_uploads_total{job_id="id",pipeline="name",provider="gcs"} 0`,
		`changes_worker_upload_seconds_bucket{job_id="id",pipeline="name",le="0.005"} 1`,
		`changes_worker_open{job_id="id",pipeline="name"} 7`,
	} {
		require.Contains(t, scrape(), want)
	}
	stop()
	require.NotContains(t, scrape(), "changes_worker_open")
}
