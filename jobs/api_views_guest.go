package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"time"

	"github.com/couchflow/couchflow"
)

// backlogTimeout keeps a source that does not answer from holding up a job's state. It leaves
// time for a distant server, to which the count takes a handshake, a login and several requests.
const backlogTimeout = 3 * time.Second

// A guestView completes the state of a job for a guest. A guest has no runs of its own to
// remember, so it asks the state and the source for what no live process reports.
type guestView struct {
	members object
	manager *Manager
	cluster *cluster
	job     target
	status  snapshot
}

// complete turns whatever it cannot read into a warning.
func (v guestView) complete(ctx context.Context) {
	isReported := len(v.status.processes) > 0
	if v.hasOtherSettings() {
		v.warn("%v", errOtherSettings)
	}
	if silence := time.Since(v.status.at); isReported && silence > v.cluster.lease/2 {
		v.warn("the job's process has not reported for %s, and may have died", silence.Round(time.Second))
	}
	if err := v.addDeadLetters(ctx); err != nil {
		v.warn("the dead letters cannot be counted: %v", err)
	}
	if err := v.addOperations(ctx); err != nil {
		v.warn("the operations cannot be read: %v", err)
	}
	if err := v.addCopyStatus(ctx); err != nil {
		v.warn("the last verification and the doubts are unknown: %v", err)
	}
	if !isReported {
		v.members["last_updated"] = nil
		if err := v.addLastRun(ctx); err != nil {
			v.warn("the job's last run is unknown: %v", err)
		}
	}
	// A job that is retrying may have stopped reading, so its own figure may be old.
	isReading := v.status.State == StateRunning && v.status.Pipeline.State != couchflow.StateRetrying
	if !isReading || !v.status.Pipeline.BacklogKnown {
		v.addBacklog(ctx)
	}
}

func (v guestView) hasOtherSettings() bool {
	return v.cluster.peerReports().haveOtherSettings(v.job.def)
}

// addDeadLetters keeps the count that the job's process has reported, if that is all there is.
func (v guestView) addDeadLetters(ctx context.Context) error {
	builder := v.manager.builder
	def := v.job.def
	if def.config != nil && def.config.Locations.Letters != "" {
		if _, err := os.Stat(def.config.Locations.Letters); errors.Is(err, fs.ErrNotExist) {
			return nil // Counting would create the file.
		}
		defer func() { _ = builder.stores.Close() }() // Counting locks the file, which a process that starts will need.
	}
	count, err := builder.dlqOf(def).Count(ctx, def.id)
	switch {
	case err == nil:
		v.members["dead_letters"] = count
	case !v.status.hasLoadedCheckpoint():
		v.members["dead_letters"] = nil
		return err
	}
	return nil
}

func (v guestView) addCopyStatus(ctx context.Context) error {
	status, err := v.manager.copyStatus(ctx, v.job, v.status)
	maps.Copy(v.members, viewCopyStatus(status))
	for _, warning := range status.Warnings() {
		v.warn("%s", warning)
	}
	return err
}

func (v guestView) warn(format string, args ...any) {
	warnings, _ := v.members["warnings"].([]string)
	v.members["warnings"] = union(warnings, []string{fmt.Sprintf(format, args...)})
}

func (v guestView) addOperations(ctx context.Context) error {
	views := []object{}
	defer func() { v.members["operations"] = views }()
	for _, op := range v.manager.operationsUnderWay(v.job) {
		latest, exists, err := v.cluster.store.Operation(ctx, op.ID)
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
	builder := v.manager.builder
	def := v.job.def
	stored, err := builder.lastFailure(ctx, v.job)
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
	if v.hasOtherSettings() || !v.job.def.isEnabled {
		return
	}
	built, err := v.manager.builder.build(v.job.def)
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
