// Offload moves the attachments of a database to an object store, beside a copy of
// each document. Take it in three steps. First see what there is:
//
//	go run ./examples/offload -source http://admin:secret@localhost:5984/inspections
//
// Then copy the files, which changes nothing in the database:
//
//	go run ./examples/offload -source URL -into s3://bucket/inspections -types 'image/*'
//
// Then remove the files from the database, leaving a link for each:
//
//	go run ./examples/offload -source URL -into s3://bucket/inspections -types 'image/*' -remove
//
// -into also takes a directory, or a gs://, azure:// or https:// address, as in the
// example datalake.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/examples/internal/load"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/azuredriver"
	"github.com/couchflow/couchflow/jobs/driver/filedriver"
	"github.com/couchflow/couchflow/jobs/driver/gcsdriver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/jobs/driver/s3driver"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/source/couch"
)

var stores = []driver.Driver{filedriver.New(), s3driver.New(), gcsdriver.New(), azuredriver.New(), httpdriver.New()}

func main() { load.Main(run) }

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	flags := flag.NewFlagSet("offload", flag.ExitOnError)
	job := load.AddFlags(flags)
	into := flags.String("into", "", "a `directory`, or an s3://, gs://, azure:// or https:// address (default: only count the files)")
	types := flags.String("types", "*", "the content `types` to take, with commas between them")
	remove := flags.Bool("remove", false, "remove each file from the database once its copy is verified")
	signFor := flags.Duration("sign-for", 0, "make links presigned URLs that last this `long`")
	dryRun := flags.Bool("dry-run", false, "download and verify the files, but write nothing")
	_ = flags.Parse(args) // An error ends the program.
	if flags.NArg() > 0 || job.Source == "" || (*remove && *into == "") {
		return errors.New("give -source, and with -remove also -into; see -help")
	}
	source, err := couch.New(couch.Config{URL: job.Source})
	if err != nil {
		return err
	}
	var bucket driver.Destination
	if *into != "" {
		if bucket, err = driver.ParseStore(stores, *into); err != nil {
			return err
		}
	}
	cfg := attach.Config{
		Source: source,
		Prefix: path.Join(bucket.Prefix, "attachments"),
		// The key has the digest in every step, so that -remove finds the files already stored.
		Key:     "{prefix}/{doc_id}/{digest_hex}/{attachment_name}",
		Filter:  attach.Filter{Types: strings.Split(*types, ",")},
		SignFor: *signFor,
	}
	// Each step has its own checkpoint, or it would skip the documents that the previous step has seen.
	job.ID = fmt.Sprintf("offload types=%s remove=%t", *types, *remove)
	if *remove {
		cfg.WriteBack.Actions = []attach.Action{attach.DeleteAttachments}
	}

	var sink couchflow.Sink
	if *into == "" {
		*dryRun = true
		sink = couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil })
	} else {
		cfg.Store, err = bucket.OpenStore()
		if err != nil {
			return err
		}
		if closer, ok := cfg.Store.(io.Closer); ok {
			defer func() { err = errors.Join(err, closer.Close()) }()
		}
		sink, err = object.New(object.Config{Store: cfg.Store, Prefix: path.Join(bucket.Prefix, "documents")})
		if err != nil {
			return err
		}
	}
	files, err := attach.New(cfg)
	if err != nil {
		return err
	}
	options := []couchflow.Option{couchflow.WithSource(source), couchflow.WithAttachments(files), couchflow.WithSink(sink)}
	summary := out
	if *dryRun {
		options = append(options, couchflow.WithDryRun())
		summary = io.Discard
		job.StateDir = ""
	}
	err = job.Run(ctx, summary, options...)
	if report := files.Report(); err == nil || report.Documents > 0 {
		_, _ = fmt.Fprint(out, report)
	}
	return err
}
