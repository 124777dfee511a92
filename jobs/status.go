package jobs

import (
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A State says what a job is doing.
type State string

const (
	// StateIdle is the state of a job that has not been started yet.
	StateIdle State = "idle"
	// StateRunning is the state of a job whose pipeline runs, though it may be retrying or draining.
	StateRunning State = "running"
	// StateStopped is the state of a job that was stopped, is offline or has caught up.
	StateStopped State = "stopped"
	// StateError is the state of a job that a failure has halted.
	StateError State = "error"
)

// A Status is a snapshot of a job.
type Status struct {
	ID, Name string
	Enabled  bool
	// Output is the name of the output's driver, or empty for a job that is built in code.
	Output string
	State  State
	// Since is when the job entered that state.
	Since time.Time
	// Err is the failure that halted the job, if any. It is wrapped like [couchflow.Status.LastError].
	Err error
	// RestartAt is when the job will be started again. It is zero if no retry can cure Err.
	RestartAt time.Time
	// Restarts counts such restarts since the job was last started on request.
	Restarts int
	// Replicas are the replicas that have the job, if the DB is PostgreSQL: one, unless the
	// job has parts or its source is shared. What another replica reports is a second or two old.
	Replicas []string
	// Pipeline is the status of the job's pipeline, whose counts begin at each start that is asked for.
	// Its Copy is current only while the job runs; see [Manager.CopyStatus]. For a job in
	// several parts it has the sums of their figures, and the worst of their states.
	Pipeline couchflow.Status
}

// Status returns the status of the job with the given ID, or [ErrNotFound].
func (m *Manager) Status(id string) (Status, error) {
	job, err := m.registry.current().find(id)
	if err != nil {
		return Status{}, err
	}
	return m.status(job), nil
}

// Statuses returns the status of every job, in the order of their names. Jobs made through
// the API are among them once Run has read the state.
func (m *Manager) Statuses() []Status {
	var all []Status
	for _, job := range m.registry.current().sorted() {
		all = append(all, m.status(job))
	}
	return all
}

func (m *Manager) status(job target) Status {
	status := m.overview(job).Status
	if job.def.config != nil {
		status.Output = job.def.config.Output
	}
	status.Err = errs.Marshalable(status.Err)
	status.Pipeline.LastError = errs.Marshalable(status.Pipeline.LastError)
	return status
}

// overview returns a job's snapshot wherever it runs, or its last local one if the manager is not running.
func (m *Manager) overview(job target) snapshot {
	if r := m.reconciler.Load(); r != nil {
		return r.overview(job)
	}
	return sumParts(job, 0, localSnapshot)
}
