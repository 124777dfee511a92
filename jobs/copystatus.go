package jobs

import (
	"context"
	"encoding/json"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// CopyStatus returns what is known about the rightness of a job's sink, or [ErrNotFound]. For a
// job that is not running, it reads the checkpoint and the job's operations.
func (m *Manager) CopyStatus(ctx context.Context, id string) (couchflow.CopyStatus, error) {
	job, err := m.registry.current().find(id)
	if err != nil {
		return couchflow.CopyStatus{}, err
	}
	return m.copyStatus(ctx, job, m.overview(job))
}

// copyStatus returns the status in the snapshot along with an error.
func (m *Manager) copyStatus(ctx context.Context, job target, s snapshot) (couchflow.CopyStatus, error) {
	status := s.Pipeline.Copy
	if s.hasLoadedCheckpoint() {
		return status, nil
	}
	if m.builder.checkpointsOf(job.def) != nil {
		saved, err := m.builder.loadCopyStatus(ctx, job.def)
		if err != nil {
			return status, err
		}
		status = saved
	}
	var err error
	status.Verifying, err = m.progressOf(ctx, job, kindVerify)
	if err != nil {
		return status, err
	}
	status.Backfilling, err = m.progressOf(ctx, job, kindBackfill)
	return status, err
}

// loadCopyStatus returns what the checkpoints of a job's parts record about the sink.
func (b *builder) loadCopyStatus(ctx context.Context, def *definition) (couchflow.CopyStatus, error) {
	checkpoints, err := b.loadPartCheckpoints(ctx, def)
	var statuses []couchflow.CopyStatus
	for _, saved := range checkpoints {
		statuses = append(statuses, saved.CopyStatus())
	}
	return sumCopyStatuses(statuses), err
}

// progressOf returns the stored progress of a job's running operation of a kind, or nil if there is none.
func (m *Manager) progressOf(ctx context.Context, job target, kind string) (*couchflow.Progress, error) {
	for _, op := range m.operationsUnderWay(job) {
		if op.Kind != kind || op.State != store.Running {
			continue
		}
		latest, _, err := m.store.Operation(ctx, op.ID)
		if err != nil || latest.State != store.Running {
			return nil, err
		}
		progress := &couchflow.Progress{}
		if latest.Progress != "" {
			err = json.Unmarshal([]byte(latest.Progress), progress)
		}
		return progress, err
	}
	return nil, nil
}

// operationsUnderWay returns a job's queued and running operations, without their latest progress.
func (m *Manager) operationsUnderWay(job target) []store.Operation {
	if r := m.reconciler.Load(); r != nil {
		return r.queue().underWay(job.def.id)
	}
	return operationQueue{plan: m.registry.current()}.underWay(job.def.id)
}
