package jobs

import (
	"context"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// controlTimeout ends the wait for a job to start or stop. It is longer than any usual drain.
const controlTimeout = 10 * time.Minute

// Start starts a job, without waiting for it to connect. If the job is running already, the
// error wraps [couchflow.ErrRunning].
//
// Like the other controls, Start needs Run. It saves the change in the state, and then waits
// for the process that has the job. If ctx ends meanwhile, the change still takes effect.
func (m *Manager) Start(ctx context.Context, id string) error {
	r, job, err := m.findToControl(ctx, id)
	if err != nil {
		return err
	}
	if job.isWanted() && r.overview(job).State == StateRunning {
		return &refusal{codeAlreadyRunning, couchflow.ErrRunning}
	}
	return restart(ctx, r, job)
}

// Restart drains a job if it is running, and starts it with its present settings.
func (m *Manager) Restart(ctx context.Context, id string) error {
	r, job, err := m.findToControl(ctx, id)
	if err != nil {
		return err
	}
	return restart(ctx, r, job)
}

func restart(ctx context.Context, r *reconciler, job target) error {
	if !job.def.isEnabled {
		return refuse(codeDisabled, "the job is not enabled")
	}
	if job.isOffline {
		return errOffline
	}
	return r.control(ctx, job.def.id, func(ctx context.Context, tx *store.Tx) error {
		if err := tx.SetMode(ctx, job.def.id, store.ModeStarted); err != nil {
			return err
		}
		return tx.Restart(ctx, job.def.id)
	})
}

// Stop returns once a job has delivered what it has read, or its drain has timed out.
// The job stays stopped until it is started, also if the process is restarted.
func (m *Manager) Stop(ctx context.Context, id string) error {
	return m.setMode(ctx, id, store.ModeStopped)
}

// Kill is Stop without the drain, and also cuts short a drain that is under way. What the
// job had not delivered, it reads again at its next start.
func (m *Manager) Kill(ctx context.Context, id string) error {
	return m.setMode(ctx, id, store.ModeKilled)
}

func (m *Manager) setMode(ctx context.Context, id string, mode store.Mode) error {
	r, _, err := m.findToControl(ctx, id)
	if err != nil {
		return err
	}
	return r.control(ctx, id, func(ctx context.Context, tx *store.Tx) error { return tx.SetMode(ctx, id, mode) })
}

// Offline drains all jobs, and keeps them stopped until [Manager.Online], also if the
// process is restarted.
func (m *Manager) Offline(ctx context.Context) error {
	r, err := m.running(ctx)
	if err != nil {
		return err
	}
	return r.control(ctx, allJobs, func(ctx context.Context, tx *store.Tx) error { return tx.SetOffline(ctx, true) })
}

// Online starts every enabled job that was not stopped by itself, including the new and the halted jobs.
func (m *Manager) Online(ctx context.Context) error {
	r, err := m.running(ctx)
	if err != nil {
		return err
	}
	statuses := m.Statuses()
	return r.control(ctx, allJobs, func(ctx context.Context, tx *store.Tx) error {
		for _, status := range statuses {
			if status.State != StateError {
				continue
			}
			if err := tx.Restart(ctx, status.ID); err != nil {
				return err
			}
		}
		if err := tx.StartNewJobs(ctx); err != nil {
			return err
		}
		return tx.SetOffline(ctx, false)
	})
}

// restartAll restarts every enabled job that was not stopped, and starts the new jobs.
func (m *Manager) restartAll(ctx context.Context) error {
	r, err := m.running(ctx)
	if err != nil {
		return err
	}
	if m.registry.current().desired.IsOffline {
		return errOffline
	}
	return r.control(ctx, allJobs, func(ctx context.Context, tx *store.Tx) error {
		if err := tx.StartNewJobs(ctx); err != nil {
			return err
		}
		return tx.RestartAll(ctx)
	})
}

// running returns the reconciler, with the plan brought up to date, or an error if the manager is not running.
func (m *Manager) running(ctx context.Context) (*reconciler, error) {
	r := m.reconciler.Load()
	if r != nil {
		// A job shows as running a moment before its process is ready. If ctx ends, the next check decides.
		_ = poll(ctx, func() (bool, error) { return r.isReady.Load(), nil })
	}
	if !r.isRunning() {
		return nil, errManagerNotRunning
	}
	r.cluster.tryRefresh(ctx)
	return r, nil
}

func (m *Manager) findToControl(ctx context.Context, id string) (*reconciler, target, error) {
	r, err := m.running(ctx)
	if err != nil {
		return nil, target{}, err
	}
	job, err := m.registry.current().find(id)
	return r, job, err
}

// allJobs stands for every job where a job's ID is expected.
const allJobs = ""

// A controlRequest is a saved change of the desired state of a job, or of [allJobs].
type controlRequest struct {
	jobID       string
	generation  int64
	formerOwner string // the process on which the job was placed before the change
}

// control changes the desired state, and waits until the processes concerned have carried
// the change out. If ctx ends, the change still takes effect.
func (r *reconciler) control(ctx context.Context, id string, change func(context.Context, *store.Tx) error) error {
	request, err := r.request(ctx, id, change)
	if err != nil {
		return err
	}
	return r.await(ctx, request)
}

// request saves a change of the desired state, and does not wait.
func (r *reconciler) request(ctx context.Context, id string, change func(context.Context, *store.Tx) error) (controlRequest, error) {
	formerOwner := r.latest.Load().Owners[id]
	generation, err := r.cluster.change(ctx, change)
	return controlRequest{jobID: id, generation: generation, formerOwner: formerOwner}, err
}

// await waits until every process concerned has carried out a request.
func (r *reconciler) await(ctx context.Context, request controlRequest) error {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	err := poll(ctx, func() (bool, error) {
		hasEnded := r.hasEnded.Load()
		own := r.latest.Load()
		isDoneHere := hasEnded || own.summary().hasReached(request)
		isDoneElsewhere := havePeersReached(r.cluster.peerReports().withoutGuests(), own, request)
		switch {
		case isDoneHere && isDoneElsewhere:
			return true, nil
		case hasEnded:
			return false, couchflow.ErrNotRunning
		case r.cluster.isCutOff():
			return false, errCutOff
		case !isDoneElsewhere:
			r.cluster.tryRefresh(ctx)
		}
		return false, nil
	})
	if err != nil {
		return refuse(codeUnavailable, "the change is saved and will take effect, but waiting for that failed: %w", err)
	}
	return nil
}

// havePeersReached reports whether each peer that runs the job, or is about to, has carried out a request.
func havePeersReached(peers reports, own *outcome, request controlRequest) bool {
	job, isKnown := own.plan.targets[request.jobID]
	concernsAll := !isKnown || job.def.runsEverywhere() || len(job.runners) > 1
	for id, peer := range peers {
		hasJob := peer.spans[request.jobID] > 0
		isConcerned := concernsAll || hasJob || id == request.formerOwner || id == own.Owners[request.jobID]
		if isConcerned && !peer.hasReached(request) {
			return false
		}
	}
	return true
}
