package jobs

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
)

// A job is a definition and what it is doing. Manager.mu guards its fields from def on.
type job struct {
	// turn is held from deciding to stop or start it until that is done.
	turn sync.Mutex
	// noting is held to record whether it is stopped.
	noting sync.Mutex
	// hasFailed is for its gauge, which must not wait for the lock.
	hasFailed    atomic.Bool
	stopWatching atomic.Pointer[func()]

	def     *definition
	removed bool
	run     *run // the latest, or nil
	state   State
	since   time.Time
	err     error
	// unfit is the definition that could not be built here, at its last start.
	unfit *definition
	// restartAt is set while it waits to be started again.
	restartAt   time.Time
	restarts    int
	history     history
	unheldSince time.Time // while it is wanted, and no replica is known to have it
	due         due       // as it was last settled
}

// A run lasts from a job's start to its stop, through the restarts between.
type run struct {
	built
	def   *definition
	ctx   context.Context
	stop  context.CancelFunc
	done  chan struct{}
	began time.Time
}

func (j *job) set(state State, err error) {
	j.state, j.err, j.since, j.restartAt = state, err, time.Now(), time.Time{}
	j.hasFailed.Store(state == StateError && couchflow.ClassOf(err) != couchflow.ClassTransient)
}

// isActive is true until the run has drained, and while it waits for a restart.
func (j *job) isActive() bool { return j.state == StateRunning || !j.restartAt.IsZero() }

// define gives a job its definition, or adds it. It neither stops nor starts it.
func (m *Manager) define(def *definition) *job {
	m.mu.Lock()
	defer m.mu.Unlock()
	j := m.jobs[def.id]
	if j == nil {
		j = &job{state: StateIdle, since: time.Now()}
		m.jobs[def.id] = j
	}
	j.def = def
	return j
}

// withdraw marks a job to be removed, for one caller only. Its id stays taken.
func (m *Manager) withdraw(id string, by owner) (*job, *definition, error) {
	m.editing.Lock()
	defer m.editing.Unlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	j := m.jobs[id]
	if j == nil || j.removed {
		return nil, nil, ErrNotFound
	} else if j.def.owner != by {
		return nil, nil, j.def.notYours()
	}
	j.removed = true
	return j, j.def, nil
}

// remove drains a job that is withdrawn, and forgets it.
func (m *Manager) remove(j *job) {
	m.settle(j, false)
	j.unwatch()
	m.update(func() { delete(m.jobs, j.def.id) })
}

// These are called under the lock. A job that is wanted should run here, or on another replica.

// isRunning is false from when Run begins to drain.
func (m *Manager) isRunning() bool { return m.session != nil && m.session.ctx.Err() == nil }

func (m *Manager) isWanted(j *job) bool {
	return m.isRunning() && !m.offline && j.def.enabled && !j.removed && !m.stopped[j.def.id] && !m.fresh[j.def.id]
}

func (m *Manager) shouldRun(j *job) bool {
	if isWanted := m.isWanted(j); !isWanted || !m.isPlacing() {
		return isWanted
	} else if m.replica.hasDroppedOut || j.def.runsEverywhere() {
		return !m.replica.hasDroppedOut
	}
	holder := m.replica.placed[j.def.id]
	return holder == m.replica.id || holder == "" && j.isUnfit() // If no replica can build it, each shows why.
}

func (j *job) isUnfit() bool { return j.def.err != nil || j.unfit == j.def }

// isMiscast is true for a run that the other replicas would take for another kind than it is.
func (m *Manager) isMiscast(j *job) bool {
	return m.isPlacing() && j.isActive() && (j.run.def.isDryRun != j.def.isDryRun || j.run.def.isShared != j.def.isShared)
}

type due struct{ toRun, toShowStopped, toRecast bool }

func (m *Manager) dueOf(j *job) due {
	return due{m.shouldRun(j), m.stopped[j.def.id] || m.offline && j.def.enabled, m.isMiscast(j)}
}

func (j *job) kill() {
	if j.isActive() {
		j.run.stop()
		j.run.SkipDrain()
	}
}

// settle stops or starts a job, as is due, and returns when it has. Nothing else does either.
func (m *Manager) settle(j *job, restart bool) {
	j.turn.Lock()
	defer j.turn.Unlock()
	var ending *run
	m.update(func() {
		if j.isActive() && (restart || !m.shouldRun(j) || m.isMiscast(j) || j.run.ctx.Err() != nil) {
			ending = j.run
		}
	})
	if ending != nil {
		ending.stop()
		<-ending.done
	}

	var def *definition
	var s *session
	var hasMoved bool
	m.update(func() {
		hasMoved = m.isWanted(j) && !m.shouldRun(j)
		switch j.due = m.dueOf(j); {
		case j.isActive():
			j.due.toRun, j.due.toRecast = true, false // If either has changed just now, the next beat settles it again.
		case j.due.toRun:
			def, s = j.def, m.session
			s.active++
			s.runs.Add(1)
		case j.state == StateError || j.state == StateIdle && j.due.toShowStopped:
			j.set(StateStopped, j.err)
		}
	})
	if def != nil {
		m.launch(s, j, def)
	} else if hasMoved {
		j.unwatch() // So that alerts go by the replica that has it now.
	}
}

func (m *Manager) settleAll(jobs []*job, restart bool) {
	var settling sync.WaitGroup
	for _, j := range jobs {
		settling.Go(func() { m.settle(j, restart) })
	}
	settling.Wait()
}
