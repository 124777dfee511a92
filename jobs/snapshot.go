package jobs

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
)

var errCutOff = errors.New("this replica cannot reach the state's database, so it does not know where the job runs")

// A snapshot is a job's status, with the details that the API shows beside it.
type snapshot struct {
	Status
	def *definition
	at  time.Time
	// processes are the IDs of the processes whose status this is.
	processes    []string
	isHeld       bool
	needsRestart bool
	attachments  *attach.Report // nil if the job has none
	// lacksParts is true if the figures leave out a part of the job that is not reading.
	lacksParts bool
}

// localSnapshot returns what one part of a job is doing in this process.
func localSnapshot(job target) snapshot {
	def := job.def
	run := job.runner.snapshot()
	s := snapshot{def: def, at: time.Now(), isHeld: run.isHeld, needsRestart: run.isActive() && !run.def.runsLike(def)}
	s.Status = Status{
		ID: def.id, Name: def.name, Enabled: def.isEnabled, State: run.state, Since: run.since,
		Err: run.err, RestartAt: run.restartAt, Restarts: run.restarts, Pipeline: run.pipelineStatus(def.id),
	}
	if run.pipeline != nil && run.pipeline.components.Attachments != nil {
		s.attachments = new(run.pipeline.components.Attachments.Report())
	}
	switch {
	case s.State == StateIdle && job.isPaused():
		s.State = StateStopped
	case s.State == StateStopped && run.isHeld && run.isCanceled:
		s.State = StateRunning // The job is between the two runs of a restart.
	}
	return s
}

// isActive is true until the job has drained, and while it waits to retry.
func (s snapshot) isActive() bool { return s.State == StateRunning || !s.RestartAt.IsZero() }

// hasLoadedCheckpoint is true if the status of the job's copy is current.
func (s snapshot) hasLoadedCheckpoint() bool { return s.State == StateRunning && s.Pipeline.Epoch != 0 }

// isPresent is true if the process holds the job, or is still draining it.
func (s snapshot) isPresent() bool { return s.isHeld || s.isActive() }

func (s snapshot) isReading() bool {
	return s.State == StateRunning && (s.Pipeline.State == couchflow.StateCatchingUp || s.Pipeline.State == couchflow.StateFollowing)
}

// overview returns what a job is doing, in whichever processes have it.
func (r *reconciler) overview(job target) snapshot {
	return sumParts(job, r.cluster.peerReports().span(job.def.id), r.partOverview)
}

// partOverview is like overview, for one part of a job.
func (r *reconciler) partOverview(job target) snapshot {
	local := localSnapshot(job)
	present := r.presentSnapshots(job.name(), local)
	s := local
	switch {
	case len(present) > 0 && job.def.isShared:
		s = present[0]
		for _, other := range present[1:] {
			s.add(other)
		}
	case len(present) > 0:
		s = slices.MaxFunc(present, compareRelevance)
	case r.isOnItsWay(job):
		s.State = StateRunning
		s.Err = nil
		s.Pipeline.State = couchflow.StateStandby
		s.Pipeline.Warnings = nil // They are from an earlier run.
		if r.cluster.isCutOff() {
			s.Pipeline.State = couchflow.StateRetrying
			s.Pipeline.LastError = errCutOff
			s.Pipeline.LastErrorAt = time.Now()
		}
	}
	if !r.cluster.store.IsSQLite() {
		s.Replicas = slices.Sorted(slices.Values(s.processes))
	}
	return s
}

// isOnItsWay reports whether a process is about to run a job that none holds.
func (r *reconciler) isOnItsWay(job target) bool {
	if !job.isWanted() || r.ctx.Err() != nil || r.hasEnded.Load() {
		return false
	}
	peers := r.cluster.peerReports()
	return !r.cluster.isGuest() || peers.haveJob(job.def.id) && !peers.haveOtherSettings(job.def)
}

// presentSnapshots returns a snapshot from each process that holds or is draining the named part, this process first.
func (r *reconciler) presentSnapshots(name string, local snapshot) []snapshot {
	var present []snapshot
	if local.isPresent() {
		local.processes = []string{r.cluster.id}
		present = append(present, local)
	}
	if local.def.isDryRun || r.cluster.isCutOff() {
		return present
	}
	peers := r.cluster.peerReports()
	for _, id := range slices.Sorted(maps.Keys(peers)) {
		if reported, ok := peers[id].Jobs[name]; ok {
			s := reported.snapshot(local.def)
			s.processes = []string{id}
			present = append(present, s)
		}
	}
	return present
}

// compareRelevance orders the processes that have one job by how much their status matters.
func compareRelevance(a, b snapshot) int {
	return cmp.Or(cmp.Compare(a.relevance(), b.relevance()), cmp.Compare(a.Pipeline.Epoch, b.Pipeline.Epoch))
}

func (s snapshot) relevance() int {
	const draining, halted, waiting, delivering = 0, 1, 2, 3
	switch {
	case !s.isHeld:
		return draining
	case s.State != StateRunning:
		return halted
	case s.Pipeline.State == couchflow.StateStandby:
		return waiting
	}
	return delivering
}

// add sums the figures of a job that runs in several processes, and keeps the worst news.
// The report on attachments stays that of the first process.
func (s *snapshot) add(other snapshot) {
	s.processes = append(s.processes, other.processes...)
	s.Restarts += other.Restarts
	s.needsRestart = s.needsRestart || other.needsRestart
	if other.State == StateError && s.State != StateError {
		s.State = StateError
		s.Since = other.Since
		s.Err = other.Err
		s.RestartAt = other.RestartAt
	}
	addPipelineStatus(&s.Pipeline, other.Pipeline)
}

func addPipelineStatus(sum *couchflow.Status, other couchflow.Status) {
	bestToWorst := []couchflow.State{couchflow.StateFollowing, couchflow.StateStarting, couchflow.StateCatchingUp, couchflow.StateRetrying}
	if slices.Index(bestToWorst, other.State) > slices.Index(bestToWorst, sum.State) {
		sum.State = other.State
	}
	if other.LastErrorAt.After(sum.LastErrorAt) {
		sum.LastError = other.LastError
		sum.LastErrorAt = other.LastErrorAt
	}
	if other.LastProgress.After(sum.LastProgress) {
		sum.LastProgress = other.LastProgress
	}
	sum.Warnings = union(sum.Warnings, other.Warnings)
	sum.Copy.Drift = sumDrift(sum.Copy.Drift, other.Copy.Drift)
	sum.CheckpointAge = max(sum.CheckpointAge, other.CheckpointAge)
	sum.Backlog += other.Backlog
	sum.Pending += other.Pending
	sum.PendingBytes += other.PendingBytes
	sum.Counts.Read += other.Counts.Read
	sum.Counts.Replayed += other.Counts.Replayed
	sum.Counts.Backfilled += other.Counts.Backfilled
	sum.Counts.Written += other.Counts.Written
	sum.Counts.Skipped += other.Counts.Skipped
	sum.Counts.Superseded += other.Counts.Superseded
	sum.Counts.DeadLettered += other.Counts.DeadLettered
	sum.Counts.Retries += other.Counts.Retries
	for stage, counts := range sum.Stages {
		counts.Calls += other.Stages[stage].Calls
		counts.Time += other.Stages[stage].Time
		counts.Errors += other.Stages[stage].Errors
		sum.Stages[stage] = counts
	}
}

// sumDrift joins the drift of two processes.
func sumDrift(a, b couchflow.Drift) couchflow.Drift {
	sum := couchflow.Drift{Paths: slices.Clone(a.Paths), IsTruncated: a.IsTruncated || b.IsTruncated}
	for _, p := range b.Paths {
		i := slices.IndexFunc(sum.Paths, func(q couchflow.DriftPath) bool {
			return p.Table == q.Table && p.Path == q.Path && p.Type == q.Type && p.IsMisfit == q.IsMisfit
		})
		if i < 0 {
			sum.Paths = append(sum.Paths, p)
		} else {
			sum.Paths[i].Count += p.Count
		}
	}
	slices.SortStableFunc(sum.Paths, func(p, q couchflow.DriftPath) int {
		return cmp.Or(cmp.Compare(p.Table, q.Table), cmp.Compare(p.Path, q.Path))
	})
	return sum
}
