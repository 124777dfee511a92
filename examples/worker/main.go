// Worker runs the jobs of a config file, and those made through its API:
//
//	go run ./examples/worker -config examples/worker/configs/postgres.jsonc
//	go run ./examples/worker -listen localhost:8080
//
// SIGTERM drains the jobs, and SIGHUP reloads the file. The API's token comes from
// COUCHFLOW_API_TOKEN; without a token, the API serves only this machine.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
)

// A worker runs a [jobs.Manager] as a program.
type worker struct {
	// These fields are the flags.
	configPath    string
	listenAddress string
	once          bool
	checkOnly     bool

	drivers []driver.Driver
	config  *jobs.File // as it was at the start
	console *console
	level   slog.LevelVar
	logger  *slog.Logger
	manager *jobs.Manager
}

func main() {
	w := &worker{drivers: alldrivers.New(os.Stdout), console: newConsole(os.Stderr)}
	flag.StringVar(&w.configPath, "config", "", "the config `file`")
	flag.StringVar(&w.listenAddress, "listen", "", "serve the API at this `address`, such as localhost:8080")
	flag.BoolVar(&w.once, "once", false, "exit when every job has caught up")
	flag.BoolVar(&w.checkOnly, "test", false, "check every source and destination, and exit")
	version := flag.Bool("version", false, "print the version, and exit")
	flag.Parse()
	if *version {
		build, _ := debug.ReadBuildInfo()
		fmt.Println("couchflow", build.Main.Version, build.GoVersion)
		return
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the program at once.
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)
	if err := w.run(ctx, flag.Args(), reloads); err != nil {
		if w.config != nil && w.config.JSONLogs {
			w.logger.Error("the worker has failed", "error", err)
		} else {
			_, _ = fmt.Fprintln(w.console, err)
		}
		os.Exit(1)
	}
}

func (w *worker) run(ctx context.Context, args []string, reloads <-chan os.Signal) (err error) {
	if len(args) > 0 || (w.configPath == "" && w.listenAddress == "") {
		return errors.New("give -config FILE, -listen ADDRESS or both; see -help")
	}
	w.config, err = w.loadConfig()
	if err != nil {
		return err
	}
	w.logger = w.newLogger()
	state, err := openState(ctx, w.config.StateURL, !w.checkOnly)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, state.close()) }()
	meters, metricsHandler, err := newMetrics(w.config)
	if err != nil {
		return err
	}
	w.manager, err = jobs.New(jobs.Config{
		DB:              state.db,
		LeaseDB:         state.leaseDB,
		Lease:           w.config.Lease,
		Drivers:         w.drivers,
		Folder:          w.config.Folder,
		MachineIdentity: w.config.MachineIdentity,
		Logger:          w.logger,
		MeterProvider:   meters,
	})
	if err != nil {
		return err
	}
	if err := w.applyConfig(w.config); err != nil {
		return err
	}
	if w.checkOnly {
		return w.check(ctx)
	}

	stopServing, err := w.serve(metricsHandler)
	if err != nil {
		return err
	}
	defer stopServing()
	return w.runJobs(ctx, reloads)
}

func (w *worker) newLogger() *slog.Logger {
	options := &slog.HandlerOptions{Level: &w.level}
	if w.config.JSONLogs {
		return slog.New(slog.NewJSONHandler(w.console, options))
	}
	return slog.New(slog.NewTextHandler(w.console, options))
}

func (w *worker) check(ctx context.Context) error {
	if err := w.manager.Check(ctx); err != nil {
		return err
	}
	_, _ = fmt.Fprintln(w.console, "Every source and destination of the enabled jobs answers.")
	return nil
}

// runJobs runs the jobs until ctx ends, or with -once until they have caught up. Without
// an API, nobody could start a job again, so it also returns once no job can make progress.
func (w *worker) runJobs(ctx context.Context, reloads <-chan os.Signal) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer w.console.show("")
	ended := make(chan error)
	go func() {
		if w.once {
			ended <- w.manager.CatchUp(ctx)
		} else {
			ended <- w.manager.Run(ctx)
		}
	}()

	exitsWhenHalted := !w.once && w.apiAddress(w.config) == ""
	var haltErr error
	tick := time.Tick(250 * time.Millisecond)
	for {
		select {
		case err := <-ended:
			return errors.Join(haltErr, err)
		case <-reloads:
			w.reloadConfig()
		case <-tick:
			statuses := w.manager.Statuses()
			w.console.showProgress(statuses)
			if exitsWhenHalted && haltErr == nil {
				haltErr = allHalted(statuses)
			}
			if haltErr != nil {
				stop()
			}
		}
	}
}

// allHalted returns nil if any job can still make progress. Otherwise it returns an
// error, which includes the errors of the failed jobs.
func allHalted(statuses []jobs.Status) error {
	var failures error
	for _, s := range statuses {
		if s.State == jobs.StateError && s.RestartAt.IsZero() {
			failures = errors.Join(failures, s.Err)
		} else if s.Enabled && s.State != jobs.StateStopped {
			return nil
		}
	}
	if failures == nil {
		return errors.New("every job is stopped or not enabled, and no API is served to change that")
	}
	return failures
}
