package jobs

import (
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/errs"
)

// A State is what a job is doing.
type State string

const (
	// StateIdle is a job that has not been started yet.
	StateIdle State = "idle"
	// StateRunning is one whose pipeline runs, though it may be retrying or draining.
	StateRunning State = "running"
	// StateStopped is one that was stopped, is offline or has caught up.
	StateStopped State = "stopped"
	// StateError is one that a failure has halted.
	StateError State = "error"
)

// A Status is a snapshot of a job.
type Status struct {
	ID, Name string
	Enabled  bool
	State    State
	// Since is when it got that state.
	Since time.Time
	// Err is the failure that halted it, if one did. It is wrapped like [couchflow.Status.LastError].
	Err error
	// RestartAt is when it will be started again. It is zero if no retry can cure Err.
	RestartAt time.Time
	// Restarts counts such restarts since it was last started on request.
	Restarts int
	// Replicas are those that have it, if the DB is PostgreSQL: one, unless its source is shared.
	// What another replica reports is a second or two old.
	Replicas []string
	// Pipeline is the status of its pipeline, whose counts begin at each start that is asked for.
	Pipeline couchflow.Status
}

// Status returns that of one job, or [ErrNotFound].
func (m *Manager) Status(id string) (Status, error) {
	j, _, err := m.find(id)
	if err != nil {
		return Status{}, err
	}
	return m.status(j), nil
}

// Statuses returns those of all jobs, in the order of their names. Job documents are among
// them once Run has read them.
func (m *Manager) Statuses() (all []Status) {
	for _, j := range m.all() {
		all = append(all, m.status(j))
	}
	return all
}

func (m *Manager) status(j *job) Status {
	s := m.overview(j).Status
	s.Err, s.Pipeline.LastError = errs.Marshalable(s.Err), errs.Marshalable(s.Pipeline.LastError)
	return s
}

// A snapshot is a job on this replica, or as [Manager.overview] returns it.
type snapshot struct {
	Status
	def       *definition
	run       *run
	isRemoved bool
	// isHere is set if it should run on this replica.
	isHere, needsRestart bool
	// canBePlaced is set if this replica could take it.
	canBePlaced bool
	at          time.Time
	// attachments returns nil if there is no report.
	attachments func() *attach.Report
}

func (m *Manager) snapshot(j *job) (s snapshot) {
	m.update(func() {
		s = snapshot{def: j.def, run: j.run, isRemoved: j.removed, isHere: m.shouldRun(j), at: time.Now(), Status: Status{
			ID: j.def.id, Name: j.def.name, Enabled: j.def.enabled, State: j.state, Since: j.since, Err: j.err, RestartAt: j.restartAt, Restarts: j.restarts,
		}}
		s.needsRestart = j.isActive() && !j.run.def.runsAs(j.def)
		s.canBePlaced = m.isRunning() && j.def.enabled && !j.removed && !j.def.runsEverywhere() && !j.isUnfit()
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
