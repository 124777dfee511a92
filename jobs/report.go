package jobs

import (
	"maps"
	"reflect"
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
	// CanRun are the parts that may be placed on the process. The name of a job's first or only part is the job's ID.
	CanRun []string `json:"can_run"`
	// Jobs has the parts that the process holds or is draining.
	Jobs map[string]jobReport `json:"jobs"`
	// Parts has the number of parts that the process asks for, for each job that asks for several.
	Parts map[string]int `json:"parts,omitempty"`
	// Digests has the [definition.digest] of each job whose operations the process takes, even if the job is stopped.
	Digests map[string]string `json:"digests,omitempty"`
	// IsGuest is true for a process that only attends, and so has no jobs.
	IsGuest bool `json:"guest,omitempty"`

	text  string         // the stored form, so that an unchanged report is not decoded again
	spans map[string]int // for each job with a part in Jobs, one more than the highest index
}

func spansOf(parts map[string]jobReport) map[string]int {
	spans := map[string]int{}
	for name := range parts {
		id := reconcile.JobOf(name)
		spans[id] = max(spans[id], reconcile.IndexOf(name)+1)
	}
	return spans
}

func (r report) canRun(id string) bool {
	_, isListed := slices.BinarySearch(r.CanRun, id)
	return isListed
}

var guestReport = report{Version: reportVersion, IsGuest: true}

// reports has the reports of processes, by process ID.
type reports map[string]report

func (all reports) withoutGuests() reports {
	hosts := maps.Clone(all)
	maps.DeleteFunc(hosts, func(_ string, r report) bool { return r.IsGuest })
	return hosts
}

// haveJob reports whether any of the processes has a job, running or not.
func (all reports) haveJob(id string) bool {
	for _, r := range all {
		_, isDefined := r.Digests[id]
		if isDefined || r.spans[id] > 0 || r.canRun(id) {
			return true
		}
	}
	return false
}

// lowestPartCount returns the lowest number of parts that a process which can run a job asks for, if there is such a process.
func (all reports) lowestPartCount(id string) (lowest int, isKnown bool) {
	for _, r := range all {
		count := max(r.Parts[id], 1)
		if r.canRun(id) && (lowest == 0 || count < lowest) {
			lowest = count
		}
	}
	return lowest, lowest > 0
}

// span returns one more than the highest index of a job's parts that any of the processes has.
func (all reports) span(id string) (span int) {
	for _, r := range all {
		span = max(span, r.spans[id])
	}
	return span
}

// haveOtherSettings reports whether any of the processes has a job with other settings than def.
func (all reports) haveOtherSettings(def *definition) bool {
	for _, r := range all {
		if digest, isDefined := r.Digests[def.id]; isDefined && digest != def.digest() {
			return true
		}
	}
	return false
}

// A jobReport is the status of one job, or of one part of it, in one process.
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
		Pending:    slices.Sorted(maps.Keys(o.Pending)),
		CanRun:     slices.Sorted(maps.Keys(o.Self.CanRun)),
	}
}

// report returns this process's report.
func (r *reconciler) report() report {
	if r.cluster.isGuest() {
		return guestReport
	}
	latest := r.latest.Load()
	own := latest.summary()
	own.Jobs = map[string]jobReport{}
	own.Digests = map[string]string{}
	own.Parts = map[string]int{}
	for id, job := range latest.plan.targets {
		if !job.isRemoved && r.ctx.Err() == nil {
			own.Digests[id] = job.def.digest()
		}
		if job.def.parts > 1 {
			own.Parts[id] = job.def.parts
		}
		for _, part := range job.parts() {
			if local := localSnapshot(part); local.isPresent() && !job.def.isDryRun {
				own.Jobs[part.name()] = local.report()
			}
		}
	}
	return own
}

func (s snapshot) report() jobReport {
	entry := jobReport{
		At: s.at, IsHeld: s.isHeld, State: s.State, Since: s.Since, Failure: failureOf(s.Err),
		RestartAt: s.RestartAt, Restarts: s.Restarts, NeedsRestart: s.needsRestart,
		Pipeline: s.Pipeline, LastFailure: failureOf(s.Pipeline.LastError), Attachments: s.attachments,
	}
	entry.Pipeline.LastError = nil
	return entry
}

// hasNewsSince reports whether the report differs from an older one in more than what time alone changes.
func (r report) hasNewsSince(old report) bool {
	return r.Generation != old.Generation || !maps.Equal(r.Digests, old.Digests) || !maps.Equal(r.Parts, old.Parts) ||
		!slices.Equal(r.Pending, old.Pending) || !slices.Equal(r.CanRun, old.CanRun) ||
		!maps.EqualFunc(r.Jobs, old.Jobs, func(a, b jobReport) bool { return reflect.DeepEqual(a.timeless(), b.timeless()) })
}

// timeless returns the report without the figures that change while a job is idle.
func (j jobReport) timeless() jobReport {
	j.At = time.Time{}
	j.Pipeline.LastProgress = time.Time{}
	j.Pipeline.Stages = nil
	return j
}

// hasJustStartedJob reports whether a job began to run in the last two seconds, and has yet to catch up.
func (r report) hasJustStartedJob() bool {
	for _, job := range r.Jobs {
		if job.State == StateRunning && job.Pipeline.State != couchflow.StateFollowing && time.Since(job.Since) < 2*time.Second {
			return true
		}
	}
	return false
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
