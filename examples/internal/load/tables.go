package load

import (
	"context"
	"errors"
	"flag"
	"io"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
)

// A SQLSink is any of the SQL sinks.
type SQLSink interface {
	couchflow.Sink
	io.Closer
	PendingDDL(context.Context) (string, error)
}

// An Opener returns a sink that writes the tables of set to the database at address.
type Opener func(address string, set *mapping.Set) (SQLSink, error)

// MainTables is [Main] for a program that only calls [Tables].
func MainTables(open Opener) {
	Main(func(ctx context.Context, args []string, out io.Writer) error { return Tables(ctx, open, args, out) })
}

// Tables copies a database into the tables of a mapping file, as the command line in args says.
func Tables(ctx context.Context, open Opener, args []string, out io.Writer) (err error) {
	flags := flag.NewFlagSet("tables", flag.ExitOnError)
	job := AddFlags(flags)
	into := flags.String("into", "", "`URL` of the SQL database, or the SQLite file")
	path := flags.String("mapping", "", "mapping `file` or directory, such as examples/tables/orders.json")
	printDDL := flags.Bool("print-ddl", false, "print what would be created, and write nothing")
	_ = flags.Parse(args) // An error ends the program.
	if flags.NArg() > 0 || *into == "" || *path == "" || (job.Source == "" && !*printDDL) {
		return errors.New("give -source, -mapping and -into; see -help")
	}

	set, err := mapping.Load(*path)
	if err != nil {
		return err
	}
	sink, err := open(*into, set)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sink.Close()) }()
	if !*printDDL {
		return job.CopyTo(ctx, sink, out)
	}
	script, err := sink.PendingDDL(ctx)
	if err != nil {
		return err
	}
	_, err = io.WriteString(out, script)
	return err
}
