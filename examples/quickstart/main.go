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
	if err := run(ctx, opts, flag.Args(), &console{out: os.Stdout}); err != nil {
		fmt.Fprintln(os.Stderr, "quickstart:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, opts options, args []string, out *console) (err error) {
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
		} else {
			out.printLine("Writing to a temporary file. To keep the copy, add -sqlite FILE or -postgres URL.")
		}
	}
	sink, err := openSink(opts)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sink.Close()) }()

	if opts.source == "" {
		return demonstrate(ctx, sink, opts.files, out)
	}
	return copyDatabase(ctx, opts, sink, out)
}

// A sqlSink is the PostgreSQL sink or the SQLite sink.
type sqlSink interface {
	couchflow.Sink
	io.Closer
	DB() *sql.DB
}

func openSink(opts options) (sqlSink, error) {
	if opts.postgres != "" {
		return postgres.New(postgres.Config{URL: opts.postgres})
	}
	return sqlite.New(sqlite.Config{Path: opts.sqlite})
}

// newPipeline returns a pipeline that keeps its checkpoint and dead letters in the sink's
// database. If filesDir is not empty, the pipeline copies attachments into it.
func newPipeline(url, filesDir string, sink sqlSink, extra ...couchflow.Option) (*couchflow.Pipeline, error) {
	source, err := couch.New(couch.Config{URL: url})
	if err != nil {
		return nil, err
	}
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	opts := []couchflow.Option{
		couchflow.WithSource(source),
		couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())),
		couchflow.WithDLQ(dlq.NewSQL(sink.DB())),
		couchflow.WithLogger(logger),
	}
	if filesDir != "" {
		store, err := fileblob.New(fileblob.Config{Root: filesDir})
		if err != nil {
			return nil, err
		}
		files, err := attach.New(attach.Config{Source: source, Store: store})
		if err != nil {
			return nil, err
		}
		opts = append(opts, couchflow.WithAttachments(files))
	}
	return couchflow.New("quickstart", append(opts, extra...)...)
}

func copyDatabase(ctx context.Context, opts options, sink sqlSink, out *console) error {
	var extra []couchflow.Option
	if opts.startOver {
		extra = append(extra, couchflow.WithStartOver())
	}
	pipeline, err := newPipeline(opts.source, opts.files, sink, extra...)
	if err != nil {
		return err
	}
	// Check fails at once on a mistyped address, which a run would keep retrying.
	if err := pipeline.Check(ctx); err != nil {
		return suggestStartOver(err)
	}
	stopProgress := out.showProgress(pipeline)
	if opts.follow {
		err = pipeline.Run(ctx)
	} else {
		err = pipeline.CatchUp(ctx)
	}
	stopProgress()
	if err != nil {
		return suggestStartOver(err)
	}
	if n := pipeline.Status().DeadLetters; n > 0 {
		out.printLine("%d documents could not be stored; the table couchflow_dead_letters says why.", n)
	}
	return out.showRows(context.WithoutCancel(ctx), sink.DB())
}

// suggestStartOver adds the name of the flag to the errors that starting over resolves.
func suggestStartOver(err error) error {
	if errors.Is(err, couchflow.ErrSourceReset) || errors.Is(err, couchflow.ErrSourceChanged) {
		return fmt.Errorf("%w (with -start-over)", err)
	}
	return err
}
