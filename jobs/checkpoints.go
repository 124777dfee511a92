package jobs

import (
	"cmp"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
)

// loadCheckpoint gives an empty one for a job that has not saved any.
func (m *Manager) loadCheckpoint(c *call, def *definition) (couchflow.CheckpointStore, couchflow.Checkpoint, error) {
	store, _ := m.storesOf(def)
	if store == nil || def.err != nil {
		return nil, couchflow.Checkpoint{}, refuse(http.StatusConflict, "no_checkpoints", "the job keeps no checkpoint, leaves that to its source, or has mistakes in its document")
	}
	saved, err := store.Load(def.withKeys(c.Context()), def.id)
	if errors.Is(err, couchflow.ErrNoCheckpoint) {
		saved, err = couchflow.Checkpoint{}, nil
	}
	saved.Job = def.id
	return store, saved, err
}

func checkpointView(c couchflow.Checkpoint) object {
	return object{"job_id": c.Job, "position": c.Position, "from_beginning": c.FromBeginning, "feed": c.Feed, "saved_at": timeView(c.SavedAt)}
}

func (m *Manager) readCheckpoint(c *call, j *job) (any, error) {
	_, saved, err := m.loadCheckpoint(c, m.snapshot(j).def)
	return checkpointView(saved), err
}

func (m *Manager) setCheckpoint(c *call, j *job) (any, error) {
	body, err := c.body()
	if err != nil {
		return nil, err
	}
	position := body.Get("position")
	if position.Kind != '"' && position.Kind != '0' || position.Text == "" || strings.EqualFold(position.Text, "now") {
		return nil, invalid("position must be a sequence of the source; DELETE resets the checkpoint")
	}
	return m.moveCheckpoint(c, j, position.Text)
}

func (m *Manager) resetCheckpoint(c *call, j *job) (any, error) { return m.moveCheckpoint(c, j, "") }

// moveCheckpoint ties it to no source, so that it also cures one that was made for another.
// Without a position the job reads from the beginning, whatever its since says.
func (m *Manager) moveCheckpoint(c *call, j *job, position string) (any, error) {
	isRunning := refuse(http.StatusConflict, "running", "stop the job first")
	if !j.turn.TryLock() { // It is being stopped or started.
		return nil, isRunning
	}
	defer j.turn.Unlock()
	s := m.overview(j)
	if s.State == StateRunning || !s.RestartAt.IsZero() {
		return nil, isRunning
	}
	if m.replica != nil {
		if isLeased, err := m.replica.board.IsLeased(c.Context(), s.ID); isLeased || err != nil {
			return nil, cmp.Or(err, refuse(http.StatusConflict, "running", "another process holds the job's lease; stop it there, or wait for the lease of one that has died to end"))
		}
	}
	store, old, err := m.loadCheckpoint(c, s.def)
	if err != nil {
		return nil, err
	}
	// With a new lineage, a replay does not take a document that another source lacks for deleted.
	now := time.Now()
	lineage := max(now.UnixMicro(), old.Lineage+1)
	moved := couchflow.Checkpoint{Job: s.ID, Position: position, FromBeginning: position == "", Lineage: lineage, ResetID: lineage, Epoch: old.Epoch + 1, SavedAt: now}
	if err := store.Save(s.def.withKeys(c.Context()), moved); err != nil {
		return nil, err
	}
	m.logger(s.def).WarnContext(c.Context(), "the checkpoint was moved through the API", "from", old.Position, "to", position)
	return checkpointView(moved), nil
}
