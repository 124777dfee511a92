// Gateway-webhook sends the documents of a Sync Gateway keyspace to an HTTP
// service, and follows it until interrupted.
//
//	WEBHOOK_SECRET=whsec_... go run ./examples/gateway-webhook -channels orders \
//		-source http://alice:secret@localhost:4984/shop -url 'http://localhost:8080/orders/{doc_id}'
package main

import (
	"context"
	"flag"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/source/couch"
)

func main() {
	from := couch.Config{Revocations: true}
	to := webhook.Config{Secret: os.Getenv("WEBHOOK_SECRET")}
	flag.StringVar(&from.URL, "source", "", "`URL` of the database or collection")
	flag.Func("channels", "read only these channels, with commas between their `names`", func(names string) error {
		from.Channels = strings.Split(names, ",")
		return nil
	})
	flag.StringVar(&to.URL, "url", "", "`URL` to send to; with {doc_id} it gets PUT and DELETE, and otherwise POST")
	state := flag.String("state", "couchflow-state", "`directory` for the checkpoint and the dead letters")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second interrupt ends the program at once.
	if err := run(ctx, from, to, *state); err != nil {
		slog.Error(err.Error())
		os.Exit(1)
	}
}

func run(ctx context.Context, from couch.Config, to webhook.Config, state string) error {
	source, err := couch.New(from)
	if err != nil {
		return err
	}
	sink, err := webhook.New(to)
	if err != nil {
		return err
	}
	defer func() { _ = sink.Close() }()
	checkpoints := checkpoint.NewFile(filepath.Join(state, "checkpoint.json"))
	defer func() { _ = checkpoints.Close() }()
	deadLetters := dlq.NewFile(filepath.Join(state, "dead.jsonl"))
	defer func() { _ = deadLetters.Close() }()

	pipeline, err := couchflow.New("gateway-webhook",
		couchflow.WithSource(source),
		couchflow.WithTransformers(process.Drop("channels", "_cv")),
		couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoints),
		couchflow.WithDLQ(deadLetters),
		couchflow.WithLogger(slog.Default()),
	)
	if err != nil {
		return err
	}
	return pipeline.Run(ctx)
}
