// Worker runs the jobs of a config file, and those made through its API:
//
//	go run ./examples/worker -config examples/worker/configs/postgres.jsonc
//	go run ./examples/worker -listen localhost:8080
//
// SIGTERM drains the jobs, and SIGHUP reloads the file. The API's token comes from
// COUCHFLOW_API_TOKEN; without one, it serves only this machine.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
)

type worker struct {
	config, listen string
	once, test     bool

	drivers []driver.Driver
	file    *jobs.File
	console *console
	level   slog.LevelVar
	logger  *slog.Logger
	manager *jobs.Manager
}

func main() {
	w := &worker{drivers: alldrivers.New(os.Stdout), console: newConsole(os.Stderr)}
	flag.StringVar(&w.config, "config", "", "the config `file`")
	flag.StringVar(&w.listen, "listen", "", "serve the API at this `address`, such as localhost:8080")
	flag.BoolVar(&w.once, "once", false, "exit when every job has caught up")
	flag.BoolVar(&w.test, "test", false, "check every source and destination, and exit")
	version := flag.Bool("version", false, "print the version, and exit")
	if flag.Parse(); *version {
		build, _ := debug.ReadBuildInfo()
		fmt.Println("couchflow", build.Main.Version, build.GoVersion)
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the program at once.
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)
	if err := w.run(ctx, flag.Args(), reloads); err != nil {
		if w.file != nil && w.file.JSONLogs {
			w.logger.Error("the worker has failed", "error", err)
		} else {
			_, _ = fmt.Fprintln(w.console, err)
		}
		os.Exit(1)
	}
}

func (w *worker) run(ctx context.Context, args []string, reloads <-chan os.Signal) (err error) {
	if len(args) > 0 || w.config+w.listen == "" {
		return errors.New("give -config FILE, -listen ADDRESS or both; -help says more")
	}
	if w.file, err = w.load(); err != nil {
		return err
	}
	options := &slog.HandlerOptions{Level: &w.level}
	if w.logger = slog.New(slog.NewTextHandler(w.console, options)); w.file.JSONLogs {
		w.logger = slog.New(slog.NewJSONHandler(w.console, options))
	}
	state, err := openState(ctx, w.file.StateURL, !w.test)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, state.close()) }()
	meters, scrape, err := newMetrics(w.file)
	if err != nil {
		return err
	}
	w.manager, err = jobs.New(jobs.Config{
		DB: state.db, LeaseDB: state.leases, Lease: w.file.Lease,
		Drivers: w.drivers, Folder: w.file.Folder, MachineIdentity: w.file.MachineIdentity, Logger: w.logger, MeterProvider: meters,
	})
	if err == nil {
		err = w.apply(w.file)
	}
	if err != nil {
		return err
	}
	if w.test {
		if err = w.manager.Check(ctx); err == nil {
			_, _ = io.WriteString(w.console, "Every source and destination of the enabled jobs answers.\n")
		}
		return err
	}
	stopServing, err := w.serve(scrape)
	if err != nil {
		return err
	}
	defer stopServing()
	return w.work(ctx, reloads)
}

// api returns the address of the API, if it is served.
func (w *worker) api(f *jobs.File) string { return cmp.Or(w.listen, f.AdminAddress) }

func (w *worker) load() (*jobs.File, error) {
	if w.config == "" {
		return jobs.Parse("", []byte("{}"), w.drivers)
	}
	f, err := jobs.Load(w.config, w.drivers)
	if err == nil && len(f.Jobs) == 0 && w.api(f) == "" {
		return nil, fmt.Errorf("%s has no job; add one, or use -listen to make them through the API", w.config)
	}
	return f, err
}

func (w *worker) apply(f *jobs.File) error {
	w.level.Set(f.LogLevel)
	for _, warning := range f.Warnings {
		w.logger.Warn(warning, "file", w.config)
	}
	return w.manager.Apply(f)
}
