package jobs

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A job that a transient failure has halted waits from the first to the longest of
// these. One that has run for longer than that starts from the first again.
const (
	firstRestartDelay   = time.Second
	longestRestartDelay = time.Minute
)

// launch ends the place in the session that settle has taken.
func (m *Manager) launch(s *session, j *job, def *definition) {
	end := func(state State, err error) {
		defer s.runs.Done()
		m.update(func() {
			j.set(state, err)
			s.leave()
		})
	}
	b, err := m.open(def)
	m.watch(j, def)
	if err != nil {
		m.update(func() { j.unfit = def })
		m.logger(def).ErrorContext(s.ctx, "the job cannot be started", "error", err)
		end(StateError, couchflow.Fatal(err))
		return
	}
	if m.hasPrivateLetters(def) {
		m.logger(def).WarnContext(s.ctx, "the state is not in PostgreSQL, so dead letters are not replayed at the start, unless the job's code asks for it; with other workers, a replay could undo a later change")
	}
	ctx, stop := context.WithCancel(s.ctx)
	r := &run{began: time.Now(), built: b, def: def, ctx: ctx, stop: stop, done: make(chan struct{})}
	m.update(func() {
		j.run, j.restarts, j.unfit = r, 0, nil
		j.set(StateRunning, nil)
	})
	go func() {
		defer close(r.done)
		var sweeping sync.WaitGroup
		sweeping.Go(func() { m.expireLetters(ctx, def) })
		state, err := m.supervise(ctx, s, j, r)
		stop()
		sweeping.Wait()
		if files := b.parts.Attachments; files != nil && def.config.DryRun {
			m.logger(def).InfoContext(ctx, "the dry run's attachments", "report", files.Report().String())
		}
		if err := b.parts.Close(); err != nil {
			m.logger(def).WarnContext(ctx, "a part of the job could not be closed", "error", err)
		}
		end(state, err)
	}()
}

// supervise runs the pipeline until it is stopped, has caught up or fails for good.
func (m *Manager) supervise(ctx context.Context, s *session, j *job, r *run) (State, error) {
	ctx = m.withSharingCheck(ctx, r.def)
	for failures := 1; ; failures++ {
		began := time.Now()
		err := m.runOnce(ctx, s, r)
		if _, isHalt := errors.AsType[*couchflow.Error](err); !isHalt {
			return StateStopped, nil // The pipeline has logged a drain that timed out.
		} else if ctx.Err() != nil {
			return StateStopped, err
		} else if couchflow.ClassOf(err) != couchflow.ClassTransient {
			return StateError, err
		}
		if time.Since(began) > longestRestartDelay {
			failures = 1
		}
		delay := flow.Backoff(failures, firstRestartDelay, longestRestartDelay)
		m.logger(r.def).WarnContext(ctx, "the job will be restarted", "delay", delay.Round(time.Millisecond))
		m.update(func() {
			j.set(StateError, err)
			j.restartAt = j.since.Add(delay)
		})
		select {
		case <-ctx.Done():
			return StateStopped, err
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
			return StateStopped, err
		}
		m.update(func() {
			j.restarts++
			j.set(StateRunning, nil)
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
	err := work(r.def.withKeys(ctx))
	if hint := r.def.hint(err); hint != "" {
		m.logger(r.def).WarnContext(ctx, hint) // The pipeline has logged the failure itself.
	}
	return r.def.addHints(err)
}
