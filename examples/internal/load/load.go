// Package load is what several examples share: it copies a database into any
// sink, and says how that went.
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
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/source/couch"
)

// A Sink is any of the SQL sinks.
type Sink interface {
	couchflow.Sink
	io.Closer
	PendingDDL(context.Context) (string, error)
}

// A Copy says what to copy.
type Copy struct {
	Source string
	// State is a folder for the checkpoint and the dead letters. Without one, each
	// run starts from the beginning, which is safe but slower.
	State  string
	Follow bool
	// Job names the checkpoint, by default "example".
	Job string
}

// Flags adds those of a Copy to a program's.
func Flags(flags *flag.FlagSet) *Copy {
	var c Copy
	flags.StringVar(&c.Source, "source", "", "`URL` of a CouchDB or Sync Gateway database")
	flags.StringVar(&c.State, "state", "", "keep the checkpoint and dead letters in this `folder`, to resume from")
	flags.BoolVar(&c.Follow, "follow", false, "after catching up, follow the feed until interrupted")
	return &c
}

// Into runs the copy. It fails if a document was rejected, after storing all the others.
func (c Copy) Into(ctx context.Context, sink couchflow.Sink, out io.Writer) error {
	source, err := couch.New(couch.Config{URL: c.Source})
	if err != nil {
		return err
	}
	return c.Run(ctx, out, couchflow.WithSource(source), couchflow.WithSink(sink))
}

// Run is Into for a program that gives the source and the other parts itself.
func (c Copy) Run(ctx context.Context, out io.Writer, options ...couchflow.Option) (err error) {
	options = append(options, couchflow.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))))
	if c.State == "" {
		options = append(options, couchflow.WithDLQ(dlq.NewMemory()))
	} else {
		checkpoints, letters := checkpoint.NewFile(filepath.Join(c.State, "checkpoint.json")), dlq.NewFile(filepath.Join(c.State, "dead-letters.jsonl"))
		defer func() { err = errors.Join(err, checkpoints.Close(), letters.Close()) }()
		options = append(options, couchflow.WithCheckpoints(checkpoints), couchflow.WithDLQ(letters))
	}
	pipeline, err := couchflow.New(cmp.Or(c.Job, "example"), options...)
	if err != nil {
		return err
	}
	// A run would keep retrying a mistyped address.
	if err := pipeline.Check(ctx); err != nil {
		return err
	}
	work := pipeline.CatchUp
	if c.Follow {
		work = pipeline.Run
	}
	err = work(ctx)

	status := pipeline.Status()
	_, _ = fmt.Fprintf(out, "%d changes written, %d skipped, %d rejected\n", status.Counts.Written, status.Counts.Skipped, status.DeadLetters)
	if err == nil && status.DeadLetters > 0 {
		err = errors.New("some documents were rejected, for the reasons logged; mend what they name, and run it again")
	}
	return err
}
