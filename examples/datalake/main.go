// Datalake writes every change of a database to an object store, as gzipped lines
// of JSON under a prefix for each day, which Athena, BigQuery, Spark and DuckDB read:
//
//	go run ./examples/datalake -source http://admin:secret@localhost:5984/orders -into ./lake
//
// Instead of a directory, -into takes a bucket and a prefix. Credentials are found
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
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/azuredriver"
	"github.com/couchflow/couchflow/jobs/driver/filedriver"
	"github.com/couchflow/couchflow/jobs/driver/gcsdriver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/jobs/driver/s3driver"
	"github.com/couchflow/couchflow/sink/object"
)

var stores = []driver.Driver{filedriver.New(), s3driver.New(), gcsdriver.New(), azuredriver.New(), httpdriver.New()}

func main() { load.Main(run) }

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	flags := flag.NewFlagSet("datalake", flag.ExitOnError)
	job := load.AddFlags(flags)
	into := flags.String("into", "", "a `directory`, or an s3://, gs://, azure:// or https:// address")
	printRules := flags.Bool("lifecycle", false, "print lifecycle rules for the bucket, and write nothing")
	_ = flags.Parse(args) // An error ends the program.
	if flags.NArg() > 0 || *into == "" || (job.Source == "" && !*printRules) {
		return errors.New("give -source and -into; see -help")
	}
	lake, err := driver.ParseStore(stores, *into)
	if err != nil {
		return err
	}
	if *printRules {
		rules, err := lifecycleRules(lake)
		if err != nil {
			return err
		}
		_, err = fmt.Fprintf(out, "%s\n", rules)
		return err
	}

	store, err := lake.OpenStore()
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
	return job.CopyTo(ctx, sink, out)
}

// lifecycleRules returns the rules in the format of the bucket's cloud.
func lifecycleRules(lake driver.Destination) ([]byte, error) {
	rules := lifecycle.Rules{Prefix: lake.Prefix, CoolAfter: 30, ArchiveAfter: 365}
	switch lake.Driver.Name {
	case "s3":
		return rules.S3()
	case "gcs":
		return rules.GCS()
	case "azure":
		return rules.Azure(lake.Value("container"))
	}
	return nil, errors.New("only s3, gs and azure have lifecycle rules")
}
