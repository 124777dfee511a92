// Couchflow copies a CouchDB or Sync Gateway database into SQL tables, object stores, webhooks
// or Kafka, and keeps the copy up to date:
//
//	couchflow init --source http://admin@localhost:5984/shop --into shop.db
//	couchflow run --once
//	couchflow verify
//
// See "couchflow --help", or docs/command.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	// A write to a closed pipe then fails as any other write does, and the jobs get to stop.
	signal.Ignore(syscall.SIGPIPE)
	app := newApp(os.Stdin, os.Stdout, os.Stderr)
	ctx := app.stopOnSignal(context.Background())
	os.Exit(app.execute(ctx, os.Args[1:]))
}

// stopOnSignal returns a context that the first Ctrl-C or SIGTERM cancels. The second signal
// ends the process.
func (a *app) stopOnSignal(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-signals
		ignoreEchoes(signals)
		a.announce("Stopping. A second Ctrl-C or SIGTERM quits at once.")
		cancel()
		<-signals
		a.announce("Quitting without waiting for the work in progress.")
		os.Exit(exitFailure)
	}()
	return ctx
}

// ignoreEchoes discards the signals that follow the first too soon to be a person's.
// The timeout command, for one, signals both its child and the child's process group.
func ignoreEchoes(signals <-chan os.Signal) {
	over := time.After(50 * time.Millisecond)
	for {
		select {
		case <-signals:
		case <-over:
			return
		}
	}
}

// announce tells the user what a signal does. It waits only a moment for stderr, which may be
// a full pipe or a paused terminal.
func (a *app) announce(message string) {
	printed := make(chan struct{})
	go func() {
		defer close(printed)
		a.terminal.StartLine()
		a.notify(message)
	}()
	select {
	case <-printed:
	case <-time.After(time.Second):
	}
}
