// Infer copies a database of unknown shape into typed tables. It samples the database,
// prints a mapping for the sample and the DDL of its tables, and then copies the whole
// database into those tables, by default in a new SQLite file:
//
//	go run ./examples/infer -source http://admin:secret@localhost:5984/orders
//
// With -into it creates the tables in a database of yours, and with -ddl it only prints:
//
//	go run ./examples/infer -source URL -into postgres://localhost/shop
//	go run ./examples/infer -source URL -ddl mysql
//
// After the copy it lists the paths that got no column, whose values are kept as JSON.
// The mapping is also saved, to edit and to run with a program of examples/tables.
// Without Go, use "couchflow init" or "couchflow infer".
package main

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
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/mysqldriver"
	"github.com/couchflow/couchflow/jobs/driver/oracledriver"
	"github.com/couchflow/couchflow/jobs/driver/postgresdriver"
	"github.com/couchflow/couchflow/jobs/driver/sqlitedriver"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second interrupt ends the program at once.
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		slog.Error("infer has failed", "error", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	flags := flag.NewFlagSet("infer", flag.ExitOnError)
	url := flags.String("source", "", "`URL` of a CouchDB or Sync Gateway database")
	into := flags.String("into", "", "postgres://, mysql:// or oracle:// `URL`, or a SQLite file (default: a new one)")
	ddlFor := flags.String("ddl", "", "print the DDL for this `engine`, and copy nothing: postgres, mysql, oracle or sqlite")
	sampleSize := flags.Int("sample", 10_000, "how many documents to infer from, chosen from the whole database")
	kindField := flags.String("kind-field", "", "the `field` that tells kinds of document apart (default: guessed)")
	_ = flags.Parse(args) // An error ends the program.
	if flags.NArg() > 0 || *url == "" || *sampleSize < 1 || (*into != "" && *ddlFor != "") {
		return errors.New("give -source URL, and at most one of -into and -ddl; see -help")
	}

	sqlite := sqlitedriver.New()
	sqlite.Addresses.TakesPath = func(string) bool { return true } // No other driver here takes a path.
	drivers := []driver.Driver{postgresdriver.New(), mysqldriver.New(), oracledriver.New(), sqlite}
	dir, err := os.MkdirTemp("", "couchflow-infer-")
	if err != nil {
		return err
	}
	destination, err := driver.ParseOutput(drivers, cmp.Or(*into, filepath.Join(dir, "tables.db")))
	if err != nil {
		return err
	}
	engine, err := driver.FindEngine(drivers, cmp.Or(*ddlFor, destination.Driver.Name))
	if err != nil {
		return err
	}
	source, err := couch.New(couch.Config{URL: *url})
	if err != nil {
		return err
	}

	samples, err := mapping.Sample(ctx, source, mapping.SampleOptions{MaxDocs: *sampleSize, KindField: *kindField})
	if err != nil {
		return err
	}
	mappings, err := mapping.Infer(samples.Docs, mapping.InferOptions{KindField: *kindField})
	if err != nil {
		return err
	}
	text, err := mapping.Marshal(mappings)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, "mapping.json")
	if err := os.WriteFile(path, text, 0o600); err != nil {
		return err
	}
	set, err := mapping.Load(path)
	if err != nil {
		return err
	}
	script, err := engine.DDL(driver.Env{Mapping: set})
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(out, "%s\n%s\n%s\nThe mapping is saved as %s\n", text, script, samples, path)
	if secrets := samples.SecretPaths(); len(secrets) > 0 {
		_, _ = fmt.Fprintf(out, "Warning: the tables store these fields, which look like passwords: %q\n", secrets)
	}
	if *ddlFor != "" {
		return nil
	}

	sink, err := destination.OpenSink(driver.Env{Mapping: set})
	if err != nil {
		return err
	}
	if *into == "" {
		_, _ = fmt.Fprintf(out, "Copying into the SQLite file %s\n", destination.Value("path"))
	}
	tables := sink.(sqlSink)
	return errors.Join(copyIntoNewTables(ctx, source, tables, out), tables.Close())
}

// A sqlSink is any of the SQL sinks.
type sqlSink interface {
	couchflow.Sink
	io.Closer
	ExistingTables(context.Context) ([]string, error)
}

func copyIntoNewTables(ctx context.Context, source couchflow.Source, sink sqlSink, out io.Writer) error {
	existing, err := sink.ExistingTables(ctx)
	if err != nil {
		return err
	}
	if len(existing) > 0 { // They may hold other data, and must not be extended.
		return fmt.Errorf("the tables %q exist already; name an empty database", existing)
	}
	pipeline, err := couchflow.New("example",
		couchflow.WithSource(source),
		couchflow.WithSink(sink),
		couchflow.WithDLQ(dlq.NewMemory()),
		couchflow.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))),
	)
	if err != nil {
		return err
	}
	if err := pipeline.CatchUp(ctx); err != nil {
		return err
	}

	status := pipeline.Status()
	_, _ = fmt.Fprintf(out, "%d changes written, %d skipped, %d rejected\n", status.Counts.Written, status.Counts.Skipped, status.DeadLetters)
	for _, p := range status.Copy.Drift.Paths {
		_, _ = fmt.Fprintf(out, "%s has no column that fits the %s at %q (documents: %d)\n", p.Table, p.Type, p.Path, p.Count)
	}
	if status.DeadLetters > 0 {
		return errors.New("some documents were rejected, and the log says why")
	}
	return nil
}
