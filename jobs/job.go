package jobs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/backoff"
)

// A job that a transient failure has halted waits from the first to the longest of
// these. One that has run for longer than that starts from the first again.
const (
	firstRestartDelay   = time.Second
	longestRestartDelay = time.Minute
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
	status  Status
	since   time.Time
	err     error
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

func (j *job) set(status Status, err error) {
	j.status, j.err, j.since, j.restartAt = status, err, time.Now(), time.Time{}
	j.hasFailed.Store(status == StatusError && couchflow.ClassOf(err) != couchflow.ClassTransient)
}

// isActive is true until the run has drained, and while it waits for a restart.
func (j *job) isActive() bool { return j.status == StatusRunning || !j.restartAt.IsZero() }

// define gives a job its definition, or adds it. It neither stops nor starts it.
func (m *Manager) define(def *definition) *job {
	m.mu.Lock()
	defer m.mu.Unlock()
	j := m.jobs[def.id]
	if j == nil {
		j = &job{status: StatusIdle, since: time.Now()}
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

func (m *Manager) isWanted(j *job) bool {
	return m.session != nil && !m.offline && j.def.enabled && !j.removed && !m.stopped[j.def.id] && !m.fresh[j.def.id]
}

func (m *Manager) shouldRun(j *job) bool {
	return m.isWanted(j) && (!m.isPlacing() || j.def.runsEverywhere() || m.replica.placed[j.def.id] == m.replica.id)
}

type due struct{ toRun, toShowStopped bool }

func (m *Manager) dueOf(j *job) due {
	return due{m.shouldRun(j), m.stopped[j.def.id] || m.offline && j.def.enabled}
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
		if j.isActive() && (restart || !m.shouldRun(j) || j.run.ctx.Err() != nil) {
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
			j.due.toRun = true // If that has changed just now, the next beat settles it again.
		case j.due.toRun:
			def, s = j.def, m.session
			s.active++
			s.runs.Add(1)
		case j.status == StatusError || j.status == StatusIdle && j.due.toShowStopped:
			j.set(StatusStopped, j.err)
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

// launch ends the place in the session that settle has taken.
func (m *Manager) launch(s *session, j *job, def *definition) {
	end := func(status Status, err error) {
		defer s.runs.Done()
		m.update(func() {
			j.set(status, err)
			s.leave()
		})
	}
	b, err := m.open(def)
	m.watch(j, def)
	if err != nil {
		m.logger(def).ErrorContext(s.ctx, "the job cannot be started", "error", err)
		end(StatusError, couchflow.Fatal(err))
		return
	}
	if def.isShared && m.replica == nil {
		m.logger(def).WarnContext(s.ctx, "the state is not in PostgreSQL, so dead letters are replayed only on request; with other workers, that could undo a later change")
	}
	ctx, stop := context.WithCancel(s.ctx)
	r := &run{began: time.Now(), built: b, def: def, ctx: ctx, stop: stop, done: make(chan struct{})}
	m.update(func() {
		j.run, j.restarts = r, 0
		j.set(StatusRunning, nil)
	})
	go func() {
		defer close(r.done)
		var sweeping sync.WaitGroup
		sweeping.Go(func() { m.expireLetters(ctx, def) })
		status, err := m.supervise(ctx, s, j, r)
		stop()
		sweeping.Wait()
		if files := b.parts.Attachments; files != nil && def.config.DryRun {
			m.logger(def).InfoContext(ctx, "the dry run's attachments", "report", files.Report().String())
		}
		if err := b.parts.Close(); err != nil {
			m.logger(def).WarnContext(ctx, "a part of the job could not be closed", "error", err)
		}
		end(status, err)
	}()
}

// supervise runs the pipeline until it is stopped, has caught up or fails for good.
func (m *Manager) supervise(ctx context.Context, s *session, j *job, r *run) (Status, error) {
	for failures := 1; ; failures++ {
		began := time.Now()
		err := m.runOnce(ctx, s, r)
		if _, isHalt := errors.AsType[*couchflow.Error](err); !isHalt {
			return StatusStopped, nil // The pipeline has logged a drain that timed out.
		} else if ctx.Err() != nil {
			return StatusStopped, err
		} else if couchflow.ClassOf(err) != couchflow.ClassTransient {
			return StatusError, err
		}
		if time.Since(began) > longestRestartDelay {
			failures = 1
		}
		delay := backoff.Delay(failures, firstRestartDelay, longestRestartDelay)
		m.logger(r.def).WarnContext(ctx, "the job will be restarted", "delay", delay.Round(time.Millisecond))
		m.update(func() {
			j.set(StatusError, err)
			j.restartAt = j.since.Add(delay)
		})
		select {
		case <-ctx.Done():
			return StatusStopped, err
		case <-time.After(delay):
		}
		m.recorder(r.def).Add(ctx, restarts, 1)
		if !m.snapshot(j).def.runsAs(r.def) { // It was refreshed, and must be built anew.
			m.update(func() { s.active++ })
			s.runs.Go(func() {
				m.settle(j, true)
				m.update(s.leave)
			})
			<-ctx.Done()
			return StatusStopped, err
		}
		m.update(func() {
			j.restarts++
			j.set(StatusRunning, nil)
		})
	}
}

func (m *Manager) runOnce(ctx context.Context, s *session, r *run) error {
	work := r.Run
	if s.untilCaughtUp {
		work = r.CatchUp
	}
	if err := m.takePlaces(ctx, r.def); ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		m.logger(r.def).ErrorContext(ctx, "the job cannot be started", "error", err)
		return r.def.ofCheckpoint(err)
	}
	err := work(ctx)
	reworded := r.def.reword(err)
	if err != nil && reworded.Error() != err.Error() { // The pipeline has logged it in its own words.
		m.logger(r.def).ErrorContext(ctx, "the config must be changed", "error", reworded)
	}
	return reworded
}
