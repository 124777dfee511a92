package couchflow_test

import (
	"bytes"
	"context"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
)

func TestMetricsInPrometheus(t *testing.T) {
	manual, err := os.ReadFile("docs/metrics.md")
	require.NoError(t, err)

	inBubble(t, func(t *testing.T, r *rig) {
		provider, scrape := testmetrics.Prometheus(t)
		r.source = identified{r.log, couchflow.Identity{Server: "couchdb", Database: "db"}}
		r.log.fill(25)
		r.setFault(failing("doc7", couchflow.Reject(errInjected)))
		_, running := r.start(couchflow.WithMeterProvider(provider), couchflow.WithDLQ(r.queue))
		pass(2 * time.Second)

		text := scrape()
		const labels = `job_id="orders",pipeline="orders"`
		for _, want := range []string{
			`output_requests_total{database="db",` + labels + `,src="couchdb"} 25`,
			`output_success_total{database="db",` + labels + `,src="couchdb"} 24`,
			`output_errors_total{database="db",` + labels + `,src="couchdb"} 1`,
			`stage_errors_total{class="rejected",` + labels + `,stage="sink"} 1`,
			"source_changes_total{" + labels + "} 25", "changes_written_total{" + labels + "} 24", "batch_changes_sum{" + labels + "} 25",
			"dlq_size{" + labels + "} 1", "source_backlog{" + labels + "} 0", "checkpoint_age_seconds{" + labels + "} 0", "pipeline_up{" + labels + "} 1",
		} {
			require.Contains(t, text, "changes_worker_"+want+"\n")
		}
		require.NotContains(t, text, "doc7")
		for line := range strings.Lines(text) {
			require.True(t, line[0] == '#' || strings.Contains(line, labels), line)
		}

		var exported, documented []string
		for _, match := range regexp.MustCompile(`# TYPE changes_worker_(\w+)`).FindAllStringSubmatch(text, -1) {
			exported = append(exported, match[1])
		}
		pipelineSection, _, _ := strings.Cut(string(manual), "## The copy")
		for _, match := range regexp.MustCompile("(?m)^\\| `(\\w+)`").FindAllStringSubmatch(pipelineSection, -1) {
			documented = append(documented, match[1])
		}
		documented = append(documented, "changes_backfilled_total", "doubts", "drift_paths", "needs_backfill", "upkeep_failing") // TestMetricsOfTheCopy has the rest.
		exported = append(exported, "origins")                                                                                   // TestMetricsCountOriginsByState has it.
		require.ElementsMatch(t, documented, exported)

		require.NoError(t, running.Stop())
		require.Contains(t, scrape(), "pipeline_up{"+labels+"} 0\n")
	})
}

func TestOneSpanPerBatchAndStage(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		spans := tracetest.NewSpanRecorder()
		r.log.pageSize = 100
		r.log.fill(100)
		require.NoError(t, r.build(
			couchflow.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))),
			couchflow.WithLimits(couchflow.Limits{MaxChanges: 50}), couchflow.WithConcurrency(100), wrapInArray,
		).CatchUp(t.Context()))

		counts := map[string]int{}
		for _, span := range spans.Ended() {
			counts[span.Name()]++
			require.Contains(t, span.Attributes(), attribute.String("couchflow.job.id", job))
		}
		require.Len(t, spans.Started(), len(spans.Ended()))
		require.Equal(t, map[string]int{"couchflow.source": 1, "couchflow.transform": 2, "couchflow.sink": len(r.writes()), "couchflow.checkpoint": 2}, counts)
	})
}

func TestSpanOfAFailedBatchFollowsTheConventions(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		spans := tracetest.NewSpanRecorder()
		r.log.put("a")
		r.setFault(rejectAll)
		provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		require.Error(t, r.build(couchflow.WithTracerProvider(provider)).CatchUp(t.Context()))

		attributes := map[string][]attribute.KeyValue{}
		for _, span := range spans.Ended() {
			attributes[span.Name()] = span.Attributes()
		}
		require.ElementsMatch(t, []attribute.KeyValue{
			attribute.String("couchflow.job.id", job),
			attribute.String("couchflow.stage.name", "sink"),
			attribute.Int("couchflow.change.count", 1),
			attribute.String("error.type", "rejected"),
		}, attributes["couchflow.sink"])
	})
}

func TestEveryInstrumentHasAUnit(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		reader := sdkmetric.NewManualReader()
		r.log.fill(2)
		r.setFault(failing("doc1", couchflow.Reject(errInjected)))
		r.start(couchflow.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))), couchflow.WithDLQ(r.queue))
		var collected metricdata.ResourceMetrics
		require.NoError(t, reader.Collect(t.Context(), &collected))

		units := map[string]string{}
		for _, m := range collected.ScopeMetrics[0].Metrics {
			require.NotEmpty(t, m.Unit, m.Name)
			units[strings.TrimPrefix(m.Name, "changes_worker_")] = m.Unit
		}
		require.Subset(t, units, map[string]string{"stage_duration_seconds": "s", "source_bytes_total": "By", "pending_changes": "{change}"})
	})
}

func TestLogsNameTheJobAndLeaveOutBodies(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		var logs bytes.Buffer
		r.log.add(couchflow.Change{ID: "rejected", Doc: []byte(`{"diagnosis":"private"}`)})
		r.log.put("hangs")
		r.setFault(failing("rejected", couchflow.Reject(errInjected)))
		_, running := r.start(couchflow.WithLogger(slog.New(slog.NewTextHandler(&logs, nil))), couchflow.WithDLQ(r.queue),
			couchflow.WithAfterWrite(func(ctx context.Context, _ couchflow.Change) error { return waitFor[struct{}](ctx, nil) }))
		pass(61 * time.Second)
		require.Error(t, running.Stop())

		for line := range strings.Lines(logs.String()) {
			require.Contains(t, line, "job_id=orders pipeline=orders")
		}
		require.Contains(t, logs.String(), "action=dead_letter stage=sink doc_id=rejected")
		require.Contains(t, logs.String(), `holding back the checkpoint" job_id=orders pipeline=orders stage=after_write doc_id=hangs waited=1m0s`)
		require.NotContains(t, logs.String(), "private")
	})
}

func TestCheckpointOfAnEmptyFeedDoesNotAge(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p, _ := r.start()
		pass(time.Hour)
		require.NotEmpty(t, p.Status().Position)
		require.Zero(t, p.Status().CheckpointAge)
	})
}
