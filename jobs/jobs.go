// Package jobs runs many pipelines in one process: built in code, read from a config
// file, or made through an HTTP API that a service can mount.
//
// Each job has its own checkpoint, dead letters, logs and metrics, and fails by
// itself. One that a transient failure has halted is started again, with backoff.
package jobs

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/records"
)

// Config says where a [Manager] keeps its state, and what its jobs may use. Only DB is required.
type Config struct {
	// DB is a SQLite or PostgreSQL database for checkpoints, dead letters and job
	// documents, whose secrets are not encrypted. It stays the caller's to close.
	DB *sql.DB
	// Lease is for PostgreSQL, which any number of replicas may share: each job then runs on
	// one of them, and this is how long one that falls silent keeps it. The default is 15 seconds.
	Lease time.Duration
	// LeaseDB is a second handle on that database, for the leases and the replicas' talk, so
	// that slow queries cannot crowd them out of the pool. The default is DB.
	LeaseDB *sql.DB
	// Drivers are those that jobs made through the API can name.
	Drivers []driver.Driver
	// Folder is the only one whose files such jobs may use. By default there is none.
	// It must not hold DB.
	Folder string
	// MachineIdentity lets such jobs log in to a cloud's own address as this process.
	MachineIdentity bool

	// By default these discard what they are given.
	Logger         *slog.Logger
	MeterProvider  metric.MeterProvider
	TracerProvider trace.TracerProvider
}

// A Job is a pipeline that is built in code.
type Job struct {
	// ID keys its state, and labels its logs and metrics. It cannot have an @.
	ID string
	// Options give its source, its sink and whatever else it needs, except its stores and a
	// lease. The manager closes none of its parts. With a [couchflow.SharedSource], or in a dry
	// run, it runs on every replica.
	Options []couchflow.Option
	// Checkpoints and DLQ are by default in the manager's DB.
	Checkpoints couchflow.CheckpointStore
	DLQ         couchflow.DLQ
}

// ErrNotFound reports an id that no job has.
var ErrNotFound = errors.New("there is no such job")

// A Manager runs jobs. Its methods are safe for concurrent use.
type Manager struct {
	env     couchflow.Env
	loader  *config.Loader
	secrets config.Secrets
	records *records.Store
	stores  *config.Stores
	replica *replica // nil unless the DB is PostgreSQL

	// editing is held to change which jobs and entries there are, but never through a
	// drain. switching is held to go offline or online, and applying through Apply.
	editing, switching, applying sync.Mutex
	// reading is held to read what other replicas have stopped, and shared from stopping something until that is recorded.
	reading sync.RWMutex

	mu      sync.Mutex // also guards the fields of each job
	jobs    map[string]*job
	stopped map[string]bool // by an operator, until one starts it
	fresh   map[string]bool // among replicas, the documents that were never started
	offline bool
	session *session // nil unless it is running
	busy    bool     // Run has been called, and has not returned
}

// A session is one call of Run or CatchUp, from when it has read the state until its jobs have drained.
type session struct {
	ctx           context.Context
	untilCaughtUp bool
	runs          sync.WaitGroup
	active        int
	quiet         chan struct{} // is sent to when active falls to 0
}

// New returns a manager with no jobs yet. It does no I/O.
func New(cfg Config) (*Manager, error) {
	loader, err := config.NewLoader(cfg.Drivers)
	if cfg.DB == nil {
		err = errors.Join(err, errors.New("there is no DB"))
	}
	if cfg.Lease = cmp.Or(cfg.Lease, 15*time.Second); cfg.Lease < time.Second {
		err = errors.Join(err, errors.New("Lease must be at least a second"))
	}
	if err != nil {
		return nil, fmt.Errorf("jobs: %w", err)
	}
	loader.Folder, loader.MachineIdentity = cfg.Folder, cfg.MachineIdentity
	env := couchflow.Env{Logger: cfg.Logger, MeterProvider: cfg.MeterProvider, TracerProvider: cfg.TracerProvider}
	m := &Manager{
		env: couchflow.EnvFrom(couchflow.ContextWithEnv(context.Background(), env)), loader: loader, secrets: loader.Secrets(),
		records: records.New(cfg.DB), stores: config.NewStores(cfg.DB), jobs: map[string]*job{}, stopped: map[string]bool{},
	}
	if !sqltable.IsSQLite(cfg.DB) {
		m.replica = newReplica(cmp.Or(cfg.LeaseDB, cfg.DB), cfg.Lease)
	}
	return m, nil
}

// Add adds a job, or returns the mistakes in it. If the manager is running, the job starts.
func (m *Manager) Add(j Job) error {
	if err := config.CheckID(j.ID); err != nil {
		return fmt.Errorf("jobs: %q: %w", j.ID, err)
	}
	j.Options = slices.Clone(j.Options)
	def := &definition{id: j.ID, name: j.ID, enabled: true, owner: byCode, code: &j}
	// Its options cannot be looked into, but a pipeline of them can.
	if trial, err := couchflow.New(j.ID, append(slices.Clip(j.Options), couchflow.WithDLQ(m.stores.DLQ))...); err == nil {
		status := trial.Status()
		_, def.hasAttachments = status.Stages[couchflow.StageAttachments]
		def.isShared, def.isDryRun = status.Shared, status.DryRun
	}
	if _, err := m.open(def); err != nil {
		return err
	}
	m.editing.Lock()
	defer m.editing.Unlock()
	if err := m.checkUnique(def, func(*definition) bool { return false }); err != nil {
		return fmt.Errorf("jobs: %w", err)
	}
	m.settle(m.define(def), false)
	return nil
}

// Remove drains a job that was added, and forgets it. Its checkpoint and dead letters stay.
func (m *Manager) Remove(id string) error {
	j, _, err := m.withdraw(id, byCode)
	if err == nil {
		m.remove(j)
	}
	return err
}

// Run reads the job documents from the DB, and runs every enabled job that was not
// stopped, until ctx ends. It then drains them all, and returns nil. It fails only if it
// cannot read the DB; a job's failure shows in its [Status]. It may be called again.
func (m *Manager) Run(ctx context.Context) error { return m.execute(ctx, false) }

// CatchUp is like [Manager.Run], but returns once each job has caught up, or has failed
// in a way that no retry can cure. It returns those failures, and an error for each
// enabled job that is stopped or offline. It waits for a job that a replica is running.
func (m *Manager) CatchUp(ctx context.Context) error { return m.execute(ctx, true) }

func (m *Manager) execute(ctx context.Context, untilCaughtUp bool) (err error) {
	m.mu.Lock()
	wasBusy := m.busy
	m.busy = true
	if m.mu.Unlock(); wasBusy {
		return fmt.Errorf("jobs: %w", couchflow.ErrRunning)
	}
	defer m.update(func() { m.busy = false })
	if m.replica != nil && !untilCaughtUp {
		isFirst, err := m.replica.board.Join(ctx)
		if isFirst {
			err = m.unmarkNew(ctx, "")
		}
		if err != nil {
			return err
		}
	}
	if err := m.restore(ctx); err != nil {
		return err
	}
	defer m.watchState()()
	defer every(ctx, sampleInterval, func(context.Context) { m.takeSamples() })()

	s := &session{ctx: ctx, untilCaughtUp: untilCaughtUp, active: 1, quiet: make(chan struct{}, 1)}
	m.update(func() { m.session = s })
	leave := func() {}
	if m.hasPeers() {
		leave = m.join(ctx)
	}
	m.settleAll(m.all(), false)
	m.update(s.leave)
	for isDone, ended := false, ctx.Done(); !isDone; {
		select {
		case <-ended:
			ended = nil
		case <-s.quiet:
		}
		m.update(func() {
			if isDone = s.active == 0 && (ctx.Err() != nil || untilCaughtUp); isDone {
				m.session = nil
			}
		})
	}
	leave()
	s.runs.Wait()
	for _, j := range m.all() {
		j.unwatch()
	}
	if untilCaughtUp {
		for _, status := range m.Statuses() {
			var isHeld bool
			m.update(func() { isHeld = status.Enabled && (m.offline || m.stopped[status.ID]) })
			if status.State == StateError {
				err = errors.Join(err, status.Err)
			} else if isHeld {
				err = errors.Join(err, fmt.Errorf("jobs: job %q has not caught up, since it was stopped or taken offline through the API", status.Name))
			}
		}
		if ctx.Err() != nil {
			err = errors.Join(err, fmt.Errorf("jobs: stopped before catching up: %w", ctx.Err()))
		}
	}
	return errors.Join(err, m.stores.Close())
}

func (s *session) leave() {
	if s.active--; s.active == 0 && len(s.quiet) == 0 {
		s.quiet <- struct{}{}
	}
}

// every calls do at each interval, until ctx ends or stop is called, which waits for it.
func every(ctx context.Context, interval time.Duration, do func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var ticking sync.WaitGroup
	ticking.Go(func() {
		for tick := time.Tick(interval); ; {
			select {
			case <-tick:
				do(ctx)
			case <-ctx.Done():
				return
			}
		}
	})
	return func() { cancel(); ticking.Wait() }
}

// update runs change under the lock.
func (m *Manager) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
}

// all returns the jobs in the order of their names.
func (m *Manager) all() []*job {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Values(m.jobs), func(a, b *job) int {
		return cmp.Or(cmp.Compare(a.def.name, b.def.name), cmp.Compare(a.def.id, b.def.id))
	})
}

// idOf lets a name stand for its job's id, since logs and alerts show only that.
func (m *Manager) idOf(idOrName string) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.jobs[idOrName] == nil {
		for id, j := range m.jobs {
			if j.def.name == idOrName {
				return id
			}
		}
	}
	return idOrName
}

func (m *Manager) find(id string) (*job, *definition, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if j := m.jobs[id]; j != nil {
		return j, j.def, nil
	}
	return nil, nil, ErrNotFound
}
