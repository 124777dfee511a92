// Package load holds the code that several examples share. It copies a database into
// any sink, and prints a summary.
package load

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
	"path/filepath"
	"syscall"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/source/couch"
)

// Main calls run with the command line, and with a context that an interrupt cancels.
// If run fails, Main prints the error and exits.
func Main(run func(ctx context.Context, args []string, out io.Writer) error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second interrupt ends the program at once.
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, terminal.Escape(err.Error()))
		os.Exit(1)
	}
}

// A Job describes one copy of a database.
type Job struct {
	// ID names the job's checkpoint. The default is "example".
	ID string
	// Source is the URL of the database.
	Source string
	// StateDir holds the checkpoint and the dead letters. If it is empty, each
	// run starts from the beginning, which is safe but slower.
	StateDir string
	// Follow keeps the job running after it has caught up.
	Follow bool
}

// AddFlags defines -source, -state and -follow, and returns the job that they describe.
func AddFlags(flags *flag.FlagSet) *Job {
	var j Job
	flags.StringVar(&j.Source, "source", "", "`URL` of a CouchDB or Sync Gateway database")
	flags.StringVar(&j.StateDir, "state", "", "keep the checkpoint and dead letters in this `directory`, to resume from")
	flags.BoolVar(&j.Follow, "follow", false, "after catching up, follow the feed until interrupted")
	return &j
}

// CopyTo copies the source into sink. If documents are rejected, it stores all the
// others and then returns an error.
func (j Job) CopyTo(ctx context.Context, sink couchflow.Sink, out io.Writer) error {
	source, err := couch.New(couch.Config{URL: j.Source})
	if err != nil {
		return err
	}
	return j.Run(ctx, out, couchflow.WithSource(source), couchflow.WithSink(sink))
}

// Run is like CopyTo, but takes the source, the sink and any other components as options.
func (j Job) Run(ctx context.Context, out io.Writer, options ...couchflow.Option) (err error) {
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	options = append(options, couchflow.WithLogger(logger))
	if j.StateDir == "" {
		options = append(options, couchflow.WithDLQ(dlq.NewMemory()))
	} else {
		checkpoints := checkpoint.NewFile(filepath.Join(j.StateDir, "checkpoint.json"))
		deadLetters := dlq.NewFile(filepath.Join(j.StateDir, "dead-letters.jsonl"))
		defer func() { err = errors.Join(err, checkpoints.Close(), deadLetters.Close()) }()
		options = append(options, couchflow.WithCheckpoints(checkpoints), couchflow.WithDLQ(deadLetters))
	}
	pipeline, err := couchflow.New(cmp.Or(j.ID, "example"), options...)
	if err != nil {
		return err
	}
	// Check fails at once on a mistyped address, which a run would keep retrying.
	if err := pipeline.Check(ctx); err != nil {
		return err
	}
	if j.Follow {
		err = pipeline.Run(ctx)
	} else {
		err = pipeline.CatchUp(ctx)
	}

	status := pipeline.Status()
	_, _ = fmt.Fprintf(out, "%d changes written, %d skipped, %d rejected\n", status.Counts.Written, status.Counts.Skipped, status.DeadLetters)
	if err == nil && status.DeadLetters > 0 {
		err = errors.New("some documents were rejected, and the log says why; fix the causes, and run the program again")
	}
	return err
}
