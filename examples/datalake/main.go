// Datalake writes every change of a database to an object store, as gzipped lines
// of JSON in a folder for each day, which Athena, BigQuery, Spark and DuckDB read:
//
//	go run ./examples/datalake -source http://admin:secret@localhost:5984/orders -into ./lake
//
// In place of a folder, -into takes a bucket and a prefix. Credentials are found
// as each cloud's own tools find them.
//
//	s3://bucket/orders         for MinIO, also set AWS_ENDPOINT_URL
//	gs://bucket/orders
//	azure://container/orders   set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING
//	https://example.com/orders
//
// With -lifecycle it prints rules that move old objects to cheaper storage.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"time"

	"github.com/couchflow/couchflow/blob/lifecycle"
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/examples/internal/place"
	"github.com/couchflow/couchflow/sink/object"
)

func main() { load.Main(run) }

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	flags := flag.NewFlagSet("datalake", flag.ExitOnError)
	job := load.Flags(flags)
	into := flags.String("into", "", place.Usage)
	printRules := flags.Bool("lifecycle", false, "print lifecycle rules for the bucket, and write nothing")
	if _ = flags.Parse(args); flags.NArg() > 0 || *into == "" || job.Source == "" && !*printRules {
		return errors.New("give -source and -into; -help says more")
	}
	lake := place.Parse(*into)
	if *printRules {
		return printLifecycle(lake, out)
	}

	store, err := lake.Open()
	if err != nil {
		return err
	}
	if closer, ok := store.(io.Closer); ok {
		defer func() { err = errors.Join(err, closer.Close()) }()
	}
	sink, err := object.New(object.Config{
		Store:  store,
		Prefix: lake.Prefix,
		Key:    "{prefix}/dt={year}-{month}-{day}/{batch}.ndjson",
		// Readers prefer few, large objects.
		Batch: &object.Batch{MaxDocs: 10_000, MaxBytes: 4 << 20, MaxWait: 30 * time.Second, Gzip: true},
	})
	if err != nil {
		return err
	}
	return job.Into(ctx, sink, out)
}

func printLifecycle(p place.Place, out io.Writer) (err error) {
	var rules []byte
	switch aging := (lifecycle.Rules{Prefix: p.Prefix, CoolAfter: 30, ArchiveAfter: 365}); p.Scheme {
	case "s3":
		rules, err = aging.S3()
	case "gs":
		rules, err = aging.GCS()
	case "azure":
		rules, err = aging.Azure(p.Bucket)
	default:
		err = errors.New("only s3, gs and azure have lifecycle rules")
	}
	if err == nil {
		_, err = fmt.Fprintf(out, "%s\n", rules)
	}
	return err
}
