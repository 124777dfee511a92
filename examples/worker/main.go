// Worker shows how to build a program of your own on package worker, for instance to add a
// driver or to link fewer. The command "couchflow run" does the same, and more.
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
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/jobs/worker"
)

func main() {
	cfg := worker.Config{Drivers: alldrivers.New(os.Stdout), APIToken: os.Getenv("COUCHFLOW_API_TOKEN"), Log: os.Stderr}
	flag.StringVar(&cfg.Path, "config", "", "the config `file`")
	flag.StringVar(&cfg.Listen, "listen", "", "serve the API at this `address`, such as localhost:8080")
	once := flag.Bool("once", false, "exit when every job has caught up")
	test := flag.Bool("test", false, "check every source and destination, and exit")
	version := flag.Bool("version", false, "print the version, and exit")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the program at once.

	switch {
	case *version:
		build, _ := debug.ReadBuildInfo()
		fmt.Println("couchflow", build.Main.Version, build.GoVersion)
	case flag.NArg() > 0 || cfg.Path == "" && cfg.Listen == "":
		exitOn(errors.New("give -config FILE, -listen ADDRESS or both; see -help"))
	case *test:
		exitOn(worker.Check(ctx, cfg).Err())
		fmt.Fprintln(os.Stderr, "Every source and destination of the enabled jobs answers.")
	default:
		run(ctx, cfg, *once)
	}
}

func run(ctx context.Context, cfg worker.Config, once bool) {
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)
	w, err := worker.Open(ctx, cfg)
	exitOn(err)
	go func() {
		for range reloads {
			_ = w.Reload() // It logs its failure.
		}
	}()

	runJobs := w.Run
	if once {
		runJobs = w.CatchUp
	}
	err = errors.Join(runJobs(ctx), w.Close())
	if err != nil && w.File().JSONLogs {
		w.Logger().Error("the worker has failed", "error", err)
		os.Exit(1)
	}
	exitOn(err)
}

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
