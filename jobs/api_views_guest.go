package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
)

// backlogTimeout keeps a source that does not answer from holding up a job's state.
const backlogTimeout = 600 * time.Millisecond

// A guestView completes the state of a job for a guest. A guest has no runs of its own to
// remember, so it asks the state and the source for what no live process reports.
type guestView struct {
	members    object
	reconciler *reconciler
	job        target
	status     snapshot
}

// complete is given the errors of counting the dead letters and of reading the copy's status.
func (v guestView) complete(ctx context.Context, countErr, copyErr error) {
	cluster := v.reconciler.cluster
	isReported := len(v.status.processes) > 0
	if cluster.peerReports().haveOtherSettings(v.job.def) {
		v.warn("%v", errOtherSettings)
	}
	if silence := time.Since(v.status.at); isReported && silence > cluster.lease/2 {
		v.warn("the job's process has not reported for %s, and may have died", silence.Round(time.Second))
	}
	if countErr != nil && !v.status.hasLoadedCheckpoint() {
		v.members["dead_letters"] = nil
		v.warn("the dead letters cannot be counted: %v", countErr)
	}
	if copyErr != nil {
		v.warn("the last verification and the doubts are unknown: %v", copyErr)
	}
	if err := v.addOperations(ctx); err != nil {
		v.warn("the operations cannot be read: %v", err)
	}
	if !isReported {
		v.members["last_updated"] = nil
		if err := v.addLastRun(ctx); err != nil {
			v.warn("the job's last run is unknown: %v", err)
		}
	}
	if !v.status.Pipeline.BacklogKnown || v.status.State != StateRunning {
		v.addBacklog(ctx)
	}
}

func (v guestView) warn(format string, args ...any) {
	warnings, _ := v.members["warnings"].([]string)
	v.members["warnings"] = append(warnings, fmt.Sprintf(format, args...))
}

func (v guestView) addOperations(ctx context.Context) error {
	views := []object{}
	defer func() { v.members["operations"] = views }()
	for _, op := range v.reconciler.queue().underWay(v.job.def.id) {
		latest, exists, err := v.reconciler.cluster.store.Operation(ctx, op.ID)
		if err != nil {
			return err
		}
		if exists && !latest.State.IsFinal() {
			views = append(views, viewOperation(latest))
		}
	}
	return nil
}

// addLastRun adds the stored error and position, and tells a job that has run from one that never has.
func (v guestView) addLastRun(ctx context.Context) error {
	builder := v.reconciler.supervisor.builder
	def := v.job.def
	stored, err := builder.state.Failure(ctx, def.id)
	if err != nil {
		return err
	}
	if stored.Error != "" {
		v.members["last_error"] = json.RawMessage(stored.Error)
		v.members["last_error_at"] = viewTime(stored.At)
	}
	locations, locationsErr := builder.state.Locations(ctx, def.checkpointName())
	var saved couchflow.Checkpoint
	if builder.checkpointsOf(def) != nil {
		saved, err = builder.loadCheckpoint(ctx, def)
	}
	v.members["position"] = saved.Position
	hasRun := stored.Error != "" || locations != nil || !saved.SavedAt.IsZero()
	if hasRun && v.status.State == StateIdle {
		v.members["status"] = StateStopped
		v.members["phase"] = couchflow.StateStopped
	}
	return errors.Join(locationsErr, err)
}

func (v guestView) addBacklog(ctx context.Context) {
	v.members["backlog"] = nil
	if v.reconciler.cluster.peerReports().haveOtherSettings(v.job.def) || !v.job.def.isEnabled {
		return
	}
	built, err := v.reconciler.supervisor.builder.build(v.job.def)
	if err != nil {
		v.warn("the job cannot be started: %v", err)
		return
	}
	defer func() { _ = built.components.Close() }() // Nothing was written.
	ctx, cancel := context.WithTimeout(v.job.def.withKeys(ctx), backlogTimeout)
	defer cancel()
	count, err := built.Backlog(ctx)
	switch {
	case err == nil:
		v.members["backlog"] = count
	case ctx.Err() != nil:
		v.warn("the backlog is unknown, since the source has not answered within %s", backlogTimeout)
	case !errors.Is(err, errors.ErrUnsupported):
		v.warn("the backlog is unknown: %s", failureOf(err).Message)
	}
}
