package jobs

import (
	"context"
	"log/slog"
	"time"

	"github.com/couchflow/couchflow/metrics"
)

var (
	restarts  = metrics.Counter{Name: "job_restarts_total", Unit: "{restart}", Help: "Times that a job was started again after a transient failure."}
	failed    = metrics.Gauge{Name: "job_failed", Unit: "{job}", Help: "1 if a job is halted by a failure that no retry can cure, else 0."}
	stateSize = metrics.Gauge{Name: "state_size_bytes", Help: "The size of the checkpoints, dead letters and job documents."}
)

func (m *Manager) logger(def *definition) *slog.Logger {
	return m.env.Logger.With("job_id", def.name, "pipeline", def.name)
}

func (m *Manager) recorder(def *definition) *metrics.Recorder {
	return metrics.NewRecorder(m.env.MeterProvider, def.name, def.name)
}

// watch reports a job under its name. Unlike the pipeline's own
// series, this one ends with the job or the name, so alerts can tell which still count.
func (m *Manager) watch(j *job, def *definition) {
	j.unwatch()
	m.recorder(def).Add(context.Background(), restarts, 0)
	j.stopWatching.Store(new(m.recorder(def).Watch(failed, func() (value float64, known bool) {
		if j.hasFailed.Load() {
			value = 1
		}
		return value, true
	})))
}

func (j *job) unwatch() {
	if stop := j.stopWatching.Swap(nil); stop != nil {
		(*stop)()
	}
}

func (m *Manager) watchState() (stop func()) {
	return m.env.Metrics.Watch(stateSize, func() (float64, bool) {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		size, err := m.records.Size(ctx)
		return float64(size), err == nil
	})
}
