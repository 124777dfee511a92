// Quickstart copies a CouchDB database into a table.
//
// With no flags it needs only Go: it syncs sample orders from an embedded server
// into a temporary SQLite file and their attachments into a folder, and then shows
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
	flag.StringVar(&opts.files, "files", "", "copy attachments into this `folder`")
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
		return errors.New("it takes only flags; give the database as -source URL")
	case opts.postgres != "" && opts.sqlite != "":
		return errors.New("choose either -postgres or -sqlite")
	case opts.source == "" && opts != options{}:
		return errors.New("the other flags need -source; the sample orders go only to a temporary file")
	case opts.postgres == "" && opts.sqlite == "":
		dir, err := os.MkdirTemp("", "couchflow-quickstart-")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(dir) }()
		opts.sqlite = filepath.Join(dir, "documents.db")
		if opts.source == "" {
			opts.files = filepath.Join(dir, "files")
		} else {
			out.say("Writing to a temporary file. To keep the copy, add -sqlite FILE or -postgres URL.")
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

// A table is either SQL sink.
type table interface {
	couchflow.Sink
	io.Closer
	DB() *sql.DB
}

func openSink(opts options) (table, error) {
	if opts.postgres != "" {
		return postgres.New(postgres.Config{URL: opts.postgres})
	}
	return sqlite.New(sqlite.Config{Path: opts.sqlite})
}

// newPipeline keeps the checkpoint and the dead letters beside the documents.
// With a folder, it copies their attachments there.
func newPipeline(url, folder string, sink table, extra ...couchflow.Option) (*couchflow.Pipeline, error) {
	source, err := couch.New(couch.Config{URL: url})
	if err != nil {
		return nil, err
	}
	if folder != "" {
		store, err := fileblob.New(fileblob.Config{Root: folder})
		if err != nil {
			return nil, err
		}
		files, err := attach.New(attach.Config{Source: source, Store: store})
		if err != nil {
			return nil, err
		}
		extra = append(extra, couchflow.WithAttachments(files))
	}
	return couchflow.New("quickstart", append(extra,
		couchflow.WithSource(source),
		couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())),
		couchflow.WithDLQ(dlq.NewSQL(sink.DB())),
		couchflow.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))),
	)...)
}

func copyDatabase(ctx context.Context, opts options, sink table, out *console) error {
	var extra []couchflow.Option
	if opts.startOver {
		extra = append(extra, couchflow.WithStartOver())
	}
	pipeline, err := newPipeline(opts.source, opts.files, sink, extra...)
	if err != nil {
		return err
	}
	work := pipeline.CatchUp
	if opts.follow {
		work = pipeline.Run
	}
	if err = pipeline.Check(ctx); err == nil { // A run would keep retrying a mistyped address.
		stopProgress := out.showProgress(pipeline)
		err = work(ctx)
		stopProgress()
	}
	if errors.Is(err, couchflow.ErrSourceReset) || errors.Is(err, couchflow.ErrSourceChanged) {
		return fmt.Errorf("%w (with -start-over)", err)
	} else if err != nil {
		return err
	}
	if n := pipeline.Status().DeadLetters; n > 0 {
		out.say("%d documents could not be stored; the table couchflow_dead_letters says why.", n)
	}
	return out.showRows(context.WithoutCancel(ctx), sink.DB())
}
