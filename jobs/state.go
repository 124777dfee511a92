package jobs

import (
	"context"
	"log/slog"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/metrics"
)

// A Status is what a job is doing.
type Status string

const (
	// StatusIdle is a job that has not been started yet.
	StatusIdle Status = "idle"
	// StatusRunning is one whose pipeline runs, though it may be retrying or draining.
	StatusRunning Status = "running"
	// StatusStopped is one that was stopped, is offline or has caught up.
	StatusStopped Status = "stopped"
	// StatusError is one that a failure has halted.
	StatusError Status = "error"
)

// A State is a snapshot of a job.
type State struct {
	ID, Name string
	Enabled  bool
	Status   Status
	// Since is when it got that status.
	Since time.Time
	// Err is the failure that halted it, if one did.
	Err error
	// RestartAt is when it will be started again. It is zero if no retry can cure Err.
	RestartAt time.Time
	// Restarts counts those since it was last started.
	Restarts int
	// Replicas are those that have it, if the DB is PostgreSQL: one, unless its source is shared.
	// What another replica reports is a second or two old.
	Replicas []string
	// Pipeline is about the time since then.
	Pipeline couchflow.Status
}

// State returns that of one job, or [ErrNotFound].
func (m *Manager) State(id string) (State, error) {
	j, _, err := m.find(id)
	if err != nil {
		return State{}, err
	}
	return m.overview(j).State, nil
}

// States returns those of all jobs, in the order of their names. Job documents are among
// them once Run has read them.
func (m *Manager) States() (states []State) {
	for _, j := range m.all() {
		states = append(states, m.overview(j).State)
	}
	return states
}

// A snapshot is a job on this replica, or as [Manager.overview] returns it.
type snapshot struct {
	State
	def       *definition
	run       *run
	isRemoved bool
	// isHere is set if it should run on this replica.
	isHere, needsRestart bool
	at                   time.Time
	// attachments returns nil if there is no report.
	attachments func() *attach.Report
}

func (m *Manager) snapshot(j *job) (s snapshot) {
	m.update(func() {
		s = snapshot{def: j.def, run: j.run, isRemoved: j.removed, isHere: m.shouldRun(j), at: time.Now(), State: State{
			ID: j.def.id, Name: j.def.name, Enabled: j.def.enabled, Status: j.status, Since: j.since, Err: j.err, RestartAt: j.restartAt, Restarts: j.restarts,
		}}
		s.needsRestart = j.isActive() && !j.run.def.runsAs(j.def)
	})
	s.attachments = func() *attach.Report {
		if s.run == nil || s.run.parts.Attachments == nil {
			return nil
		}
		return new(s.run.parts.Attachments.Report())
	}
	if s.Pipeline = (couchflow.Status{Job: s.ID, State: couchflow.StateIdle}); s.run != nil {
		s.Pipeline = s.run.Status()
	}
	return s
}

var (
	restarts  = metrics.Counter{Name: "job_restarts_total", Help: "Times that a job was started again after a transient failure."}
	failed    = metrics.Gauge{Name: "job_failed", Help: "1 if a job is halted by a failure that no retry can cure, else 0."}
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
