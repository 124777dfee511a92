package jobs

import (
	"maps"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/jobs/internal/reconcile"
)

// Processes of two releases meet during an upgrade, so a report may only gain members within a version.
const reportVersion = 1

// A report is what a process tells its peers, through the state.
type report struct {
	Version int `json:"version"`
	// Generation is the generation of the desired state that the process has acted on.
	Generation int64 `json:"generation"`
	// Pending are the jobs that have yet to start or drain for that generation.
	Pending []string `json:"pending"`
	// CanRun are the jobs that may be placed on the process.
	CanRun []string `json:"can_run"`
	// Jobs has the jobs that the process holds or is draining.
	Jobs map[string]jobReport `json:"jobs"`

	text string // the stored form, so that an unchanged report is not decoded again
}

// A jobReport is the status of one job in one process.
type jobReport struct {
	At        time.Time `json:"at"`
	IsHeld    bool      `json:"held"`
	State     State     `json:"status"`
	Since     time.Time `json:"since"`
	Failure   *failure  `json:"failure,omitempty"`
	RestartAt time.Time `json:"restart_at,omitzero"`
	Restarts  int       `json:"restarts,omitempty"`
	// NeedsRestart is true if the run has older settings than the job.
	NeedsRestart bool `json:"needs_restart,omitempty"`
	// Pipeline lacks its LastError, which is in LastFailure.
	Pipeline    couchflow.Status `json:"pipeline"`
	LastFailure *failure         `json:"last_failure,omitempty"`
	Attachments *attach.Report   `json:"attachments,omitempty"`
}

// summary returns this process's report without the status of its jobs.
func (o *outcome) summary() report {
	return report{
		Version:    reportVersion,
		Generation: o.plan.desired.Generation,
		Pending:    slices.Collect(maps.Keys(o.Pending)),
		CanRun:     slices.Collect(maps.Keys(o.Self.CanRun)),
	}
}

// report returns this process's report.
func (r *reconciler) report() report {
	latest := r.latest.Load()
	own := latest.summary()
	own.Jobs = map[string]jobReport{}
	for id, job := range latest.plan.targets {
		local := localSnapshot(job)
		if job.def.isDryRun || !local.isPresent() {
			continue
		}
		entry := jobReport{
			At: local.at, IsHeld: local.isHeld, State: local.State, Since: local.Since, Failure: failureOf(local.Err),
			RestartAt: local.RestartAt, Restarts: local.Restarts, NeedsRestart: local.needsRestart,
			Pipeline: local.Pipeline, LastFailure: failureOf(local.Pipeline.LastError), Attachments: local.attachments,
		}
		entry.Pipeline.LastError = nil
		own.Jobs[id] = entry
	}
	return own
}

// hasReached reports whether the process has carried out a request.
func (r report) hasReached(request controlRequest) bool {
	if r.Generation < request.generation {
		return false
	}
	if request.jobID == allJobs {
		return len(r.Pending) == 0
	}
	return !slices.Contains(r.Pending, request.jobID)
}

// process returns what placement needs to know about the process that made the report.
func (r report) process(id string) reconcile.Process {
	process := reconcile.Process{ID: id, CanRun: map[string]bool{}, Holds: map[string]int64{}}
	for _, job := range r.CanRun {
		process.CanRun[job] = true
	}
	for job, status := range r.Jobs {
		if status.IsHeld {
			process.Holds[job] = status.Pipeline.Epoch
		}
	}
	return process
}

// snapshot returns a peer's report of a job as that job's snapshot.
func (j jobReport) snapshot(def *definition) snapshot {
	s := snapshot{def: def, at: j.At, isHeld: j.IsHeld, needsRestart: j.NeedsRestart, attachments: j.Attachments}
	s.Status = Status{
		ID: def.id, Name: def.name, Enabled: def.isEnabled, State: j.State, Since: j.Since,
		Err: j.Failure.asError(def.id), RestartAt: j.RestartAt, Restarts: j.Restarts, Pipeline: j.Pipeline,
	}
	s.Pipeline.Stages = maps.Clone(s.Pipeline.Stages)
	s.Pipeline.Warnings = slices.Clone(s.Pipeline.Warnings)
	s.Pipeline.Copy.Drift.Paths = slices.Clone(s.Pipeline.Copy.Drift.Paths)
	s.Pipeline.LastError = j.LastFailure.asError(def.id)
	return s
}
