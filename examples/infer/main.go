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
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
)

func main() { load.Main(run) }

func run(ctx context.Context, args []string, out io.Writer) error {
	flags := flag.NewFlagSet("infer", flag.ExitOnError)
	source := flags.String("source", "", "`URL` of a CouchDB or Sync Gateway database")
	into := flags.String("into", "", "postgres://, mysql:// or oracle:// `URL`, or a SQLite file (default: a new one)")
	ddlFor := flags.String("ddl", "", "print the DDL for this `engine`, and copy nothing: postgres, mysql, oracle or sqlite")
	sampleSize := flags.Int("sample", 10_000, "how many documents to infer from, chosen from the whole database")
	kindField := flags.String("kind-field", "", "the `field` that tells kinds of document apart (default: guessed)")
	_ = flags.Parse(args) // An error ends the program.
	if flags.NArg() > 0 || *source == "" || *sampleSize < 1 || (*into != "" && *ddlFor != "") {
		return errors.New("give -source URL, and at most one of -into and -ddl; see -help")
	}
	engine := cmp.Or(*ddlFor, engineOf(*into))
	if !slices.Contains(engines, engine) {
		return fmt.Errorf("the engine %q is not supported; use postgres, mysql, oracle or sqlite", engine)
	}

	samples, err := sample(ctx, *source, mapping.SampleOptions{MaxDocs: *sampleSize, KindField: *kindField})
	if err != nil {
		return err
	}
	path, err := inferMapping(samples.Docs, mapping.InferOptions{KindField: *kindField}, out)
	if err != nil {
		return err
	}
	set, err := mapping.Load(path)
	if err != nil {
		return err
	}
	script, err := ddl(engine, set)
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(out, "\n%s\n%s\nThe mapping is saved as %s\n", load.Escape(script), samples, path)
	if *ddlFor != "" {
		return nil
	}

	if *into == "" {
		*into = filepath.Join(filepath.Dir(path), "tables.db")
		_, _ = fmt.Fprintf(out, "Copying into the SQLite file %s\n", *into)
	}
	sink, err := openSink(engine, *into, set)
	if err != nil {
		return err
	}
	err = copyIntoNewTables(ctx, *source, sink, set.Tables(), out)
	return errors.Join(err, sink.Close())
}

func copyIntoNewTables(ctx context.Context, source string, sink load.SQLSink, tables []string, out io.Writer) error {
	pending, err := sink.PendingDDL(ctx)
	if err != nil {
		return err
	}
	// An existing table of the same name may hold other data, and must not be extended.
	if strings.Count(pending, "CREATE TABLE") < len(tables) {
		return errors.New("some of these tables exist already; name an empty database, " +
			"or check the mapping and run it with a program of examples/tables")
	}
	_, _ = fmt.Fprintf(out, "Tables: %s\n", load.Escape(strings.Join(tables, ", ")))
	report := func(status couchflow.Status) { printDrift(out, status.Copy.Drift) }
	return load.Job{Source: source, Report: report}.CopyTo(ctx, sink, out)
}

func sample(ctx context.Context, url string, opts mapping.SampleOptions) (mapping.Samples, error) {
	source, err := couch.New(couch.Config{URL: url})
	if err != nil {
		return mapping.Samples{}, err
	}
	return mapping.Sample(ctx, source, opts)
}

// inferMapping prints a mapping for docs, saves it in a new temporary directory, and returns its path.
func inferMapping(docs []json.RawMessage, opts mapping.InferOptions, out io.Writer) (string, error) {
	mappings, err := mapping.Infer(docs, opts)
	if err != nil {
		return "", err
	}
	text, err := mapping.Marshal(mappings)
	if err != nil {
		return "", err
	}
	_, _ = io.WriteString(out, load.Escape(string(text)))
	dir, err := os.MkdirTemp("", "couchflow-infer-")
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "mapping.json")
	return path, os.WriteFile(path, text, 0o600)
}
