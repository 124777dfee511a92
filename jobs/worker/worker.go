// Package worker makes a whole program of a config file: it opens the file's state, runs its
// jobs with a [jobs.Manager], writes logs, and serves the API, the dashboard and metrics.
//
// Flags and signals are left to the caller. To run jobs inside a service that has its own
// logger, metrics and HTTP server, use package jobs, which links far less.
package worker

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
)

// Config says what a [Worker] runs. To run jobs, it needs Path, Listen or both.
type Config struct {
	// Path is the config file. Without one, all jobs are made through the API, and the
	// state is in the current directory.
	Path string
	// Content, if set, is used in place of the content of the file at Path, which need not exist.
	Content []byte
	// Drivers are the drivers that jobs can name.
	Drivers []driver.Driver
	// Listen is the address of the API and the dashboard. It overrides the file's admin_ui.
	Listen string
	// APIToken is the token that callers of the API must send. Without one, the API serves only this machine.
	APIToken string
	// OnListen, if set, is called with the dashboard's URL once that is served.
	OnListen func(url string)
	// Log receives the log, in the format and at the level that the file sets. By default it is discarded.
	Log io.Writer
	// Quiet is for a program that shows the progress itself. It raises the level Info to Warn, unless
	// the logs are JSON, or the state is in PostgreSQL, where only the log tells of a wait for a lease.
	Quiet bool
	// StartTimeout is how long [Worker.CatchUp] retries a job that has not read anything yet, as with a
	// mistyped address. The other jobs catch up first. By default it retries until its context ends.
	StartTimeout time.Duration
	// NoCreate is for a program that only reports. If the state is a SQLite file that does
	// not exist, an empty state in memory takes its place, and the worker refuses to run jobs.
	NoCreate bool
}

// A Worker is a [jobs.Manager] that is set up from a config file. Its methods are safe for concurrent use.
type Worker struct {
	cfg     Config
	file    *jobs.File // as it was at the start
	level   slog.LevelVar
	logger  *slog.Logger
	state   state
	metrics http.Handler
	manager *jobs.Manager

	reloading sync.Mutex
}

// Open reads the config file and opens its state. It starts no job and listens nowhere.
// The caller closes the worker.
func Open(ctx context.Context, cfg Config) (*Worker, error) {
	file, err := cfg.load()
	if err != nil {
		return nil, err
	}
	opened, err := openState(ctx, file.StateURL, cfg.NoCreate)
	if err != nil {
		return nil, err
	}
	return newWorker(cfg, file, opened)
}

// newWorker closes the state if it fails.
func newWorker(cfg Config, file *jobs.File, opened state) (*Worker, error) {
	w := &Worker{cfg: cfg, file: file, state: opened}
	w.logger = newLogger(cfg.Log, file.JSONLogs, &w.level)
	if err := w.buildManager(); err != nil {
		return nil, errors.Join(err, w.Close())
	}
	return w, nil
}

func newLogger(out io.Writer, isJSON bool, level slog.Leveler) *slog.Logger {
	options := &slog.HandlerOptions{Level: level}
	switch {
	case out == nil:
		return slog.New(slog.DiscardHandler)
	case isJSON:
		return slog.New(slog.NewJSONHandler(out, options))
	}
	return slog.New(slog.NewTextHandler(out, options))
}

func (w *Worker) buildManager() error {
	meters, handler, err := newMetrics(w.file)
	if err != nil {
		return err
	}
	w.metrics = handler
	w.manager, err = jobs.New(jobs.Config{
		DB:              w.state.db,
		LeaseDB:         w.state.leaseDB,
		Lease:           w.file.Lease,
		Drivers:         w.cfg.Drivers,
		Folder:          w.file.Folder,
		MachineIdentity: w.file.MachineIdentity,
		Logger:          w.logger,
		MeterProvider:   meters,
	})
	if err != nil {
		return err
	}
	return w.apply(w.file)
}

// Manager returns the manager that has the worker's jobs.
func (w *Worker) Manager() *jobs.Manager { return w.manager }

// File returns the config file as [Open] read it.
func (w *Worker) File() *jobs.File { return w.file }

// Logger returns the logger of the worker and its jobs.
func (w *Worker) Logger() *slog.Logger { return w.logger }

// Close closes the state. Call it after Run or CatchUp has returned.
func (w *Worker) Close() error { return w.state.close() }

// Run serves the API and metrics, if they are on, and runs the jobs until ctx ends. It then
// drains them, and returns nil. Without an API nobody could start a job again, so Run then
// also returns, with the jobs' failures, once no job can make progress.
func (w *Worker) Run(ctx context.Context) error {
	runJobs := w.manager.Run
	if w.cfg.apiAddress(w.file) == "" {
		runJobs = func(ctx context.Context) error { return w.runUnless(ctx, w.manager.Run, allHalted) }
	}
	err := w.serveWhile(ctx, runJobs)
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) { // The stop came while the state was being read.
		return nil
	}
	return err
}

// CatchUp is like [Worker.Run], but returns when [jobs.Manager.CatchUp] does, or gives up after [Config.StartTimeout].
func (w *Worker) CatchUp(ctx context.Context) error {
	if w.cfg.StartTimeout == 0 {
		return w.serveWhile(ctx, w.manager.CatchUp)
	}
	starts := &startWatch{timeout: w.cfg.StartTimeout, failingSince: map[string]time.Time{}}
	return w.serveWhile(ctx, func(ctx context.Context) error { return w.runUnless(ctx, w.manager.CatchUp, starts.allStuck) })
}

func (w *Worker) serveWhile(ctx context.Context, runJobs func(context.Context) error) error {
	if w.state.isPlaceholder {
		return errors.New("worker: the state does not exist, and Config.NoCreate forbids creating it")
	}
	if err := w.cfg.requireWork(w.file); err != nil {
		return err
	}
	stopServing, err := w.serve()
	if err != nil {
		return err
	}
	defer stopServing()
	return runJobs(ctx)
}
