package jobs

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// Config says where a [Manager] keeps its state, and what its jobs may use. Only DB is required.
type Config struct {
	// DB is a SQLite or PostgreSQL database for checkpoints, dead letters and job
	// documents. The caller closes it.
	DB *sql.DB
	// StateKey lists the keys that encrypt the secrets of jobs made through the API. Each is
	// 32 bytes in base64, and commas separate them. The first key encrypts, and all decrypt.
	//
	// The default is the environment variable COUCHFLOW_STATE_KEY. Without a key, a SQLite
	// state gets a key file beside it, and a PostgreSQL state refuses to save secrets.
	StateKey string
	// Lease is how long a replica that falls silent keeps its jobs. Any number of replicas may
	// share a PostgreSQL state, and each job then runs on one of them. The default is 15 seconds.
	Lease time.Duration
	// LeaseDB is a second handle on the same database, for the leases and for polling the
	// state, so that slow queries cannot crowd those out of the pool. The default is DB.
	LeaseDB *sql.DB
	// Drivers are the drivers that jobs made through the API can name.
	Drivers []driver.Driver
	// Folder is the only directory whose files such jobs may use. By default they may
	// use none. It must not hold DB.
	Folder string
	// MachineIdentity lets such jobs log in to a cloud's own address as this process.
	MachineIdentity bool

	// By default, logs, metrics and traces are discarded.
	Logger         *slog.Logger
	MeterProvider  metric.MeterProvider
	TracerProvider trace.TracerProvider
}

// A Job is a pipeline that is built in code.
type Job struct {
	// ID keys the job's state, and labels its logs and metrics. It cannot have an @.
	ID string
	// Options give the job's source, its sink and whatever else it needs, except its stores,
	// a lease and a maintainer. The manager closes none of those components. A job with a
	// [couchflow.SharedSource], or in a dry run, runs on every replica.
	Options []couchflow.Option
	// Checkpoints and DLQ are by default in the manager's DB.
	Checkpoints couchflow.CheckpointStore
	DLQ         couchflow.DLQ
	// Parts splits the origins of a [couchflow.MultiSource] into that many parts, which spread over
	// the replicas. Parts in one process share the components in Options. The default is 1, which
	// is also what a SQLite state runs.
	Parts int
}

// A Manager runs jobs. Its methods are safe for concurrent use.
type Manager struct {
	lease    time.Duration
	store    *store.Store
	builder  *builder
	registry *registry
	editor   *editor

	isBusy     atomic.Bool                // Run, CatchUp or Attend has been called, and has not returned
	reconciler atomic.Pointer[reconciler] // nil unless that call has joined the state
	applying   sync.Mutex                 // held through Apply
}

// New returns a manager with no jobs yet. It does no I/O.
func New(cfg Config) (*Manager, error) {
	cfg.Lease = cmp.Or(cfg.Lease, 15*time.Second)
	loader, err := config.NewLoader(cfg.Drivers)
	var invalid driverutil.Validator
	invalid.Join(err)
	invalid.Refuse(cfg.DB == nil, "DB", "a SQLite or PostgreSQL handle is required")
	invalid.Refuse(cfg.Lease < time.Second, "Lease", "a lease must be at least a second")
	if err := invalid.Err("jobs"); err != nil {
		return nil, err
	}
	loader.APIDir = cfg.Folder
	loader.MachineIdentity = cfg.MachineIdentity
	secrets := loader.Secrets()

	state, err := store.New(store.Config{
		DB:             cfg.DB,
		CoordinationDB: cfg.LeaseDB,
		Keys:           cmp.Or(cfg.StateKey, os.Getenv(store.KeyVariable)),
		MaskSecrets:    func(document []byte) ([]byte, bool) { return maskSecrets(secrets, document) },
	})
	if err != nil {
		return nil, fmt.Errorf("jobs: %w", err)
	}
	m := &Manager{lease: cfg.Lease, store: state, builder: newBuilder(cfg, state), registry: newRegistry(loader, state)}
	m.editor = &editor{store: state, registry: m.registry, builder: m.builder, loader: loader, secrets: secrets}
	return m, nil
}

// Add adds a job, or returns what is wrong with it. If the manager is running, the job starts.
func (m *Manager) Add(job Job) error {
	if err := config.CheckID(job.ID); err != nil {
		return fmt.Errorf("jobs: %q: %w", job.ID, err)
	}
	job.Options = slices.Clone(job.Options)
	def, err := m.builder.defineInCode(&job)
	if err != nil {
		return err
	}
	if err := m.registry.add(def); err != nil {
		return fmt.Errorf("jobs: %w", err)
	}
	m.awaitLocal(def.id)
	return nil
}

// Remove drains a job that [Manager.Add] added, and forgets it. Its checkpoint and dead letters stay.
func (m *Manager) Remove(id string) error {
	if err := m.registry.remove(id); err != nil {
		return err
	}
	m.awaitLocal(id)
	return nil
}

// awaitLocal waits until the given jobs have been started or stopped here, if the manager is running.
func (m *Manager) awaitLocal(ids ...string) {
	if r := m.reconciler.Load(); r != nil {
		r.awaitLocal(ids)
	}
}

// Run reads the job documents from the DB, and runs every enabled job that was not stopped,
// until ctx ends. It then drains them all, and returns nil. It fails only if it cannot
// read or migrate the DB; a job's failure shows in its [Status]. It may be called again.
func (m *Manager) Run(ctx context.Context) error { return m.run(ctx, false) }

// CatchUp is like [Manager.Run], but returns once each job has caught up, or has failed in a
// way that no retry can cure. It returns those failures, and an error for each enabled job
// that is stopped or offline. It leaves alone a job that another process is running: on
// PostgreSQL it waits for that job, and on SQLite it returns [couchflow.ErrLeaseHeld] for it.
func (m *Manager) CatchUp(ctx context.Context) error { return m.run(ctx, true) }

func (m *Manager) run(ctx context.Context, untilCaughtUp bool) error {
	if m.isBusy.Swap(true) {
		return fmt.Errorf("jobs: %w", couchflow.ErrRunning)
	}
	defer m.isBusy.Store(false)

	r := newReconciler(ctx, m.registry, m.builder, newCluster(m.store, m.registry, m.builder.env.Logger, m.lease), untilCaughtUp)
	if err := r.cluster.join(ctx, r.isReplica()); err != nil {
		return err
	}
	m.reconciler.Store(r)
	r.run()
	m.reconciler.Store(nil)

	var err error
	if untilCaughtUp {
		err = m.catchUpFailures(ctx)
	}
	return errors.Join(err, m.builder.stores.Close())
}

// catchUpFailures returns an error for each job that has not caught up.
func (m *Manager) catchUpFailures(ctx context.Context) error {
	var failures []error
	for _, job := range m.registry.current().sorted() {
		if status := m.status(job); status.State == StateError {
			failures = append(failures, status.Err)
		} else if job.def.isEnabled && job.isPaused() {
			failures = append(failures, fmt.Errorf("jobs: job %q has not caught up, since it was stopped or taken offline through the API", job.def.name))
		}
	}
	if ctx.Err() != nil {
		failures = append(failures, fmt.Errorf("jobs: stopped before catching up: %w", ctx.Err()))
	}
	return errors.Join(failures...)
}

// readDefinitions returns all the jobs, with those in the state. It writes nothing, and needs no Run.
func (m *Manager) readDefinitions(ctx context.Context) ([]*definition, error) {
	dryRun := m.builder.dryRunContext(ctx)
	if err := m.store.Open(dryRun); err != nil {
		return nil, err
	}
	desired, err := m.store.DesiredInDryRun(dryRun)
	if err != nil {
		return nil, err
	}
	return m.registry.definitionsWith(desired), nil
}
