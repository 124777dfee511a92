package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/records"
)

// The kinds of records, beside the lists of entries. A stopped job has one under its id,
// as has among replicas one that was never started. A manager that is offline has one under "all".
const (
	kindJob     = "job"
	kindStopped = "stopped"
	kindOffline = "offline"
	kindNew     = "new"
)

const recordTimeout = 10 * time.Second

var errNotRunning = &refusal{http.StatusServiceUnavailable, "unavailable", fmt.Errorf("the manager: %w", couchflow.ErrNotRunning)}

// restore reads the job documents, and what operators have stopped.
func (m *Manager) restore(ctx context.Context) error {
	m.editing.Lock()
	defer m.editing.Unlock()
	stored, err := m.records.List(ctx, kindJob, kindStopped, kindOffline)
	if err != nil {
		return err
	}
	m.takeMarks(stored)
	for _, record := range stored {
		if record.Kind == kindJob {
			m.takeDocument(m.storedDefinition(record))
		}
	}
	for _, record := range stored {
		if _, def, err := m.find(record.ID); err == nil && def.enabled && record.Kind == kindStopped {
			m.logger(def).WarnContext(ctx, "the job was stopped through the API, and stays so until it is started there")
		}
	}
	if _, isOffline := m.mode(); isOffline {
		m.env.Logger.WarnContext(ctx, "all jobs were taken offline through the API, and stay so until /api/_online is posted to")
	}
	return nil
}

func (m *Manager) takeDocument(def *definition) {
	if err := m.checkUnique(def, func(other *definition) bool { return other.id == def.id && other.owner == byAPI }); err != nil {
		def.name, def.config, def.err = def.id, nil, couchflow.Fatal(fmt.Errorf("jobs: %w; rename one of them", err))
	}
	// A document that was copied into a config file, with its id, runs from there.
	if _, other, err := m.find(def.id); err != nil || other.owner == byAPI {
		m.define(def)
	}
}

func (m *Manager) takeMarks(stored []records.Record) {
	marks := map[string]map[string]bool{kindStopped: {}, kindNew: {}, kindOffline: {}}
	for _, record := range stored {
		if ids := marks[record.Kind]; ids != nil {
			ids[record.ID] = true
		}
	}
	m.update(func() {
		m.stopped, m.fresh, m.offline = marks[kindStopped], marks[kindNew], len(marks[kindOffline]) > 0
	})
}

// note records that something is so, or no longer. It goes on if ctx ends, since the
// change has been made.
func (m *Manager) note(ctx context.Context, kind, id string, isSo bool) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordTimeout)
	defer cancel()
	record := records.Record{ID: id}
	if isSo {
		record.Body = json.RawMessage("true")
	}
	if err := m.records.Write(ctx, kind, record); err != nil && m.replica != nil {
		return fmt.Errorf("it could not be recorded, and so will be undone: %w", err)
	} else if err != nil {
		return fmt.Errorf("it is done, but would not outlast a restart of the process: %w", err)
	}
	return nil
}

// Start starts a job, without waiting for it to connect. If it is running already, the
// error wraps [couchflow.ErrRunning]. Like the other controls, it needs Run.
func (m *Manager) Start(ctx context.Context, id string) error {
	return m.control(ctx, id, command{starts: true, onlyIfNotRunning: true})
}

// Restart drains a job if it is running, and starts it with its present settings.
func (m *Manager) Restart(ctx context.Context, id string) error {
	return m.control(ctx, id, command{starts: true})
}

// Stop returns once a job has delivered what it has read, or its drain has timed out.
// The job stays stopped until it is started, also if the process is restarted.
func (m *Manager) Stop(ctx context.Context, id string) error { return m.control(ctx, id, command{}) }

// Kill is Stop without the drain, and also cuts short one that is under way. What the
// job had not delivered, it reads again at its next start.
func (m *Manager) Kill(ctx context.Context, id string) error {
	return m.control(ctx, id, command{kills: true})
}

type command struct{ starts, onlyIfNotRunning, kills bool }

func (m *Manager) control(ctx context.Context, id string, c command) error {
	unread := m.catchUpSoon(ctx)
	j, _, err := m.find(id)
	isRunning := err == nil && m.overview(j).State == StateRunning
	var isChange bool
	m.reading.RLock()
	m.update(func() {
		switch {
		case !m.isRunning():
			err = errNotRunning
		case err != nil:
		case c.starts && !j.def.enabled:
			err = refuse(http.StatusConflict, "disabled", "the job is not enabled")
		case c.starts && m.offline:
			err = refuse(http.StatusConflict, "offline", "all jobs are offline")
		case c.onlyIfNotRunning && isRunning && !m.stopped[id]:
			err = &refusal{http.StatusConflict, "already_running", couchflow.ErrRunning}
		default:
			if isChange, m.stopped[id] = m.stopped[id] == c.starts, !c.starts; c.kills {
				j.kill()
			} else if !c.starts && j.isActive() {
				j.run.stop()
			}
		}
	})
	if err != nil {
		m.reading.RUnlock()
		return err
	}
	if isChange || !c.starts || unread != nil { // Before the drain, which the process may not survive.
		err = m.noteStopped(ctx, j, id)
	}
	m.reading.RUnlock()
	return errors.Join(err, m.settleEverywhere(ctx, order{Job: id, Restart: true, Kill: c.kills}))
}

// noteStopped records the latest of the commands that may be racing.
func (m *Manager) noteStopped(ctx context.Context, j *job, id string) error {
	j.noting.Lock()
	defer j.noting.Unlock()
	var isStopped bool
	m.update(func() { isStopped = m.stopped[id] })
	return m.note(ctx, kindStopped, id, isStopped)
}

// Offline drains all jobs, and keeps them stopped until [Manager.Online], also if the
// process is restarted.
func (m *Manager) Offline(ctx context.Context) error { return m.setOffline(ctx, true) }

// Online starts every enabled job that was not stopped by itself.
func (m *Manager) Online(ctx context.Context) error { return m.setOffline(ctx, false) }

func (m *Manager) setOffline(ctx context.Context, offline bool) error {
	m.switching.Lock()
	defer m.switching.Unlock()
	if isRunning, _ := m.mode(); !isRunning {
		return errNotRunning
	}
	m.reading.RLock()
	m.update(func() { m.offline = offline })
	err := m.note(ctx, kindOffline, "all", offline)
	m.reading.RUnlock()
	return errors.Join(err, m.settleEverywhere(ctx, order{}))
}

func (m *Manager) mode() (isRunning, isOffline bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.isRunning(), m.offline
}
