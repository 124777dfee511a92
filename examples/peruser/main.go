// Peruser copies a database for each user into one SQLite table, whose column origin
// names each row's database:
//
//	go run ./examples/peruser -source http://admin:secret@localhost:5984 -into users.db -follow
//
// It finds new databases as they appear, and a second run resumes each from its own position.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
)

func main() { load.Main(run) }

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	flags := flag.NewFlagSet("peruser", flag.ExitOnError)
	server := flags.String("source", "", "`URL` of a CouchDB server, with an admin's login")
	databases := flags.String("databases", "userdb-*", "`names` and patterns, with commas between them")
	into := flags.String("into", "users.db", "the SQLite `file` for the documents and the positions")
	reset := flags.String("reset", "", "first start this `database` over, since it was created anew")
	follow := flags.Bool("follow", false, "after catching up, follow the databases until interrupted")
	_ = flags.Parse(args) // An error ends the program.
	if flags.NArg() > 0 || *server == "" {
		return errors.New("give -source; see -help")
	}

	source, err := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: *server}, Databases: strings.Split(*databases, ",")})
	if err != nil {
		return err
	}
	// Users choose the same ids, so the database's name is part of the table's key.
	sink, err := sqlite.New(sqlite.Config{Path: *into, KeyByOrigin: true})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sink.Close()) }()
	pipeline, err := couchflow.New("users",
		couchflow.WithSource(source),
		couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())),
		couchflow.WithDLQ(dlq.NewSQL(sink.DB())),
		couchflow.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))),
	)
	if err != nil {
		return err
	}
	// Check fails at once on a mistyped address, which a run would keep retrying.
	if err := source.Check(ctx); err != nil {
		return err
	}
	if *reset != "" {
		if err := pipeline.ResetOrigin(ctx, *reset); err != nil {
			return err
		}
	}
	// A database that fails holds up no other. CatchUp delivers the rest, and then names it in its error.
	if *follow {
		err = pipeline.Run(ctx)
	} else {
		err = pipeline.CatchUp(ctx)
	}
	if status := pipeline.Status(); status.Origins != nil {
		_, _ = fmt.Fprintf(out, "%d changes written; databases: %d current, %d failing, %d deleted\n",
			status.Counts.Written, status.Origins.Current, status.Origins.Failing, status.Origins.Deleted)
	}
	return err
}
