package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/worker"
)

type runFlags struct {
	once         bool
	listen       string
	startTimeout time.Duration
}

// A runCommand does the work of "couchflow run".
type runCommand struct{ *app }

func newRunCommand(app *app) *cobra.Command {
	var flags runFlags
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Copy the documents, and follow their changes",
		Long: `Run the config's jobs. Each resumes from its checkpoint, loads what it lacks, and
then follows the changes. A terminal shows a progress bar below the log.

Ctrl-C or SIGTERM drains the jobs, and a second one quits at once. Neither loses
anything. SIGHUP reloads the config. A job never runs twice: if another process
on the same state has it, this one waits. With --once and a SQLite state, it
fails instead.

With --once, the command prints a summary and exits when every job has caught
up. The exit code is 1 if a job has not; dead letters, drift and a needed
backfill show in the summary, but do not change the code. If a job's output is
stdout, the summary goes to stderr. A job with many databases delivers all that it
can, and has not caught up if any of them fails.

With --listen, or admin_ui in the config, the command serves the dashboard and
the API, and needs no config. Set COUCHFLOW_API_TOKEN to let other machines in.`,
		Example: `  couchflow run
  couchflow run --once
  couchflow run --listen localhost:8080`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !flags.once && (app.json || cmd.Flags().Changed("start-timeout")) {
				return usageErrorf("--json and --start-timeout need --once")
			}
			if flags.startTimeout < 0 {
				return usageErrorf("--start-timeout cannot be negative")
			}
			if _, _, err := net.SplitHostPort(flags.listen); err != nil && flags.listen != "" {
				return usageErrorf("--listen needs a host and a port, such as localhost:8080")
			}
			return runCommand{app}.run(cmd.Context(), flags)
		},
	}
	cmd.Flags().BoolVar(&flags.once, "once", false, "exit when every job has caught up")
	cmd.Flags().StringVar(&flags.listen, "listen", "", "serve the dashboard and the API at `ADDRESS`, such as localhost:8080")
	cmd.Flags().DurationVar(&flags.startTimeout, "start-timeout", 10*time.Second,
		"with --once, give up on a job that fails for this `DURATION` before it has read anything; 0 retries forever")
	app.addJSONFlag(cmd)
	return cmd
}

func (c runCommand) run(ctx context.Context, flags runFlags) (err error) {
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)

	path, err := c.findConfig()
	if err != nil && (flags.listen == "" || !errors.Is(err, errNoConfig)) {
		return err
	}
	w, err := worker.Open(ctx, worker.Config{
		Path:         path,
		Drivers:      c.drivers,
		Listen:       flags.listen,
		APIToken:     os.Getenv("COUCHFLOW_API_TOKEN"),
		OnListen:     func(url string) { c.notify("The dashboard is at " + url) },
		Log:          c.stderr,
		Quiet:        flags.once && c.stderr.IsTerminal(),
		StartTimeout: flags.startTimeout,
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	if w.File().JSONLogs {
		c.jsonLogger.Store(w.Logger())
	}

	began := time.Now()
	stopWatching := c.watch(ctx, w, reloads)
	if !flags.once {
		defer stopWatching()
		return pointToCheck(w.Run(ctx))
	}
	err = w.CatchUp(ctx)
	stopWatching()
	summary := summarize(ctx, w.Manager(), time.Since(began), err)
	return errors.Join(pointToCheck(err), c.printSummary(summary))
}

// watch shows the jobs' progress and reloads the config on request, until ctx ends or stop is called.
func (c runCommand) watch(ctx context.Context, w *worker.Worker, reloads <-chan os.Signal) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var watchers sync.WaitGroup
	watchers.Go(func() { c.showLoad(ctx, w) })
	watchers.Go(func() {
		for {
			select {
			case <-reloads:
				_ = w.Reload() // It logs its failure.
			case <-ctx.Done():
				return
			}
		}
	})
	return func() {
		cancel()
		watchers.Wait()
	}
}

// pointToCheck names the command that explains a job's failure.
func pointToCheck(err error) error {
	if _, isOfJob := errors.AsType[*couchflow.Error](err); !isOfJob || errors.Is(err, couchflow.ErrLeaseHeld) {
		return err
	}
	return fmt.Errorf("%w\nRun \"couchflow check\" to test the config, the logins and the tables", err)
}
