// Quickstart copies a CouchDB database into a table.
//
// With no flags it needs only Go: it syncs sample orders from an embedded server
// into a temporary SQLite file and their attachments into a directory, and then shows
// an update and a delete arriving.
//
//	go run ./examples/quickstart
//
// With -source it copies a real database, into SQLite or PostgreSQL, and resumes
// from its checkpoint when run again:
//
//	go run ./examples/quickstart -source http://admin:secret@localhost:5984/orders \
//		-postgres postgres://postgres@localhost/postgres -files ./files -follow
//
// Without Go, use "couchflow init" and "couchflow run".
package main

import (
	"context"
	"database/sql"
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
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
)

type options struct {
	source, postgres, sqlite, files string
	follow, startOver               bool
}

func main() {
	var opts options
	flag.StringVar(&opts.source, "source", "", "`URL` of a CouchDB database (default: embedded sample orders)")
	flag.StringVar(&opts.postgres, "postgres", "", "write to the PostgreSQL database at this `URL`")
	flag.StringVar(&opts.sqlite, "sqlite", "", "write to this SQLite `file` (default: a temporary one)")
	flag.StringVar(&opts.files, "files", "", "copy attachments into this `directory`")
	flag.BoolVar(&opts.follow, "follow", false, "after catching up, follow the feed until interrupted")
	flag.BoolVar(&opts.startOver, "start-over", false, "read from the beginning if the source was replaced since the last run")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second interrupt ends the program at once.
	if err := run(ctx, opts, flag.Args(), os.Stdout); err != nil {
		slog.Error("quickstart has failed", "error", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, opts options, args []string, out io.Writer) error {
	switch {
	case len(args) > 0:
		return errors.New("there are no positional arguments; give the database as -source URL")
	case opts.postgres != "" && opts.sqlite != "":
		return errors.New("choose either -postgres or -sqlite")
	case opts.source == "" && opts != options{}:
		return errors.New("the other flags need -source; the sample orders go only to a temporary file")
	}
	if opts.postgres == "" && opts.sqlite == "" {
		dir, err := os.MkdirTemp("", "couchflow-quickstart-")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(dir) }()
		opts.sqlite = filepath.Join(dir, "documents.db")
		if opts.source == "" {
			opts.files = filepath.Join(dir, "files")
			return demonstrate(ctx, opts, out)
		}
		_, _ = fmt.Fprintln(out, "Writing to a temporary file. To keep the copy, add -sqlite FILE or -postgres URL.")
	}
	err := copyDatabase(ctx, opts, out)
	if errors.Is(err, couchflow.ErrSourceReset) || errors.Is(err, couchflow.ErrSourceChanged) {
		return fmt.Errorf("%w (with -start-over)", err)
	}
	return err
}

// copyDatabase keeps its checkpoint and its dead letters beside the documents.
func copyDatabase(ctx context.Context, opts options, out io.Writer, parts ...couchflow.Option) (err error) {
	source, err := couch.New(couch.Config{URL: opts.source})
	if err != nil {
		return err
	}
	var sink interface {
		couchflow.Sink
		io.Closer
		DB() *sql.DB
	}
	if opts.postgres != "" {
		sink, err = postgres.New(postgres.Config{URL: opts.postgres})
	} else {
		sink, err = sqlite.New(sqlite.Config{Path: opts.sqlite})
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sink.Close()) }()

	parts = append(parts,
		couchflow.WithSource(source),
		couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())),
		couchflow.WithDLQ(dlq.NewSQL(sink.DB())),
		couchflow.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))),
	)
	if opts.startOver {
		parts = append(parts, couchflow.WithStartOver())
	}
	if opts.files != "" {
		store, err := fileblob.New(fileblob.Config{Root: opts.files})
		if err != nil {
			return err
		}
		files, err := attach.New(attach.Config{Source: source, Store: store})
		if err != nil {
			return err
		}
		parts = append(parts, couchflow.WithAttachments(files))
	}
	pipeline, err := couchflow.New("quickstart", parts...)
	if err != nil {
		return err
	}
	// Check fails at once on a mistyped address, which a run would keep retrying.
	if err := pipeline.Check(ctx); err != nil {
		return err
	}
	if opts.follow {
		_, _ = fmt.Fprintln(out, "Following the feed until interrupted.")
		err = pipeline.Run(ctx)
	} else {
		err = pipeline.CatchUp(ctx)
	}
	status := pipeline.Status()
	_, _ = fmt.Fprintf(out, "%d changes written to the table documents, %d dead letters\n", status.Counts.Written, status.DeadLetters)
	return err
}
