// Dashboard opens the dashboard on sample data. It needs only Go, and keeps nothing:
//
//	go run ./examples/dashboard
//
// Three jobs follow an embedded server, to which orders, inspections and visits are
// written continuously. Some orders cannot be stored, and become dead letters.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/pkg/browser"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/dashboard"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/filedriver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/jobs/driver/postgresdriver"
	"github.com/couchflow/couchflow/jobs/driver/sqlitedriver"
	"github.com/couchflow/couchflow/sink/sqlite"
)

func main() {
	address := flag.String("listen", "127.0.0.1:0", "the `address` to serve at; by default any free port")
	openBrowser := flag.Bool("open", true, "open the page in the browser")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second interrupt ends the program at once.
	err := run(ctx, *address, func(page string) {
		fmt.Printf("The dashboard is at %s until you press Ctrl-C.\n", page)
		if *openBrowser {
			go func() { _ = browser.OpenURL(page) }() // If this fails, the user has the printed address.
		}
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, "dashboard:", err)
		os.Exit(1)
	}
}

// run serves the dashboard until ctx ends. It calls ready with the URL once the jobs exist.
func run(ctx context.Context, address string, ready func(page string)) (err error) {
	dir, err := os.MkdirTemp("", "couchflow-dashboard-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	outputs := filepath.Join(dir, "outputs")
	if err := os.Mkdir(outputs, 0o700); err != nil {
		return err
	}
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(dir, "state.db")})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, state.Close()) }()
	manager, err := jobs.New(jobs.Config{
		DB:      state.DB(),
		Folder:  outputs,
		Drivers: []driver.Driver{postgresdriver.New(), sqlitedriver.New(), filedriver.New(), httpdriver.New()},
	})
	if err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	handler := manager.Handler(jobs.HandlerConfig{Dashboard: dashboard.New()})
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }()
	defer func() { _ = server.Close() }()

	samples := newSamples()
	defer samples.close()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return manager.Run(ctx) })
	group.Go(func() error {
		if err := samples.fillDatabases(); err != nil {
			return err
		}
		if err := samples.createJobs(ctx, handler); err != nil {
			return err
		}
		ready("http://" + listener.Addr().String() + "/")
		return samples.keepWriting(ctx)
	})
	return group.Wait()
}
