// Infer takes a database that you do not know to typed tables. It reads some
// documents, prints a mapping for them and its DDL, and copies the whole database
// into those tables, by default in a new SQLite file:
//
//	go run ./examples/infer -source http://admin:secret@localhost:5984/orders
//
// With -into it creates them in a database of yours, and with -ddl it only prints:
//
//	go run ./examples/infer -source URL -into postgres://localhost/shop
//	go run ./examples/infer -source URL -ddl mysql
//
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
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
)

func main() { load.Main(run) }

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	flags := flag.NewFlagSet("infer", flag.ExitOnError)
	source := flags.String("source", "", "`URL` of a CouchDB or Sync Gateway database")
	into := flags.String("into", "", "postgres://, mysql:// or oracle:// `URL`, or a SQLite file (default: a new one)")
	only := flags.String("ddl", "", "print the DDL for this `engine`, and copy nothing: postgres, mysql, oracle or sqlite")
	size := flags.Int("sample", 10_000, "how many documents to infer from, oldest first")
	kindField := flags.String("kind-field", "", "the `field` that tells kinds of document apart (default: guessed)")
	if _ = flags.Parse(args); flags.NArg() > 0 || *source == "" || *size < 1 || *into != "" && *only != "" {
		return errors.New("give -source URL, and perhaps either -into or -ddl; -help says more")
	}
	engine, err := engineFor(cmp.Or(*only, schemeOf(*into)))
	if err != nil {
		return err
	}

	docs, err := sample(ctx, *source, *size)
	if err != nil {
		return err
	}
	set, path, err := inferFile(docs, mapping.InferOptions{KindField: *kindField}, out)
	if err != nil {
		return err
	}
	script, err := engine.ddl(set)
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(out, "\n%s\nThe mapping is inferred from %d documents, and saved as %s\n", script, len(docs), path)
	if len(docs) == *size {
		_, _ = fmt.Fprintln(out, "Fields that only later documents have get no column. To read more of them, raise -sample.")
	}
	if *only != "" {
		return nil
	}

	if *into == "" {
		*into = filepath.Join(filepath.Dir(path), "tables.db")
		_, _ = fmt.Fprintf(out, "Copying into the SQLite file %s\n", *into)
	}
	sink, err := engine.open(*into, set)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sink.Close()) }()
	// A table of the same name may be about something else, and must not be extended.
	if pending, err := sink.PendingDDL(ctx); err != nil {
		return err
	} else if strings.Count(pending, "CREATE TABLE") < len(set.Tables()) {
		return errors.New("some of these tables exist already; name an empty database, or check the mapping and run it with a program of examples/tables")
	}
	_, _ = fmt.Fprintf(out, "Tables: %s\n", strings.Join(set.Tables(), ", "))
	return load.Copy{Source: *source}.Into(ctx, sink, out)
}

// sample returns the bodies of the first documents in a database's feed.
func sample(ctx context.Context, url string, size int) (docs []json.RawMessage, _ error) {
	source, err := couch.New(couch.Config{URL: url})
	if err != nil {
		return nil, err
	}
	return driverutil.SampleDocuments(ctx, source, size, math.MaxInt)
}

// inferFile prints a mapping for docs, and saves it in a new temporary folder.
func inferFile(docs []json.RawMessage, opts mapping.InferOptions, out io.Writer) (_ *mapping.Set, path string, _ error) {
	mappings, err := mapping.Infer(docs, opts)
	if err != nil {
		return nil, "", err
	}
	text, err := mapping.Marshal(mappings)
	if err != nil {
		return nil, "", err
	}
	_, _ = out.Write(text)
	dir, err := os.MkdirTemp("", "couchflow-infer-")
	if err != nil {
		return nil, "", err
	}
	path = filepath.Join(dir, "mapping.json")
	if err := os.WriteFile(path, text, 0o600); err != nil {
		return nil, "", err
	}
	set, err := mapping.Load(path)
	return set, path, err
}
