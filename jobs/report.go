package jobs

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/jobs/internal/replicas"
)

// Replicas of two releases meet during an upgrade, so reports and orders may only grow.
const reportVersion = 1

// A report is what a replica tells the others.
type report struct {
	Version int `json:"version"`
	// Known are the jobs that could be placed there. Another may have other code, or another file.
	Known []string            `json:"known"`
	Jobs  map[string]sighting `json:"jobs"`
}

// A sighting is the state of a job that a replica has taken.
type sighting struct {
	At        time.Time `json:"at"`
	State     State     `json:"status"`
	Since     time.Time `json:"since"`
	Failure   *failure  `json:"failure,omitempty"`
	RestartAt time.Time `json:"restart_at,omitzero"`
	// Draining is set if the replica is giving it up.
	Draining     bool             `json:"draining,omitempty"`
	Restarts     int              `json:"restarts,omitempty"`
	NeedsRestart bool             `json:"needs_restart,omitempty"`
	Pipeline     couchflow.Status `json:"pipeline"`
	LastFailure  *failure         `json:"last_failure,omitempty"`
	Attachments  *attach.Report   `json:"attachments,omitempty"`
}

// A failure is an error as the API shows it, and as replicas pass it on.
type failure struct {
	Message string          `json:"message"`
	Class   couchflow.Class `json:"class"`
	Stage   couchflow.Stage `json:"stage,omitempty"`
	DocID   string          `json:"doc_id,omitempty"`
}

func failureOf(err error) *failure {
	if err == nil {
		return nil
	}
	f := &failure{Message: err.Error(), Class: couchflow.ClassOf(err)}
	if staged, ok := errors.AsType[*couchflow.Error](err); ok {
		f.Message, f.Stage, f.DocID = staged.Err.Error(), staged.Stage, staged.Doc.ID
	}
	return f
}

func (f *failure) err(job string) error {
	if f == nil {
		return nil
	}
	err := errors.New(f.Message)
	switch f.Class {
	case couchflow.ClassFatal:
		err = couchflow.Fatal(err)
	case couchflow.ClassRejected:
		err = couchflow.Reject(err)
	}
	if f.Stage == "" {
		return err
	}
	return &couchflow.Error{Job: job, Stage: f.Stage, Doc: couchflow.DocKey{ID: f.DocID}, Err: err}
}

func (m *Manager) report() report {
	r := report{Version: reportVersion, Jobs: map[string]sighting{}}
	for _, j := range m.all() {
		s := m.snapshot(j)
		if s.canBePlaced {
			r.Known = append(r.Known, s.ID)
		}
		if s.def.isDryRun || !s.isHere && s.State != StateRunning {
			continue
		}
		seen := sighting{
			At: s.at, Draining: !s.isHere, State: s.State, Since: s.Since, Failure: failureOf(s.Err), RestartAt: s.RestartAt, Restarts: s.Restarts,
			NeedsRestart: s.needsRestart, Pipeline: s.Pipeline, LastFailure: failureOf(s.Pipeline.LastError), Attachments: s.attachments(),
		}
		seen.Pipeline.LastError = nil
		r.Jobs[s.ID] = seen
	}
	return r
}

func (r report) member(id string) replicas.Member {
	known, holds := map[string]bool{}, map[string]int64{}
	for _, job := range r.Known {
		known[job] = true
	}
	for job, seen := range r.Jobs {
		if !seen.Draining {
			holds[job] = seen.Pipeline.Epoch
		}
	}
	return replicas.Member{ID: id, Holds: holds, Has: known}
}

// overview is a job's state wherever it runs.
func (m *Manager) overview(j *job) snapshot {
	s := m.snapshot(j)
	if !m.hasPeers() || s.def.isDryRun {
		return s
	}
	r, elsewhere := m.replica, map[string]sighting{}
	var isWanted, isLost bool
	m.update(func() {
		for id, theirs := range r.others {
			seen, ok := theirs.Jobs[s.ID]
			counts := id == r.placed[s.ID] // Also if it is not enabled here.
			if m.isWanted(j) {
				counts = counts || s.def.isShared
			} else {
				counts = counts && !s.Enabled || seen.Draining
			}
			if ok && counts && time.Since(r.heardAt) < r.lease {
				elsewhere[id] = seen
			}
		}
		if isWanted = m.isWanted(j); !isWanted || s.isHere || len(elsewhere) > 0 {
			j.unheldSince = time.Time{}
		} else if j.unheldSince.IsZero() {
			j.unheldSince = time.Now()
		}
		isLost = !j.unheldSince.IsZero() && time.Since(j.unheldSince) > r.lease
	})
	if s.isHere || !isWanted && s.State == StateRunning {
		s.Replicas = []string{r.id}
	}
	for _, id := range slices.Sorted(maps.Keys(elsewhere)) {
		if s.Replicas = append(s.Replicas, id); len(s.Replicas) == 1 {
			s.take(elsewhere[id])
		} else {
			s.add(elsewhere[id])
		}
	}
	if slices.Sort(s.Replicas); isWanted && (len(s.Replicas) == 0 || s.State == StateIdle || s.State == StateStopped) { // It is on its way to a replica.
		s.State, s.Err, s.RestartAt, s.Pipeline.State = StateRunning, nil, time.Time{}, couchflow.StateStandby
		s.Pipeline.Warnings = nil // They are from an earlier run.
	}
	if isLost {
		s.Pipeline.State, s.Pipeline.LastErrorAt = couchflow.StateRetrying, time.Now()
		s.Pipeline.LastError = errors.New("no replica is known to run the job; see whether all of them reach the state's database")
	}
	return s
}

func (s *snapshot) take(seen sighting) {
	s.at, s.State, s.Since, s.Err, s.RestartAt, s.Restarts = seen.At, seen.State, seen.Since, seen.Failure.err(s.ID), seen.RestartAt, seen.Restarts
	s.needsRestart, s.Pipeline, s.attachments = seen.NeedsRestart, seen.Pipeline, func() *attach.Report { return seen.Attachments }
	s.Pipeline.Stages = maps.Clone(s.Pipeline.Stages)
	s.Pipeline.Warnings = slices.Clone(s.Pipeline.Warnings)
	s.Pipeline.LastError = seen.LastFailure.err(s.ID)
}

// add sums the figures of a job that runs on several replicas, and keeps the worst news.
// The attachments' report stays that of one.
func (s *snapshot) add(seen sighting) {
	if seen.State == StateError && s.State != StateError {
		s.State, s.Since, s.Err, s.RestartAt = seen.State, seen.Since, seen.Failure.err(s.ID), seen.RestartAt
	}
	p, q := &s.Pipeline, seen.Pipeline
	order := []couchflow.State{couchflow.StateFollowing, couchflow.StateStarting, couchflow.StateCatchingUp, couchflow.StateRetrying}
	if slices.Index(order, q.State) > slices.Index(order, p.State) {
		p.State = q.State
	}
	if q.LastErrorAt.After(p.LastErrorAt) {
		p.LastError, p.LastErrorAt = seen.LastFailure.err(s.ID), q.LastErrorAt
	}
	for _, warning := range q.Warnings {
		if !slices.Contains(p.Warnings, warning) {
			p.Warnings = append(p.Warnings, warning)
		}
	}
	if q.LastProgress.After(p.LastProgress) {
		p.LastProgress = q.LastProgress
	}
	s.Restarts, s.needsRestart = s.Restarts+seen.Restarts, cmp.Or(s.needsRestart, seen.NeedsRestart)
	p.Backlog, p.Pending, p.PendingBytes, p.CheckpointAge = p.Backlog+q.Backlog, p.Pending+q.Pending, p.PendingBytes+q.PendingBytes, max(p.CheckpointAge, q.CheckpointAge)
	a, b := p.Counts, q.Counts
	p.Counts = couchflow.Counts{
		Read: a.Read + b.Read, Replayed: a.Replayed + b.Replayed, Written: a.Written + b.Written, Skipped: a.Skipped + b.Skipped,
		Superseded: a.Superseded + b.Superseded, DeadLettered: a.DeadLettered + b.DeadLettered, Retries: a.Retries + b.Retries,
	}
	for stage, ours := range p.Stages {
		theirs := q.Stages[stage]
		p.Stages[stage] = couchflow.StageCounts{Calls: ours.Calls + theirs.Calls, Time: ours.Time + theirs.Time, Errors: ours.Errors + theirs.Errors}
	}
}
